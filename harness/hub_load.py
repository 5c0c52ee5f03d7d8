"""A real hub with its encrypted connections, and one process that plays all its sites."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from msgspec.structs import replace

from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import HubLink, next_parcel
from gsbp_ray.exchange.hub.state import most_bytes
from harness.memory import resident
from harness.scripted_site import ScriptedSite, made_up_payload, setup_of
from harness.sites import LiveHub

TENSORS, WARM_UP = 100, 3


def next_of(link, *kinds):
    while not isinstance((parcel := next_parcel(link, 600)).message, kinds):
        pass
    return parcel


def measure_hub(parameters, sites, rounds=20):
    """A round lasts from the sites' first byte until the hub is ready for the next round."""
    setup = setup_of([parameters // TENSORS] * TENSORS, ratio=100)
    site, generator = ScriptedSite(setup, "site", 0), torch.Generator().manual_seed(0)
    site.shared.tensors.weights.normal_(generator=generator)
    with tempfile.TemporaryDirectory() as home, LiveHub(home, min=sites, grace_s=600) as hub:
        process, wall_s = psutil.Process(hub.process.pid), 0
        idle_bytes = process.memory_info().rss
        links = [HubLink(JoinCode.parse(hub.code), most_bytes(setup)) for _ in range(sites)]
        known = dict(zip(setup.names, weight_checksums(site.shared.weights).tolist(), strict=True))
        for number, link in enumerate(links):
            next_of(link, m.Welcome)
            link.send(m.Parcel(replace(site.join().message, token=str(number), checksums=known)))
            admitted = next_of(link, m.Admitted)
            if not number:
                site.hear(admitted)
        next_of(links[0], m.Call)
        links[0].send(site.weights_as_they_are())
        parcels = [next_of(link, m.Snapshot) for link in links]
        for number in range(1, WARM_UP + rounds + 1):
            site.hear(parcels[0])
            if number == WARM_UP + 1:
                before, wall_s = sum(process.cpu_times()[:2]), 0
            answer = site.answer(number).message
            payloads = [made_up_payload(site.rounds[number], generator) for _ in links]
            site.note_sent(number, payloads[0])
            began = time.perf_counter()
            sent = sum(
                link.send(m.Parcel(answer, p)) for link, p in zip(links, payloads, strict=True)
            )
            parcels = [next_of(link, m.Entry) for link in links]
            links[0].send(m.Parcel(m.Ping()))
            next_of(links[0], m.Ping)
            wall_s += time.perf_counter() - began
            assert len(parcels[0].message.parts) == sites
        processor_s = sum(process.cpu_times()[:2]) - before

        links[0].send(m.Parcel(m.Finish(10**6, is_for_all=True)))
        weights = site.weights_as_they_are()

        def end(link):
            next_of(link, m.Call)
            link.send(weights)
            next_of(link, m.Entry)

        with ThreadPoolExecutor(sites) as pool:  # what a link does not read piles up in memory
            list(pool.map(end, links))
        peak_bytes = resident("VmHWM", process.pid) - idle_bytes
        for link in links:
            link.close()
    times = {"wall_s": wall_s / rounds, "processor_s": processor_s / rounds}
    return times | {"bytes": sent, "added_bytes": peak_bytes}
