"""An exchange that runs beside the next steps."""

import copy
import random
import time

import pytest
import torch
import torch.distributed as dist

from gsbp_ray import ExchangeError, NonFiniteError, RankMismatchError
from harness.ranks import outcomes, run_ranks
from harness.service import wait_until
from tests.compression.test_script_loops import scaled_step
from tests.compression.test_script_mistakes import assert_all, run_out
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp

STEPS, SAVED_AT = 70, 21


def delayed(delay, **settings):
    return Script("optimizer", ratio=100, delay=delay, **settings)


def ending(script):
    return torch.cat([flat(script.model), script.weights()])


def in_every_way(rank, delay, folder):
    calm = delayed(delay).train(rank, STEPS)
    seen = {"calm": ending(calm), "global": calm.weights(), "loss": calm.test_loss()}
    seen["stats"] = calm.exchange.stats()
    calm.optimizer.drain()
    seen["drained"] = calm.method.state["global_weights"]

    busy, pauses = delayed(delay), random.Random(rank)
    for step in range(STEPS):
        time.sleep(0.004 * pauses.random())
        busy.train(rank, 1, first=step)
        total = torch.ones(3)
        dist.all_reduce(total)
        assert total.tolist() == [dist.get_world_size()] * 3
        if step % 7 == 0:
            busy.weights()
        if step % 5 == 0 and rank == 0:
            busy.state()
        if step + 1 == SAVED_AT:
            torch.save(busy.state(), folder / f"{rank}.pt")
    seen["busy"] = ending(busy)

    resumed = delayed(delay).load(torch.load(folder / f"{rank}.pt", weights_only=True))
    seen["resumed"] = ending(resumed.train(rank, STEPS - SAVED_AT, first=SAVED_AT))
    seen["resumed_bytes"] = resumed.exchange.stats().bytes_sent
    return seen | {"blocking": delayed(0).train(rank, STEPS).weights()}


@pytest.fixture(scope="module", params=[(2, 1), (3, 2)], ids=["delay 1", "delay 2"])
def ranks(request, tmp_path_factory):
    workers, delay = request.param
    return run_ranks(workers, in_every_way, delay, tmp_path_factory.mktemp("states"))


def test_it_learns_at_its_ratio_and_the_ranks_agree(ranks):
    assert all_equal([seen["global"] for seen in ranks])
    assert not torch.equal(ranks[0]["global"], ranks[0]["blocking"])
    assert ranks[0]["loss"] < 0.5  # from 1.39
    assert 100 <= ranks[0]["stats"].compression_ratio < 115


def test_timing_the_users_collectives_evaluating_and_saving_change_nothing(ranks):
    assert all(torch.equal(seen["busy"], seen["calm"]) for seen in ranks)


def test_a_run_saved_with_exchanges_in_flight_resumes_bit_for_bit(ranks):
    for seen in ranks:
        assert torch.equal(seen["resumed"], seen["calm"])
        assert seen["resumed_bytes"] == seen["stats"].bytes_sent


def test_the_global_weights_include_what_is_in_flight(ranks):
    assert torch.equal(ranks[0]["global"], ranks[0]["drained"])


def run_ahead(rank, folder):
    script = delayed(1).train(rank, 3)
    if rank == 1:
        wait_until((folder / "stepped").exists, 60)
    script.train(rank, 1, first=3)
    (folder / "stepped").touch()
    return script.weights()


def test_a_step_returns_before_the_peers_have_joined_its_exchange(tmp_path):
    assert all_equal(run_ranks(2, run_ahead, tmp_path))


def count_bytes(rank, ratio):
    script = Script("optimizer", ratio=ratio, delay=2).train(rank, 1)
    before = script.method.channel.group_bytes
    script.train(rank, 11, first=1).optimizer.drain()
    handed = sum(thread.roll_call.channel.group_bytes for thread in script.method._threads)
    return script.method.channel.group_bytes - before, handed


@pytest.mark.parametrize("ratio", [100, "auto"])
def test_the_reported_bytes_are_those_that_the_threads_sent(ratio):
    reported, handed = run_ranks(3, count_bytes, ratio)[0]
    assert reported == handed > 0


def blocks_in_flight(rank):
    script = Script("optimizer", ratio=15, delay=3).train(rank, 10)
    script.weights()
    return torch.cat([exchange.message.drawn for exchange in script.method._in_flight]).tolist()


