import multiprocessing
import time

import psutil
import pytest
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.training.batches import Sampler, load_batches
from harness.service import wait_until
from tests.support.processes import alive


def test_an_epoch_deals_each_sample_to_at_most_one_worker():
    samplers = [Sampler(103, 5, rank, 4, seed=0) for rank in range(4)]
    first, second = (
        torch.cat([positions for s in samplers for positions, _ in s.steps(start, 5)])
        for start in (0, 5)
    )
    assert len(first.unique()) == len(second.unique()) == 100
    assert not torch.equal(first, second)
    from_the_start = [positions for positions, _ in samplers[1].steps(0, 9)]
    assert all(map(torch.equal, from_the_start[3:], (p for p, _ in samplers[1].steps(3, 6))))


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(SetupError, match="4 workers x 32 samples, but the data has 100"):
        Sampler(100, 32, 0, 4, seed=0)


def test_loader_processes_make_the_same_batches():
    def load(processes):
        orders = Sampler(40, 4, 0, 1, seed=0).steps(0, 12)
        return list(load_batches(lambda at: at + torch.rand(4), orders, processes))

    assert torch.equal(torch.stack(load(0)), torch.stack(load(2)))


@pytest.mark.parametrize(("batch_size", "present"), [(32, 3), (8, 1), (2, 3), (1, 3), (5, 4)])
def test_fewer_workers_share_the_same_samples_and_each_weighs_the_same(batch_size, present):
    def of_a_step(present):
        samplers = [Sampler(999, batch_size, rank, 4, 0, present) for rank in range(present)]
        return [
            (at, w) for s in samplers for (at, _), w in zip(s.steps(3, 1), s.weights, strict=True)
        ]

    parts = of_a_step(present)
    assert torch.equal(*(torch.cat([at for at, _ in each]) for each in (parts, of_a_step(4))))
    for positions, weight in parts:
        assert min(batch_size, 2) <= len(positions) <= batch_size + (batch_size == 2)
        assert weight / present / len(positions) == pytest.approx(1 / (4 * batch_size))


def load_for_ever(flag):
    orders = Sampler(40, 4, 0, 1, seed=0).steps(0, 12)
    next(load_batches(lambda _: (flag.touch(), time.sleep(600)), orders, processes=2))


def test_loaders_that_hang_end_with_their_worker(tmp_path):
    worker = multiprocessing.get_context("fork").Process(
        target=load_for_ever, args=[tmp_path / "in"]
    )
    worker.start()
    wait_until((tmp_path / "in").exists)
    loaders = psutil.Process(worker.pid).children()
    worker.kill()
    assert len(loaders) == 2
    wait_until(lambda: not alive(loaders), seconds=60)
