"""A state that an earlier release saved opens whole, and continues under today's rule."""

import dataclasses
import json
from functools import cache

import pytest
import safetensors.torch
import torch

from gsbp_ray import SetupError
from gsbp_ray.compression.state.portable_state import from_bytes
from gsbp_ray.compression.state.resizing import own_weights
from harness.ranks import run_ranks
from tests.released.conftest import of_release
from tests.released.scripts import (
    CASES,
    E02DD01_CASES,
    LAST_STEP,
    PORTABLE_CASE,
    SAVED_AGAIN_AFTER,
    STRIDES,
    Case,
    NoisyBowl,
    Script,
    SplitScript,
    cases_by_workers,
)

LATER_RELEASES = "e02dd01", "57259ca", "e1f93b6"
RELEASES = {"fbc7a37": CASES} | dict.fromkeys(LATER_RELEASES, E02DD01_CASES)
each_case = pytest.mark.parametrize(
    ("release", "name"),
    [of_release(release, name) for release, cases in RELEASES.items() for name in cases],
)


def _own(state):
    return state.get("hook") or state["optimizer"]["gsbp"]


def _continue(rank, cases, folder):
    results = {}
    for name, case in cases.items():
        try:
            results[name] = _continue_one(rank, case, folder / name / f"rank-{rank}.pt")
        except Exception as error:
            error.add_note(f"In the case {name}")
            raise
    return results


def _continue_one(rank, case, path):
    script = Script(case, rank).load(path.read_bytes())
    opened = {"totals": script.totals(), "state": script.save(), "local": script.local_weights()}
    # Once before any step, and once after some.
    again = Script(case, rank).load(opened["state"]).train_to(SAVED_AGAIN_AFTER)
    if case.method == "gsbp" and not case.hook:
        drained = Script(case, rank).load(path.read_bytes())
        drained.optimizer.drain()
        with drained.optimizer.shared_weights():
            opened["drained"] = drained.local_weights()
    return opened | {
        "global": script.global_weights(),
        "ending": script.ending(),
        "last_global": script.global_weights(),
        "saved again": Script(case, rank).load(again.save()).ending(),
        "never saved": Script(case, rank).train_to(LAST_STEP).global_weights(),
    }


@pytest.fixture(scope="module")
def ranks_of(stored_by):
    """For each rank of a case: the saved state, the totals then, and today's results."""

    @cache
    def run(release, workers):
        cases = {n: RELEASES[release][n] for n in cases_by_workers(RELEASES[release])[workers]}
        return run_ranks(workers, _continue, cases, stored_by(release) / "states")

    def each_rank(release, name):
        folder = stored_by(release) / "states"
        expected = json.loads((folder / "expected.json").read_text())[name]
        for rank, results in enumerate(run(release, RELEASES[release][name].workers)):
            saved = torch.load(folder / name / f"rank-{rank}.pt", weights_only=True)
            yield saved, expected[rank]["totals"], results[name]

    return each_rank


def _heading(state, stride, momentum):
    """Where a replica's residual would take the global weights, besides what the momentum will."""
    shared = state["method"].get("shared_weights", state["method"].get("global_weights"))
    return shared + (torch.cat(own_weights(state)) - shared) / (stride * (1 - momentum))


