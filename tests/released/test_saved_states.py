"""A script's saved state continues as it would have in the release that saved it."""

import json
from functools import cache

import pytest
import torch

from harness.ranks import run_ranks
from tests.released.scripts import CASES, SAVED_AGAIN_AFTER, Script, cases_by_workers

# Its products and its QR round differently on each processor. The weights are about 1 in size.
POWERSGD_TOLERANCE = 1e-5


def _continue(rank, names, folder):
    results = {}
    for name in names:
        try:
            results[name] = _continue_one(rank, CASES[name], folder / name / f"rank-{rank}.pt")
        except Exception as error:
            error.add_note(f"In the case {name}")
            raise
    return results


def _continue_one(rank, case, path):
    script = Script(case, rank).load(path.read_bytes())
    # Once before any step, and once after some.
    again = Script(case, rank).load(script.save()).train_to(SAVED_AGAIN_AFTER)
    return {
        "totals": script.totals(),
        "ending": script.ending(),
        "saved again": Script(case, rank).load(again.save()).ending(),
    }


@pytest.fixture(scope="module")
def ranks_of(stored):
    """For each rank of a case, the released code's results and today's."""
    expected = json.loads((stored / "states" / "expected.json").read_text())

    @cache
    def run(workers):
        return run_ranks(workers, _continue, cases_by_workers()[workers], stored / "states")

    def pairs(name):
        return zip(expected[name], [rank[name] for rank in run(CASES[name].workers)], strict=True)

    return pairs


@pytest.mark.parametrize("name", CASES)
def test_it_ends_with_the_released_local_and_global_weights(ranks_of, name):
    for then, now in ranks_of(name):
        for which, weights in then["ending"].items():
            if CASES[name].method == "powersgd":
                weights = pytest.approx(weights, abs=POWERSGD_TOLERANCE)
            assert now["ending"][which] == weights, which


@pytest.mark.parametrize("name", CASES)
def test_saving_it_again_changes_nothing(ranks_of, name):
    for _, now in ranks_of(name):
        assert now["saved again"] == now["ending"]


@pytest.mark.parametrize("name", CASES)
def test_its_totals_carry_over(ranks_of, name):
    for then, now in ranks_of(name):
        for total, saved in then["totals"].items():
            if total == "other_bytes" and "adamw" in name and torch.__version__ < "2.7":
                continue  # ranks compare their optimizers at set-up, and its AdamW has a key less
            expected = pytest.approx(saved, abs=1e-9) if total.endswith("seconds") else saved
            assert now["totals"][total] == expected, total
