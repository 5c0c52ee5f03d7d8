"""Exchanges that come every few steps, and that run beside the next ones."""

import copy
import gc
import random
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from gsbp_ray import ExchangeError, NonFiniteError, RankMismatchError
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.ranks import outcomes, run_ranks
from harness.service import wait_until
from tests.compression.test_script_loops import scaled_step
from tests.compression.test_script_mistakes import assert_all, run_out
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp

# Both are in the middle of a round, whatever the period below.
STEPS, SAVED_AT = 71, 23


def delayed(delay, **settings):
    return Script("optimizer", ratio=100, delay=delay, **settings)


def ending(script):
    return torch.cat([flat(script.model), script.weights()])


def in_every_way(rank, every, delay, folder):
    calm = delayed(delay, every=every).train(rank, STEPS)
    seen = {"calm": ending(calm), "global": calm.weights(), "loss": calm.test_loss()}
    seen["overlap"] = delay > every > 1  # two rounds in flight cannot both have most of the blocks
    seen["stats"] = calm.exchange.stats()
    seen["exact"] = calm.weights(exact=True)
    calm.optimizer.finish()
    seen["finished"] = torch.stack([calm.method.state["shared_weights"], flat(calm.model)])

    busy, pauses = delayed(delay, every=every), random.Random(rank)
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

    resumed = delayed(delay, every=every).load(torch.load(folder / f"{rank}.pt", weights_only=True))
    seen["resumed"] = ending(resumed.train(rank, STEPS - SAVED_AT, first=SAVED_AT))
    seen["resumed_bytes"] = resumed.exchange.stats().bytes_sent
    return seen | {"blocking": delayed(0).train(rank, STEPS).weights()}


@pytest.fixture(
    scope="module", params=[(2, 1, 1), (3, 1, 2), (2, 3, 0), (3, 3, 2), (2, 3, 4)], ids=str
)
def ranks(request, tmp_path_factory):
    workers, every, delay = request.param
    return run_ranks(workers, in_every_way, every, delay, tmp_path_factory.mktemp("states"))


def test_it_learns_at_its_ratio_and_the_ranks_agree(ranks):
    assert all_equal([seen["global"] for seen in ranks])
    assert not torch.equal(ranks[0]["global"], ranks[0]["blocking"])
    assert ranks[0]["loss"] < 0.5  # from 1.39
    assert 100 <= ranks[0]["stats"].compression_ratio < (200 if ranks[0]["overlap"] else 115)


def test_timing_the_users_collectives_evaluating_and_saving_change_nothing(ranks):
    assert all(torch.equal(seen["busy"], seen["calm"]) for seen in ranks)


def test_a_run_saved_with_exchanges_in_flight_resumes_bit_for_bit(ranks):
    for seen in ranks:
        assert torch.equal(seen["resumed"], seen["calm"])
        assert seen["resumed_bytes"] == seen["stats"].bytes_sent


def test_the_exact_global_weights_are_those_that_finishing_leaves(ranks):
    assert all_equal([ranks[0]["exact"], *ranks[0]["finished"]])


def bytes_by_step(rank, every):
    script = delayed(0, every=every)
    return torch.tensor(
        [script.train(rank, 1).exchange.stats().bytes_sent for _ in range(13)]
    ).diff()


@pytest.mark.parametrize("workers", [2, 3])
def test_a_round_starts_every_few_steps_with_as_many_steps_bytes(workers):
    each_step, in_rounds = (run_ranks(workers, bytes_by_step, every)[0] for every in (1, 3))
    assert in_rounds.bool().tolist() == [False, False, True] * 4
    assert 1 <= in_rounds.sum() / each_step.sum() < 1.1


def end_after(rank, steps, every, delay):
    script = delayed(delay, every=every).train(rank, steps)
    dist.all_reduce(mean := flat(script.model) / 2)
    before = script.exchange.stats()
    script.optimizer.finish()
    after = script.exchange.stats()
    assert after.bytes_sent == before.bytes_sent
    assert 1 <= (after.other_bytes - before.other_bytes) / mean.nbytes < 1.01
    script.optimizer.finish()
    assert script.exchange.stats().other_bytes - after.other_bytes < 0.01 * mean.nbytes
    return torch.equal(flat(script.model), mean)


