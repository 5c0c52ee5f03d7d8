"""One state for all ranks, the end of a run, and scripts that would go wrong without a word."""

import copy
import warnings

import pytest
import schedulefree
import torch

from gsbp_ray import RankMismatchError, SetupError
from gsbp_ray.compression.state.portable_state import from_bytes, to_bytes
from harness.ranks import outcomes, run_ranks
from tests.compression.test_gsbp import heading
from tests.compression.test_script_mistakes import assert_all
from tests.support.scripts import Script, all_equal, flat, mlp

CASES = {
    "gsbp": ("optimizer", {"ratio": 70, "delay": 1}),
    "joined": ("optimizer", {"ratio": 70, "workers_per_replica": 2}),
    "topk": ("optimizer", {"method": "topk"}),
    "local-sgd": ("optimizer", {"method": "local-sgd", "ratio": 4}),
    # At step 6, the second fragment is in flight.
    "diloco": (
        "optimizer",
        {"method": "diloco", "ratio": 5.9, "fragments": 2, "overlap": 1, "outer_momentum": 0.5},
    ),
    "sparseloco": ("optimizer", {"method": "sparseloco", "period": 4}),
    "hook": ("hook", {}),
}


def script_of(case, **changes):
    form, options = CASES[case]
    return Script(form, **options | changes)


def portable(script):
    with script.exchange.global_weights():
        state = {"model": copy.deepcopy(script.model.state_dict())}
    key = "hook" if script.form == "hook" else "optimizer"
    state |= {"optimizer": script.optimizer.state_dict()} if key == "hook" else {}
    return to_bytes(state | {key: script.exchange.portable_state_dict()})


def save_and_resume(rank):
    found = {}
    for case in CASES:
        script = script_of(case).train(rank, 6)
        shared = [portable(script)]
        torch.distributed.broadcast_object_list(shared)
        resumed = script_of(case).load(from_bytes(shared[0])).train(rank, 5, first=6)
        script.train(rank, 5, first=6)
        found[case] = (
            shared[0],
            [torch.cat([flat(s.model), s.weights()]) for s in (script, resumed)],
        )
    return found


@pytest.fixture(scope="module")
def four_ranks():
    return run_ranks(4, save_and_resume)


@pytest.mark.parametrize("case", CASES)
def test_rank_zeros_portable_state_resumes_every_rank_exactly(four_ranks, case):
    assert all(all_equal(found[case][1]) for found in four_ranks)


def test_what_ranks_hold_alike_is_stored_once(four_ranks):
    model_bytes = flat(mlp()).nbytes
    # The model, and each replica's weights and momentum; the shared weights and their momentum.
    assert len(four_ranks[0]["joined"][0]) < 1.2 * (1 + 2 * 2 + 2) * model_bytes


def resume_elsewhere(rank, saved):
    found = {}
    for case, content in saved.items():
        script = script_of(case, workers_per_replica=None).load(from_bytes(content))
        state = script.method.state
        first = flat(script.model), state["residual"].clone() if "residual" in state else None
        found[case] = *first, script.train(rank, 60, first=6).test_loss()
    return found


def test_other_ranks_take_over_the_mean_of_what_was_unsent(four_ranks):
    saved = {case: four_ranks[0][case][0] for case in CASES}
    for found in run_ranks(3, resume_elsewhere, saved):
        for case, (weights, residual, loss) in found.items():
            state = from_bytes(saved[case])
            ranks = [s.get("gsbp", s) for s in state.get("hook", state["optimizer"])["ranks"]]
            if residual is not None:
                expected = torch.stack([own["method"]["residual"] for own in ranks]).mean(0)
                torch.testing.assert_close(residual, expected)
            elif case in ("local-sgd", "diloco", "sparseloco"):
                ends = [torch.cat(own["weights"]) - own["method"].get("error", 0) for own in ranks]
                torch.testing.assert_close(weights, torch.stack(ends).mean(0))
            assert loss < 0.6, case


def with_adam():
    model = mlp()
    return Script("optimizer", model, ratio=100, inner=torch.optim.Adam(model.parameters(), 0.003))


def save_with_adam(rank):
    script = with_adam().train(rank, 12)
    return heading(script), portable(script)


def resume_with_adam(rank, saved):
    script = with_adam().load(from_bytes(saved))
    return flat(script.model), script.train(rank, 60, first=12).test_loss()


def test_few_replicas_start_where_many_were_heading_under_their_own_gains():
    headings, saved = zip(*run_ranks(5, save_with_adam), strict=True)
    for weights, loss in run_ranks(2, resume_with_adam, saved[0]):
        torch.testing.assert_close(weights, torch.stack(headings).mean(0).float())
        assert loss < 0.6


def load_what_cannot_work(rank):
    script = script_of("gsbp").train(rank, 2)
    own, everywhere = (
        script.optimizer.portable_state_dict(),
        script.optimizer.portable_state_dict(True),
    )
    if rank:
        with pytest.raises(SetupError, match="save that of rank 0"):
            script.optimizer.load_state_dict(own)
    with pytest.raises(SetupError, match="has format 2"):
        script.optimizer.load_state_dict(everywhere | {"gsbp_portable": 2})
    of_one = copy.deepcopy(everywhere | {"ranks": everywhere["ranks"][:1]})
    of_one["ranks"][0]["gsbp"]["identity"]["place"] |= {"workers": 1, "replicas": 1}
    with pytest.raises(SetupError, match="only before the first step"):
        script.optimizer.load_state_dict(of_one)
    with pytest.raises(SetupError, match="saved with ratio=70, and is being loaded with ratio=80"):
        script_of("gsbp", ratio=80).optimizer.load_state_dict(of_one)
    with pytest.raises(SetupError, match="from a CompressedOptimizer, and not from a DDP hook"):
        script_of("hook").exchange.load_state_dict(everywhere)
    return len(everywhere["ranks"])


