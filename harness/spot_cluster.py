"""A real Ray cluster whose nodes come and go: a head without CPUs, and nodes of one CPU each."""

import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import httpx

from harness.hosts import Host, switched_hosts
from harness.ray_node import ADDRESS, TOKEN, ray_node
from harness.service import BIN, Service, clean_environment, serve, wait_until


@dataclass
class SpotCluster:
    service: Service
    head: Host
    head_folder: str
    hosts: list[Host]
    nodes: list[ExitStack]

    def join(self, *indices):
        for index in indices:
            # Every node keeps its sockets and logs under the head's path, as if on its own disk.
            address = f"--address={self.head.address}:6379"
            node = ray_node(self.hosts[index], address, hidden=self.head_folder)
            self.nodes[index].enter_context(node)
            wait_until(partial(self._node_id, index))

    def kill(self, index):
        """Without notice: all its processes get SIGKILL."""
        self.nodes[index].close()

    def preempt(self, index):
        """With two minutes' notice, given as a cloud's agent gives it."""
        command = [BIN / "ray", "drain-node", f"--address={self.head.address}:6379"]
        command += ["--node-id", self._node_id(index), "--deadline-remaining-seconds=120"]
        command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
        subprocess.run(command, env=clean_environment(**TOKEN, RAY_AUTH_MODE="token"), check=True)

    def demand(self):
        """The bundles that an autoscaler would see waiting."""
        pending = [group for group in self._list("placement_groups") if group["state"] == "PENDING"]
        return [bundle["unit_resources"] for group in pending for bundle in group["bundles"]]

    def _node_id(self, index):
        ours = self.hosts[index].address, "ALIVE"
        ids = (n["node_id"] for n in self._list("nodes") if (n["node_ip"], n["state"]) == ours)
        return next(ids, None)

    def _list(self, kind):
        headers = {"Authorization": f"Bearer {TOKEN['RAY_AUTH_TOKEN']}"}
        url = f"{ADDRESS}/api/v0/{kind}?detail=1"
        answer = httpx.get(url, headers=headers, timeout=60, trust_env=False)
        return answer.raise_for_status().json()["data"]["result"]["result"]


@contextmanager
def spot_cluster(home, count, *flags):
    """None of its `count` nodes has joined yet."""
    with ExitStack() as stack:
        head, *hosts = stack.enter_context(switched_hosts(count + 1))
        stack.enter_context(head.entered())
        folder = stack.enter_context(ray_node(head, "--head", cpus=0))
        service = stack.enter_context(serve(home, "--ray-address", ADDRESS, *flags, **TOKEN))
        wait_until(lambda: service.cpus() == 0)
        nodes = [stack.enter_context(ExitStack()) for _ in hosts]
        yield SpotCluster(service, head, folder, hosts, nodes)
