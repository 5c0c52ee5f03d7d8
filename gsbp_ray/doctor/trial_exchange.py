"""The workers of `gsbp doctor`: they time their link, verify an exchange, and try `auto`."""

import json
import time
from typing import Any

import ray.train.torch
import torch
from torch import Tensor, nn

from gsbp_ray.cluster.worker.collective_group import join_group
from gsbp_ray.doctor.check_up import Finding
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.transport.base import Transport
from gsbp_ray.transport.channel import Channel, ring_bytes

_LARGEST_PROBE = 2**24  # values


def trial_exchange(config: dict[str, Any]) -> None:
    check_up, cluster = config["check_up"], config["cluster"]
    device = ray.train.torch.get_device() if cluster.use_gpu else torch.device("cpu")
    group = join_group(cluster.timeout_s)
    channel = Channel(group, device)
    nodes = len(set(channel.gather_json(group.node)))
    findings = [_bandwidth(channel, nodes), _exchange(group, channel)]
    if config["has_data"]:
        torch.set_num_threads(config["threads"])
        findings.append(_auto(check_up.spec, group, device))
    if channel.rank == 0:
        content = json.dumps([finding.model_dump() for finding in findings])
        Storage(check_up.storage).scratch(check_up.name).files.write("findings", content.encode())


def _bandwidth(channel: Channel, nodes: int) -> Finding:
    if channel.world_size == 1:
        return Finding(topic="bandwidth", ok=True, text="one worker uses no link")
    size, seconds = 2**14, 0.0
    while seconds < 0.5 and size < _LARGEST_PROBE:
        size *= 4
        values = torch.ones(size, device=channel.device)
        float(channel.all_reduce(values[:1].clone()))  # start together
        began = time.perf_counter()
        float(channel.all_reduce(values)[0])
        seconds = max(channel.gather_json(time.perf_counter() - began))
    mbit = 8 * ring_bytes(4 * size, channel.world_size) / seconds / 1e6
    where = f"{channel.world_size} workers on {nodes} node{'s' * (nodes > 1)}"
    return Finding(
        topic="bandwidth", ok=True, text=f"{mbit:,.0f} Mbit/s in an all-reduce of {where}"
    )


def _auto(spec: JobSpec | None, group: Transport, device: torch.device) -> Finding:
    from gsbp_ray.doctor.auto_trial import first_decision  # torchvision loads slowly

    job = "this job" if spec else "the demo job (give a spec for your own)"
    try:
        decision = first_decision(spec or JobSpec(), group, device)
    except SetupError as error:  # which does not keep the job from running as its spec says
        return Finding(topic="auto", ok=True, text=f"cannot be tried for {job}: {error}")
    if decision is None:
        return Finding(topic="auto", ok=True, text="one replica has nothing to exchange")
    chosen = RoundPlan.of(decision)
    return Finding(
        topic="auto", ok=True, text=f"would choose {chosen} for {job}. {decision['reason']}"
    )


def _exchange(group: Transport, channel: Channel) -> Finding:
    """Workers take one step apart. Exchanges must then bring them all to the mean of that."""
    from gsbp_ray import CompressedOptimizer

    model = nn.Linear(1024, 1024, bias=False, device=channel.device)
    nn.init.zeros_(model.weight)
    optimizer = CompressedOptimizer(torch.optim.SGD(model.parameters(), 1), model, group=group)
    generator = torch.Generator().manual_seed(channel.rank)
    gradient = torch.randn(1024, 1024, generator=generator).to(channel.device)
    expected = -channel.all_reduce(gradient.clone()) / channel.world_size
    model.weight.grad = gradient
    for _ in range(60):
        optimizer.step()
        model.weight.grad = torch.zeros_like(gradient)
    with optimizer.global_weights():
        weights: Tensor = model.weight.detach().clone()
    agreed = len(set(channel.gather_json(float(weights.double().sum())))) == 1
    error = float(torch.dist(weights, expected) / expected.norm())
    ratio = optimizer.stats().compression_ratio
    text = (
        f"gsbp{f' at {ratio:.0f}x' if ratio else ''} on {channel.device.type}: the workers "
        f"{'agree' if agreed else 'disagree'}, and are within {error:.1%} of the exact mean"
    )
    return Finding(topic="exchange", ok=agreed and error < 0.1, text=text)
