"""One replica's weights beside the shared ones, and what a script sees of them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.compression.replica.edits import Edits
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.replica.parameters import Parameters, distance, to_host
from gsbp_ray.compression.replica.saved_weights import SavedWeights, Writers
from gsbp_ray.compression.replica.stand_ins import StandIns, copies_of

if TYPE_CHECKING:
    from gsbp_ray.compression.method import WeightMethod


class _SetAside(NamedTuple):
    values: list[Tensor]
    edited: list[bool]


class Replica:
    """The local weights, the script's edits of them, and the weights that the model shows.

    A site's thread reads them beside the steps, so all but the optimizer holds `lock` to write.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        method: "WeightMethod",
        lock: threading.Condition | None = None,
    ) -> None:
        self.parameters, self._method = parameters, method
        self.lock = lock or threading.Condition()
        self.local = LocalWeights(parameters.views, method.setup.widths)
        self.edits = Edits(parameters, self.lock)
        self._saved = SavedWeights(model, parameters, self._writers_of_estimate, self._expect_load)
        self._aside: _SetAside | None = None
        self._stand_ins: StandIns | None = None  # since the last step
        self.shows_shared = False  # in their place, until it takes its own back
        self.is_stepping = False
        self.holds_the_mean = True  # as before the first step, and after the end
        # From then on, the global weights are the shared ones, which NaN never reaches.
        self.has_diverged = False

    @property
    def indices(self) -> range:
        return range(len(self.parameters.tensors))

    @property
    def is_set_aside(self) -> bool:
        return self._aside is not None

    @property
    def may_show_other_weights(self) -> bool:
        return self.is_set_aside or self._stand_ins is not None

    @property
    def can_show_shared(self) -> bool:
        return not (self.holds_the_mean or self._aside or self.is_stepping or self.shows_shared)

    def begin_step(self) -> None:
        with self.lock:
            self._take_back_for_good()
            self.edits.note()
            self.is_stepping = self.edits.is_paused = True
            self.holds_the_mean = False

    def end_step(self) -> None:
        """The caller holds the lock, and has the edits `remember` once the rounds have landed."""
        self._follow_views()  # some optimizers replace .data
        self.is_stepping = self.edits.is_paused = False

    def edited(self) -> list[bool]:
        """Between two steps: which tensors the script has edited."""
        if self._aside:
            return self._aside.edited
        with self.lock:
            self.take_back()
            edited = self.edits.listed()
            self._follow_views()
        return edited

    def note_edits(self) -> None:
        """Before the weights are changed between two steps."""
        with self.lock:
            self._take_back_for_good()
            self.edits.load(self.edited())

    def values(self, index: int, is_edited: bool = False) -> Tensor:
        """A tensor's weights in fp32. Of an edited one, the finer digits are stale."""
        return self.local.views[index].float() if is_edited else self.local.values(index)

    def restart(self, weights: Mapping[int, Tensor]) -> None:
        """These tensors now have these values, here and on all other replicas."""
        self._method.restart(weights)
        self.adopt(weights)

    def adopt(self, weights: Mapping[int, Tensor]) -> None:
        """As `restart`, where the shared weights have these values already."""
        for index, values in weights.items():
            self.local.assign(index, values)
        self.local.restart(weights)
        self.edits.forget(list(weights))

    def return_to_shared(self, indices: Sequence[int]) -> None:
        """These tensors give up their residual, and any edit."""
        for index in indices:
            self.local.write(index, self._method.shared[index])
        self.edits.forget(indices)

    def assign(self, weights: Iterable[Tensor]) -> None:
        with self.lock:
            self._take_back_for_good()
            self._follow_views()
            for index, values in enumerate(weights):
                self.local.assign(index, values)

    @contextmanager
    def setting_aside(self, keeps_edits: bool = False) -> Iterator[None]:
        """Inside, anything may be written to the model. On exit it has its own weights again.

        With `keeps_edits`, only those tensors have, which still hold what `note_shown` saw.
        """
        with self._with_own_weights():
            with self.lock:
                edited = self._keep_own() if keeps_edits else self.edited()
                own = self._stand_ins.own if keeps_edits and self._stand_ins else None
                self._aside = _SetAside(own or copies_of(self.local.views), edited)
                self.edits.is_paused = True
            try:
                yield
            finally:
                with self.lock:
                    self._follow_views()
                    if not keeps_edits:
                        for view, values in zip(self.local.views, self._aside.values, strict=True):
                            view.copy_(values)
                    self._aside = None
                    self.edits.is_paused = self.is_stepping or bool(self._stand_ins)
                    self.edits.overlook_writes()
                    self.take_back()

    def note_shown(self) -> None:
        """The model's weights now stand in for its own."""
        if self._stand_ins:
            self._stand_ins.add(weight_checksums(self.local.views))

    def show_shared(self) -> None:
        """Until `take_back`. What the script then has changed stays, as an edit."""
        with self.lock:
            edited = self._keep_own()
            for index in self.indices:
                if not edited[index]:  # through `.data`, or autograd would count it as a write
                    self._write_estimate(0, index, self.local.views[index].data)
            self.note_shown()
            self.shows_shared = True

    def take_back(self) -> None:
        """Between two steps: put its own weights where the model has stand-ins for them."""
        self._saved.take_back()
        self.shows_shared = False
        if stand_ins := self._stand_ins:
            self._follow_views()
            replaced = stand_ins.take_back(self.local.views)
            self.edits.overrule(list(map(or_, replaced, stand_ins.edited)))

    def show_estimate(self, own_share: float, indices: Iterable[int] | None = None) -> None:
        """Inside `setting_aside`: show x, and that share of the way to its own weights."""
        edited = self.edited()
        for index in self.indices if indices is None else indices:
            if self.has_diverged or not edited[index]:
                self._write_estimate(own_share, index, self.local.views[index])

    def keep_estimate(self) -> None:
        """Go on from this replica's estimate of the mean."""
        for index, write in enumerate(self._writers_of_estimate()):
            if write:
                write(estimate := torch.empty_like(self._method.shared[index]))
                self.local.assign(index, estimate)
        self.edits.remember()

    def residual_norm(self) -> float:
        with self._with_own_weights():
            shared = enumerate(self._method.shared)
            return float(torch.stack([distance(x, self.values(i)) for i, x in shared]).norm())

    def state_dict(self) -> dict[str, Any]:
        with self._with_own_weights():
            edited, values = self.edited(), self._aside.values if self._aside else self.local.views
            own = {"weights": [to_host(tensor) for tensor in values], "edited": edited}
        return own | self.local.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.assign(state["weights"])
        self.local.load_state_dict(state)
        self.holds_the_mean = self.has_diverged = False
        self.edits.load(state["edited"])

    def take_over(self, earlier: "Replica") -> None:
        """For a site whose run has gained tensors. Those that it had stay as they are."""
        places = {tensor: index for index, tensor in enumerate(earlier.parameters.tensors)}
        kept = {i for i, tensor in enumerate(self.parameters.tensors) if places.get(tensor) == i}
        noted, state = earlier.edits.noted.tolist(), earlier.local.state_dict()
        remainders = {i: each for i, each in state["remainders"].items() if i in kept}
        zeros = kept.intersection(state["keeping_zeros"])
        self.local.load_state_dict({"remainders": remainders, "keeping_zeros": zeros})
        self.edits.load([index in kept and noted[index] for index in self.indices])
        self.holds_the_mean = earlier.holds_the_mean

    def _keep_own(self) -> list[bool]:
        """Before anything may stand in for them. Returns which tensors are edited."""
        edited, views = self.edited(), self.local.views
        if not self._stand_ins:
            self._stand_ins = StandIns(copies_of(views), edited, weight_checksums(views))
            self.edits.is_paused = True
        return edited

    def _expect_load(self) -> None:
        """The script is about to load weights, and may later load back a state that it has."""
        if self.holds_the_mean or self._aside or self.is_stepping:
            return
        with self.lock, self._with_own_weights():
            self._keep_own()
            assert self._stand_ins
            writers = zip(self._writers_of_estimate(), self.local.views, strict=True)
            sums = [weight_checksums([_written(write, view)]) for write, view in writers]
            self._stand_ins.add(torch.cat(sums))

    def _take_back_for_good(self) -> None:
        self.take_back()
        if self._stand_ins:
            self._stand_ins, self.edits.is_paused = None, False

    @contextmanager
    def _with_own_weights(self) -> Iterator[None]:
        """For a look at them, which must not end an evaluation on one rank alone."""
        if showed_shared := self.shows_shared:
            self.take_back()
        try:
            yield
        finally:
            if showed_shared:
                self.show_shared()

    def _follow_views(self) -> None:
        self.parameters.refresh_views()
        if self.parameters.views is not self.local.views:
            self.local.bind(self.parameters.views)

    def _writers_of_estimate(self) -> Writers:
        """Only this replica's own values are sure to obey an edit, so such a tensor keeps them."""
        if self.holds_the_mean or self._aside:
            return [None] * len(self.indices)
        if self.shows_shared:
            with self._with_own_weights():
                writers = zip(self._writers_of_estimate(), self.local.views, strict=True)
                return [write and partial(_copy, _written(write, view)) for write, view in writers]
        with self.lock:
            if self._stand_ins:
                self.take_back()
            edited = self.edits.listed()
            self._follow_views()
        write = partial(self._write_estimate, self._method.own_share())
        return [
            None if edited[i] and not self.has_diverged else partial(write, i) for i in self.indices
        ]

    def _write_estimate(self, own_share: float, index: int, target: Tensor) -> None:
        estimate = shared = self._method.shared[index]
        if not self.has_diverged and (own_share or self.local.keeps_zeros(index)):
            estimate = shared.lerp(self.values(index), own_share)
            self.local.copy_zeros(index, estimate)
        target.copy_(estimate)


def _written(write: Callable[[Tensor], None] | None, own: Tensor) -> Tensor:
    """What one of the `Writers` gives."""
    if write:
        write(own := torch.empty_like(own))
    return own


def _copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source)
