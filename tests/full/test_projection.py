"""A comparison's projection against the same jobs on a shaped link."""

import json

import pytest

from gsbp_api.comparisons.projection import Link, added_s_per_byte, project_step_ms
from gsbp_ray.records.run import Metric, Summary
from harness.hosts import run_on, two_hosts

pytestmark = pytest.mark.full

# So slow that the shaper sets the step's time, and the processor's speed hardly counts.
STEPS, RATES_MBIT = 8, {"dense": 8, "fp16": 4, "gsbp": 1}


def test_the_projected_wait_is_the_real_one():
    with two_hosts() as hosts:
        output = run_on(
            hosts, 1, "-m", "tests.full.shaped_runs", str(STEPS), json.dumps(RATES_MBIT)
        )
    runs = {
        method: [(Summary(**summary), Metric(**last)) for summary, last in pair]
        for method, pair in json.loads(output.splitlines()[-1]).items()
    }
    dense = runs["dense"][0][0]
    for method, ((measured, last), (real, real_last)) in runs.items():
        link = Link(RATES_MBIT[method])
        projected = project_step_ms(method, measured, dense, STEPS, link)
        if method != "gsbp":  # whose step is mostly the processor's
            assert projected == pytest.approx(real.pace.step_ms, rel=0.25)
        added_s = STEPS * (projected - measured.pace.step_ms) / 1000
        added_s += last.other_bytes * added_s_per_byte(dense, STEPS, link)
        assert last.elapsed_s + added_s == pytest.approx(real_last.elapsed_s, rel=0.25), method
