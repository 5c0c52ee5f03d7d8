"""A program that was written against the release finds all that it uses."""

import json

import pytest

import gsbp_ray
from gsbp_api.client import Client, JobSpec
from tests.released.conftest import FIXTURES
from tests.released.interface import breaks, describe

RELEASED = json.loads((FIXTURES / "e02dd01" / "interface.json").read_text())

RATIO = "python > gsbp_ray.register_ddp_hook > ratio"
PORT = "command > gsbp > serve > --port"
WORKERS = "spec > cluster > workers"
JOB = "route > GET /v1/jobs/{job_id}"
STATE = f"{JOB} > 200 > application/json > state"


# What the list holds, though no program could rely on it.
NOT_PROMISED = (
    # It took the package's private types: only register_ddp_hook makes a handle.
    "python > gsbp_ray.HookHandle > __init__ > ",
    # The training loop's own, which no page showed.
    "python > gsbp_api.client.Metric > set_scores",
    # Outside a job None stands for the old default, as tests/script/test_job_settings.py checks.
    *(
        f"python > gsbp_ray.{owner} > {name}: default was {default!r}, and is None"
        for owner in ("CompressedOptimizer > __init__", "register_ddp_hook")
        for name, default in {"method": "gsbp", "seed": 0}.items()
    ),
    # The service always refused ratios outside these bounds, but its schema left them out.
    *(
        f"route > POST /v1/comparisons > body application/{kind} > ratios > []: {bound}"
        for kind in ("json", "yaml")
        for bound in ("minimum was None, and is 1.0", "maximum was None, and is 100000.0")
    ),
)


def test_nothing_public_is_gone_or_narrowed(service, release):
    released = json.loads((FIXTURES / release / "interface.json").read_text())
    found = breaks(released, describe(service))
    assert "\n".join(text for text in found if not text.startswith(NOT_PROMISED)) == ""


def test_each_method_still_takes_its_options(release):
    for method, options in json.loads((FIXTURES / release / "methods.json").read_text()).items():
        spec = JobSpec(compression={"method": method, "options": options})
        assert spec.compression.method == method
        assert spec.compression.options.items() >= options.items()


def test_changes_to_the_code_are_noticed(service, monkeypatch):
    monkeypatch.delattr(gsbp_ray.HookHandle, "residual_norm")
    monkeypatch.setattr(Client, "export", lambda self, path, job_id, best=True: None)
    found = "\n".join(breaks(RELEASED, describe(service)))
    assert "HookHandle > residual_norm is gone" in found
    assert "export > path: position was 2, and is 1" in found
    assert "export > best: default was False, and is True" in found


@pytest.mark.parametrize(
    "name", [RATIO, PORT, WORKERS, JOB, STATE, "environment > GSBP_CACHE", "prometheus > gsbp_jobs"]
)
def test_a_removal_is_a_break(name):
    rest = {other: facts for other, facts in RELEASED.items() if other != name}
    assert list(breaks(RELEASED, rest)) == [f"{name} is gone"]


@pytest.mark.parametrize(
    ("name", "facts", "is_break"),
    [
        (RATIO, {"position": 3}, True),
        (RATIO, {"required": True}, True),
        (PORT, {"variables": ["PORT"]}, True),
        (PORT, {"variables": ["PORT", "GSBP_PORT"]}, False),
        (WORKERS, {"default": 4}, True),
        (WORKERS, {"maximum": 8}, True),
        (WORKERS, {"maximum": 10**6}, False),
        (WORKERS, {"types": ["string"]}, True),
        (WORKERS, {"types": ["number", "null"]}, False),
        (STATE, {"choices": ["queued"]}, True),
        (STATE, {"always": False}, True),
        (f"{JOB} > query new", {"required": True}, True),
        (f"{JOB} > query new", {"default": 1}, False),
    ],
)
def test_narrowing_is_a_break_and_widening_is_not(name, facts, is_break):
    changed = RELEASED | {name: RELEASED.get(name, {}) | facts}
    assert bool(list(breaks(RELEASED, changed))) == is_break
