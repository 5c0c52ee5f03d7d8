"""A hub's folder that an earlier release wrote opens whole, and its run goes on."""

import shutil
import signal

import pytest
import safetensors.torch
import torch

from harness.sites import LiveHub
from tests.released.scripts import SplitScript


@pytest.fixture
def stored(stored_by, tmp_path):
    return shutil.copytree(stored_by("e1f93b6") / "hubs", tmp_path / "hubs")


def take_part(code, steps, state=None):
    script = SplitScript(join=code)
    if state:
        saved = torch.load(state, weights_only=True)
        script.model.load_state_dict(saved["model"])
        script.optimizer.load_state_dict(saved["optimizer"])
    script.train(script.optimizer.site % 2, steps).optimizer.finish()
    return script.weights(), script.optimizer.stats().steps


def test_an_ended_run_gives_its_weights_for_the_same_keys(stored):
    keys = (stored / "ended" / "join-code").read_text().partition("@")[0]
    then = safetensors.torch.load_file(stored / "ended" / "model.safetensors")
    with LiveHub(stored / "ended") as hub:
        assert hub.code.partition("@")[0] == keys
        weights, steps = hub.site(take_part, 5).result()
    assert steps == 0
    assert all(torch.equal(tensor, then[name].to(tensor)) for name, tensor in weights.items())


def test_a_killed_hub_has_all_its_entries_and_goes_on(stored):
    before_them = safetensors.torch.load_file(stored / "killed" / "model.safetensors")
    after_them = safetensors.torch.load_file(stored / "killed.safetensors")
    with LiveHub(stored / "killed") as hub:
        hub.process.signal(signal.SIGTERM)
        hub.process.result()
        for name, tensor in hub.weights().items():
            assert tensor.dist(after_them[name]) < 0.01 * before_them[name].dist(after_them[name])
        last = hub.entries()[-1]
        hub.start()
        sites = [hub.site(take_part, last["step"] + 60) for _ in range(2)]
        (first, _), (second, _) = (site.result() for site in sites)
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert hub.entries()[-1]["step"] == last["step"] + 60


def test_a_sites_state_starts_a_new_hub(stored, tmp_path):
    with LiveHub(tmp_path / "new", min=1) as hub:
        weights, steps = hub.site(take_part, 1, stored / "site.pt").result()
    saved = torch.load(stored / "site.pt", weights_only=True)["model"]
    assert steps == 21
    torch.testing.assert_close(weights, dict(saved), rtol=0, atol=0.04)  # of one step, from 0.4
