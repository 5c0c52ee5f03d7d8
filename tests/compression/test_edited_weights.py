"""What is evaluated and saved obeys what every rank's weights obey, and no edit is amplified."""

import copy
import pickle

import pytest
import torch
from torch import nn

from gsbp_ray.compression.replica import edits as edit_rules
from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp

PLANS = {
    "gsbp": (2, {"ratio": 100}),
    "three, late": (3, {"ratio": 100, "every": 3, "delay": 4}),
    "bf16": (2, {"ratio": 100, "dtype": torch.bfloat16}),
    "diloco": (2, {"method": "diloco", "ratio": 4, "outer_momentum": 0.5}),
    "topk": (2, {"method": "topk"}),
}
each_plan = pytest.mark.parametrize(("workers", "plan"), PLANS.values(), ids=PLANS)


def script_of(dtype=torch.float32, **plan):
    return Script("optimizer", mlp().to(dtype), **plan)


def prune_and_clamp(script, rank, steps, first=0):
    """Each rank prunes by its own weights, which differ."""
    for step in range(first, first + steps):
        model = script.train(rank, 1, step).model
        weights = model[2].weight.data.view(-1)
        weights[weights.abs().argsort()[:5000]] = 0
        model[0].weight.data.clamp_(-0.125, 0.125)
    return script


def obeyed(state):
    return int((state["2.weight"] == 0).sum()), float(state["0.weight"].abs().max())


def edit_in_every_step(rank, plan):
    script = prune_and_clamp(script_of(**plan), rank, 40)
    seen, early = [obeyed(script.model.state_dict())], script.optimizer.stats().other_bytes
    resumed = script_of(**plan).load(copy.deepcopy(script.state()))
    prune_and_clamp(script, rank, 40, first=40)
    assert script.optimizer.stats().other_bytes - early < 0.5 * flat(script.model).nbytes
    with script.optimizer.global_weights():
        seen.append(obeyed(script.model.state_dict()))
    prune_and_clamp(resumed, rank, 40, first=40).optimizer.finish()
    script.optimizer.finish()
    seen.append(obeyed(script.model.state_dict()))
    return seen, [flat(script.model), flat(resumed.model)], script.test_loss()


@each_plan
def test_a_mask_and_a_clamp_hold_wherever_the_model_is_seen(workers, plan):
    ranks = run_ranks(workers, edit_in_every_step, plan)
    assert all_equal([weights for _, ends, _ in ranks for weights in ends])
    for seen, _, loss in ranks:
        assert seen == [(5000, 0.125)] * 3
        assert loss < 0.4  # from 1.39


def edit_at_rest(rank, plan, edits):
    """With no gradient, the weights must end where the edits alone take them."""
    script = script_of(**plan)
    weight, start = script.model[2].weight, script.model[2].weight.detach().clone()
    for step in range(200):
        script.optimizer.step()
        if step in edits:
            weight.data[5, 7:9] += 1 / len(edits)
    script.optimizer.finish()
    start[5, 7:9] += 1
    return float((weight.detach() - start).abs().max()), script.method.uses_gain


@pytest.mark.parametrize("name", ["gsbp", "three, late", "diloco"])
def test_an_edit_of_two_values_counts_once(name):
    workers, plan = PLANS[name]
    assert run_ranks(workers, edit_at_rest, plan, [20])[0] == (pytest.approx(0, abs=1e-6), True)
    error, uses_gain = run_ranks(workers, edit_at_rest, plan, range(20, 100))[0]
    assert (error < 0.02, uses_gain) == (True, False)


def edit_seldom(rank):
    edit_rules.RARE_EDIT_STEPS = 30
    return edit_at_rest(rank, {"ratio": 100}, [20, 60, 100])


def test_rare_edits_leave_the_momentum_shared():
    assert run_ranks(2, edit_seldom)[0] == (pytest.approx(0, abs=1e-6), True)


def edit_around_a_restart(rank, restarts):
    script = script_of(ratio=100)
    for first in 0, 10:
        script.train(rank, 5, first).model[2].weight.data[5, 7:9] += 1
        script.train(rank, 5, first + 5)
        if restarts and not first:
            script = script_of(ratio=100).load(script.state())
    return script.method.uses_gain, script.train(rank, 5, 20).weights().tolist()


def test_a_resumed_run_remembers_the_last_edit():
    whole, resumed = (run_ranks(2, edit_around_a_restart, each)[0] for each in (False, True))
    assert not whole[0]
    assert resumed == whole


def swap_and_restore(rank, swaps):
    script = script_of(ratio=100).train(rank, 5)
    if swaps:
        kept = [parameter.detach().clone() for parameter in script.model.parameters()]
        for parameter, values in zip(script.model.parameters(), kept, strict=True):
            parameter.data.zero_()
            parameter.data.copy_(values)
        with script.optimizer.global_weights():
            script.model.load_state_dict(mlp(seed=5).state_dict())
    return script.train(rank, 5, first=5).weights()


