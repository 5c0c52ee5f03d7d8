"""`CompressedOptimizer`: data-parallel training with compression, instead of DDP."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from gsbp_ray.collective.torch_transport import TorchTransport
from gsbp_ray.collective.transport import DEFAULT_TIMEOUT_S, Transport
from gsbp_ray.compression.checks.undeclared import refuse_ddp
from gsbp_ray.compression.frontends.distributed_state import DistributedState
from gsbp_ray.compression.frontends.local_step import LocalStep
from gsbp_ray.compression.frontends.script_checks import (
    is_schedule_free,
    note_exchange,
    warn_of_unexchanged,
)
from gsbp_ray.compression.method import GradientMethod, WeightMethod
from gsbp_ray.compression.model.buffers import broadcast_tensors, saved_buffers
from gsbp_ray.compression.model.optimizer_chain import OptimizerChain, members_of
from gsbp_ray.compression.model.sharding import (
    as_sharded,
    counterparts,
    local_part,
    reshard,
    shard_mesh,
)
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.state import portable_state
from gsbp_ray.compression.state.resizing import fold_in_unsent
from gsbp_ray.compression.state.upgrades import upgrade
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.assembly import make_synchronizer
from gsbp_ray.compression.sync.base import Synchronizer
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.methods import METHODS

_CALL_THE_CLOSURE_FIRST = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW


class CompressedOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer so that each `step` also exchanges, compressed, with the other ranks.

    All ranks make it at the same point, and it gives them rank 0's weights.

    Args:
        optimizer: Any optimizer, with the settings that you would use for dense training; or a
            list of them, which then step together and share one budget of bytes.
        model: The model that it trains, on its device and not wrapped in DDP. `fully_shard` may
            have split it inside each node.
        method: A built-in method's name, a subclass of `GradientMethod`, or `module:Class`.
        ratio: How many times fewer bytes to send than dense training; 100 by default. With
            "auto", `gsbp` sends as many as the link carries without slowing the step.
        every: `gsbp` exchanges every so many steps, with as many steps' bytes. By default it is
            1, or chosen together with the ratio where that is "auto".
        delay: For how many steps `gsbp`'s exchange runs in the background, from 0 to 8. By
            default it is 0, or chosen like `every`.
        decisions: What `decisions()` returned in an earlier run with "auto", to replay that.
        group: The process group; by default, torch's default group.
        seed: Of the method's random draws. Your own generators are never touched.
        workers_per_replica: So many consecutive ranks average densely and act as one replica.
            By default those of a node do, where there are several nodes.
        timeout_s: How long a rank waits for its peers.
        **options: The method's own, which docs/methods.md lists.

    Example:
        optimizer = CompressedOptimizer(torch.optim.AdamW(model.parameters()), model, ratio="auto")
        ...
        with optimizer.global_weights():
            evaluate(model)
    """

    # GradScaler must call `step` on a rank that overflowed too, or the others would wait for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        model: nn.Module,
        method: str | type[GradientMethod] = "gsbp",
        ratio: float | Literal["auto"] | None = None,
        *,
        every: int | None = None,
        delay: int | None = None,
        decisions: Sequence[Mapping[str, Any]] | None = None,
        group: dist.ProcessGroup | Transport | None = None,
        seed: int = 0,
        workers_per_replica: int | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SetupError("CompressedOptimizer takes the optimizer first, and then the model")
        if isinstance(optimizer, Sequence):
            optimizer = optimizer[0] if len(optimizer) == 1 else OptimizerChain(optimizer)
        if any(isinstance(member, CompressedOptimizer) for member in members_of(optimizer)):
            raise SetupError("this optimizer is a CompressedOptimizer already")
        reshard(model)
        named = _name_parameters(optimizer, model)
        refuse_ddp(parameter for _, parameter in named)
        transport = group if isinstance(group, Transport) else TorchTransport(group, timeout_s)
        self._model, self._mesh = model, shard_mesh(model, [p for _, p in named])
        if self._mesh:
            transport = counterparts(self._mesh, transport, named[0][1].device)
            workers_per_replica = workers_per_replica or 1
        given: dict[str, Any] = {"every": every, "delay": delay, "decisions": decisions}
        if method in METHODS:
            settings = Settings(method, ratio, seed, workers_per_replica, options, **given)
        else:  # a user's own method may have options of these names
            options |= {name: value for name, value in given.items() if value is not None}
            settings = Settings(method, ratio, seed, workers_per_replica, options)
        self._synchronizer = make_synchronizer(model, named, settings, transport, optimizer)
        for member in members_of(optimizer):
            _require_fit(member, self._synchronizer)
        note_exchange(self._synchronizer)

        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._inner, self._checked_for_ddp, self._has_stepped = optimizer, False, False
        self._mirror(optimizer)
        optimizer.register_load_state_dict_post_hook(self._mirror)
        if is_schedule_free(optimizer):  # scripts and trainers call these where they find them
            vars(self).update({name: getattr(optimizer, name, None) for name in ("train", "eval")})

        tensors = {*model.parameters()}
        extra = [parameter for _, parameter in named if parameter not in tensors]
        everything = [*model.parameters(), *extra, *saved_buffers(model).values()]
        broadcast_tensors(self._synchronizer.links.world, map(local_part, everything))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step and exchange. All ranks call it the same number of times.

        Args:
            closure: As for any optimizer: it computes the loss and its gradients.
        """
        return self._step(closure)

    # Not on `step` itself: torch 2.6 loses `self` when it compiles a disabled method.
    @torch.compiler.disable
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        synchronizer = self._synchronizer
        synchronizer.require_outside_global_weights("step() was called")
        self._look_at_model()
        if not self._has_stepped and synchronizer.links.membership.workers > 1:
            warn_of_unexchanged(self._model)
        self._has_stepped = True
        synchronizer.require_agreement()
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        update = LocalStep(self._inner, synchronizer.parameters.tensors, closure, *scaling)
        # These call it once and first anyway. Inside, it would see a replica's learning rate.
        if synchronizer.averages_gradients or type(self._inner) in _CALL_THE_CLOSURE_FIRST:
            update.evaluate_closure()
        with synchronizer.watching_saves():
            synchronizer.step(update)
        return update.loss

    def overlap_backward(self) -> AbstractContextManager[None]:
        """Around a step's last backward pass: a node's workers then average beside it, as in DDP.

        Without it they average in `step()`. All ranks enter. On exit the gradients are the
        node's mean, so that is what you clip. It does nothing where each worker is a replica.

        Example:
            with optimizer.overlap_backward():
                loss.backward()
            optimizer.step()
        """
        self._look_at_model()
        return self._synchronizer.overlap_backward()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):
            raise SetupError(
                "parameters cannot be added after set-up: add the group to the inner optimizer, "
                "and make a new CompressedOptimizer"
            )
        super().add_param_group(param_group)

    def drain(self) -> None:
        """Wait for the exchanges that a delay has left in flight, and apply them.

        All ranks call it at the same step, such as after the last. In mid-run they land earlier
        than they would have, which changes the run slightly.
        """
        self._synchronizer.require_outside_global_weights("drain() was called")
        self._synchronizer.drain()

    def finish(self) -> None:
        """Leave the global weights in the model, on every rank. All ranks call it at the end.

        What a rank has not sent yet is dropped, so save a state that you may resume before it.
        """
        self._synchronizer.require_outside_global_weights("finish() was called")
        self._look_at_model()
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
    def global_weights(self) -> Iterator[None]:
        """Inside, the model is the same on every rank: evaluate and export it here.

        All ranks enter. On exit each gets its own weights and buffers back, and training goes on
        as if it had not.
        """
        self._look_at_model()
        with self._synchronizer.global_weights():
            yield

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Inside, the parameters are those that the ranks last agreed on: update an average here.

        It sends nothing, so it suits every step, and a rank may enter alone. Unlike
        `global_weights`, it leaves out an exchange in flight, and buffers stay each rank's own.
        """
        self._synchronizer.parameters.refresh_views()
        with self._synchronizer.shared_weights():
            yield

    def portable_state_dict(self, everywhere: bool = False) -> dict[str, Any]:
        """The states of all ranks, for rank 0 alone to save. All ranks call it.

        `load_state_dict` takes it on any number of ranks, and is exact on the same number.

        Args:
            everywhere: Give it to every rank. Otherwise all but rank 0 get an empty one.
        """
        if self._mesh:
            raise SetupError(
                "a sharded model's state may not fit one rank: use distributed_state()"
            )
        return self._synchronizer.gather_states(self.state_dict, everywhere)

    def distributed_state(self, saved_at: str | os.PathLike | None = None) -> DistributedState:
        """What to give `torch.distributed.checkpoint`'s `save` and `load` in the optimizer's place.

        Args:
            saved_at: For `load`: the checkpoint's folder. With it, the number of nodes may differ.
        """
        return DistributedState(self, saved_at)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state: each rank saves and loads its own."""
        own = self._synchronizer.state_dict() | self._synchronizer.local_state()
        return self._inner.state_dict() | {"gsbp": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore this rank's state, its own weights and buffers included. Load the model first.

        Args:
            state_dict: What `state_dict()` returned on this rank, or `portable_state_dict()` on
                rank 0, in this release or an earlier.
        """
        self._synchronizer.require_outside_global_weights("a state cannot be loaded")
        if portable_state.is_portable(state_dict):
            self._load_portable(portable_state.ranks_of(state_dict))
            return
        if "gsbp" not in state_dict:
            raise SetupError(
                "this state is not from a CompressedOptimizer: "
                "load it into the inner optimizer before wrapping that"
            )
        own = self._synchronizer.read_state(state_dict["gsbp"])
        self._load_inner(state_dict)
        self._synchronizer.load_state_dict(own)

    def _load_portable(self, states: list[dict[str, Any]]) -> None:
        synchronizer = self._synchronizer
        if own := synchronizer.own_among(states, "gsbp"):
            CompressedOptimizer.load_state_dict(self, own)
        else:
            mean = synchronizer.mean_of_others(states, "gsbp")
            earlier_steps = upgrade(mean["gsbp"]).get("rounds", {}).get("earlier_steps", 0)
            self._continue_run(mean, earlier_steps + mean["gsbp"]["steps"])

    def _load_inner(self, state: dict[str, Any]) -> None:
        inner = {key: value for key, value in state.items() if key != "gsbp"}
        self._inner.load_state_dict(as_sharded(inner, self._mesh) if self._mesh else inner)

    def _continue_run(self, mean: dict[str, Any], steps: int) -> None:
        """Before the first step, take over the mean state of a different set of ranks."""
        self._load_inner(mean)
        own = upgrade(mean["gsbp"])
        fold_in_unsent(own["weights"], own)
        self._look_at_model()
        self._synchronizer.load_local_state(own)
        self._synchronizer.continue_run(own, steps)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a CompressedOptimizer cannot be pickled or copied; save its state_dict()")

    def _mirror(self, inner: torch.optim.Optimizer) -> None:
        self.param_groups, self.state = inner.param_groups, inner.state

    def _look_at_model(self) -> None:
        """Scripts move tensors, and wrap the model, after making the optimizer."""
        self._synchronizer.parameters.refresh_views()
        if not self._checked_for_ddp:
            refuse_ddp(self._synchronizer.parameters.tensors)
            self._checked_for_ddp = True


