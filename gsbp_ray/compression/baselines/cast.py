"""A plain all-reduce, in fp32 or cast to 16 bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from gsbp_ray.compression.method import GradientMethod, Setup
from gsbp_ray.compression.replica.parameters import narrowed
from gsbp_ray.transport.channel import ring_bytes


class Dense(GradientMethod):
    wire_dtype: torch.dtype | None = None  # None: as the gradient is

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = (self.wire_dtype or torch.float32).itemsize
        self.bytes_per_step = ring_bytes(width * setup.size, self.channel.world_size)

    def average(self, gradient: Tensor) -> Tensor:
        self.start_average(gradient)()
        return gradient

    def start_average(self, gradient: Tensor) -> Callable[[], None]:
        """Start to average in place, and return what finishes it. DDP computes in between."""
        dtype, replicas = self.wire_dtype or gradient.dtype, self.channel.world_size
        # Dividing first keeps the sum within the range of its terms. But three or more shares
        # that were rounded up can still pass fp16's largest value, so those are halved again.
        headroom = 2 if dtype == torch.float16 and replicas > 2 else 1
        sent = gradient.div_(replicas * headroom).to(dtype)
        wait = self.channel.start_all_reduce(sent)

        def finish() -> None:
            wait()
            mean = narrowed(sent.float() * headroom, gradient.dtype) if headroom > 1 else sent
            if mean is not gradient:
                gradient.copy_(mean)

        return finish


class Fp16(Dense):
    wire_dtype = torch.float16


class Bf16(Dense):
    wire_dtype = torch.bfloat16
