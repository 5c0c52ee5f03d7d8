"""What DDP allows a script to do."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp

SETTINGS = {
    "gsbp": (2, {"ratio": 70, "delay": 1}),
    "topk": (2, {"method": "topk"}),
    "nodes": (4, {"ratio": 70, "workers_per_replica": 2}),
}
each_setting = pytest.mark.parametrize(("workers", "settings"), SETTINGS.values(), ids=SETTINGS)


def staged(settings):
    """The first layer is frozen, and the second is not in the optimizer."""
    model = mlp()
    model[0].requires_grad_(False)
    trained = [*model[0].parameters(), *model[4].parameters()]
    inner = torch.optim.SGD(trained, 0.05, 0.9, fused=True)
    return Script("optimizer", model, inner=inner, **settings | {"ratio": 4})


def train_in_stages(rank, settings):
    script, start, moved = staged(settings), mlp(), []
    model = script.model
    for stage in range(3):
        model[0].requires_grad_(stage > 0)
        if stage == 2:
            script.optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.02})
        script.train(
            rank, 15, first=15 * stage, loss=lambda *a: (model.zero_grad(), loss_of(*a))[1]
        )
        with script.optimizer.global_weights():
            moved.append([not torch.equal(model[i].weight, start[i].weight) for i in (0, 2, 4)])
    stats, resumed = script.optimizer.stats(), staged(settings)
    resumed.inner.add_param_group({"params": resumed.model[2].parameters()})
    resumed.load(copy.deepcopy(script.state())).model.requires_grad_()
    assert resumed.optimizer.stats().dense_bytes == stats.dense_bytes
    ends = [each.train(rank, 40, first=45).weights() for each in (script, resumed)]
    return moved, stats, ends, script.test_loss()


@each_setting
def test_parameters_may_be_unfrozen_and_added_in_mid_run(workers, settings):
    ranks = run_ranks(workers, train_in_stages, settings)
    moved, stats, _, loss = ranks[0]
    assert moved == [[False, False, True], [True, False, True], [True, True, True]]
    assert (stats.steps, stats.dense_bytes) == (45, 15 * 4 * (3 * 388 + 2 * 3168 + 9312))
    assert stats.compression_ratio >= 4
    assert all_equal([weights for found in ranks for weights in found[2]])
    assert loss < 0.4


def run_out_under_join(rank, settings):
    script = Script("optimizer", **settings)
    schedule = torch.optim.lr_scheduler.ExponentialLR(script.optimizer, 0.99)
    for epoch in range(2):
        with Join([script.optimizer]):
            for step in range(30 + 3 * ((rank + epoch) % 3)):
                script.optimizer.zero_grad()
                with script.optimizer.overlap_backward():
                    loss_of(script.model, rank, 50 * epoch + step).backward()
                script.optimizer.step()
                if epoch:
                    schedule.step()
    own, steps = flat(script.model), script.optimizer.stats().steps
    return own, script.weights(), steps, script.test_loss()


@each_setting
def test_uneven_shards_under_join(workers, settings):
    own, weights, steps, losses = zip(
        *run_ranks(workers, run_out_under_join, settings), strict=True
    )
    assert all_equal(weights)
    assert set(steps) == {69 if workers == 2 else 72}
    assert losses[0] < 0.4
    assert all_equal(own[:2]) == (settings != SETTINGS["gsbp"][1]), "they share their gradients"


class Sharpness(torch.optim.Optimizer):
    """As SAM is usually written: it never calls a `step` of its own."""

    def __init__(self, parameters, radius):
        super().__init__(parameters, {})
        self.base, self.radius = torch.optim.SGD(self.param_groups, 0.05, 0.9), radius

    def first_step(self):
        self.kept = {p: p.data.clone() for p in self.param_groups[0]["params"]}
        for parameter in self.kept:
            parameter.data += self.radius * parameter.grad / parameter.grad.norm()

    def second_step(self):
        for parameter, values in self.kept.items():
            parameter.data = values
        self.base.step()


def step_in_two_passes(rank, method):
    model = mlp()
    script = Script("optimizer", model, method, inner=Sharpness(model.parameters(), radius=0))
    for step in range(20):
        for half in script.optimizer.first_step, script.optimizer.second_step:
            script.optimizer.zero_grad()
            loss_of(model, rank, step).backward()
            half()
    assert (script.optimizer.radius, script.optimizer.stats().steps) == (0, 20)
    return script.weights(), Script("optimizer", method=method).train(rank, 20).weights()


@pytest.mark.parametrize("method", ["gsbp", "topk"])
def test_a_wrapper_that_steps_in_a_method_of_its_own_exchanges_there(method):
    assert all_equal([w for pair in run_ranks(2, step_in_two_passes, method) for w in pair])


def keep_ddp(rank, when):
    model = mlp()
    kind = {"static_graph": True} if when == "passed" else {}
    ddp = None if when == "later" else DistributedDataParallel(model, **kind)
    script = Script("optimizer", ddp if when == "passed" else model)
    script.module = ddp or DistributedDataParallel(model)
    if when == "compiled":
        script.module = torch.compile(script.module, backend="aot_eager")
    with script.module.no_sync():
        loss_of(script.module, rank, 0).backward()
    return flat(script.train(rank, 5).model), flat(Script("optimizer").train(rank, 5).model)


@pytest.mark.parametrize("when", ["passed", "hidden", "later", "compiled"])
def test_a_ddp_wrapper_may_stay_and_averages_nothing(when):
    torch.testing.assert_close(*run_ranks(2, keep_ddp, when)[0])


def first_gradient_comes_late(rank):
    model = nn.ModuleList([mlp(), mlp(seed=1)])
    script = Script(
        "optimizer", model, inner=torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True)
    )

    def loss(model, rank, step):
        return sum(loss_of(part, rank, step) for part in model[: 1 + (step > 3 * rank)])

    script.train(rank, 50, loss=loss).optimizer.finish()
    return float(loss_of(model[1], 999, 999, 1000).detach())


def test_fused_sgd_takes_a_parameter_whose_first_gradient_comes_late():
    assert run_ranks(2, first_gradient_comes_late)[0] < 0.5


def many_tiny_tensors(rank):
    model = nn.ParameterList(torch.full((2,), 1.0 + index) for index in range(200))
    script = Script("optimizer", model, ratio="auto")
    script.train(rank, 40, loss=lambda model, *_: torch.cat(list(model)).square().mean())
    return script.optimizer.decisions()[0]["ratio"], script.weights().mean()


def test_auto_takes_the_best_ratio_that_a_model_of_tiny_tensors_allows():
    ratio, mean = run_ranks(2, many_tiny_tensors)[0]
    assert ratio == 7.7  # 1,600 dense bytes over the first round's 206
    assert mean < 100


def bytes_of_the_set_up(rank, differs):
    model = mlp(width=256)
    model[2].requires_grad_(False)
    model[0].weight.data += rank * differs
    optimizer = gsbp_ray.CompressedOptimizer(torch.optim.AdamW(model.parameters()), model)
    assert torch.equal(flat(model), flat(mlp(width=256)))
    return optimizer.stats().other_bytes


def test_only_the_tensors_that_differ_are_broadcast():
    alike, apart = (run_ranks(2, bytes_of_the_set_up, differs)[0] for differs in (False, True))
    assert alike < 2000
    assert apart - alike == 32 * 256 * 4 / 2
