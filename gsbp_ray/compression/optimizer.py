"""`CompressedOptimizer`: data-parallel training with compression, instead of DDP."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from gsbp_ray.collective.transport import DEFAULT_TIMEOUT_S, Transport
from gsbp_ray.compression import saved_state
from gsbp_ray.compression.buffers import broadcast_tensors, saved_buffers
from gsbp_ray.compression.local_step import LocalStep
from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.compression.methods.gsbp import Gsbp
from gsbp_ray.compression.resizing import add_what_is_owed
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.synchronizers import make_synchronizer
from gsbp_ray.compression.undeclared import refuse_ddp
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.methods import METHODS


class CompressedOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer so that each `step` also exchanges, compressed, with the other ranks.

    All ranks make it at the same point, and it gives them rank 0's weights.

    Args:
        optimizer: Any optimizer, with the settings that you would use for dense training.
        model: The model that it trains, on its device and not wrapped in DDP.
        method: A built-in method's name, a subclass of `GradientMethod`, or `module:Class`.
        ratio: How many times fewer bytes to send than dense training; 100 by default. With
            "auto", `gsbp` sends as many as the link carries without slowing the step.
        delay: For how many steps `gsbp`'s exchange runs in the background, from 0 to 4. By
            default it is 0, or chosen together with the ratio where that is "auto".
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
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        method: str | type[GradientMethod] = "gsbp",
        ratio: float | Literal["auto"] | None = None,
        *,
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
        if isinstance(optimizer, CompressedOptimizer):
            raise SetupError("this optimizer is a CompressedOptimizer already")
        named = _name_parameters(optimizer, model)
        refuse_ddp(parameter for _, parameter in named)
        transport = group if isinstance(group, Transport) else Transport(group, timeout_s)
        if method in METHODS:
            settings = Settings(method, ratio, seed, workers_per_replica, options, delay, decisions)
        else:  # a user's own method may have options of these names
            given = {"delay": delay, "decisions": decisions}
            options |= {name: value for name, value in given.items() if value is not None}
            settings = Settings(method, ratio, seed, workers_per_replica, options)
        self._synchronizer = make_synchronizer(model, named, settings, transport, optimizer)
        unfit = (torch.optim.LBFGS, torch.optim.SparseAdam)
        if self._synchronizer.averages_gradients and isinstance(optimizer, unfit):
            raise SetupError(
                f"{type(optimizer).__name__} cannot work on averaged dense gradients: "
                "use method='gsbp' or 'local-sgd', with workers_per_replica=1"
            )

        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._inner, self._checked_for_ddp = optimizer, False
        self._mirror(optimizer)
        optimizer.register_load_state_dict_post_hook(self._mirror)

        tensors = {*model.parameters()}
        extra = [parameter for _, parameter in named if parameter not in tensors]
        everything = [*model.parameters(), *extra, *saved_buffers(model).values()]
        broadcast_tensors(self._synchronizer.links.world, everything)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step and exchange. All ranks call it the same number of times.

        Args:
            closure: As for any optimizer: it computes the loss and its gradients.
        """
        synchronizer = self._synchronizer
        synchronizer.require_outside_global_weights("step() was called")
        self._look_at_model()
        synchronizer.require_agreement()
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        update = LocalStep(self._inner, synchronizer.parameters.tensors, closure, *scaling)
        if synchronizer.averages_gradients:
            update.evaluate_closure()
        synchronizer.step(update)
        return update.loss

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

    def stats(self) -> Stats:
        """This replica's totals so far. It waits for no other rank."""
        return self._synchronizer.stats()

    def decisions(self) -> list[Decision]:
        """Each ratio and delay of `gsbp`, with the step that it began at, and the reason.

        The list is the same on all ranks. It is empty with other methods, and with one replica.
        """
        method = self._synchronizer.method
        return [d.copy() for d in method.schedule.decisions] if isinstance(method, Gsbp) else []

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

    def state_dict(self) -> dict[str, Any]:
        """This rank's state: each rank saves and loads its own."""
        own = self._synchronizer.state_dict() | self._synchronizer.local_state()
        return self._inner.state_dict() | {"gsbp": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore this rank's state, its own weights and buffers included. Load the model first.

        Args:
            state_dict: What `state_dict()` returned on this rank, in this release or an earlier.
        """
        self._synchronizer.require_outside_global_weights("a state cannot be loaded")
        if "gsbp" not in state_dict:
            raise SetupError(
                "this state is not from a CompressedOptimizer: "
                "load it into the inner optimizer before wrapping that"
            )
        own = self._synchronizer.read_state(state_dict["gsbp"])
        self._inner.load_state_dict({k: v for k, v in state_dict.items() if k != "gsbp"})
        self._synchronizer.load_state_dict(own)

    def _continue_run(self, mean: dict[str, Any], steps: int) -> None:
        """Before the first step, take over the mean state of a different set of ranks."""
        self._inner.load_state_dict({k: v for k, v in mean.items() if k != "gsbp"})
        own = saved_state.upgrade(mean["gsbp"], self._inner)
        add_what_is_owed(self._synchronizer.parameters.views, own)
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
