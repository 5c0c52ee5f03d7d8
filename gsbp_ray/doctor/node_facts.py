"""What `gsbp doctor` checks on each node."""

import platform
import socket
from collections.abc import Callable
from importlib.metadata import version

import psutil
import ray
import torch

from gsbp_ray import __version__
from gsbp_ray.cluster.failures import explain
from gsbp_ray.doctor.check_up import CheckUp, Finding
from gsbp_ray.doctor.gpu_facts import GpuFacts
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.storage import Storage, unshared_storage
from gsbp_ray.spec.data_roots import locate
from gsbp_ray.spec.job import JobSpec


def versions() -> dict[str, str]:
    packages = "ray", "torch", "torchvision"
    # Without the build: a CPU head may serve CUDA workers.
    found = {"gsbp-ray": __version__} | {name: version(name).partition("+")[0] for name in packages}
    return found | {"Python": ".".join(platform.python_version_tuple()[:2])}


def examine_node(check_up: CheckUp, expected: dict[str, str]) -> list[Finding]:
    spec, own_id = check_up.spec, ray.get_runtime_context().get_node_id()
    [resources] = (node["Resources"] for node in ray.nodes() if node["NodeID"] == own_id)
    checks: dict[str, Callable[[], str]] = {
        "versions": lambda: _same_versions(expected),
        "storage": lambda: _shared_storage(check_up, own_id),
    }
    if resources.get("GPU" if spec and spec.cluster.use_gpu else "CPU"):  # it can hold workers
        checks["gpus"] = lambda: _gpus(resources.get("GPU", 0))
        checks["interface"] = lambda: _interface(spec.cluster.network_interface if spec else None)
        if spec:
            checks["data"] = lambda: _data(spec)
    findings = []
    for topic, check in checks.items():
        try:
            findings.append(Finding(topic=topic, ok=True, text=check()))
        except Exception as error:
            findings.append(Finding(topic=topic, ok=False, text=explain(error, "in the check")))
    return findings


def _same_versions(expected: dict[str, str]) -> str:
    for name, found in versions().items():
        if found != expected[name]:
            raise SetupError(f"{name} is {found} here, and {expected[name]} elsewhere")
    return ", ".join(f"{name} {found}" for name, found in expected.items())


def _shared_storage(check_up: CheckUp, node_id: str) -> str:
    files = Storage(check_up.storage).scratch(check_up.name).files
    if not files.exists("probe"):
        raise SetupError(unshared_storage(check_up.storage, "this node"))
    files.write(f"probe-{node_id}", b"probe")
    return f"reads and writes {check_up.storage}"


def _gpus(count: float) -> str:
    if not count:
        return "none"
    facts = GpuFacts.here()
    if problems := "; ".join(facts.problems()):
        raise SetupError(f"Ray counts {count:g}, but {problems}")
    return f"{count:g}: {facts.describe()}"


def _interface(chosen: str | None) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    listing = ", ".join(f"{name} ({address})" for name, address in addresses.items())
    if chosen and chosen not in psutil.net_if_addrs():
        raise SetupError(f"there is no {chosen}, only {listing}")
    return f"the spec names {chosen or 'none'}, and this node has {listing}"


def _data(spec: JobSpec) -> str:
    if spec.script:
        return f"{locate('script.path', spec.script.path, None)} is there"
    from gsbp_ray.workloads.tasks import open_task  # torchvision loads slowly

    task = open_task(spec, torch.device("cpu"))
    task.build_model()
    return f"{task.describe_data()}; {spec.model.name} builds"
