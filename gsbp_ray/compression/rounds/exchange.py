"""What a synchronizer asks of an exchange. `gsbp_ray.exchange` has the two kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.compression.stats import Stats
from gsbp_ray.spec.decisions import Decision


class Exchange(ABC):
    """Carries one replica's rounds to the others, lands theirs, and forms the replicas' mean.

    All workers of a replica make the same calls. `steps` are those that it has taken.
    """

    method: WeightMethod
    replica: Replica

    def agree(self) -> None:  # noqa: B027
        """Before a step, if the script may have loaded weights or a state since the last."""

    def begin_step(self, steps: int) -> Sequence[float] | None:
        """Returns the learning rates at which to step, which are none for the script's own.

        None means that the run has ended, and that the step is not to be taken.
        """
        return ()

    @abstractmethod
    def end_step(self, steps: int) -> None:
        """Submit a payload if one is due, and land what has arrived and is due."""

    def drain(self) -> None:  # noqa: B027
        """Land every round that is in flight."""

    def announce_stop(self) -> None:  # noqa: B027
        """Answer the next round as a replica that has stopped."""

    @abstractmethod
    def show_mean(self, is_exact: bool) -> None:
        """Write the replicas' mean into the model, whose own weights are set aside."""

    def showing_frozen_mean(self) -> AbstractContextManager[None]:
        """Inside, frozen tensors that the script has changed hold the replicas' mean too."""
        return nullcontext()

    @abstractmethod
    def finish(self, steps: int) -> None:
        """Go on from the replicas' exact mean."""

    @abstractmethod
    def decisions(self) -> list[Decision]: ...

    def take_over(self, earlier: Any) -> None:  # noqa: B027
        """Go on with the run of an exchange of this kind, which trained fewer parameters."""

    def totals(self, counted: Stats, values: int) -> Stats:
        """The totals, given those of the process group and the values that its steps trained."""
        return counted

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def continue_run(self, mean: dict[str, Any], steps: int) -> int:
        """Take over other replicas' mean state. Returns the step from which this one counts on."""
