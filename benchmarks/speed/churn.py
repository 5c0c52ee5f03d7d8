"""Four sites with different data and speeds, which are killed at random, as is their hub."""

import random
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.saved import Results, Rows
from benchmarks.speed import sites
from benchmarks.speed.sites import PADDED_STEP_S, SEEDS, SPEEDS, Work

STEPS, SITE_KILLS, HUB_KILLS, AWAY_S = 2500, 10, 2, 2
WORKS = [Work(STEPS, step_s=PADDED_STEP_S / speed, halves=(i,)) for i, speed in enumerate(SPEEDS)]
_HUB = len(WORKS)


def train_with_kills(folder: Path, lr: float, seed: int, tallies: Path) -> Results:
    """A site counts as up from the start of its process, also while the hub is away."""
    draws, victims = random.Random(seed), [*range(_HUB)] * SITE_KILLS + [_HUB] * HUB_KILLS
    kills = sorted((draws.randrange(STEPS // 50, STEPS - STEPS // 25), each) for each in victims)
    with sites.hub_with_hosts(len(WORKS)) as (hub, hosts):
        starts = [
            partial(hub.site, sites.train, folder, work, seed, tallies / str(i), host=hosts[i])
            for i, work in enumerate(each._replace(lr=lr) for each in WORKS)
        ]
        running, began = [start() for start in starts], time.monotonic()
        back_at: dict[int, float] = {}
        away_s = [0.0] * (_HUB + 1)
        while kills or back_at:
            time.sleep(0.05)
            for each in [each for each, at in back_at.items() if at < time.monotonic()]:
                away_s[each] += AWAY_S + time.monotonic() - back_at.pop(each)
                if each == _HUB:
                    hub.start()
                else:
                    running[each] = starts[each]()
            step = status.step if (status := hub.folder.read_status()) else 0
            if due := next((k for k in kills if k[0] <= step and k[1] not in back_at), None):
                kills.remove(due)
                [*running, hub.process][due[1]].kill()
                back_at[due[1]] = time.monotonic() + AWAY_S
        hub.process.result(sites.HOUR_S)
        seconds = time.monotonic() - began
        return {
            "loss": running[0].result()["loss"],
            "last_step": hub.folder.read_status().step,
            "steps": [(tallies / str(i)).stat().st_size for i in range(_HUB)],
            "up_s": [seconds - away for away in away_s[:_HUB]],
        }


def run(seed: int, folder: Path) -> Results:
    dense = sites.best_dense(folder, whole := Work(STEPS, 20, halves=tuple(range(_HUB))), seed)
    with tempfile.TemporaryDirectory() as tallies:
        result = train_with_kills(folder, dense["lr"], seed, Path(tallies))
    dense = sites.on_as_many(WORKS[0].batch * sum(result["steps"]), dense, folder, whole, seed)
    return result | {"dense": dense, "alone": sites.time_alone(folder, WORKS, seed)}


TRIALS = {str(seed): partial(run, seed) for seed in SEEDS}


def table(results: Results) -> Rows:
    yield ["Seed", "The run's steps", "Speed while up", "Loss", "Dense's loss", "Over dense"]
    for seed in TRIALS:
        row = results[seed]
        times = zip(row["up_s"], row["alone"], strict=True)
        possible = sum(1000 * up_s / alone["step_ms"] for up_s, alone in times)
        ours, dense = row["loss"], row["dense"]["loss"]
        counts = f"{row['last_step']:,}", f"{sum(row['steps']) / possible:.1%}"
        yield [seed, *counts, f"{ours:.3f}", f"{dense:.3f}", f"{ours / dense - 1:+.1%}"]