def _require_fit(optimizer: torch.optim.Optimizer, synchronizer: Synchronizer) -> None:
    name, unfit = type(optimizer).__name__, (torch.optim.LBFGS, torch.optim.SparseAdam)
    if synchronizer.averages_gradients and isinstance(optimizer, unfit):
        raise SetupError(
            f"{name} cannot work on averaged dense gradients: "
            "use a method on weights, such as 'gsbp', with workers_per_replica=1"
        )
    if isinstance(synchronizer.method, WeightMethod) and is_schedule_free(optimizer):
        raise SetupError(
            f"{name} is schedule-free: it keeps weights of its own, which "
            f"{synchronizer.settings.name} cannot keep in step. Use an optimizer with a schedule, "
            "or a method that exchanges gradients, such as powersgd."
        )


def _name_parameters(
    optimizer: torch.optim.Optimizer, model: nn.Module
) -> list[tuple[str, nn.Parameter]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    # A tied parameter may be listed twice.
    parameters = dict.fromkeys(p for group in optimizer.param_groups for p in group["params"])
    if names.keys().isdisjoint(parameters):
        raise SetupError("none of the optimizer's parameters belongs to this model")
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
        raise SetupError("the model has lazy parameters: run one forward pass first")
    return [(names.get(p, f"the optimizer's parameter {i}"), p) for i, p in enumerate(parameters)]
