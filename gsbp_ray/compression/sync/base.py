"""What both kinds of synchroniser have: the average inside a replica, totals and a saved state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gsbp_ray.compression.checks.agreement import require_same
from gsbp_ray.compression.method import Method
from gsbp_ray.compression.replica.buffers import saved_buffers, share_buffers
from gsbp_ray.compression.replica.equalizing import differing
from gsbp_ray.compression.replica.parameters import Parameters, to_host
from gsbp_ray.compression.replica.sharding import reshard
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.state import portable_state, saved_state
from gsbp_ray.compression.state.portable_state import State
from gsbp_ray.compression.state.resizing import mean_of_portable
from gsbp_ray.compression.state.upgrades import FORMAT, upgrade
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.node_average import NodeAverage
from gsbp_ray.errors import RankMismatchError, SetupError
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.transport.links import Links
from gsbp_ray.transport.stopwatch import Stopwatch

# Takes flat fp32 gradients, which of them this rank used, and whether a loss scale is in use.
# It averages them in place, and says which any rank used: none, after an overflow.
Average = Callable[[Sequence[Tensor], Sequence[bool], bool], Sequence[bool]]


def _ours(state: State, key: str | None) -> State:
    if key and key not in state:
        raise SetupError("this state is from a DDP hook, and not from a CompressedOptimizer")
    if not key and "gsbp" in state:
        raise SetupError("this state is from a CompressedOptimizer, and not from a DDP hook")
    return state[key] if key else state


class Update(Protocol):
    """An adapter's part in one step."""

    def average_gradients(self, average: Average) -> bool:
        """Pass the gradients through `average`. Returns whether there is anything to apply."""

    def adjust_gradients(self, adjust: Callable[[], None]) -> None:
        """Call `adjust` once the parameters have their gradients, free of any loss scale."""

    def apply(self) -> None:
        """Let the optimizer step."""


