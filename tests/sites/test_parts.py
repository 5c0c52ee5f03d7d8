"""The arithmetic of a hub, and the rules by which sites get their samples."""

import dataclasses
import statistics
from collections import deque
from itertools import islice, repeat
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from gsbp_ray import site_loader
from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.frontends.framework import FrameworkOptimizer
from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.exchange.hub.client.loaders import PLACE
from gsbp_ray.exchange.hub.pacing import Pacing
from gsbp_ray.exchange.hub.protocol.messages import Progress
from gsbp_ray.exchange.hub.server.fitness import Outliers
from gsbp_ray.exchange.hub.server.reduction import FinalWeights, Reducer, exact_mean
from gsbp_ray.exchange.hub.state import name_weights, weights_in
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Sampler
from gsbp_ray.training.site_work import SiteWork, next_batch_size
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.lone_transport import LoneTransport


@pytest.mark.parametrize("bits", [1, 2])
def test_the_hub_keeps_what_its_rounding_leaves_of_the_weighted_mean(bits):
    generator, blocks = torch.Generator().manual_seed(0), Blocks([100, 64, 5], torch.device("cpu"))
    reducer, drawn, owed = Reducer(blocks), torch.arange(blocks.count), 0

    def encode(weight):
        records = torch.empty(1, blocks.count, wire.record_size(bits), dtype=torch.uint8)
        shared, own = torch.randn(2, blocks.size, generator=generator)
        reference.encode(blocks, drawn, shared, LocalWeights(own.split(blocks.sizes)), records)
        return records, weight

    for _ in range(20):
        terms = encode(0.75), encode(0.25)
        owed += sum(weight * reference.decode(records) for records, weight in terms)
        owed -= reference.decode(reducer.mean(drawn, terms, bits))
    inside = torch.arange(64) < torch.tensor([[64], [36], [64], [5]])
    steps = wire.step_table(torch.device("cpu"))[reducer.error.scales.long()]
    units = (steps[:, None] / wire.ERROR_UNITS).expand(-1, 64)[inside]
    error = reducer.error.counts * units
    # Each of the rounds has rounded it to a unit, by which a value is off by 0.29 in the mean.
    assert ((error - owed[0][inside]) / units).std() < 1.2 * 0.29 * 20**0.5
    assert torch.dist(error, owed[0][inside]) < 0.3 * error.norm()
    assert error.std() < 1.5


def test_the_final_mean_is_weighted_and_keeps_edits():
    def site(values, edited, weight):
        return FinalWeights(name_weights(dict(enumerate(torch.tensor(values)))), edited, weight)

    first = site([[1.0, 2], [0, 4], [0, 4]], [1, 2], weight=3)
    second = site([[5.0, 2], [9, 9], [8, 0]], [2], weight=1)
    mean = weights_in(exact_mean([first, second]))
    assert [tensor.tolist() for tensor in mean.values()] == [[2, 2], [0, 4], [0, 4]]


def test_a_rising_rate_or_a_lone_site_is_no_outlier():
    outliers = Outliers()
    for _ in range(50):
        outliers.remember(1e-6, rate=1e-6)
    assert not outliers.among({0: 1e-3}, rate=1e-3, has_company=True)
    assert not outliers.among({0: 1e-3, 1: 2e-3}, rate=1e-6, has_company=True)
    assert not outliers.among({0: 1e-3}, rate=1e-6, has_company=False)
    assert outliers.among({0: 1e-3}, rate=1e-6, has_company=True) == {0: pytest.approx(1000)}


def seeded(**settings):
    return DataLoader(range(24), generator=torch.Generator().manual_seed(0), **settings)


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: seeded(batch_size=2),
        lambda: seeded(batch_size=2, shuffle=True),
        lambda: seeded(
            batch_size=None,
            sampler=WeightedRandomSampler([1] * 24, 24, False, torch.Generator().manual_seed(0)),
        ),
    ],
)
def test_sites_with_one_seed_begin_on_different_samples(make_loader, monkeypatch):
    def samples(loader):
        return torch.cat([torch.as_tensor(batch).view(-1) for batch in loader]).tolist()

    assert samples(site_loader(make_loader())) == samples(make_loader())
    monkeypatch.setattr(PLACE, "sites", 3)
    firsts = []
    for site in range(3):
        monkeypatch.setattr(PLACE, "site", site)
        firsts += samples(site_loader(site_loader(make_loader())))[:8]
    assert sorted(firsts) == list(range(24))


def test_a_jobs_first_sites_share_an_epoch_and_a_later_one_has_its_own():
    sampler = Sampler(samples=50, batch_size=4, rank=0, workers=1, seed=0, sites=2)
    orders = [
        list(dataclasses.replace(sampler, site=site).steps(0, sampler.steps_per_epoch))
        for site in range(3)
    ]
    first, second, late = (
        torch.cat([positions for positions, _ in order]).tolist() for order in orders
    )
    assert len({*first, *second}) == 48
    assert late != first
    assert len({seed for order in orders for _, seed in order}) == 18


@pytest.mark.parametrize(("slowness", "expected"), [(0.5, 32), (1.1, 32), (2, 14), (4, 5), (50, 4)])
def test_a_batch_settles_where_its_step_keeps_the_pace(slowness, expected):
    size = 32
    for _ in range(10):
        size = next_batch_size(size, 32, step_s=slowness * (4 + size), pace_s=36)
    assert size == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("ahead", [0, 14, 30])
def test_a_slow_sites_batch_settles_although_loaders_run_ahead(ahead):
    hub = SimpleNamespace(finished=False, progress=Progress(pace_s=68))
    exchange, durations, sizes = Mock(FrameworkOptimizer, hub=hub), deque(maxlen=9), []
    spec, channel = (
        JobSpec(training={"batch_size": 64}),
        Channel(LoneTransport(), torch.device("cpu")),
    )
    work = SiteWork(spec, exchange, channel, Sampler(10**5, 64, 0, 1, 0))
    orders = work.sized(repeat((torch.arange(64), 0)), after_step=0)
    loaded = deque(islice(orders, ahead))
    for step in range(1, 300):
        loaded.append(next(orders))
        sizes.append(len(loaded.popleft()[0]))
        assert hub.samples == sizes[-1]
        durations.append(2 * (4 + sizes[-1]))
        hub.step_s = statistics.median_low(durations)
        work.after_step(step, None)
    assert set(sizes[150:]) <= {sizes[-1]} <= {30, 31, 32}


def test_a_step_takes_as_long_as_its_device_and_not_as_its_host():
    pacing = Pacing()
    for step in range(5):
        pacing.begin_step(step)
        pacing.end_step(step + 0.01, on_device=[0.5] * bool(step))
    assert pacing.step_s == 0.5
    assert pacing.is_slow(Progress(pace_s=0.1))
