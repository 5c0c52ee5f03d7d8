"""The Triton kernels against their oracle. On the CPU they run in Triton's interpreter."""

import os
from functools import partial

from harness.attempts import attempt_all
from tests.support.kernel_checks import check_all, check_sampler


def main(device_type):
    is_rehearsal = device_type == "cpu"
    os.environ["TRITON_INTERPRET"] = str(int(is_rehearsal))  # read as the kernels are defined
    from gsbp_ray.compression.gsbp.kernels import cuda
    from gsbp_ray.compression.replica.checksums_cuda import sum_spans

    # Over 2**20 blocks, the draw's programs each have several spans, and contend for its sums.
    steps, blocks = (2, 3000) if is_rehearsal else (100, 2**21 + 1000)
    attempt_all(
        {
            "every kernel": partial(check_all, cuda, sum_spans, device_type, steps),
            "a large draw": partial(check_sampler, cuda, device_type, blocks, blocks // 20 * 2, 4),
        }
    )
