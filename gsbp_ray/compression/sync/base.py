"""What both kinds of synchronizer have: the average inside a replica, totals and a saved state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gsbp_ray.compression.checks.agreement import require_same
from gsbp_ray.compression.method import GradientMethod, Method
from gsbp_ray.compression.replica.buffers import saved_buffers, share_buffers
from gsbp_ray.compression.replica.equalizing import broadcast_tensors
from gsbp_ray.compression.replica.parameters import Parameters, to_host
from gsbp_ray.compression.replica.sharding import is_sharded, local_part, reshard
from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.state import portable_state, saved_state
from gsbp_ray.compression.state.portable_state import State
from gsbp_ray.compression.state.resizing import mean_of_portable
from gsbp_ray.compression.state.upgrades import FORMAT, upgrade
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.node_average import NodeAverage
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import AUTO, Decision
from gsbp_ray.transport.links import Links
from gsbp_ray.transport.stopwatch import Stopwatch

# Takes flat gradients, which of them this rank used, and whether a loss scale is in use.
# It averages them in place, and says which any rank used: none, after an overflow.
Average = Callable[[Sequence[Tensor], Sequence[bool], bool], Sequence[bool]]


def _ours(state: State, key: str | None) -> State:
    if key and key not in state:
        raise SetupError("this state is from a DDP hook, and not from a CompressedOptimizer")
    if not key and "gsbp" in state:
        raise SetupError("this state is from a CompressedOptimizer, and not from a DDP hook")
    return state[key] if key else state


class OptimizerStep(Protocol):
    """An adapter's part in one step."""

    def average_gradients(self, average: Average, widens: bool) -> bool:
        """Pass the gradients through `average`, which needs fp32 if it `widens`.

        Returns whether there is anything to apply.
        """

    def adjust_gradients(self, adjust: Callable[[], None]) -> None:
        """Call `adjust` once the parameters have their gradients, free of any loss scale."""

    def apply(self) -> None:
        """Let the optimizer step."""