def test_no_block_is_sent_again_while_it_is_in_flight():
    drawn = run_ranks(2, blocks_in_flight)[0]
    assert len(drawn) == len(set(drawn)) > 190  # of 203


def on_other_groups(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    apart = delayed(1, group=group).train(rank, 8).weights()
    return apart, delayed(1, workers_per_replica=2).train(rank, 8).weights()


def with_both_batches(rank):
    def loss(model, rank, step):
        return (loss_of(model, 2 * rank, step) + loss_of(model, 2 * rank + 1, step)) / 2

    return delayed(1).train(rank, 8, loss=loss).weights()


def test_it_works_in_a_subgroup_and_between_nodes():
    apart, joined = zip(*run_ranks(4, on_other_groups), strict=True)
    assert all_equal(apart[::2])
    assert all_equal(apart[1::2])
    assert not all_equal(apart)
    assert all_equal(joined)
    torch.testing.assert_close(joined[0], run_ranks(2, with_both_batches)[0])


def in_half_precision(rank):
    def script():
        return delayed(1, model=mlp().bfloat16())

    first = script().train(rank, 15)
    resumed = script().load(copy.deepcopy(first.state())).train(rank, 15, first=15)
    return first.train(rank, 15, first=15).weights(), resumed.weights()


def test_half_precision_parameters_resume():
    assert all_equal([weights for pair in run_ranks(2, in_half_precision) for weights in pair])


def overflow(rank):
    script, scaler, expected = delayed(1), torch.amp.GradScaler("cpu"), delayed(1)
    for step in range(10):
        skips = (rank, step) in ((1, 4), (0, 6), (1, 6))
        scaled_step(script, scaler, rank, step, overflows=skips)
        expected.optimizer.zero_grad()
        if not skips:
            loss_of(expected.module, rank, step).backward()
        expected.optimizer.step()
    return script.weights(), expected.weights()


def test_an_overflow_skips_the_local_step_and_not_the_exchange():
    assert all_equal([weights for pair in run_ranks(2, overflow) for weights in pair])


def diverge(rank):
    script = delayed(1).train(rank, 3)
    with pytest.raises(NonFiniteError, match="rank 1 hold inf or NaN at step 4"):
        script.train(rank, 2, loss=lambda *a: loss_of(*a) * (torch.nan if rank == 1 else 1))
    for later in (script.optimizer.step, script.weights, script.state, script.optimizer.drain):
        with pytest.raises(NonFiniteError):
            later()
    return all(tensor.isfinite().all() for tensor in script.method.state.values())


def test_nan_ends_every_rank_and_every_later_call():
    assert run_ranks(3, diverge) == [True] * 3


def fail_in_the_background(rank):
    def out_of_memory(*_):
        raise MemoryError("in the background")

    script = delayed(1).train(rank, 3)
    script.optimizer.drain()
    if rank == 1:
        script.method.exchange.communicate = out_of_memory
    script.train(rank, 2, first=3)


def test_an_error_in_one_ranks_thread_reaches_it_and_ends_the_others():
    first, failed, third = outcomes(3, fail_in_the_background)
    assert_all([failed], MemoryError, "in the background")
    assert_all([first, third], ExchangeError, "lost its peers")


@pytest.mark.parametrize("delay", [1, 2])
def test_a_rank_runs_out_of_data_and_evaluates(delay):
    errors = outcomes(3, run_out, "optimizer", "gsbp", "evaluate", delay=delay)
    assert_all(errors, RankMismatchError, "rank 1 stopped after 3 steps")


def go_back(rank, delay, drains):
    script = delayed(delay).train(rank, 2)
    with script.exchange.global_weights():
        earlier, expected = copy.deepcopy(script.model.state_dict()), flat(script.model)
    jump = torch.dist(script.train(rank, 30, first=2).weights(), expected)
    if drains:
        script.optimizer.drain()
    script.model.load_state_dict(earlier)
    script.inner.param_groups[0]["lr"] = 0
    return float(torch.dist(script.train(rank, 40).weights(), expected) / jump)


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_weights_that_all_ranks_load_are_not_carried_further_by_the_momentum(delay):
    assert run_ranks(2, go_back, delay, drains=True)[0] < 1e-6
    # Carried along, they would end 4 jumps away. What was in flight at the load still lands.
    assert run_ranks(2, go_back, delay, drains=False)[0] < (0.75 if delay else 1e-6)
