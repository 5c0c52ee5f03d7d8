"""A plain script's step with `gsbp`, over one with no exchange, between two hosts.

Run as a module, it is `make bench`: it prints two models' figures, and saves nothing.
"""

from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.saved import Results, Rows
from benchmarks.timing import ALONE, Stretch, Turns, time_methods, time_sites
from benchmarks.workloads import chat
from benchmarks.workloads.random_data import RandomImages, RandomText
from gsbp_ray.compression.gsbp.data_check import WINDOW

MODELS = {
    "ResNet-18": partial(RandomImages, "resnet18", 32),
    "ResNet-34": partial(RandomImages, "resnet34", 32),
    "AlexNet": partial(RandomImages, "alexnet", 64),
    "Transformer": RandomText,
}
FAST_LINK, CHAT_LINK, FAR_LINK = "1 Gbit/s", "100 Mbit/s", "100 Mbit/s, 150 ms"
_DEFAULT = {ALONE: {"method": "none"}, "gsbp": {"method": "gsbp"}}


def time_default(model: str, folder: Path) -> Results:
    methods, turns = _DEFAULT | {"dense": {"method": "ddp"}}, Turns(2, stretches=5, stretch_s=2)
    return time_methods(partial(MODELS[model], folder), methods, FAST_LINK, turns)


def time_different_data(model: str, folder: Path) -> Results:
    turns = Turns(2 * WINDOW + 2, stretches=5, stretch_s=2)
    timed = time_methods(partial(MODELS[model], folder, differ=True), _DEFAULT, FAST_LINK, turns)
    assert timed["gsbp"]["data_differ"], "the step was timed without the correction"
    return timed


def time_through_hub(model: str, folder: Path) -> Results:
    turns = Turns(WINDOW + 2, stretches=5, stretch_s=2, least_steps=8)
    return time_sites(partial(MODELS[model], folder), FAST_LINK, turns)


def time_auto(model: str, folder: Path) -> Results:
    """The opening passes the first review, and the first check of the data."""
    methods = _DEFAULT | {"gsbp": {"method": "gsbp", "ratio": "auto"}}
    turns = Turns(WINDOW + 1, stretches=5, stretch_s=1.5)
    return time_methods(partial(MODELS[model], folder), methods, FAR_LINK, turns)


def time_chat(trained: str, folder: Path) -> Results:
    workload = partial(chat.Chat, trained, folder)
    workload().model()  # downloads what the hosts cannot
    turns = Turns(1, stretches=2, stretch_s=0, least_steps=chat.BATCHES)
    return time_methods(workload, _DEFAULT, CHAT_LINK, turns)


TRIALS = {
    **{f"{FAST_LINK}/{model}": partial(time_default, model) for model in MODELS},
    **{f"{FAST_LINK}, different data/{m}": partial(time_different_data, m) for m in MODELS},
    **{f"{FAST_LINK}, through a hub/{m}": partial(time_through_hub, m) for m in MODELS},
    **{f"{FAR_LINK}/{model}": partial(time_auto, model) for model in MODELS},
    **{f"{CHAT_LINK}/SmolLM2, {trained}": partial(time_chat, trained) for trained in chat.MODELS},
}


def table(results: Results) -> Rows:
    yield ["Model", "No exchange, ms", "`gsbp` over that", "DDP over `gsbp`", "The same in bytes"]
    for model in MODELS:
        timed = results[f"{FAST_LINK}/{model}"]
        gains = (f"{median(_ratios(timed, 'dense', 'gsbp', of)):.1f}" for of in ("ms", "bytes"))
        yield [model, _ms_alone(timed), _over_no_exchange(timed), *gains]


def variants(results: Results) -> Rows:
    links = f"{FAST_LINK}, different data", f"{FAST_LINK}, through a hub", FAR_LINK
    yield ["Model", "Different data", "Through a hub", f"`auto` at {FAR_LINK}"]
    for model in MODELS:
        yield [model, *(_over_no_exchange(results[f"{link}/{model}"]) for link in links)]


def of_chat(results: Results) -> Rows:
    yield ["Trained", "No exchange, ms", "`gsbp` over that"]
    for trained in chat.MODELS:
        timed = results[f"{CHAT_LINK}/SmolLM2, {trained}"]
        yield [trained, _ms_alone(timed), _over_no_exchange(timed)]


def _ms_alone(timed: Results) -> str:
    return f"{median(Stretch(*each).ms for each in timed[ALONE]['stretches']):,.0f}"


def _ratios(timed: Results, over: str, under: str, figure: str = "ms") -> list[float]:
    """One for each turn, since the machine's speed drifts."""
    figures = ([getattr(Stretch(*s), figure) for s in timed[m]["stretches"]] for m in (over, under))
    return [first / second for first, second in zip(*figures, strict=True)]


def _over_no_exchange(timed: Results) -> str:
    ratios = _ratios(timed, "gsbp", ALONE)
    return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


if __name__ == "__main__":
    for model in "ResNet-18", "Transformer":
        timed = time_default(model, Path())
        print(f"{model}: {_over_no_exchange(timed)} times a step with no exchange", flush=True)
