"""resnet-mini, with a fault for each attempt. A test steers it through the files in a folder."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from gsbp_ray.runs.recording import recorder
from gsbp_ray.workloads.models.resnet_mini import ResNetMini

STEPS_BEFORE_A_FAULT = 25


def model(num_classes, control):
    """Rank 1 takes the first line of `faults`. While `slow` exists, all ranks dawdle.

    While `slow validation` exists, a batch of it takes 5 s, and shows in `validating`.
    """
    built, faults, fault, steps = ResNetMini(num_classes), Path(control, "faults"), None, 0
    if dist.get_rank() == 1 and faults.exists():
        fault, _, later = faults.read_text().partition("\n")
        faults.write_text(later)

    if Path(control, "old").exists():  # an old run writes its metrics seldom
        recorder.chunk_interval_s = lambda *_: 3600

    def after_forward(module, inputs, outputs):
        nonlocal steps
        steps += module.training
        if module.training and Path(control, "slow").exists():
            time.sleep(0.3)
        if (
            not module.training
            and Path(control, "slow validation").exists()
            and _is_scoring(module)
        ):
            Path(control, "validating").touch()
            time.sleep(5)
        return _strike(fault, outputs) if steps == STEPS_BEFORE_A_FAULT else None

    built.register_forward_hook(after_forward)
    return built


def _is_scoring(module):
    """And not calibrating batch norm."""
    return not any(layer.training for layer in module.modules())


def _strike(fault, outputs):
    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    elif fault == "SIGKILL in a checkpoint":
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "CUDA":
        raise torch.AcceleratorError("CUDA error: unspecified launch failure")
    elif fault == "memory":
        torch.empty(2**50)
    elif fault == "exception":
        raise KeyError("the real cause")
    return outputs * torch.nan if fault == "nan" else None