@pytest.mark.parametrize(("steps", "every", "delay"), [(1, 1, 0), (6, 50, 0), (20, 3, 2)])
def test_a_run_ends_with_the_exact_mean_and_counts_its_bytes(steps, every, delay):
    assert run_ranks(2, end_after, steps, every, delay) == [True, True]


def run_ahead(rank, folder):
    script = delayed(1).train(rank, 3)
    if rank == 1:
        wait_until((folder / "stepped").exists, 60)
    script.train(rank, 1, first=3)
    (folder / "stepped").touch()
    return script.weights()


def test_a_step_returns_before_the_peers_have_joined_its_exchange(tmp_path):
    assert all_equal(run_ranks(2, run_ahead, tmp_path))


def watch_messages(rank, delay):
    """Below the link, where tensors go to torch: what is posted and sent, in that order."""
    events = []

    def spy(kind, original):
        def start(self, tensor, peer, tag=0):
            events.append((kind, peer, tag, tensor.nbytes, script and script.method.steps))
            return original(self, tensor, peer, tag)

        return start

    script = None
    TorchTransport.start_send = spy("send", TorchTransport.start_send)
    TorchTransport.start_receive = spy("receive", TorchTransport.start_receive)
    script = delayed(delay, every=2)
    script.train(rank, 1)
    calls = script.method.channel.calls
    script.train(rank, 12, first=1).optimizer.drain()
    assert script.method.channel.calls == calls, "no collective call, each a round trip"
    return events, script.exchange.stats().bytes_sent


@pytest.mark.parametrize(
    ("workers", "delay", "phases"), [(2, 0, 1), (2, 3, 1), (3, 0, 2), (3, 1, 2)]
)
def test_each_message_finds_its_receive_posted_and_is_counted(workers, delay, phases):
    events, counted = run_ranks(workers, watch_messages, delay)[0]
    sends = [event for event in events if event[0] == "send"]
    assert len(sends) == 7 * phases * (workers - 1)
    assert counted == sum(size for _, _, _, size, _ in sends)
    # All ranks do alike, so this rank's receive stands for that of its peer.
    posted_at = {(peer, tag): step for kind, peer, tag, _, step in events if kind == "receive"}
    for _, peer, tag, _, step in sends:
        assert posted_at[peer, tag] is None or posted_at[peer, tag] <= step - max(delay, 2)


def as_over_nccl(rank, is_nccl, settings):
    """With the link that GPUs use, and the order and the threads of all collective calls."""
    calls = []

    def spy(name, original):
        def start(self, *arguments):
            calls.append((name, arguments[0].shape, threading.current_thread().name))
            return original(self, *arguments)

        setattr(TorchTransport, name, start)

    TorchTransport._uses_gloo = lambda *_: not is_nccl
    for name in "start_all_to_all", "start_all_gather", "start_all_reduce", "start_broadcast":
        spy(name, getattr(TorchTransport, name))
    script, pauses = Script("optimizer", **settings), random.Random(rank)
    for step in range(14):
        time.sleep(0.004 * pauses.random())
        script.train(rank, 1, first=step)
    return script.weights(), calls


@pytest.mark.parametrize(
    ("workers", "settings"),
    [(2, {"delay": 2}), (3, {"every": 3, "delay": 4}), (4, {"delay": 1, "workers_per_replica": 2})],
    ids=str,
)
def test_the_link_for_gpus_gives_the_same_run_from_one_thread_in_one_order(workers, settings):
    weights, calls = zip(*run_ranks(workers, as_over_nccl, True, settings), strict=True)
    assert all_equal([*weights, run_ranks(workers, as_over_nccl, False, settings)[0][0]])
    assert {thread for own in calls for _, _, thread in own} == {"MainThread"}
    assert all(own == calls[0] for own in calls[:: settings.get("workers_per_replica", 1)])


