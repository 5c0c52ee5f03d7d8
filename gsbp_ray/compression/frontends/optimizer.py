"""`CompressedOptimizer`: data-parallel training with compression, instead of DDP."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from gsbp_ray.compression.frontends import private_weights
from gsbp_ray.compression.frontends.assembly import hub_of, make_synchronizer, with_other_parameters
from gsbp_ray.compression.frontends.distributed_state import DistributedState
from gsbp_ray.compression.frontends.join import Joining
from gsbp_ray.compression.frontends.kept_ddp import stop_averaging_for, unwrap
from gsbp_ray.compression.frontends.late_gradients import allow_late_gradients
from gsbp_ray.compression.frontends.local_step import LocalStep
from gsbp_ray.compression.frontends.other_traffic import OtherTraffic
from gsbp_ray.compression.frontends.own_methods import with_exchange
from gsbp_ray.compression.frontends.script_checks import (
    UnexchangedWatch,
    note_exchange,
)
from gsbp_ray.compression.frontends.skipped_steps import SkippedSteps
from gsbp_ray.compression.method import GradientMethod, WeightMethod
from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.optimizer_chain import OptimizerChain, members_of
from gsbp_ray.compression.replica.parameters import is_to_be_exchanged
from gsbp_ray.compression.replica.rank_local import at_own_settings, is_rank_local, mark_ignored
from gsbp_ray.compression.replica.sharding import (
    as_sharded,
    reshard,
    shard_mesh,
)
from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.state import portable_state
from gsbp_ray.compression.state.resizing import with_unsent
from gsbp_ray.compression.state.upgrades import upgrade
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.base import Synchronizer
from gsbp_ray.compression.sync.weights import WeightSynchronizer
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.client.loaders import PLACE
from gsbp_ray.script import reporting
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.transport.base import DEFAULT_TIMEOUT_S, Transport
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.lone_transport import LoneTransport
from gsbp_ray.transport.torch_transport import TorchTransport

_CALL_THE_CLOSURE_FIRST = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
_THE_INNERS_OWN = "param_groups", "state", "defaults"
_FROM_A_SCALER = "grad_scale", "found_inf"


class CompressedOptimizer(torch.optim.Optimizer, Joinable):
    """Wraps an optimizer so that each `step` also exchanges, compressed, with the other ranks.

    All ranks make it at the same point, and it gives them rank 0's weights. The optimizer's own
    attributes and methods work on it too, and it can be given to torch's `Join`.

    Args:
        optimizer: Any optimizer, with the settings that you would use for dense training; or a
            list of them, which then step together and share one budget of bytes.
        model: The model that it trains, on its device. `fully_shard` may have split it inside
            each node, or as HSDP. A DDP wrapper may stay, and then stops averaging.
        method: A built-in method's name, a subclass of `GradientMethod`, or `module:Class`;
            "gsbp" by default. In a job, the spec gives the defaults of this and the next settings.
        ratio: How many times fewer bytes to send than dense training; 100 by default. With
            "auto", `gsbp` sends as many as the link carries without slowing the step.
        every: `gsbp` exchanges every so many steps, with as many steps' bytes. By default it is
            1, or chosen together with the ratio where that is "auto".
        delay: For how many steps `gsbp`'s exchange runs in the background, from 0 to 8. By
            default it is 0, or chosen like `every`.
        decisions: What `decisions()` returned in an earlier run with "auto", to replay that.
        group: The process group; by default, torch's default group.
        seed: Of the method's random draws; 0 by default. Your own generators are never touched.
        workers_per_replica: So many consecutive ranks average densely and act as one replica.
            By default those of a node do, where there are several nodes.
        share_state: Without FSDP, each worker of a replica keeps only its share of the exchange's
            state. All ranks must then enter `shared_weights()`, and load their states together.
        timeout_s: How long a rank waits for its peers. A hub is waited for at least an hour.
        join: A hub's join code; by default, that in the variable `GSBP_JOIN`, and "" for none. The
            ranks are then one site of its run, and a single one needs no process group.
        **options: The method's own, which docs/methods.md lists.

    Example:
        optimizer = CompressedOptimizer(torch.optim.AdamW(model.parameters()), model, ratio="auto")
        ...
        with optimizer.global_weights():
            evaluate(model)
    """

    # GradScaler must call `step` on a rank that overflowed too, or the others would wait for it.
    _step_supports_amp_scaling = True
    _follows_evaluation_mode = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        model: nn.Module,
        method: str | type[GradientMethod] | None = None,
        ratio: float | Literal["auto"] | None = None,
        *,
        every: int | None = None,
        delay: int | None = None,
        decisions: Sequence[Mapping[str, Any]] | None = None,
        group: dist.ProcessGroup | Transport | None = None,
        seed: int | None = None,
        workers_per_replica: int | None = None,
        share_state: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        join: str | HubAccess | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SetupError("CompressedOptimizer takes the optimizer first, and then the model")
        if isinstance(optimizer, Sequence):
            optimizer = optimizer[0] if len(optimizer) == 1 else OptimizerChain(optimizer)
        if any(isinstance(member, CompressedOptimizer) for member in members_of(optimizer)):
            raise SetupError("this optimizer is a CompressedOptimizer already")
        model = unwrap(model)
        reshard(model)
        mark_ignored(model)
        named = _name_parameters(optimizer, model)
        hub = HubAccess.of(join, timeout_s)
        transport = _transport_of(group, timeout_s, is_site=hub is not None)
        self._model, self._mesh = model, shard_mesh(model, [p for _, p in named])
        plan = {"ratio": ratio, "every": every, "delay": delay, "decisions": decisions}
        settings = ExchangeSettings.of_script(
            options, method=method, seed=seed, workers_per_replica=workers_per_replica, **plan
        )
        world, shards = Channel(transport, named[0][1].device), None
        if self._mesh:
            shards = Shards.of_fsdp(model, self._mesh, world, is_site=bool(hub))
        elif share_state:
            shards = Shards.of_state(world, settings.workers_per_replica, is_site=bool(hub))
        if shards and shards.counterparts:
            together = (self._mesh and workers_per_replica) or 1
            transport, settings = (
                shards.counterparts,
                replace(settings, workers_per_replica=together),
            )
        self._synchronizer = make_synchronizer(
            model, named, settings, transport, optimizer, hub, shards
        )
        for member in members_of(optimizer):
            _require_fit(member, self._synchronizer)
        note_exchange(self._synchronizer)

        super().__init__(optimizer.param_groups, optimizer.defaults)
        Joinable.__init__(self)
        for name in _THE_INNERS_OWN:
            delattr(self, name)
        self._inner, self._unexchanged = optimizer, UnexchangedWatch(model)
        self._group = dist.group.WORLD if group is None or isinstance(group, Transport) else group
        self._joining: Joining | None = None
        self._settings_outside_step: list[dict[str, Any]] | None = None
        stop_averaging_for(self)
        allow_late_gradients(optimizer)
        self._copy_rank_0()
        # As of the last look, so that a step need not go through all parameters.
        self._group_sizes: list[int] = []
        self._frozen: list[nn.Parameter] = []
        self._counts_from = 0
        self._rank_local: list[nn.Parameter] = []
        self._hub, links = hub_of(self._synchronizer), self._synchronizer.links
        self._traffic = OtherTraffic(links.world, links.remote_ranks())
        self._skips = SkippedSteps(self._synchronizer.stepped.tensors, self._take_idle_step)
        if self._follows_evaluation_mode:
            self._synchronizer.follow_evaluation_mode()
        if self._hub:
            self._hub.join()
            self._synchronizer.spread()
        what = self._synchronizer.describe(type(optimizer).__name__, bool(self._hub))
        reporting.add_exchange(self, self._synchronizer.settings, what)

    @property
    def site(self) -> int:
        """The number that a hub has given this site, for seeding its samples; otherwise 0."""
        return PLACE.site if self._hub else 0

    @property
    def run_steps(self) -> int:
        """The steps that a hub's run had taken when this site joined; otherwise 0.

        Start your loop and your schedule there. Once you have asked, the site counts on from it.
        """
        if not self._hub:
            return 0
        self._counts_from = self._hub.steps_at_joining
        return self._counts_from

    @property
    def finished(self) -> bool:
        """Whether a hub's run has ended. Its final weights are then in the model, and stay."""
        return bool(self._hub and self._hub.finished)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self._inner, name)
        if not inspect.ismethod(found):
            return found
        return with_exchange(found, self._synchronizer.parameters.all, self._around_own_step)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_inners(name):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_the_inners(name):
            delattr(self._inner, name)
        else:
            super().__delattr__(name)

    def _is_the_inners(self, name: str) -> bool:
        """Any public attribute, but those that a scheduler or a loss scale gives to its caller."""
        is_ours = name.startswith("_") or name in _FROM_A_SCALER or hasattr(type(self), name)
        return "_inner" in vars(self) and not is_ours

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step and exchange. All ranks call it the same number of times.

        Args:
            closure: As for any optimizer: it computes the loss and its gradients.
        """
        return self._step(closure)

    # Not on `step` itself: torch 2.6 loses `self` when it compiles a disabled method.
    @torch.compiler.disable
    def _step(self, closure: Callable[[], Any] | None, is_idle: bool = False) -> Any:
        with self._taking_step(closure) as update:
            # These call it once and first anyway. Inside, it would see a replica's learning rate.
            averages = self._synchronizer.averages_gradients
            if averages or type(self._inner) in _CALL_THE_CLOSURE_FIRST:
                update.evaluate_closure()
            with self._synchronizer.stepping(update) as has_gradients:
                if has_gradients and not is_idle:
                    with self._around_the_inners_step():
                        update.apply()
                else:
                    update.evaluate_closure()  # its caller still expects a loss
        return update.loss

    def _take_idle_step(self) -> None:
        """In place of one that this rank alone has skipped. Its gradients are left out."""
        synchronizer = self._synchronizer
        if self._counts_from > synchronizer.steps:
            synchronizer.skip_to(self._counts_from)
        if synchronizer.links.membership.workers == 1 or synchronizer.shows_other_weights:
            return
        gradients = [(tensor, tensor.grad) for tensor in _tensors_of(self._inner)]
        for tensor, _ in gradients:
            tensor.grad = None
        self._step(None, is_idle=not synchronizer.averages_gradients)
        for tensor, gradient in gradients:
            tensor.grad = gradient
        self._skips.settle()

    @contextmanager
    def _around_own_step(self) -> Iterator[None]:
        with (
            self._taking_step(None) as update,
            self._synchronizer.stepping(update),
            # No trial: SAM rightly brings back here what it put aside earlier in the same step.
            self._around_the_inners_step(is_whole_step=False),
        ):
            yield

    @contextmanager
    def _around_the_inners_step(self, is_whole_step: bool = True) -> Iterator[None]:
        synchronizer, inner = self._synchronizer, self._inner
        with ExitStack() as stack:
            if self._rank_local:
                ids = map(id, self.param_groups)
                settings = dict(zip(ids, self._settings_outside_step or (), strict=True))
                stack.enter_context(at_own_settings(inner, settings))
            is_due = is_whole_step and private_weights.is_trial_due(inner, synchronizer.steps)
            if is_due and isinstance(synchronizer, WeightSynchronizer) and self._has_peers:
                replica = synchronizer.exchange.replica
                stack.enter_context(private_weights.halving_some_weights(inner, replica))
            yield
        self._traffic.judge_step(synchronizer)

    @property
    def _has_peers(self) -> bool:
        return bool(self._hub) or self._synchronizer.links.membership.replicas > 1

    @contextmanager
    def _taking_step(self, closure: Callable[[], Any] | None) -> Iterator[LocalStep]:
        self._synchronizer.require_outside_global_weights("step() was called")
        self._skips.is_paused = True
        if self._joining:
            self._joining.announce_step(overlaps=False)
        if places := self._grown_places():
            self._train(places)
        synchronizer = self._synchronizer
        if self._counts_from > synchronizer.steps:
            synchronizer.skip_to(self._counts_from)
        if synchronizer.links.membership.workers > 1:
            self._unexchanged.look(synchronizer.steps)
        synchronizer.require_agreement()
        scale, found_inf = map(vars(self).get, _FROM_A_SCALER)
        update = LocalStep(self._inner, synchronizer.stepped.tensors, closure, scale, found_inf)
        if self._rank_local:
            update.unscale(self._rank_local)
        self._settings_outside_step = [group.copy() for group in self.param_groups]
        try:
            yield update
        finally:
            self._settings_outside_step = None
        reporting.note_step(self, synchronizer.steps)
        if self._joining:
            self._joining.end_step()
        self._skips.end_step(is_scaled=found_inf is not None)

    def _grown_places(self) -> list[int] | None:
        """Of all parameters to train, if the script has added or unfrozen any."""
        known, groups = self._synchronizer.parameters, self.param_groups
        sizes = [len(group["params"]) for group in groups]
        if sizes == self._group_sizes and not any(tensor.requires_grad for tensor in self._frozen):
            return None
        # Frozen ones stay, since scripts with several optimizers freeze and thaw in every step.
        earlier, tensors = {known.all[place] for place in known.trained}, _tensors_of(self._inner)
        places = [
            i for i, each in enumerate(tensors) if is_to_be_exchanged(each) or each in earlier
        ]
        self._rank_local = [each for each in tensors if is_rank_local(each) and each not in earlier]
        if len(places) > len(earlier):
            return places
        self._group_sizes = sizes
        self._frozen = [each for each in tensors if not (each in earlier or is_rank_local(each))]
        return None

    def _train(self, places: list[int]) -> None:
        """From now on, these of the optimizer's parameters."""
        reshard(self._model)
        named = _name_parameters(self._inner, self._model)
        self._synchronizer = with_other_parameters(self._synchronizer, self._model, named, places)
        note_exchange(self._synchronizer)
        self._skips.watch(self._synchronizer.stepped.tensors)

    def overlap_backward(self) -> AbstractContextManager[None]:
        """Around a step's last backward pass: a node's workers then average beside it, as in DDP.

        Without it they average in `step()`. All ranks enter. On exit the gradients are the
        node's mean, so that is what you clip. It does nothing where each worker is a replica.

        Example:
            with optimizer.overlap_backward():
                loss.backward()
            optimizer.step()
        """
        # New parameters must wait for `step()`, since the backward pass needs the weights intact.
        if not self._synchronizer.intra_replica or self._grown_places():
            return nullcontext()
        if self._joining:
            self._joining.announce_step(overlaps=True)
        return self._synchronizer.overlap_backward()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As for any optimizer. All ranks add their `param_group` before the same step."""
        if "_inner" in vars(self):
            self._inner.add_param_group(param_group)
        else:
            super().add_param_group(param_group)

    def join_hook(self, **_: Any) -> JoinHook:
        averages, self._synchronizer.has_idle_ranks = self._synchronizer.averages_gradients, True
        self._joining = Joining(
            self, averages, partial(self._step, None, not averages), self._unjoin
        )
        return self._joining

    def _unjoin(self) -> None:
        self._joining = None

    @property
    def join_device(self) -> torch.device:
        return self._synchronizer.parameters.device

    @property
    def join_process_group(self) -> Any:
        return self._group

    def drain(self) -> None:
        """Wait for the exchanges that a delay has left in flight, and apply them.

        All ranks call it at the same step, such as after the last. In mid-run they land earlier
        than they would have, which changes the run slightly.
        """
        self._synchronizer.require_outside_global_weights("drain() was called")
        self._synchronizer.drain()

    def finish(self) -> None:
        """Leave the global weights in the model, on every rank. All ranks call it at the end.

        They are the exact mean of the ranks' own, which takes one uncompressed exchange. At a hub,
        the leading site ends the run for all, and any other waits here until it has.
        """
        self._synchronizer.require_outside_global_weights("finish() was called")
        self._skips.reach_end()
        self._synchronizer.skip_to(max(self._counts_from, self._synchronizer.steps))
        with reporting.outside_steps():
            self._synchronizer.finish()

    def stats(self) -> Stats:
        """This replica's totals so far. It waits for no other rank."""
        return self._synchronizer.stats()

    def decisions(self) -> list[Decision]:
        """Each ratio, period and delay of `gsbp`, with its first step and the reason.

        The list is the same on all ranks. It is empty with other methods, and with one replica.
        """
        return self._synchronizer.decisions()

    def residual_norm(self) -> float:
        """The L2 norm of what this replica has not sent yet. It reads every weight."""
        return self._synchronizer.residual_norm()

    @contextmanager
    def global_weights(self, exact: bool = False) -> Iterator[None]:
        """Inside, the model is the same on every rank: evaluate and export it here.

        All ranks enter. The model holds their mean at two bits a value, or once that scores no
        better, the shared weights, which cost nothing. On exit each rank gets its own weights and
        buffers back, and training goes on as if it had not.

        Args:
            exact: Take the exact mean, as `finish` does, for one uncompressed exchange.
        """
        self._skips.reach_place()
        with reporting.outside_steps(), self._synchronizer.global_weights(exact):
            yield

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Inside, the parameters are those that the ranks last agreed on: update an average here.

        It sends nothing, so it suits every step, and a rank may enter alone. Unlike
        `global_weights`, it leaves out what is not sent yet, and buffers stay each rank's own. So
        do the tensors that the script has edited.
        """
        with self._synchronizer.shared_weights():
            yield

    def portable_state_dict(self, everywhere: bool = False) -> dict[str, Any]:
        """The states of all ranks, for rank 0 alone to save. All ranks call it.

        `load_state_dict` takes it on any number of ranks, and is exact on the same number.

        Args:
            everywhere: Give it to every rank. Otherwise all but rank 0 get an empty one.
        """
        if self._synchronizer.shards:
            raise SetupError(
                "a sharded model's state may not fit one rank: use distributed_state()"
            )
        with reporting.outside_steps():
            return self._synchronizer.gather_states(self.state_dict, everywhere)

    def distributed_state(self, saved_at: str | os.PathLike | None = None) -> DistributedState:
        """What to give `torch.distributed.checkpoint`'s `save` and `load` in the optimizer's place.

        Args:
            saved_at: For `load`: the checkpoint's folder. With it, the number of nodes may differ.
        """
        synchronizer = self._synchronizer
        return DistributedState(self, synchronizer.shards, synchronizer.links.membership, saved_at)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. A run resumes from that of any one rank, and exactly from all."""
        own = {"weights": [], "buffers": self._synchronizer.buffers_to_save()}
        own |= self._synchronizer.state_dict()
        return self._inner.state_dict() | {"gsbp": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore this rank's state, its own weights and buffers included. Load the model first.

        Args:
            state_dict: What `state_dict()` returned on any rank, or `portable_state_dict()` on
                rank 0, in this release or an earlier.
        """
        self._synchronizer.require_outside_global_weights("a state cannot be loaded")
        states = portable_state.ranks_of(state_dict)
        first = next(filter(None, states))  # a distributed checkpoint gives a rank only its own
        if "gsbp" not in first:
            raise SetupError(
                "this state is not from a CompressedOptimizer: "
                "load it into the inner optimizer before wrapping that"
            )
        self._train_as_saved(upgrade(first["gsbp"]))
        synchronizer = self._synchronizer
        if own := synchronizer.own_among(states, "gsbp"):
            ours = synchronizer.read_state(own["gsbp"])
            self._load_inner(own)
            synchronizer.load_state_dict(ours)
        else:
            mean = synchronizer.mean_of_others(states, "gsbp")
            ours = upgrade(mean["gsbp"])
            steps = ours.get("rounds", {}).get("earlier_steps", 0) + ours["exchanges"]
            is_alone = len(states) < ours["identity"]["place"]["workers"]
            self._continue_run(mean, steps, ours.get("own_share", 1) if is_alone else 1)

    def _train_as_saved(self, saved: dict[str, Any]) -> None:
        """The run may have unfrozen parameters that the script has not come to yet."""
        places = saved["identity"]["trained"]
        is_other = places and places != self._synchronizer.parameters.trained
        if is_other and places[-1] < len(_tensors_of(self._inner)):
            self._train(places)

    def _load_inner(self, state: dict[str, Any]) -> None:
        inner = {key: value for key, value in state.items() if key != "gsbp"}
        self._inner.load_state_dict(as_sharded(inner, self._mesh) if self._mesh else inner)

    def _continue_run(self, mean: dict[str, Any], steps: int, share: float = 1) -> None:
        """Before the first step, take over the mean state of a different set of ranks."""
        own = upgrade(mean["gsbp"])
        self._train_as_saved(own)
        self._load_inner(mean)
        self._synchronizer.continue_run(own, with_unsent(own, share), steps)

    def __del__(self, drop: Callable[[Any], None] = reporting.drop_exchange) -> None:
        drop(self)  # as an argument, since Python may have cleared this module already

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a CompressedOptimizer cannot be pickled or copied; save its state_dict()")

    def _copy_rank_0(self) -> None:
        parameters = dict.fromkeys([*self._model.parameters(), *_tensors_of(self._inner)])
        everything = filterfalse(is_rank_local, [*parameters, *saved_buffers(self._model).values()])
        self._synchronizer.copy_rank_0(list(everything))


def _transport_of(
    group: dist.ProcessGroup | Transport | None, timeout_s: float, is_site: bool
) -> Transport:
    if isinstance(group, Transport):
        return group
    if is_site and not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1":
        return LoneTransport()
    return TorchTransport(group, timeout_s)


def _require_fit(optimizer: torch.optim.Optimizer, synchronizer: Synchronizer) -> None:
    name, unfit = type(optimizer).__name__, (torch.optim.LBFGS, torch.optim.SparseAdam)
    if synchronizer.averages_gradients and isinstance(optimizer, unfit):
        raise SetupError(
            f"{name} cannot work on averaged dense gradients: "
            "use a method on weights, such as 'gsbp', with workers_per_replica=1"
        )
    keeps_weights = isinstance(synchronizer.method, WeightMethod)
    if keeps_weights and private_weights.is_schedule_free(optimizer):
        raise private_weights.refusal(optimizer, " is schedule-free, and")


def _tensors_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    """A tied parameter may be listed twice."""
    return list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))


def _name_parameters(
    optimizer: torch.optim.Optimizer, model: nn.Module
) -> list[tuple[str, nn.Parameter]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = _tensors_of(optimizer)
    if names.keys().isdisjoint(parameters):
        raise SetupError("none of the optimizer's parameters belongs to this model")
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
        raise SetupError("the model has lazy parameters: run one forward pass first")
    return [(names.get(p, f"the optimizer's parameter {i}"), p) for i, p in enumerate(parameters)]
