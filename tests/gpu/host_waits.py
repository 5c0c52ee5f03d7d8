"""A check for `run_checks`: an ordinary step never makes the host wait for the GPU."""

from contextlib import contextmanager, nullcontext

import torch

from tests.gpu.scripts import usual_script
from tests.support.scripts import loss_of

ORDINARY_STEPS = range(40, 52)  # between two surveys of the gradients, whether or not data differ
_BUSY_CYCLES = 10**9  # about half a second


def steps_without_waiting(rank, device, loss=loss_of, is_scaled=False, **settings):
    """On the CPU, which has nothing to wait for, this only takes the steps."""
    script = usual_script(rank, device, **settings)
    scaler = torch.GradScaler(device.type, enabled=is_scaled)
    for step in range(ORDINARY_STEPS.stop):
        script.optimizer.zero_grad()
        scaler.scale(loss(script.model, rank, step)).backward()
        is_watched = device.type == "cuda" and step in ORDINARY_STEPS
        with (
            _gpu_kept_busy() if is_watched and step == ORDINARY_STEPS[-1] else nullcontext(),
            _synchronizing_refused(device) if is_watched else nullcontext(),
        ):
            scaler.step(script.optimizer)
        scaler.update()
    return script.weights()


@contextmanager
def _synchronizing_refused(device):
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert _is_refused(torch.zeros((), device=device).item), "the debug mode has no effect"
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _gpu_kept_busy():
    """The block must end before the GPU starts on it. The debug mode misses waits for events."""
    torch.cuda.synchronize()  # a step may wait for the headers of the step before
    torch.cuda._sleep(_BUSY_CYCLES)
    awake = torch.cuda.current_stream().record_event()
    yield
    assert not awake.query(), "the step has waited for the GPU"


def _is_refused(action):
    try:
        action()
    except RuntimeError as error:
        return "synchronizing" in str(error)
    return False
