"""Which errors of a worker are worth another attempt."""

import pickle

import pytest
import torch
import torch.distributed as dist
from ray.train import WorkerGroupError

from gsbp_ray import ExchangeError, NonFiniteError
from gsbp_ray.cluster.failures import WorkerError, diagnose

AcceleratorError = getattr(torch, "AcceleratorError", RuntimeError)  # as older torch raises it
LAUNCH_FAILURE = AcceleratorError("CUDA error: unspecified launch failure")


def diagnosed(*errors):
    raised = {
        rank: error if isinstance(error, ExchangeError) else WorkerError.of(error, rank)
        for rank, error in enumerate(errors)
    }
    return diagnose(WorkerGroupError("", pickle.loads(pickle.dumps(raised))))


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (LAUNCH_FAILURE, "worker_lost"),
        (
            dist.DistBackendError("remote process exited or there was a network error"),
            "worker_lost",
        ),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), "worker_lost"),
        (ExchangeError("rank 0 lost its peers"), "worker_lost"),
        (AcceleratorError("CUDA error: device-side assert triggered"), "job_error"),
        (AcceleratorError("CUDA error: out of memory"), "job_error"),
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "job_error"),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), "job_error"),
    ],
)
def test_a_device_that_fails_is_a_lost_worker(error, cause):
    assert diagnosed(error).cause == cause


def test_a_nan_beside_a_failing_device_is_only_its_echo():
    echoes = ExchangeError("lost"), NonFiniteError("NaN")
    assert diagnosed(*echoes) == ("job_error", "NaN")
    assert diagnosed(*echoes, LAUNCH_FAILURE).text.startswith(
        f"{AcceleratorError.__name__} on rank 2"
    )
