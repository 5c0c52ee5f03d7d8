"""DiLoCo (Douillard et al., 2023), and its streaming form (Douillard et al., 2025).

Replicas train alone for H steps. Their mean change is then the gradient of an outer step of SGD
with Nesterov momentum. In the streaming form, fragments of the model take turns at this, and an
exchange may land some steps after it began.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gsbp_ray.compression.baselines.periodic import AveragingMethod
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.rounds.round import Round
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import DilocoOptions


class Diloco(AveragingMethod):
    """A round has one fragment, so H is `fragments` times `every`."""

    def __init__(self, setup: Setup, options: DilocoOptions) -> None:
        if options.fragments > setup.size:
            raise SetupError(f"diloco cannot cut {setup.size} values into more fragments than that")
        longest = -(-setup.size // options.fragments)
        super().__init__(setup, longest, options.precision, options.overlap)
        if options.overlap >= self.every:
            raise SetupError(
                f"diloco sends a fragment every {self.every} steps at this ratio, so overlap must "
                f"be at most {self.every - 1}. Fewer fragments or a higher ratio allow more."
            )
        self.options = options
        self.state["velocity"] = setup.zeros()

    def write_payload(self, round_: Round, weights: Sequence[Tensor]) -> None:
        place, own = self._fragment(round_, weights)
        self.code.write(round_, self.state["shared_weights"][place] - torch.cat(own))

    def apply(self, round_: Round, weights: Sequence[Tensor]) -> None:
        options, (place, own) = self.options, self._fragment(round_, weights)
        shared = self.state["shared_weights"][place]
        change = self.checked(self.code.read(round_, len(shared)))
        momentum, rate = (options.outer_momentum, options.outer_lr) if self.uses_gain else (0, 1)
        velocity = self.state["velocity"][place].mul_(momentum).add_(change)
        shared.sub_(change.add_(velocity, alpha=momentum), alpha=rate)
        for local, target in zip(own, shared.split([len(view) for view in own]), strict=True):
            local.copy_(target.lerp(local, options.keep_local))

    def _fragment(self, round_: Round, weights: Sequence[Tensor]) -> tuple[slice, list[Tensor]]:
        """The place of the round's fragment in the flat model, and views of it."""
        count, size = self.options.fragments, self.setup.size
        index = (round_.step // self.every - 1) % count
        start, stop = index * size // count, (index + 1) * size // count
        offsets = accumulate(self.setup.sizes, initial=0)
        views = zip(weights, offsets, strict=False)
        return slice(start, stop), [w[max(start - at, 0) : max(stop - at, 0)] for w, at in views]