class Synchronizer(ABC):
    """Keeps one worker's model in step with the others'. The frontends are adapters over it."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: ExchangeSettings,
        links: Links,
        method: Method,
        shards: Shards | None = None,
    ) -> None:
        """`parameters` are those whose state this worker holds."""
        self._model, self.parameters, self.settings = model, parameters, settings
        self.links, self.method = links, method
        self.shards, self.stepped, averaging = shards, parameters, links.intra_replica
        if shards:
            averaging = None if shards.mesh else shards.workers  # FSDP averages by itself
            self.stepped = (
                parameters
                if shards.mesh
                else Parameters([*parameters.whole.items()], range(len(parameters.whole)))
            )
        self.intra_replica = averaging and NodeAverage(averaging, self.stepped)
        self.steps = 0
        self.codec_time = Stopwatch(parameters.device)  # with the waiting in it
        # In a cluster each shard has an exchange of its own, and a site has one for all.
        counted = parameters.shapes if shards and shards.counterparts else parameters.whole.values()
        self._size = sum(each.numel() for each in counted)
        self._spared_values = 0  # summed over the steps in which fewer parameters were trained
        self._agreed = False
        self._earlier_seconds = {"busy": 0.0, "wait": 0.0}
        self._own_buffers: list[Tensor] | None = None  # while the model holds the global ones
        self._shows_shared = False
        self.has_idle_ranks = False  # whose schedules have stopped, under torch's `Join`

    @property
    def averages_gradients(self) -> bool:
        return self.intra_replica is not None

    @property
    def shows_other_weights(self) -> bool:
        return self._own_buffers is not None or self._shows_shared

    def step(self, update: OptimizerStep) -> None:
        """One training step, with its exchange. All ranks take the same number."""
        with self.stepping(update) as has_gradients:
            if has_gradients:
                update.apply()

    @abstractmethod
    def stepping(self, update: OptimizerStep) -> AbstractContextManager[bool]:
        """As `step`, around the optimizer's own step. Yields whether there is one to take."""

    def follow_evaluation_mode(self) -> None:  # noqa: B027
        """From now on, all ranks have one model between `model.eval()` and `model.train()`."""

    def drain(self) -> None:  # noqa: B027
        """Land every round that is in flight."""

    def decisions(self) -> list[Decision]:
        return []

    @abstractmethod
    def residual_norm(self) -> float: ...

    @abstractmethod
    def continue_run(self, mean: dict[str, Any], weights: list[Tensor], steps: int) -> None:
        """Before the first step, take over the mean state of another set of ranks.

        It has no `weights` where those were the same on all ranks, as the script saves them.
        """

    def take_over(self, earlier: "Synchronizer") -> None:
        """Go on with a run that trained fewer parameters."""
        self.steps = earlier.steps
        self._spared_values = self.steps * self._size - earlier._trained_values
        self.codec_time, self._earlier_seconds = earlier.codec_time, earlier._earlier_seconds

    def skip_to(self, step: int) -> None:
        """Count on from this step, which the run has reached without this replica."""
        self._spared_values += (step - self.steps) * self._size
        self.steps = step

    @contextmanager
    def global_weights(self, is_exact: bool = False, keeps_edits: bool = False) -> Iterator[None]:
        """Inside, the model is the same on every rank. All ranks enter.

        With `keeps_edits`, weights that the script puts in stay, and become rank 0's on all.
        """
        if self._own_buffers is not None:
            yield
            return
        self._meet("global_weights() was entered")
        self._own_buffers = own = [b.detach().clone() for b in saved_buffers(self._model).values()]
        try:
            with self._showing_global_weights(is_exact, keeps_edits):
                self._share_model()
                yield
        finally:
            self._own_buffers = None
            self._load_buffers(own)
            reshard(self._model)
        self.spread()

    def spread(self) -> None:
        """Where workers own whole tensors, each gets the others'. All of a replica's call it."""
        if self.shards and not self.shards.mesh:
            self.shards.spread(self.stepped)

    def copy_rank_0(self, tensors: Collection[Tensor]) -> None:
        """Of a sharded tensor, each rank gets its shard as the first replica has it."""
        shards, whole = self.shards, [tensor for tensor in tensors if not is_sharded(tensor)]
        is_one_replica = shards and not shards.counterparts
        broadcast_tensors(self.links.world, map(local_part, whole if is_one_replica else tensors))
        if shards and shards.counterparts:
            broadcast_tensors(shards.workers, whole)

    @property
    def is_first_worker(self) -> bool:
        return not (self.links.membership.rank or (self.shards and self.shards.workers.rank))

    def gather_from_all(self, value: Any) -> list[Any]:
        """Each rank's, whichever shard it holds."""
        values = self.links.world.gather_json(value)
        if self.shards and self.shards.counterparts:
            return [each for row in self.shards.workers.gather_json(values) for each in row]
        return values

    def _share_model(self) -> None:
        share_buffers(self._model, self.links.world)
        if self.shards and self.shards.counterparts:
            share_buffers(self._model, self.shards.workers)
        self.spread()
        reshard(self._model)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Inside, the parameters are those of the last exchange. It sends nothing."""
        yield

    @contextmanager
    def overlap_backward(self) -> Iterator[None]:
        """Around a backward pass, beside which the workers of a replica then average."""
        if not self.intra_replica:
            yield
            return
        self.require_outside_global_weights("overlap_backward() was entered")
        self.require_agreement()
        with ExitStack() as stack:
            with self.exchanging():
                finish = stack.enter_context(self.intra_replica.beside_backward())
            yield
        with self.exchanging():
            finish()

    def finish(self) -> None:
        """Keep what `global_weights` shows. All ranks call it."""
        self._meet("finish() was called")  # first, as a rank that has more steps is an error
        self._keep_global_weights()
        self._share_model()

    def _meet(self, action: str) -> None:
        """Raises on all ranks unless all have stopped after the same step."""
        self.require_outside_global_weights(action)
        self.require_agreement()
        self._agreed = self.steps > 0  # until the first step, weights may still be loaded
        if self.intra_replica:
            self.intra_replica.announce_stop()
        self._announce_stop()

    def require_outside_global_weights(self, action: str) -> None:
        if self._own_buffers is not None:
            raise RuntimeError(f"{action} inside global_weights(); leave that block first")
        if self._shows_shared:
            raise RuntimeError(f"{action} inside shared_weights(); leave that block first")

    def require_agreement(self) -> None:
        """Scripts load weights and states after the set-up: so look again before the next step."""
        if not self._agreed:
            self._agree()
            self._agreed = True

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        full_precision = torch.autocast(self.parameters.device.type, enabled=False)
        with self.codec_time.running(), torch.no_grad(), full_precision:
            yield

    def describe(self, trained_by: str, is_site: bool = False) -> str:
        stats, ratio = self.stats(), self.settings.ratio or self.settings.budget_ratio
        size = sum(tensor.numel() for tensor in self.parameters.whole.values())
        model = type(getattr(self._model, "_orig_mod", self._model)).__name__
        return (
            f"compressing the {size:,} weights of {model} that {trained_by} trains, with "
            f"{self.settings.name} at a ratio of {ratio if ratio == AUTO else f'{ratio:g}'}, "
            + ("through a hub" if is_site else f"between {stats.replicas} replicas")
        )

    def stats(self) -> Stats:
        links, seconds = self.links, self._seconds()
        replicas = links.membership.replicas
        return Stats(
            steps=self.steps,
            bytes_sent=links.exchange.bytes_sent,
            dense_bytes=8 * (replicas - 1) * self._trained_values // replicas,
            other_bytes=links.setup_bytes + links.world.bytes_sent + links.control.bytes_sent,
            codec_seconds=max(seconds["busy"] - seconds["wait"], 0.0),
            wait_seconds=seconds["wait"],
            replicas=replicas,
        )

    def state_dict(self) -> dict[str, Any]:
        if self._shows_shared:
            self.require_outside_global_weights("a state cannot be saved")
        return {
            "format": FORMAT,
            "identity": self._identity(),
            "steps": self.steps,
            "spared_values": self._spared_values,
            "bytes": {
                key: getattr(self.links, name).group_bytes
                for key, name in saved_state.BYTE_COUNTS.items()
            },
            "seconds": self._seconds(),
        }

    def buffers_to_save(self) -> list[Tensor]:
        """This rank's own."""
        return [to_host(b) for b in self._own_buffers or saved_buffers(self._model).values()]

    def gather_states(self, own: Callable[[], State], everywhere: bool) -> State:
        """The portable state. All ranks call it."""
        if self._own_buffers is None:
            self._meet("portable_state_dict() was called")
        return portable_state.gather(own(), self.links.world, everywhere)

    def own_among(self, states: list[State], key: str | None) -> State | None:
        """A copy of this rank's, if ranks like ours saved them. Our part of each is under `key`.

        Where only one of those ranks saved its state, that serves all.
        """
        own = states[self.links.membership.rank % len(states)]
        saved = upgrade(_ours(own, key))["identity"]
        return (
            portable_state.on_the_host(own)
            if saved_state.has_same_ranks(saved, self._identity())
            else None
        )

    def mean_of_others(self, states: list[State], key: str | None) -> State:
        """For `continue_run`, of the states of another number of ranks or replicas."""
        if self.steps:
            raise SetupError("a state of other ranks can be loaded only before the first step")
        saved_state.require_same_run(upgrade(_ours(states[0], key))["identity"], self._identity())
        return mean_of_portable(states, lambda state: _ours(state, key))

    def read_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state in today's format, if it is of this run. Nothing is changed yet."""
        state = upgrade(state)
        saved_state.require_same_run(state["identity"], self._identity(), ignored=())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `read_state` returned."""
        self._agreed = False
        self.steps, self._spared_values = state["steps"], state["spared_values"]
        for key, name in saved_state.BYTE_COUNTS.items():
            getattr(self.links, name).group_bytes = state["bytes"][key]
        for name, seconds in self._seconds().items():
            self._earlier_seconds[name] += state["seconds"][name] - seconds
        if "buffers" in state:
            self._load_buffers(state["buffers"])

    @abstractmethod
    def _announce_stop(self) -> None:
        """Answer the next exchange as a rank that has stopped."""

    @abstractmethod
    def _keep_global_weights(self) -> None: ...

    @abstractmethod
    def _showing_global_weights(
        self, is_exact: bool, keeps_edits: bool
    ) -> AbstractContextManager[None]: ...

    def _agree(self) -> None:
        require_same(self.links.world, {"states": [f"step {self.steps}"]})

    def _load_buffers(self, values: Sequence[Tensor]) -> None:
        for buffer, own in zip(saved_buffers(self._model).values(), values, strict=True):
            buffer.data.copy_(own)

    def _average_gradients(self, update: OptimizerStep) -> bool:
        """Returns whether there is anything to apply."""
        if not self.averages_gradients:
            return True
        with self.exchanging():
            return update.average_gradients(self._average, isinstance(self.method, GradientMethod))

    def _average(
        self, gradients: Sequence[Tensor], used: Sequence[bool], scaled: bool
    ) -> Sequence[bool]:
        if self.intra_replica:
            used = self.intra_replica.average(gradients, used, scaled)
            if (weight := self.links.membership.weight) != 1:
                torch._foreach_mul_(list(gradients), weight)
        return used

    @property
    def _trained_values(self) -> int:
        """Summed over the steps."""
        return self.steps * self._size - self._spared_values

    def _seconds(self) -> dict[str, float]:
        return {
            "busy": self._earlier_seconds["busy"] + self.codec_time.seconds(),
            "wait": self._earlier_seconds["wait"] + self.links.wait_seconds(),
        }

    def _identity(self) -> dict[str, Any]:
        is_hook = self.method.setup.optimizer is None
        return saved_state.identify(is_hook, self.links.membership, self.settings, self.parameters)