def test_weights_that_are_put_back_are_no_edit():
    assert all_equal([run_ranks(2, swap_and_restore, swaps)[0] for swaps in (False, True)])


def fit_table(rank, method, **kind):
    torch.manual_seed(0)
    table, target = nn.Embedding(300, 50, **kind), torch.randn(300, 50) / 10
    script = Script("optimizer", table, method, 50, torch.optim.AdamW(table.parameters(), 0.03))

    def loss(model, rank, step):
        rows = torch.randint(100, (128,), generator=torch.manual_seed(2 * step + rank))
        return (model(rows) - target[rows]).square().mean()

    script.train(rank, 200, loss=loss)
    rows = [table.weight[3].clone(), table.state_dict()["weight"][3]]
    script.optimizer.finish()
    return (
        flat(table),
        torch.stack([*rows, table.weight[3]]).detach(),
        float(loss(table, 9, 0).detach()),
    )


def test_a_padding_row_stays_zero_beside_rows_that_train():
    for _, rows, loss in run_ranks(3, fit_table, "gsbp", padding_idx=3):
        assert not rows.any()
        assert loss < 0.005  # from 1


@pytest.mark.parametrize("method", ["gsbp", "dense"])
def test_a_table_with_a_largest_norm_trains_and_ends_alike(method):
    first, second = run_ranks(2, fit_table, method, max_norm=1.0)
    assert torch.equal(first[0], second[0])
    assert first[2] < 0.002  # from 0.03


def mask_gradients(rank, method):
    model = mlp()
    kept = torch.rand(96, 96, generator=torch.manual_seed(0)) < 0.3
    model[2].weight.data *= kept
    model[2].weight.register_hook(lambda gradient: gradient * kept)
    script = Script("optimizer", model, method, 100).train(rank, 200)
    script.optimizer.finish()
    assert torch.equal(model[2].weight != 0, kept)
    return script.test_loss()


def test_zeros_whose_gradients_are_masked_stay():
    ours, dense = (run_ranks(3, mask_gradients, method)[0] for method in ("gsbp", "dense"))
    assert ours < dense + 0.05


def use_the_state(rank):
    model = nn.Sequential(mlp(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    script = Script("optimizer", model, ratio=100)
    script.train(rank, 11, loss=lambda *a: (1 - 2 * rank) * loss_of(*a))  # they pull apart
    state, own = model.state_dict(), flat(model)
    assert state["1.weight"].data_ptr() == state["2.weight"].data_ptr()
    assert not torch.equal(state["0.2.weight"], model[0][2].weight)
    assert torch.equal(model[0].state_dict()["2.weight"], state["0.2.weight"])
    assert torch.equal(flat(model), own)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert twin.state_dict()["1.bias"].data_ptr() == twin[1].bias.data_ptr()
    model.state_dict()["0.2.weight"].data.zero_()
    script.optimizer.finish()
    assert model.state_dict()["1.bias"].data_ptr() == model[1].bias.data_ptr()
    return bool(model[0][2].weight.any()), loss_of(model, 0, 0).isfinite()


def test_a_models_state_stays_tied_and_a_change_to_it_reaches_the_model():
    assert run_ranks(2, use_the_state) == [(False, True)] * 2


def through_data(weight):
    weight.data[300, 7] = 5


def without_gradient(weight):
    with torch.no_grad():
        weight[300, 7] = 5


def through_a_detached_view(weight):
    weight.detach().view(-1)[300 * 512 + 7] = 5


def by_new_storage(weight):
    changed = weight.detach().clone()
    changed[300, 7] = 5
    weight.data = changed


def edit_one_of_many(rank, edit):
    script = Script("optimizer", mlp(width=512), ratio=100).train(rank, 6)
    edit(script.model[2].weight)
    script.optimizer.param_groups[0]["lr"] = 0
    with script.train(rank, 150, first=6).optimizer.global_weights():
        return float(script.model[2].weight.detach()[300, 7])


@pytest.mark.parametrize(
    "edit", [through_data, without_gradient, through_a_detached_view, by_new_storage]
)
def test_one_value_of_a_large_tensor_is_edited_although_a_step_reads_only_a_sample(edit):
    assert run_ranks(2, edit_one_of_many, edit) == [pytest.approx(5, abs=0.01)] * 2


class ReadsData(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) / self.weight.data.norm()


def compile_a_reader_of_data(rank):
    torch.manual_seed(0)
    model = nn.Sequential(ReadsData(32, 1024), nn.Linear(1024, 4))
    plain = Script("optimizer", copy.deepcopy(model)).train(rank, 5)
    script = Script("optimizer", model)
    script.module = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(script.train(rank, 5).weights(), plain.weights())


def test_a_model_that_reads_data_still_compiles_as_one_graph():
    run_ranks(2, compile_a_reader_of_data)
