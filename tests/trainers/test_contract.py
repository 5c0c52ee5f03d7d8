"""What holds for every framework's adapter, on real processes."""

import statistics
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from harness.ranks import run_ranks
from harness.train_workers import run_workers
from harness.trainers import FRAMEWORKS, script_of, train
from harness.trainers.recipe import flat
from tests.support.scripts import all_equal
from tests.trainers.workload import Classifier, adamw, recipe, rows, sgd

pytestmark = pytest.mark.full

GSBP, DENSE, CLIP = {"delay": 1}, {"method": "dense"}, 0.05


def on_two_ranks(rank, framework, folder):
    def run(name, compression, **changes):
        shown[name] = train(framework, recipe(compression, **changes), folder / name)
        dist.barrier()

    shown, plain = {}, {"make_optimizer": sgd, "epochs": 1}
    # A rank clips its own gradient, so that equals DDP's clipping only on equal batches.
    alike = {"rows": rows(1, 0).expand(192, -1), "clip_norm": CLIP, "bf16": True}
    for name, compression in {"stock": None, "dense": DENSE}.items():
        run(name, compression, **plain, clip_norm=1e9)
        run(f"{name}, clipped in bf16", compression, **plain, **alike)
    if framework != "ray_train":  # there, the loop is the user's own
        one_replica = {"workers_per_replica": 2, "overlap_backward": True}
        run("stock, clipped", None, **plain, clip_norm=CLIP)
        run("overlapped, clipped", one_replica, **plain, clip_norm=CLIP)
    run("defaults", {}, averages=True, epochs=2)
    run("whole", GSBP, saves=True)
    run("resumed", GSBP, resumes_from=shown["whole"].checkpoints[1])
    return shown


def on_other_ranks(rank, framework, folder, checkpoint):
    return train(framework, recipe(GSBP, resumes_from=checkpoint), folder / "others")


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def launch(request, framework, tmp_path_factory):
    """Runs a function of the rank, the framework, a folder and more."""

    def launched(ranks, function, *more):
        folder, run = tmp_path_factory.mktemp(framework), run_ranks
        if framework == "ray_train":
            run = partial(run_workers, request.getfixturevalue("ray"), folder / "ray")
        return run(ranks, function, framework, folder, *more)

    return launched


@pytest.fixture(scope="module")
def runs(launch):
    """By name, what each rank has shown."""
    ranks = launch(2, on_two_ranks)
    return {name: [shown[name] for shown in ranks] for name in ranks[0]}


def moved(shown):
    return shown.last_weights - shown.first_weights


def test_accumulation_and_a_schedule_work_as_under_ddp(runs):
    ours, stock = runs["dense"][0], runs["stock"][0]
    assert ours.stats.steps == 6
    assert torch.dist(moved(ours), moved(stock)) < 1e-4 * moved(stock).norm()


def test_clipping_and_mixed_precision_work_as_under_ddp(runs):
    ours, stock = (runs[f"{name}, clipped in bf16"][0] for name in ("dense", "stock"))
    assert (ours.autocast, runs["dense"][0].autocast) == (True, False)
    assert torch.dist(moved(ours), moved(stock)) < 1e-4 * moved(stock).norm()
    # The rate falls from 0.1 in six even steps, and the one sample keeps pulling the same way.
    assert float(moved(ours).norm()) == pytest.approx(0.35 * CLIP, rel=0.05)


def test_a_replica_that_overlaps_its_average_clips_as_ddp_does(framework, runs):
    if framework == "ray_train":
        pytest.skip("the loop, and so the overlap, is the user's own")
    ours, stock = runs["overlapped, clipped"][0], runs["stock, clipped"][0]
    assert torch.dist(moved(ours), moved(stock)) < 1e-4 * moved(stock).norm()
    assert moved(stock).norm() < 0.5 * moved(runs["stock"][0]).norm(), "the clipping acted"


def test_the_interface_shows_the_ratio(runs):
    def bytes_of_a_step(name):
        return statistics.median(b - a for a, b in pairwise(runs[name][0].loopback_bytes))

    assert runs["defaults"][0].stats.compression_ratio >= 100
    assert bytes_of_a_step("stock") / bytes_of_a_step("defaults") > 90


def test_validation_and_the_end_see_the_global_weights(framework, runs):
    first, second = runs["whole"]
    assert not torch.equal(first.own_weights, second.own_weights)
    assert len(first.validated) == 4
    assert all(map(torch.equal, first.validated, second.validated))
    assert torch.equal(first.last_weights, second.last_weights)
    # A script's own loop does not say which step is its last, so it validates on a close copy.
    has_own_loop = framework in ("accelerate", "ray_train")
    allowed = 0.5 * torch.dist(first.own_weights, first.last_weights) * has_own_loop
    assert torch.dist(first.validated[-1], first.last_weights) <= allowed
    assert first.loss < 1  # from 1.39


def test_an_average_sees_the_global_weights(runs):
    first, second = runs["defaults"]
    assert not torch.equal(first.own_weights, second.own_weights)
    assert not torch.equal(first.average, first.first_weights)
    assert torch.equal(first.average, second.average)
    assert torch.equal(first.last_weights, second.last_weights)


def test_a_checkpoint_has_the_global_weights(framework, runs):
    whole = runs["whole"][0]
    for path, validated in zip(whole.checkpoints, whole.validated, strict=True):
        weights, _ = script_of(framework).read_checkpoint(path)
        by_layer = sorted(weights, key=lambda name: (name.rpartition(".")[0], "bias" in name))
        assert torch.equal(flat(weights[name] for name in by_layer), validated)


def test_it_resumes_exactly(runs):
    for whole, resumed in zip(runs["whole"], runs["resumed"], strict=True):
        assert len(resumed.times) == 12
        assert torch.equal(resumed.last_weights, whole.last_weights)
        assert resumed.stats.bytes_sent == whole.stats.bytes_sent


@torch.no_grad()
def training_loss(weights):
    torch.nn.utils.vector_to_parameters(weights, (model := Classifier()).parameters())
    return model(recipe(None).rows)


@pytest.mark.parametrize("count", [1, 3])
def test_other_ranks_resume_from_the_global_weights(launch, runs, count):
    whole = runs["whole"][0]
    ranks = launch(count, on_other_ranks, whole.checkpoints[1])
    assert all_equal([whole.validated[1], *(shown.first_weights for shown in ranks)])
    assert all_equal([shown.last_weights for shown in ranks])
    assert training_loss(ranks[0].last_weights) < training_loss(ranks[0].first_weights)


def test_a_checkpoint_is_as_under_ddp_and_crosses_no_link(framework, runs):
    whole = runs["whole"][0]
    _, state = script_of(framework).read_checkpoint(whole.checkpoints[1])
    (plain := adamw(Classifier().parameters())).load_state_dict(state)
    assert state.keys() == plain.state_dict().keys()
    # Where a trainer knows its end, the last validation and checkpoint are exact as the model is.
    exact = 1 if framework in ("accelerate", "ray_train") else 3
    means = exact + (9 - exact) * 17 / 256  # the others have two bits a value
    assert whole.stats.other_bytes < 1.02 * means * whole.last_weights.nbytes


def test_the_totals_reach_the_frameworks_logger(runs):
    whole = runs["whole"][0]
    assert whole.logged["gsbp/compression_ratio"] == whole.stats.compression_ratio
    assert whole.logged["gsbp/bytes_sent"] == whole.stats.bytes_sent
    assert 0 < whole.logged["gsbp/other_bytes"] <= whole.stats.other_bytes
    assert 0 < whole.logged["gsbp/wait_seconds"] <= whole.stats.wait_seconds
