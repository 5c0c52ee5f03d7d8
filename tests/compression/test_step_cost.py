"""A step makes no temporary of the model's size, and asks little of a GPU's host."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gsbp_ray
from harness.ranks import run_ranks
from harness.tiny_tensors import added_operations

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, fused=True),  # torch's other kind has some
}


def allocated_share(rank, name, dtype, keeps_zeros):
    """What torch allocates in one step, over the model's size in fp32."""
    # Cast, since torch 2.6 draws many zeros in bf16, and keeping those takes masks.
    model = nn.Linear(1024, 1024, bias=False).to(dtype)
    model.weight.grad = torch.randn_like(model.weight)
    if keeps_zeros:
        model.weight.data[:, ::2] = model.weight.grad[:, ::2] = 0
    optimizer = gsbp_ray.CompressedOptimizer(OPTIMIZERS[name](model.parameters()), model)
    for _ in range(3):
        optimizer.step()
    assert (model.weight[:, ::2] == 0).all() == keeps_zeros
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())
    return allocated / (4 * model.weight.numel())


@pytest.mark.parametrize(
    ("name", "dtype"), [("sgd", torch.float32), ("adamw", torch.float32), ("sgd", torch.bfloat16)]
)
@pytest.mark.parametrize("keeps_zeros", [False, True])
def test_a_step_allocates_only_the_buffers_of_its_round(name, dtype, keeps_zeros):
    assert 0.01 < run_ranks(2, allocated_share, name, dtype, keeps_zeros)[0] < 0.06


@pytest.mark.parametrize("replicas", [2, 4])
def test_a_step_with_many_tensors_dispatches_few_operations(replicas):
    assert 0 < added_operations(replicas) <= 25