def test_a_portable_state_that_cannot_work_is_refused():
    assert run_ranks(2, load_what_cannot_work) == [2, 2]


def finished(rank):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(32), mlp())
    script = Script("optimizer", model, ratio=70, delay=1).train(rank, 9)
    own = flat(model)
    with script.optimizer.shared_weights():
        shared = flat(model)
        with pytest.raises(RuntimeError, match=r"inside shared_weights\(\)"):
            script.optimizer.step()
    assert torch.equal(flat(model), own)
    with script.optimizer.global_weights(exact=True):
        shown = torch.cat([flat(model), model[0].running_mean])
    script.optimizer.finish()
    return own, shared, shown, torch.cat([flat(model), model[0].running_mean])


def test_finish_keeps_the_global_weights_and_the_shared_ones_need_no_peer():
    own, shared, shown, kept = zip(*run_ranks(2, finished), strict=True)
    assert (all_equal(own), all_equal(shared), all_equal(shown + kept)) == (False, True, True)


def finish_early(rank):
    Script("optimizer", delay=1).train(rank, 3 + 5 * rank).optimizer.finish()


def test_a_rank_that_finishes_early_is_an_error():
    assert_all(outcomes(2, finish_early), RankMismatchError, "rank 0 stopped after 3 steps")


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught]


def resume_from_rank_zero(rank, case):
    """As scripts do under DDP. The last run loads the model after the optimizer."""
    script = script_of(case).train(rank, 30)
    torch.distributed.broadcast_object_list(saved := [to_bytes(script.state())])
    resumed, reordered = (script_of(case).load(from_bytes(saved[0])) for _ in range(2))
    reordered.model.load_state_dict(from_bytes(saved[0])["model"])
    runs = [each.train(rank, 60, first=30) for each in (script, resumed, reordered)]
    return saved[0], [each.weights() for each in runs], [each.test_loss() for each in runs]


def resume_on_more_ranks(rank, case, saved):
    return script_of(case).load(from_bytes(saved)).train(rank, 60, first=30).test_loss()


@pytest.mark.parametrize("case", ["gsbp", "local-sgd", "topk", "hook"])
def test_the_state_of_rank_zero_alone_resumes_all_ranks(case):
    (saved, weights, (whole, *resumed)), other = run_ranks(2, resume_from_rank_zero, case)
    assert all(map(torch.equal, weights, other[1]))
    assert max(*resumed, *run_ranks(3, resume_on_more_ranks, case, saved)) < whole + 0.06


def resume_the_hook(rank):
    state = copy.deepcopy(Script("hook").train(rank, 3).state())
    fresh, whole, forgetful = Script("hook"), Script("hook").load(state), Script("hook")
    forgetful.optimizer.load_state_dict(state["optimizer"])
    return [warnings_of(lambda s=script: s.train(rank, 3)) for script in (fresh, whole, forgetful)]


def test_a_hook_that_starts_afresh_beside_a_resumed_optimizer_warns():
    fresh, whole, [warning] = run_ranks(2, resume_the_hook)[0]
    assert fresh == whole == []
    assert "the hook starts afresh" in warning


def two_optimizers(model):
    matrices, others = (
        [p for p in model.parameters() if (p.dim() == 2) == kind] for kind in (1, 0)
    )
    # Muon came with torch 2.9.
    return [
        getattr(torch.optim, "Muon", torch.optim.RMSprop)(matrices, lr=0.02),
        torch.optim.AdamW(others),
    ]


def with_two_optimizers(rank):
    def fresh(method="gsbp"):
        model = mlp()
        return Script("optimizer", model, method, inner=two_optimizers(model))

    whole = fresh()
    schedule = torch.optim.lr_scheduler.ExponentialLR(whole.inner[1], 0.5)
    warned = warnings_of(lambda: whole.train(rank, 40))
    schedule.step()
    resumed = fresh().load(copy.deepcopy(whole.state()))
    rates = [group["lr"] for group in resumed.optimizer.param_groups]
    weights = [script.train(rank, 40, first=40).weights() for script in (whole, resumed)]

    model = mlp()
    half = Script("optimizer", model, inner=two_optimizers(model)[0])
    warned += warnings_of(lambda: half.train(rank, 3))  # nothing trains the others so far
    two_optimizers(model)[1].step()
    warned += warnings_of(lambda: half.train(rank, 3))
    losses = whole.test_loss(), fresh("dense").train(rank, 80).test_loss()
    return weights, rates, losses, whole.optimizer.stats(), warned


def test_two_optimizers_share_a_budget_and_one_left_out_is_named():
    ranks = run_ranks(2, with_two_optimizers)
    weights, rates, (loss, dense_loss), stats, [warning] = ranks[0]
    assert all_equal([*weights, *ranks[1][0]])
    assert rates == [0.02, 0.0005]
    assert loss < 1.1 * dense_loss
    assert stats.dense_bytes == 80 * weights[0].nbytes >= 20 * stats.bytes_sent
    assert "in step between the ranks: 0.bias, 2.bias, 4.bias." in warning


def schedule_free(rank):
    def script_with(method):
        model = mlp()
        return Script(
            "optimizer", model, method, 1, schedulefree.AdamWScheduleFree(model.parameters())
        )

    with pytest.raises(SetupError, match="AdamWScheduleFree is schedule-free"):
        script_with("gsbp")
    script = script_with("dense")
    script.optimizer.train()
    script.train(rank, 5).optimizer.eval()
    return flat(script.model)


def test_a_schedule_free_optimizer_works_on_gradients_and_is_refused_on_weights():
    assert all_equal(run_ranks(2, schedule_free))
