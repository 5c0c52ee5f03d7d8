"""A comparison's projection against the same jobs on a shaped link."""

import json

import pytest

from gsbp_api.comparisons.projection import Link, project_step_ms
from gsbp_ray.records.run import Summary
from harness.hosts import run_on, two_hosts

pytestmark = pytest.mark.full

# So slow that the shaper sets the step's time, and the processor's speed hardly counts.
STEPS, RATES_MBIT = 8, {"dense": 8, "fp16": 4}


def test_the_projected_wait_is_the_real_one():
    with two_hosts() as hosts:
        output = run_on(
            hosts, 1, "-m", "tests.full.shaped_runs", str(STEPS), json.dumps(RATES_MBIT)
        )
    runs = {
        method: [Summary(**summary) for summary in pair]
        for method, pair in json.loads(output.splitlines()[-1]).items()
    }
    for method, (measured, real) in runs.items():
        link = Link(RATES_MBIT[method])
        projected = project_step_ms(method, measured, runs["dense"][0], STEPS, link)
        assert projected == pytest.approx(real.pace.step_ms, rel=0.25)
