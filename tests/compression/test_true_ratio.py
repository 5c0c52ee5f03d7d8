"""Nothing else averages beside the optimizer or undoes its exchange, or that is an error."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce  # by its name, before anything of ours is made
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from gsbp_ray import SetupError
from harness.ranks import outcomes, run_ranks
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp


def set_the_flag(rank, wraps_late):
    model = mlp()
    wrapper = None if wraps_late else DistributedDataParallel(model)
    optimizer = gsbp_ray.CompressedOptimizer(torch.optim.AdamW(model.parameters()), model)
    for step in range(4):
        wrapper = wrapper or (DistributedDataParallel(model) if step == 2 else None)
        optimizer.zero_grad()
        for part in range(2):
            if wrapper:
                wrapper.require_backward_grad_sync = part == 1
            loss_of(wrapper or model, rank, 2 * step + part).backward()
        optimizer.step()
    assert type(wrapper) is DistributedDataParallel
    return model[0].weight.grad


@pytest.mark.parametrize("wraps_late", [False, True])
def test_a_kept_wrapper_never_averages(wraps_late):
    assert not all_equal(run_ranks(2, set_the_flag, wraps_late))


def average_by_hand(rank, dtype):
    script = Script("optimizer")
    for step in range(4):
        script.optimizer.zero_grad()
        loss_of(script.model, rank, step).backward()
        for weight in script.model.parameters():
            all_reduce(total := weight.grad.to(dtype))
            weight.grad = total.float() / dist.get_world_size()
        script.optimizer.step()


@pytest.mark.parametrize(("workers", "dtype"), [(2, torch.float32), (3, torch.bfloat16)])
def test_averaging_by_hand_is_refused_with_its_line(workers, dtype):
    for error in outcomes(workers, average_by_hand, dtype):
        assert isinstance(error, SetupError)
        assert "test_true_ratio.py, `all_reduce(total := weight.grad.to(dtype))`" in str(error)


def gather_features(rank):
    script = Script("optimizer")
    for step in range(10):
        dist.all_gather([torch.empty(25_000) for _ in range(2)], torch.zeros(25_000))
        script.train(rank, 1, step)
    return script.optimizer.stats()


def test_a_scripts_other_traffic_is_counted():
    stats = run_ranks(2, gather_features)[0]
    assert stats.other_bytes == pytest.approx(10 * 100_000, rel=0.02)
    assert stats.overall_ratio < 1 < 20 < stats.compression_ratio


def train_with_zero(rank, inside):
    model, together = mlp(), {"workers_per_replica": 2} if inside else {}
    group = dist.new_subgroups(2)[0] if inside else None
    inner = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group, lr=0.003)
    script = Script("optimizer", model, inner=inner, **together).train(rank, 60)
    return script.test_loss()


def test_an_optimizer_that_is_split_works_inside_a_replica_and_is_refused_across_them():
    assert run_ranks(4, train_with_zero, inside=True)[0] < 0.35
    for error in outcomes(2, train_with_zero, inside=False):
        assert isinstance(error, SetupError)
        assert "split it inside each node" in str(error)


class OnCopies(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            own = self.state[weight].setdefault("own", weight.float().clone())
            weight.copy_(own.sub_(0.05 * weight.grad))


class Projecting(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.data.clamp_(-0.05, 0.05)


def train_with(rank, kind, dtype=torch.float32, **settings):
    model = mlp().to(dtype)
    script = Script("optimizer", model, inner=kind(model.parameters()), **settings)
    return flat(script.train(rank, 20).model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_optimizer_with_weights_of_its_own_is_refused_unless_there_is_one_replica(dtype):
    for error in outcomes(2, train_with, OnCopies, dtype):
        assert isinstance(error, SetupError)
        assert "OnCopies keeps weights of its own" in str(error)
    assert all_equal(run_ranks(2, train_with, OnCopies, dtype, workers_per_replica=2))


def test_an_optimizer_that_bounds_the_weights_is_not_taken_for_one():
    assert run_ranks(2, train_with, Projecting)[0].abs().max() < 0.06


def set_attributes(rank):
    script = Script("optimizer")
    script.optimizer.noise, script.optimizer.gone = 0.5, 1
    del script.optimizer.gone
    torch.optim.lr_scheduler.StepLR(script.optimizer, 1)
    return script.train(rank, 2).inner.noise, hasattr(script.inner, "gone")


def test_an_attribute_that_is_set_reaches_the_inner_optimizer():
    assert run_ranks(2, set_attributes)[0] == (0.5, False)
