"""Moves tensors between the ranks of a torch process group, with a time limit."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from gsbp_ray.errors import ExchangeError, SetupError

DEFAULT_TIMEOUT_S = 300.0
Reduction = Literal["sum", "max"]
Wait = Callable[[], None]

_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Transport:
    """Each operation starts at once and returns a function that waits for its end."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        if group is None and not dist.is_initialized():
            raise SetupError(
                "there is no process group: call torch.distributed.init_process_group() first "
                "(torchrun sets what it needs), or pass group="
            )
        self.process_group: Any = dist.group.WORLD if group is None else group
        self.timeout_s = timeout_s

    @property
    def _timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout_s)

    @property
    def rank(self) -> int:
        return self.process_group.rank()

    @property
    def world_size(self) -> int:
        return self.process_group.size()

    @property
    def store(self) -> dist.Store:
        return dist.distributed_c10d._get_process_group_store(self.process_group)

    @property
    def node(self) -> str:
        """The same text on all ranks of one machine."""
        # Containers and network namespaces can share a host name; torchrun numbers its nodes.
        return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"

    def await_setup(self, timeout_s: float) -> None:
        """Wait for all ranks, through the group's store: NCCL ignores a single call's timeout."""
        store = self.store
        meeting, earlier = divmod(store.add("gsbp/set up", 1) - 1, self.world_size)
        key = f"gsbp/all set up/{meeting}"
        if earlier == self.world_size - 1:
            store.set(key, "")
        try:
            store.wait([key], timedelta(seconds=timeout_s))
        except RuntimeError as error:
            raise ExchangeError(
                f"rank {self.rank} waited {timeout_s:g} s for its peers to open the data and build "
                f"the model, which is cluster.setup_timeout_s. ({error})"
            ) from error

    def start_all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        options = self._timed(dist.AllreduceOptions())
        options.reduceOp = _REDUCTIONS[reduction]
        return self._waiter(self.process_group.allreduce([tensor], options))

    def start_all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> Wait:
        options = self._timed(dist.AllToAllOptions())
        return self._waiter(self.process_group.alltoall_base(received, sent, [], [], options))

    def start_all_gather(self, received: torch.Tensor, sent: torch.Tensor) -> Wait:
        rows, options = list(received.unbind()), self._timed(AllgatherOptions())
        return self._waiter(self.process_group.allgather([rows], [sent], options))

    def start_broadcast(self, tensor: torch.Tensor) -> Wait:
        options = self._timed(dist.BroadcastOptions())  # from rank 0
        return self._waiter(self.process_group.broadcast([tensor], options))

    def start_send(self, tensor: torch.Tensor, receiver: int) -> Wait:
        return self._waiter(self.process_group.send([tensor], receiver, 0))

    def start_receive(self, tensor: torch.Tensor, sender: int) -> Wait:
        return self._waiter(self.process_group.recv([tensor], sender, 0))

    def split(self, groups: Sequence[Sequence[int]]) -> "Transport | None":
        """Make a group of each list of ranks, and return this rank's. All ranks call it."""
        if self.process_group is not dist.group.WORLD:
            raise SetupError(
                "workers can be joined into replicas only in torch's default process group: "
                "leave out group=, or pass workers_per_replica=1"
            )
        made = [dist.new_group(list(ranks), self._timeout) for ranks in groups]
        own = [group for group in made if isinstance(group, dist.ProcessGroup)]
        return Transport(own[0], self.timeout_s) if own else None

    def duplicate(self) -> "Transport":
        """A new group of the same ranks, which all call this."""
        group = self.process_group
        made = dist.new_group(
            dist.get_process_group_ranks(group),
            self._timeout,
            dist.get_backend(group),
            # Or the ranks outside this group would have to take part.
            use_local_synchronization=group is not dist.group.WORLD,
        )
        assert isinstance(made, dist.ProcessGroup)
        return Transport(made, self.timeout_s)

    def _timed(self, options: Any) -> Any:
        options.timeout = self._timeout
        return options

    def _waiter(self, work: dist.Work) -> Wait:
        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise ExchangeError(
                    f"rank {self.rank} lost its peers: one has ended, or has not joined this "
                    f"exchange within {self.timeout_s:g} s. A rank that runs out of data early "
                    f"does this too: all ranks must take the same number of steps. ({error})"
                ) from error

        return wait


class NodeTransport(Transport):
    """A transport whose ranks are whole nodes.

    All workers of a node hold the same data. The first speaks for them, and passes on what it
    hears, so that a payload crosses the node's link once.
    """

    def __init__(self, node: Transport, leaders: Transport | None, index: int, count: int) -> None:
        super().__init__(node.process_group, node.timeout_s)
        self.node_workers, self._leaders, self._index, self._count = node, leaders, index, count

    @property
    def rank(self) -> int:
        return self._index

    @property
    def world_size(self) -> int:
        return self._count

    def start_all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        return self._relay(tensor, lambda leaders: leaders.start_all_reduce(tensor, reduction))

    def start_all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> Wait:
        return self._relay(received, lambda leaders: leaders.start_all_to_all(received, sent))

    def start_all_gather(self, received: torch.Tensor, sent: torch.Tensor) -> Wait:
        return self._relay(received, lambda leaders: leaders.start_all_gather(received, sent))

    def start_broadcast(self, tensor: torch.Tensor) -> Wait:
        return self._relay(tensor, lambda leaders: leaders.start_broadcast(tensor))

    def _relay(self, result: torch.Tensor, start: Callable[[Transport], Wait]) -> Wait:
        wait_for_leaders = start(self._leaders) if self._leaders else None

        def wait() -> None:
            if wait_for_leaders:
                wait_for_leaders()
            self.node_workers.start_broadcast(result)()

        return wait