class Synchronizer(ABC):
    method: Method
    is_site = False
    site = 0  # the number that a hub has given this replica

    def __init__(
        self, model: nn.Module, parameters: Parameters, settings: Settings, links: Links
    ) -> None:
        self._model, self.parameters, self.settings, self.links = model, parameters, settings, links
        self.intra_replica = links.intra_replica and NodeAverage(links.intra_replica, parameters)
        self.steps = 0
        self._spared_values = 0  # summed over the steps in which fewer parameters were trained
        self._agreed = False
        self._busy = Stopwatch(parameters.device)
        self._earlier_seconds = {"busy": 0.0, "wait": 0.0}
        # This rank's own weights and buffers, while the model holds the global ones.
        self._set_aside: dict[str, Any] | None = None
        self._shows_shared = False

    @property
    def averages_gradients(self) -> bool:
        return self.intra_replica is not None

    @property
    def finished(self) -> bool:
        """Whether a hub has ended the run."""
        return False

    def join(self) -> None:  # noqa: B027
        """Once the ranks have equal weights. All call it."""

    def leave(self) -> None:  # noqa: B027
        """Let a hub's run go on without this replica."""

    def step(self, update: Update) -> None:
        """One training step, with its exchange. All ranks take the same number."""
        with self.stepping(update) as has_gradients:
            if has_gradients:
                update.apply()

    @contextmanager
    def stepping(self, update: Update) -> Iterator[bool]:
        """As `step`, around the optimizer's own step. Yields whether there is one to take."""
        has_gradients = True
        if self.averages_gradients:
            with self.exchanging():
                has_gradients = update.average_gradients(self._average)
        with self.method.around_optimizer_step():
            yield has_gradients
        self.steps += 1

    def drain(self) -> None:  # noqa: B027
        """Land every round that is in flight."""

    def decisions(self) -> list[Decision]:
        return []

    @abstractmethod
    def residual_norm(self) -> float: ...

    @abstractmethod
    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        """Before the first step, take over the mean state of another set of ranks.

        The model already holds the mean of their local weights.
        """

    def take_over(self, earlier: "Synchronizer") -> None:
        """Go on with a run that trained fewer parameters, and has finished."""
        self.steps, self._agreed = earlier.steps, False
        added = self.method.setup.size - earlier.method.setup.size
        self._spared_values = earlier._spared_values + self.steps * added
        self._busy, self._earlier_seconds = earlier._busy, earlier._earlier_seconds

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        """Inside, the model is the same on every rank. All ranks enter."""
        if self._set_aside is not None:
            yield
            return
        self._meet("global_weights() was entered")
        self._set_aside = local = self.local_state()
        try:
            with self._showing_global_weights(local):
                share_buffers(self._model, self.links.world)
                reshard(self._model)
                yield
        finally:
            self._set_aside = None
            self._load_buffers(local)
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
        share_buffers(self._model, self.links.world)
        reshard(self._model)

    def _meet(self, action: str) -> None:
        """Raises on all ranks unless all have stopped after the same step."""
        self.require_outside_global_weights(action)
        self.require_agreement()
        self._agreed = self.steps > 0  # until the first step, weights may still be loaded
        if self.intra_replica:
            self.intra_replica.announce_stop()
        self._announce_stop()

    def require_outside_global_weights(self, action: str) -> None:
        if self._set_aside is not None:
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
        with self._busy.running(), torch.no_grad(), full_precision:
            yield

    def stats(self) -> Stats:
        links, seconds = self.links, self._seconds()
        replicas = links.membership.replicas
        values = self.steps * self.method.setup.size - self._spared_values
        return Stats(
            steps=self.steps,
            bytes_sent=links.exchange.bytes_sent,
            dense_bytes=8 * (replicas - 1) * values // replicas,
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
            "exchanges": self.method.steps,
            "method": {name: to_host(tensor) for name, tensor in self.method.state.items()},
            "bytes": {
                key: getattr(self.links, name).group_bytes
                for key, name in saved_state.BYTE_COUNTS.items()
            },
            "seconds": self._seconds(),
        }

    def local_state(self) -> dict[str, Any]:
        """What differs between the ranks' models."""
        buffers = saved_buffers(self._model).values()
        return self._set_aside or {"weights": [], "buffers": [to_host(b) for b in buffers]}

    def load_local_state(self, state: dict[str, Any]) -> None:
        """It has no weights where those are the same on all ranks, as the script saves them."""
        if state["weights"]:
            self.parameters.assign(state["weights"])
        self._load_buffers(state)

    def gather_states(self, own: Callable[[], State], everywhere: bool) -> State:
        """The portable state. All ranks call it."""
        if self._set_aside is None:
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
        self.steps, self.method.steps = state["steps"], state["exchanges"]
        self._spared_values = state["spared_values"]
        for name, tensor in self.method.state.items():
            if name in state["method"]:  # an earlier format may lack one, which then starts afresh
                tensor.copy_(state["method"][name])
        for key, name in saved_state.BYTE_COUNTS.items():
            getattr(self.links, name).group_bytes = state["bytes"][key]
        for name, seconds in self._seconds().items():
            self._earlier_seconds[name] += state["seconds"][name] - seconds
        if "buffers" in state:
            self._load_buffers(state)

    @abstractmethod
    def _announce_stop(self) -> None:
        """Answer the next exchange as a rank that has stopped."""

    @abstractmethod
    def _keep_global_weights(self) -> None: ...

    @abstractmethod
    def _showing_global_weights(self, local: dict[str, Any]) -> AbstractContextManager[None]: ...

    def _agree(self) -> None:
        require_same(self.links.world, {"states": [f"step {self.steps}"]})

    def _require_same_weights(self, weights: Sequence[Tensor]) -> None:
        """But for tables with a `max_norm`, which the first forward pass has edited already."""
        tables = (m for m in self._model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        renormed = {table.weight for table in tables if table.max_norm}
        named = zip(self.parameters.names, self.parameters.tensors, strict=True)
        for name, tensor in compress(named, differing(self.links.world, weights)):
            if tensor not in renormed:
                raise RankMismatchError(
                    f"the ranks have different weights in {name}. Load the same on all of them."
                )

    def _load_buffers(self, state: dict[str, Any]) -> None:
        buffers = saved_buffers(self._model).values()
        for buffer, values in zip(buffers, state["buffers"], strict=True):
            buffer.data.copy_(values)

    def _average(
        self, gradients: Sequence[Tensor], used: Sequence[bool], scaled: bool
    ) -> Sequence[bool]:
        if self.intra_replica:
            used = self.intra_replica.average(gradients, used, scaled)
            if (weight := self.links.membership.weight) != 1:
                torch._foreach_mul_(list(gradients), weight)
        return used

    def _seconds(self) -> dict[str, float]:
        return {
            "busy": self._earlier_seconds["busy"] + self._busy.seconds(),
            "wait": self._earlier_seconds["wait"] + self.links.wait_seconds(),
        }

    def _identity(self) -> dict[str, Any]:
        is_hook = self.method.setup.optimizer is None
        return saved_state.identify(is_hook, self.links.membership, self.settings, self.parameters)