def stop_early_over_nccl(rank):
    TorchTransport._uses_gloo = lambda *_: False
    delayed(1, every=4).train(rank, 3 if rank == 1 else 9).weights()


def test_the_link_for_gpus_tells_of_a_rank_that_stops_in_the_middle_of_a_round():
    assert_all(outcomes(3, stop_early_over_nccl), RankMismatchError, "rank 1 stopped after 3 steps")


def make_and_drop(rank):
    def in_use():
        gc.collect()
        wait_until(lambda: threading.active_count() == 1, 60)
        return psutil.Process().num_fds()

    counts = []
    for _ in range(4):
        delayed(2).train(rank, 5)  # with rounds in flight, and receives that nothing answers
        Script("optimizer", ratio="auto").train(rank, 2)
        counts.append(in_use())
    dist.all_reduce(total := torch.ones(()))
    return counts, total


def test_a_dropped_optimizer_leaves_no_thread_or_socket_and_the_group_works_on():
    for counts, total in run_ranks(3, make_and_drop):
        assert (len(set(counts)), total) == (1, 3)


def blocks_in_flight(rank):
    script = Script("optimizer", ratio=15, delay=3).train(rank, 10)
    script.weights()
    return torch.cat([each.notes["drawn"] for each in script.rounds.in_flight]).tolist()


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
    clean = script.weights()
    for later in (script.optimizer.step, script.state, script.optimizer.drain):
        with pytest.raises(NonFiniteError):
            later()
    assert all(tensor.isfinite().all() for tensor in script.method.state.values())
    assert torch.equal(clean, torch.cat([t.flatten() for t in script.model.state_dict().values()]))
    return clean, script.test_loss()


def test_nan_ends_every_rank_and_leaves_the_last_clean_model():
    weights, losses = zip(*run_ranks(3, diverge), strict=True)
    assert all_equal(weights)
    assert losses[0] < float(loss_of(mlp(), 999, 999, 1000).detach())


def fail_in_the_background(rank):
    def out_of_memory(*_):
        raise MemoryError("in the background")

    script = delayed(1).train(rank, 3)
    script.optimizer.drain()
    if rank == 1:
        script.method.reduce = out_of_memory
    script.train(rank, 2, first=3)


def test_an_error_in_one_ranks_thread_reaches_it_and_ends_the_others():
    first, failed, third = outcomes(3, fail_in_the_background)
    assert_all([failed], MemoryError, "in the background")
    assert_all([first, third], ExchangeError, "lost its peers")


@pytest.mark.parametrize(("every", "delay"), [(1, 1), (1, 2), (4, 0), (4, 1)])
def test_a_rank_runs_out_of_data_and_evaluates(every, delay):
    errors = outcomes(3, run_out, "optimizer", "gsbp", "evaluate", every=every, delay=delay)
    assert_all(errors, RankMismatchError, "rank 1 stopped after 3 steps")


def go_back(rank, every, delay, drains):
    script = delayed(delay, every=every).train(rank, 2)
    with script.exchange.global_weights():
        earlier, expected = copy.deepcopy(script.model.state_dict()), flat(script.model)
    jump = torch.dist(script.train(rank, 30, first=2).weights(), expected)
    if drains:
        script.optimizer.drain()
    script.model.load_state_dict(earlier)
    script.inner.param_groups[0]["lr"] = 0
    return float(torch.dist(script.train(rank, 40).weights(), expected) / jump)


@pytest.mark.parametrize(("every", "delay"), [(1, 0), (1, 1), (1, 2), (4, 0)])
def test_weights_that_all_ranks_load_are_not_carried_further_by_the_momentum(every, delay):
    # Carried along, they would end 4 jumps away. The momentum of the earlier steps, of which 30
    # made the jump, still lands until all ranks have heard of the load.
    assert run_ranks(2, go_back, every, delay, drains=True)[0] < 2 * every / 30
    assert run_ranks(2, go_back, every, delay, drains=False)[0] < 2 * (every + delay) / 30
