"""Moves tensors between the ranks of a torch process group, with a time limit."""

import atexit
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from gsbp_ray.errors import ExchangeError, SetupError
from gsbp_ray.transport.base import (
    DEFAULT_TIMEOUT_S,
    Reduction,
    RoundLimits,
    RoundLink,
    Transport,
    Wait,
)
from gsbp_ray.transport.membership import Membership
from gsbp_ray.transport.posted_link import PostedLink
from gsbp_ray.transport.stream_link import StreamLink

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
_WAIT_FOR_RANK_0_S, _KEPT_TOPICS = 2, 16
_twins: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()

# gloo's thread needs the interpreter's lock to free a call's tensors, after the call has returned.
# If it is still waiting when the interpreter ends, the process aborts.
atexit.register(time.sleep, 0.05)


class TorchTransport(Transport):
    """The ranks of a torch process group."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        if group is None and not dist.is_initialized():
            raise SetupError(
                "there is no process group: call torch.distributed.init_process_group() first "
                "(torchrun sets what it needs), or pass group="
            )
        self._group: Any = dist.group.WORLD if group is None else group
        self.timeout_s = timeout_s
        self._topics: list[str] = []

    @property
    def rank(self) -> int:
        return self._group.rank()

    @property
    def world_size(self) -> int:
        return self._group.size()

    @property
    def node(self) -> str:
        # Containers and network namespaces can share a host name; torchrun numbers its nodes.
        return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"

    def start_all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait:
        options = self._timed(dist.AllreduceOptions())
        options.reduceOp = _REDUCTIONS[reduction]
        return self._waiter(self._group.allreduce([tensor], options).wait)

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Wait:
        return self.start_uneven_all_to_all(received, sent, [], [])

    def start_uneven_all_to_all(
        self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Wait:
        sizes, options = (received_sizes, sent_sizes), self._timed(dist.AllToAllOptions())
        return self._waiter(self._group.alltoall_base(received, sent, *sizes, options).wait)

    def start_all_gather(self, received: Tensor, sent: Tensor) -> Wait:
        rows, options = list(received.unbind()), self._timed(AllgatherOptions())
        return self._waiter(self._group.allgather([rows], [sent], options).wait)

    def start_broadcast(self, tensor: Tensor) -> Wait:
        options = self._timed(dist.BroadcastOptions())
        return self._waiter(self._group.broadcast([tensor], options).wait)

    def start_send(self, tensor: Tensor, receiver: int, tag: int = 0) -> Wait:
        return self._start_message(self._group.send, tensor, receiver, tag)

    def start_receive(self, tensor: Tensor, sender: int, tag: int = 0) -> Wait:
        return self._start_message(self._group.recv, tensor, sender, tag)

    def open_round_link(self, device: torch.device, limits: RoundLimits) -> RoundLink:
        if self._uses_gloo(device):
            return PostedLink(self, self, None, device, limits)
        # In a group of its own, or a script's collective call would queue behind a round.
        return StreamLink(self._twin(dist.get_backend(self._group)) or self, device)

    def split(self, groups: Sequence[Sequence[int]]) -> "TorchTransport | None":
        if self._group is not dist.group.WORLD:
            raise SetupError(
                "workers can be joined into replicas only in torch's default process group: "
                "leave out group=, or pass workers_per_replica=1"
            )
        made = [dist.new_group(list(ranks), self._timeout) for ranks in groups]
        own = [group for group in made if isinstance(group, dist.ProcessGroup)]
        return TorchTransport(own[0], self.timeout_s) if own else None

    def join_replicas(self, membership: Membership) -> tuple[Transport, Transport]:
        leaders = self.split([[ranks[0] for ranks in membership.groups]])
        replicas = _NodeTransport(self, leaders, membership)
        return replicas, replicas.workers

    def on_the_host(self) -> "TorchTransport | None":
        return self if self._uses_gloo(torch.device("cpu")) else self._twin("gloo")

    def agree_on(self, topic: str, own: bytes) -> bytes:
        store, key, deadline = self._store, f"gsbp/{topic}", time.monotonic() + _WAIT_FOR_RANK_0_S
        while self.rank and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.002)
        if store.check([key]):
            return store.get(key)
        self._topics.append(key)
        if len(self._topics) > _KEPT_TOPICS:
            store.delete_key(self._topics.pop(0))
        return store.compare_set(key, "", own)  # type: ignore[arg-type]

    def ranks_in_default_group(self) -> list[int]:
        return dist.get_process_group_ranks(self._group)

    def await_setup(self, timeout_s: float) -> None:
        """Through the group's store, since NCCL ignores a single call's timeout."""
        meeting, earlier = divmod(self._store.add("gsbp/set up", 1) - 1, self.world_size)
        if earlier == self.world_size - 1:
            self._store.set(f"gsbp/all set up/{meeting}", "")
        try:
            self._store.wait([f"gsbp/all set up/{meeting}"], timedelta(seconds=timeout_s))
        except RuntimeError as error:
            raise ExchangeError(
                f"rank {self.rank} waited {timeout_s:g} s for its peers to open the data and build "
                f"the model, which is cluster.setup_timeout_s. ({error})"
            ) from error

    @property
    def _timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout_s)

    @property
    def _store(self) -> dist.Store:
        return dist.distributed_c10d._get_process_group_store(self._group)

    def _twin(self, backend: str) -> "TorchTransport | None":
        """Another group of the same ranks, which is made once. All of them call it.

        Only the default group has one: torch needs every rank's call to make a group.
        """
        if self._group is not dist.group.WORLD:
            return None
        twins = _twins.setdefault(self._group, {})
        if backend not in twins:
            twins[backend] = dist.new_group(timeout=self._timeout, backend=backend)
        return TorchTransport(twins[backend], self.timeout_s)

    def _uses_gloo(self, device: torch.device) -> bool:
        return f"{device.type}:gloo" in dist.get_backend_config(self._group)

    def _timed(self, options: Any) -> Any:
        options.timeout = self._timeout
        return options

    def _start_message(self, start: Any, tensor: Tensor, peer: int, tag: int) -> Wait:
        try:
            work = start([tensor], peer, tag)
        except RuntimeError as error:  # unlike a collective call, it finds a closed socket at once
            raise self._lost_peers(error) from error
        # With a time limit, NCCL would make the host wait for the device.
        return self._waiter(lambda: work.wait(self._timeout) if tensor.is_cpu else work.wait())

    def _waiter(self, wait_for_work: Callable[[], object]) -> Wait:
        def wait() -> None:
            try:
                wait_for_work()
            except RuntimeError as error:
                raise self._lost_peers(error) from error

        return wait

    def _lost_peers(self, error: RuntimeError) -> ExchangeError:
        return ExchangeError(
            f"rank {self.rank} lost its peers: one has ended, or has not joined this "
            f"exchange within {self.timeout_s:g} s. A rank that runs out of data early "
            f"does this too: all ranks must take the same number of steps. ({error})"
        )


class _NodeTransport(TorchTransport):
    """A transport whose ranks are whole nodes.

    All workers of a node hold the same data. The first speaks for them, and passes on what it
    hears, so that a payload crosses the node's link once.
    """

    def __init__(
        self, world: TorchTransport, leaders: TorchTransport | None, membership: Membership
    ) -> None:
        workers = world.split(membership.groups)
        assert workers is not None
        super().__init__(workers._group, world.timeout_s)
        self.workers, self._world, self._leaders = workers, world, leaders
        self._membership = membership

    @property
    def rank(self) -> int:
        return self._membership.replica

    @property
    def world_size(self) -> int:
        return self._membership.replicas

    def start_all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait:
        return self._relay(tensor, lambda leaders: leaders.start_all_reduce(tensor, reduction))

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Wait:
        return self._relay(received, lambda leaders: leaders.start_all_to_all(received, sent))

    def start_all_gather(self, received: Tensor, sent: Tensor) -> Wait:
        return self._relay(received, lambda leaders: leaders.start_all_gather(received, sent))

    def start_broadcast(self, tensor: Tensor) -> Wait:
        return self._relay(tensor, lambda leaders: leaders.start_broadcast(tensor))

    def open_round_link(self, device: torch.device, limits: RoundLimits) -> RoundLink:
        if self._uses_gloo(device):
            return PostedLink(self, self._leaders, self.workers, device, limits)
        # In a group of its own, or the node's average would queue behind a round's relay.
        return StreamLink(_NodeTransport(self._world, self._leaders, self._membership), device)

    def _relay(self, result: Tensor, start: Callable[[Transport], Wait]) -> Wait:
        wait_for_leaders = start(self._leaders) if self._leaders else None

        def wait() -> None:
            if wait_for_leaders:
                wait_for_leaders()
            self.workers.start_broadcast(result)()

        return wait
