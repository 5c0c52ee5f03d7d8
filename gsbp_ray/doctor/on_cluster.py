"""The part of `gsbp doctor` that runs on the cluster.

python -m gsbp_ray.doctor.on_cluster CHECK_UP_IN_BASE64
"""

import base64
import json
import sys
from collections.abc import Iterator
from functools import partial

import ray
from ray.train import TrainingFailedError

from gsbp_ray.cluster.driver.ray_train import join_cluster, make_trainer
from gsbp_ray.cluster.failures import diagnose
from gsbp_ray.cluster.node_checks import on_nodes
from gsbp_ray.cluster.nodes import node_resources, usable_nodes
from gsbp_ray.doctor.check_up import CheckUp, Finding
from gsbp_ray.doctor.node_facts import examine_node, versions
from gsbp_ray.doctor.trial_exchange import trial_exchange
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import ClusterSpec, spell_resources, total_of


def examine(check_up: CheckUp) -> Iterator[Finding]:
    cluster = check_up.spec.cluster if check_up.spec else ClusterSpec()
    join_cluster(cluster)
    nodes = node_resources()
    if check_up.spec is None:
        use_gpu = total_of(nodes)["GPU"] > 1
        workers = max(2, sum(bool(node.get("GPU" if use_gpu else "CPU")) for node in nodes))
        cluster = ClusterSpec(workers=workers, use_gpu=use_gpu, timeout_s=60)
    shortfall = cluster.shortfall(nodes)
    room = f"{spell_resources(total_of(nodes))} hold {cluster.fewest_workers} workers"
    room += ", which share GPUs and so exchange through gloo" * cluster.shares_gpus
    findings = [Finding(topic="resources", ok=not shortfall, text=shortfall or room)]

    expected = versions() | {"gsbp-ray": check_up.version}
    by_node = on_nodes(usable_nodes(), partial(examine_node, check_up, expected))
    for address, found in by_node.items():
        findings += [f.model_copy(update={"text": f"{address}: {f.text}"}) for f in found]
    if len({f.text for found in by_node.values() for f in found if f.topic == "data" and f.ok}) > 1:
        findings.append(Finding(topic="data", ok=False, text="it differs between the nodes"))
    yield from findings

    if all(finding.ok or finding.topic == "data" for finding in findings):
        is_script = bool(check_up.spec and check_up.spec.script)
        yield from _exchange(check_up, cluster, all(f.ok for f in findings) and not is_script)
    else:
        yield Finding(topic="exchange", ok=False, text="not tried: mend the above first")


def _exchange(check_up: CheckUp, cluster: ClusterSpec, has_data: bool) -> Iterator[Finding]:
    if busy := cluster.crowding(node_resources(), ray.available_resources(), "other jobs"):
        yield Finding(topic="exchange", ok=False, text=f"not tried: {busy}")
        return
    folder = Storage(check_up.storage).scratch(check_up.name)
    config = {"check_up": check_up, "cluster": cluster, "has_data": has_data}
    try:
        make_trainer(
            trial_exchange, config, cluster, folder, check_up.name, placement="SPREAD"
        ).fit()
    except TrainingFailedError as error:
        yield Finding(topic="exchange", ok=False, text=str(diagnose(error).text))
    else:
        yield from map(Finding.model_validate, json.loads(folder.files.read("findings") or b""))


if __name__ == "__main__":
    for finding in examine(CheckUp.model_validate_json(base64.b64decode(sys.argv[1]))):
        print(finding.as_log_line(), flush=True)