@each_case
def test_its_tensors_open_as_they_were_saved(ranks_of, release, name):
    for saved, _, now in ranks_of(release, name):
        opened = from_bytes(now["state"])
        then, today = _own(saved), _own(opened)
        torch.testing.assert_close(
            opened["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0
        )
        for key, tensor in then["method"].items():
            is_warm_start = (release, key[0]) == ("fbc7a37", "q")  # of another rank of PowerSGD
            is_of_the_draw = name.startswith("hook-gsbp") and key != "residual"
            if not (is_warm_start or is_of_the_draw):
                now_named = "shared_weights" if key == "global_weights" else key
                if tensor.dim() == 2 and key == "velocity":  # by blocks, of which the last is short
                    tensor = tensor.flatten()[: len(today["method"][key])].bfloat16()
                assert torch.equal(today["method"][now_named], tensor), key
        if release == "fbc7a37" and today.get("notes", {}).get("outer_momentum") and then["steps"]:
            stride = STRIDES.get(today["identity"]["place"]["replicas"], 1)
            ours = _heading(today, 1, today["notes"]["outer_momentum"])
            torch.testing.assert_close(ours, _heading(then, stride, 0))
        else:
            weights = own_weights(today) if "weights" in today else None
            torch.testing.assert_close(weights, then.get("weights"), rtol=0, atol=0)


@pytest.mark.parametrize("name", E02DD01_CASES)
@pytest.mark.parametrize("release", list(map(of_release, LATER_RELEASES)))
def test_its_weights_are_those_of_the_release(ranks_of, stored_by, release, name):
    """For `gsbp`, e02dd01 showed the shared weights, with what was in flight."""
    folder, ranks = stored_by(release) / "states" / name, list(ranks_of(release, name))
    for rank, (_, _, now) in enumerate(ranks):
        then = safetensors.torch.load_file(folder / f"weights-{rank}.safetensors")
        assert torch.equal(now["local"], then["local"])
        shown = now.get("drained", now["global"]) if release == "e02dd01" else now["global"]
        # What was in flight has landed on an outer momentum that is in bf16 now.
        has_landed = release == "e02dd01" and "drained" in now
        torch.testing.assert_close(shown, then["global"], rtol=0, atol=2e-4 if has_landed else 1e-6)


@each_case
def test_it_ends_near_a_run_of_todays_that_was_never_saved(ranks_of, release, name):
    start = torch.cat([weight.detach().flatten() for weight in NoisyBowl().parameters()])
    for _, _, now in ranks_of(release, name):
        way = torch.dist(now["never saved"], start)
        assert torch.dist(now["last_global"], now["never saved"]) < 0.5 * way


@each_case
def test_saving_it_again_changes_nothing(ranks_of, release, name):
    for _, _, now in ranks_of(release, name):
        assert now["saved again"] == now["ending"]


@each_case
def test_its_totals_carry_over(ranks_of, release, name):
    for _, then, now in ranks_of(release, name):
        # Each process adds the bytes of its own set-up, in which the ranks compare their settings.
        assert now["totals"] == pytest.approx(then | {"other_bytes": now["totals"]["other_bytes"]})
        assert now["totals"]["other_bytes"] == pytest.approx(then["other_bytes"], rel=0.25)


def _open_portable(rank, path, workers):
    case = dataclasses.replace(E02DD01_CASES[PORTABLE_CASE], workers=workers)
    script = Script(case, rank).load(path.read_bytes())
    return script.local_weights(), script.train_to(LAST_STEP).global_weights()


def test_a_portable_state_opens_on_its_own_ranks_and_on_fewer(stored_by):
    folder = stored_by("e02dd01") / "states" / PORTABLE_CASE
    same, fewer = (run_ranks(n, _open_portable, folder / "portable.pt", n) for n in (3, 2))
    for rank, (local, _) in enumerate(same):
        then = safetensors.torch.load_file(folder / f"weights-{rank}.safetensors")
        assert torch.equal(local, then["local"])
    states = [_own(torch.load(folder / f"rank-{rank}.pt", weights_only=True)) for rank in range(3)]
    velocity = states[0]["method"]["velocity"].flatten()[: len(local)].bfloat16().float()
    heading = torch.stack([_heading(state, 1, 0.8) for state in states]).mean(0) - 3.2 * velocity
    torch.testing.assert_close(fewer[0][0], heading, rtol=0, atol=1e-5)
    assert torch.equal(fewer[0][1], fewer[1][1])


def _load_with_other_options(rank, folder):
    def load(**options):
        content = (folder / "optimizer-gsbp" / f"rank-{rank}.pt").read_bytes()
        return Script(Case(options=options), rank).load(content)

    load(shared_momentum=False, temperature=0.3, every=1)
    with pytest.raises(SetupError, match="saved with every=1, and is being loaded with every=2"):
        load(every=2)
    with pytest.raises(SetupError, match="with prior=True, and is being loaded with prior=False"):
        load(prior=False)


def test_options_are_compared_by_their_meaning(stored_by):
    run_ranks(3, _load_with_other_options, stored_by("fbc7a37") / "states")


def _continue_split_script(rank, folder):
    saved, script = torch.load(folder / f"rank-{rank}.pt", weights_only=True), SplitScript()
    script.optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(script.weights(), saved["local"], rtol=0, atol=0)
    then, today = saved["optimizer"]["gsbp"], script.optimizer.state_dict()["gsbp"]
    script.train(rank, 60).optimizer.finish()
    return then, today, script.loss() / saved["last_loss"]


def test_a_state_with_a_drift_kept_zeros_and_rounds_in_flight_continues(stored_by):
    for then, today, loss in run_ranks(2, _continue_split_script, stored_by("e1f93b6") / "split"):
        assert len(today["rounds"]["in_flight"]) == len(then["rounds"]["in_flight"]) > 0
        drifts = (
            then["notes"]["drift"]["tensors"]["drift"],
            today["notes"]["drift"]["drift"].float(),
        )
        assert float(drifts[1].norm()) == pytest.approx(float(drifts[0].norm()), rel=0.01)
        assert loss < 1.002
