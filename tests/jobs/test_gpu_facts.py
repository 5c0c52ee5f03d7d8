from dataclasses import replace

import pytest
import torch

from gsbp_ray.doctor.gpu_facts import GpuFacts
from gsbp_ray.training.precision import full_fp32

READY = GpuFacts(
    torch_cuda="12.8",
    driver_cuda=(12, 2),
    capabilities={"L4": (8, 9)},
    architectures=["sm_75", "sm_86", "sm_90a"],
    has_triton=True,
    compiler="/usr/bin/gcc",
    has_python_headers=True,
)


def test_an_older_driver_of_the_same_major_version_and_a_later_card_will_do():
    assert not list(READY.problems())
    assert "L4 (capability 8.9); torch for CUDA 12.8, a driver for CUDA 12.2" in READY.describe()
    later = replace(READY, capabilities={"B200": (10, 0)}, architectures=["compute_90"])
    assert not list(later.problems())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"torch_cuda": None}, "built without CUDA"),
        ({"driver_cuda": None}, "driver does not load"),
        ({"torch_cuda": "13.0"}, "built for CUDA 13.0, and the driver runs at most 12.2"),
        ({"capabilities": {}}, "finds no GPU"),
        ({"capabilities": {"P100": (6, 0)}}, "P100 has compute capability 6.0, and Triton needs"),
        ({"capabilities": {"V100": (7, 0)}}, "7.0, and this torch was built for sm_75"),
        ({"capabilities": {"B200": (10, 0)}}, "10.0, and this torch was built for sm_75"),
        ({"has_triton": False}, "Triton is not installed"),
        ({"compiler": None}, "needs a C compiler"),
        ({"has_python_headers": False}, "needs Python.h"),
    ],
)
def test_each_lack_is_named(change, said):
    [problem] = replace(READY, **change).problems()
    assert said in problem


def test_the_facts_of_this_machine(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    facts = GpuFacts.here()
    assert facts.compiler is None
    assert bool(facts.capabilities) == torch.cuda.is_available()


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_model_may_use_torchs_older_switches_in_an_evaluation(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with full_fp32():
            with torch.backends.cudnn.flags(enabled=False):
                assert not torch.backends.cuda.matmul.allow_tf32
            assert not torch.backends.cudnn.allow_tf32
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == (
            precision,
            True,
        )
    finally:
        torch.set_float32_matmul_precision("highest")
