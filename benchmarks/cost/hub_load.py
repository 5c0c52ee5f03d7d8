"""What a round costs a hub with 32 sites, by the size of the model.

The hub and its encrypted connections are real. One process plays all sites, with made-up residuals.
"""

import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from msgspec.structs import replace

from benchmarks.saved import Results, Rows
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import HubLink, next_parcel
from gsbp_ray.exchange.hub.state import most_bytes
from harness.scripted_site import ScriptedSite, made_up_payload, setup_of
from harness.sites import LiveHub

SITES, TENSORS, WARM_UP, ROUNDS = 32, 100, 3, 20
PARAMETERS = 10**6, 10**7, 10**8


def next_of(link: HubLink, *kinds: type) -> m.Parcel:
    while not isinstance((parcel := next_parcel(link, 600)).message, kinds):
        pass
    return parcel


def measure(parameters: int, _: Path) -> dict[str, Any]:
    setup = setup_of([parameters // TENSORS] * TENSORS, ratio=100)
    site, generator = ScriptedSite(setup, "site", 0), torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as home, LiveHub(home, min=SITES, grace_s=600) as hub:
        process = psutil.Process(hub.process.pid)
        idle_bytes = process.memory_info().rss
        links = [HubLink(JoinCode.parse(hub.code), most_bytes(setup)) for _ in range(SITES)]
        known = dict(zip(setup.names, weight_checksums(site.shared.weights).tolist(), strict=True))
        for number, link in enumerate(links):
            next_of(link, m.Welcome)
            link.send(m.Parcel(replace(site.join().message, token=str(number), checksums=known)))
            next_of(link, m.Admitted)
        next_of(links[0], m.Call)
        links[0].send(site.weights_as_they_are())
        parcels = [next_of(link, m.Snapshot) for link in links]
        for number in range(1, WARM_UP + ROUNDS + 1):
            site.hear(parcels[0])
            if number == WARM_UP + 1:
                before = sum(process.cpu_times()[:2])
            answer, opened = site.answer(number).message, site.rounds[number]
            sent = sum(
                link.send(m.Parcel(answer, made_up_payload(opened, generator))) for link in links
            )
            parcels = [next_of(link, m.Entry) for link in links]
            assert len(parcels[0].message.parts) == SITES
        seconds = sum(process.cpu_times()[:2]) - before
        peak_kb = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        for link in links:
            link.close()
    added_bytes = 1024 * int(peak_kb) - idle_bytes
    return {"round_s": seconds / ROUNDS, "bytes": sent, "added_bytes": added_bytes}


TRIALS = {str(size): partial(measure, size) for size in PARAMETERS}


def table(results: Results) -> Rows:
    yield [
        "Parameters",
        "Processor time a round",
        "Bytes a round, each way",
        "Peak memory over an idle hub",
    ]
    for size, trial in results.items():
        yield [
            f"{int(size) // 10**6} M",
            f"{1000 * trial['round_s']:,.0f} ms",
            f"{trial['bytes'] / 1e6:,.1f} MB",
            f"{trial['added_bytes'] / 1e6:,.0f} MB",
        ]
