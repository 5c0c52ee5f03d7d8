"""What both kinds of synchroniser have: the average inside a replica, totals and a saved state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gsbp_ray.collective.links import Links
from gsbp_ray.collective.stopwatch import Stopwatch
from gsbp_ray.compression.checks.agreement import require_same
from gsbp_ray.compression.checks.save_watch import SaveWatch
from gsbp_ray.compression.method import Method
from gsbp_ray.compression.model.buffers import saved_buffers, shared_buffers
from gsbp_ray.compression.model.parameters import Parameters, to_host
from gsbp_ray.compression.model.sharding import reshard
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.state import portable_state, saved_state
from gsbp_ray.compression.state.portable_state import State
from gsbp_ray.compression.state.resizing import mean_of_portable
from gsbp_ray.compression.state.upgrades import FORMAT, upgrade
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.node_average import NodeAverage
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import Decision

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

    def apply(self) -> None:
        """Let the optimizer step."""


class Synchronizer(ABC):
    method: Method

    def __init__(
        self, model: nn.Module, parameters: Parameters, settings: Settings, links: Links
    ) -> None:
        self._model, self.parameters, self.settings, self.links = model, parameters, settings, links
        self.intra_replica = links.intra_replica and NodeAverage(links.intra_replica, parameters)
        self.steps = 0
        self._agreed = False
        self._busy = Stopwatch(parameters.device)
        self._earlier_seconds = {"busy": 0.0, "wait": 0.0}
        # This rank's own weights and buffers, while the model holds the global ones.
        self._set_aside: dict[str, Any] | None = None
        self._shows_shared = False
        self._saves = SaveWatch(links.transport)

    @property
    def averages_gradients(self) -> bool:
        return self.intra_replica is not None

    @abstractmethod
    def step(self, update: Update) -> None:
        """One training step, with its exchange. All ranks take the same number."""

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

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        """Inside, the model is the same on every rank. All ranks enter."""
        if self._set_aside is not None:
            yield
            return
        self._meet("global_weights() was entered")
        self._set_aside = local = self.local_state()
        try:
            with self._showing_global_weights(local), shared_buffers(self._model, self.links.world):
                reshard(self._model)
                yield
        finally:
            self._set_aside = None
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
        self._flush()
        with self.global_weights():
            self._set_aside = None
            shown = self.local_state()
        self.load_local_state(shown)

    def _meet(self, action: str) -> None:
        """Raises on all ranks unless all have stopped after the same step."""
        self.require_outside_global_weights(action)
        self.require_agreement()
        self._agreed = self.steps > 0  # until the first step, weights may still be loaded
        if self.intra_replica:
            self.intra_replica.announce_stop()
        self._announce_stop()
        self._saves.check()

    @property
    def most_in_flight(self) -> int:
        """The exchanges that a rank may start before it hears from the others."""
        return 1

    @contextmanager
    def watching_saves(self) -> Iterator[None]:
        """Around a step."""
        sent = self.links.exchange.group_bytes
        yield
        if self.averages_gradients or self.links.exchange.group_bytes != sent:
            self._saves.count_exchange(self.most_in_flight)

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
        return Stats(
            steps=self.steps,
            bytes_sent=links.exchange.bytes_sent,
            dense_bytes=self.steps * 8 * (replicas - 1) * self.method.setup.size // replicas,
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
            "identity": self._saves.watched(self._identity(), self.steps),
            "steps": self.steps,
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
        for buffer, values in zip(
            saved_buffers(self._model).values(), state["buffers"], strict=True
        ):
            buffer.data.copy_(values)

    def gather_states(self, own: Callable[[], State], everywhere: bool) -> State:
        """The portable state. All ranks call it."""
        if self._set_aside is None:
            self._meet("portable_state_dict() was called")
        return portable_state.gather(own(), self.links.world, everywhere)

    def own_among(self, states: list[State], key: str | None) -> State | None:
        """A copy of this rank's, if ranks like ours saved them. Our part of each is under `key`."""
        membership = self.links.membership
        if len(states) == membership.workers:
            own = states[membership.rank]
            if upgrade(_ours(own, key))["identity"]["place"] == self._identity()["place"]:
                return portable_state.on_the_host(own)
        return None

    def mean_of_others(self, states: list[State], key: str | None) -> State:
        """For `continue_run`, of the states of another number of ranks or replicas."""
        if self.steps:
            raise SetupError("a state of other ranks can be loaded only before the first step")
        saved_state.require_same_run(upgrade(_ours(states[0], key))["identity"], self._identity())
        return mean_of_portable(states, lambda state: _ours(state, key))

    def read_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state in today's format, if it is this rank's. Nothing is changed yet."""
        state = upgrade(state)
        saved_state.require_identity(state["identity"], self._identity())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `read_state` returned."""
        self._agreed = False
        self.steps, self.method.steps = state["steps"], state["exchanges"]
        for name, tensor in self.method.state.items():
            if name in state["method"]:  # an earlier format may lack one, which then starts afresh
                tensor.copy_(state["method"][name])
        for key, name in saved_state.BYTE_COUNTS.items():
            getattr(self.links, name).group_bytes = state["bytes"][key]
        for name, seconds in self._seconds().items():
            self._earlier_seconds[name] += state["seconds"][name] - seconds
        if "buffers" in state:
            buffers = saved_buffers(self._model).values()
            for buffer, values in zip(buffers, state["buffers"], strict=True):
                buffer.data.copy_(values)

    @abstractmethod
    def _announce_stop(self) -> None:
        """Answer the next exchange as a rank that has stopped."""

    def _flush(self) -> None:  # noqa: B027
        """Exchange what is due for the steps so far."""

    @contextmanager
    def _showing_global_weights(self, local: dict[str, Any]) -> Iterator[None]:
        yield

    def _agree(self) -> None:
        require_same(self.links.world, {"states": [f"step {self.steps}"]})

    def _update(self, update: Update) -> None:
        if self.averages_gradients:
            with self.exchanging():
                if not update.average_gradients(self._average):
                    return
        with self.method.around_optimizer_step():
            update.apply()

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
