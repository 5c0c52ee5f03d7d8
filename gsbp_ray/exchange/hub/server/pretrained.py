"""Weights that the hub has on its own disk, and which no site therefore needs to send."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.messages import RunDescription
from gsbp_ray.exchange.hub.state import sizes_of
from gsbp_ray.transport.tensor_files import LazyTensors, open_tensors


class Pretrained:
    """Known by their sizes and checksums, since a script may name them otherwise than the file."""

    def __init__(self, place: Path | None = None) -> None:
        self._readers: dict[tuple[int, int], Callable[[], Tensor]] = {}
        self.place = place
        if place is None:
            return
        if not (paths := sorted(place.glob("*.safetensors")) if place.is_dir() else [place]):
            raise SetupError(f"--weights: {place} holds no .safetensors file")
        for path in paths:
            try:
                self._add(open_tensors(path)[0])
            except (safetensors.SafetensorError, OSError) as error:
                raise SetupError(f"--weights: cannot read {path}: {error}") from error

    def among(self, run: RunDescription, checksums: Mapping[str, int]) -> LazyTensors[int]:
        """Those of a site's tensors that are here, by their places."""
        keys = zip(sizes_of(run), map(checksums.get, run.names), strict=True)
        known = self._readers
        return LazyTensors({i: known[key] for i, key in enumerate(keys) if key in known})

    def _add(self, tensors: Mapping[str, Tensor]) -> None:
        def read(name: str, dtype: torch.dtype) -> Tensor:
            return tensors[name].to(dtype).float().flatten()

        for name, tensor in tensors.items():
            # A script may load them in bf16, whatever the file has.
            is_weight = tensor.is_floating_point() and tensor.numel()
            for dtype in {tensor.dtype, torch.bfloat16} if is_weight else ():
                key = tensor.numel(), int(weight_checksums([read(name, dtype)]))
                self._readers[key] = partial(read, name, dtype)
