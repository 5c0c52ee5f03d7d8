"""`gsbp` over NCCL. Two replicas swap their records, and four each reduce a share."""

from functools import partial

import torch

from tests.gpu import scripts
from tests.gpu.checks import run_checks
from tests.gpu.host_waits import steps_without_waiting
from tests.gpu.scripts import ADAMW, USUAL_CHECKS

_SCALED, _NO_WAIT = scripts.skips_an_overflow_under_a_loss_scale, steps_without_waiting
ON_TWO = USUAL_CHECKS | {
    "different data": scripts.trains_on_different_data,
    "a loss scale": _SCALED,
    "a loss scale with fused AdamW": partial(_SCALED, make_optimizer=ADAMW),
    "no wait": _NO_WAIT,
    "no wait with a delay": partial(_NO_WAIT, delay=1),
    "no wait with bf16 weights": partial(_NO_WAIT, dtype=torch.bfloat16),
    "no wait with different data": partial(_NO_WAIT, loss=scripts.loss_on_own_classes),
    "no wait with a loss scale": partial(_NO_WAIT, is_scaled=True, make_optimizer=ADAMW),
}
ON_FOUR = {
    **{name: USUAL_CHECKS[name] for name in ("the usual rule", "a delay", "a validation")},
    "replicas of two workers": partial(scripts.trains, workers_per_replica=2, delay=1),
    "no wait": _NO_WAIT,
    "no wait in replicas of two workers": partial(_NO_WAIT, workers_per_replica=2),
}


def main(device_type):
    run_checks("nccl" if device_type == "cuda" else "gloo", device_type, {2: ON_TWO, 4: ON_FOUR})
