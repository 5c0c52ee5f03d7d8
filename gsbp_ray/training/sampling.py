"""What `gsbp` has been drawing, by layer."""

import torch

from gsbp_ray.compression.gsbp.method import Gsbp
from gsbp_ray.records.run import Layer, Sampling

MOST_LAYERS = 40


def layer_names(parameter_names: list[str]) -> list[str]:
    """Each parameter's layer, as finely as `MOST_LAYERS` allows."""
    modules = [name.split(".")[:-1] or [name] for name in parameter_names]
    for depth in range(max(map(len, modules)), 0, -1):
        names = [".".join(parts[:depth]) for parts in modules]
        if len(set(names)) <= MOST_LAYERS:
            break
    return names


class SamplingWatch:
    """Counts the blocks that are drawn of each tensor, on the model's device."""

    def __init__(self, method: Gsbp, parameter_names: list[str]) -> None:
        self._method, blocks = method, method.shared_state.blocks
        self._edges = torch.tensor([0, *blocks.counts], device=blocks.device).cumsum(0)
        self._drawn_before = torch.zeros_like(self._edges)  # each tensor's first block
        method.shared_state.sampler.on_draw = self._count
        names = layer_names(parameter_names)
        distinct = list(dict.fromkeys(names))
        self._layer_of = torch.tensor([distinct.index(name) for name in names])
        self._blocks = self._by_layer(torch.tensor(blocks.counts))
        pairs = zip(distinct, self._blocks.tolist(), strict=True)
        self.layers = [Layer(name=name, blocks=blocks) for name, blocks in pairs]

    def read(self, steps: int) -> Sampling:
        """Of the `steps` since the last call."""
        rates = self._by_layer(self._drawn_before.diff()) / self._blocks / steps
        self._drawn_before.zero_()
        # A block in flight has a negative age, and has just been sent.
        waits = self._method.state["age"].clamp(min=0) * self._method.plan.every
        up_to = waits.bincount().cumsum(0).cpu()
        median, p90 = torch.searchsorted(up_to, up_to[-1] * torch.tensor([0.5, 0.9])).tolist()
        return Sampling(
            draw_rates=[round(rate, 4) for rate in rates.tolist()],
            median_wait=median,
            p90_wait=p90,
            longest_wait=len(up_to) - 1,
        )

    def _count(self, drawn: torch.Tensor) -> None:
        self._drawn_before += torch.searchsorted(drawn, self._edges)

    def _by_layer(self, counts: torch.Tensor) -> torch.Tensor:
        return self._layer_of.bincount(counts.cpu().double())
