"""Who takes part: the workers, and the replicas that they form."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from gsbp_ray.errors import SetupError


@dataclass(frozen=True)
class Membership:
    """As one worker sees it. The workers of a replica average densely, and the first speaks."""

    rank: int
    groups: Sequence[Sequence[int]]  # the ranks of each replica

    @classmethod
    def of(
        cls, rank: int, nodes: Sequence[Hashable], workers_per_replica: int | None
    ) -> "Membership":
        """`nodes` has each rank's node."""
        if workers_per_replica is None:
            labels = nodes if len(set(nodes)) > 1 else range(len(nodes))
        elif len(nodes) % workers_per_replica:
            raise SetupError(
                f"workers_per_replica={workers_per_replica} does not divide the "
                f"{len(nodes)} workers"
            )
        else:
            labels = [worker // workers_per_replica for worker in range(len(nodes))]
        groups: dict[Hashable, list[int]] = {}
        for worker, label in enumerate(labels):
            groups.setdefault(label, []).append(worker)
        return cls(rank, list(groups.values()))

    @property
    def workers(self) -> int:
        return sum(map(len, self.groups))

    @property
    def replicas(self) -> int:
        return len(self.groups)

    @property
    def replica(self) -> int:
        """This worker's."""
        return next(index for index, ranks in enumerate(self.groups) if self.rank in ranks)

    @property
    def weight(self) -> float:
        """Of this worker's replica, such that all workers weigh the same in the replicas' mean."""
        return len(self.groups[self.replica]) * self.replicas / self.workers
