"""A job with sites, from the service to `gsbp join`, each with its own Ray, and in the browser."""

import json
import subprocess
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

from harness.service import BIN, REPOSITORY, clean_environment, gsbp, serve, wait_until
from tests.support.browser import browsing, press
from tests.support.servers import free_port

pytestmark = pytest.mark.full

NAME = "<img src=x onerror=alert(1)>"


@contextmanager
def joining(code, home, *flags):
    environment = clean_environment(GSBP_HOME=str(home), GSBP_SITE=NAME)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [BIN / "gsbp", "join", code, *flags], env=environment, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_sites_join_a_job_outlast_its_hub_are_removed_and_end_with_it(tmp_path):
    spec = {
        "sites": {"listen": f"127.0.0.1:{free_port()}", "min": 2},
        "cluster": {"workers": 1},
        "training": {"epochs": 10_000, "eval_every_steps": 500},
    }
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))
    with serve(tmp_path / "home") as service:
        submitted = service.run("submit", path)
        job_id = submitted.stdout.strip()
        code = service.job(job_id)["join_code"]
        assert f"gsbp join {code}" in submitted.stderr

        def sites():
            return service.client.get(f"/v1/jobs/{job_id}/sites").json()["sites"]

        with browsing(str(service.client.base_url), f"#/jobs/{job_id}") as (page, errors):
            expect(page.locator("#join-command")).to_have_text(f"gsbp join {code}")
            with joining(code, tmp_path / "first") as first:
                service.wait_for_steps(job_id)
                assert "Mbit/s up" in gsbp("doctor", "--join", code).stdout
                [hub] = service.processes("gsbp_ray.exchange.hub.server")
                hub.kill()
                reached = service.metrics(job_id)[-1]["step"]
                wait_until(lambda: service.metrics(job_id)[-1]["step"] > reached + 200)
                assert service.job(job_id)["notice"] is None  # nothing was restarted
                assert service.client.delete(f"/v1/jobs/{job_id}/sites/0").status_code == 409

                expect(page.locator("#sites tbody tr").nth(1)).to_contain_text(f"1: {NAME}training")
                page.once("dialog", lambda dialog: dialog.accept())
                press(page, "Remove")
                assert "removed from the run" in first.communicate(timeout=120)[0]
                assert first.returncode == 1
                expect(page.locator("#sites tbody tr").nth(1)).to_contain_text("removed")
            assert not errors

        with joining(code, tmp_path / "second") as second:
            wait_until(lambda: sites()[1]["state"] == "training")
            assert service.run("stop", job_id, "--wait").returncode == 0
            output = second.communicate(timeout=120)[0]
            assert second.returncode == 0, output
        wait_until(lambda: not service.processes("gsbp_ray.exchange.hub.server"))

        [theirs] = map(
            safetensors.torch.load_file, tmp_path.glob("second/runs/*/model.safetensors")
        )
        ours = safetensors.torch.load(service.client.get(f"/v1/jobs/{job_id}/model").content)
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)
        shown = [
            service.client.get(f"/v1/jobs{p}").text
            for p in ("", f"/{job_id}/metrics", f"/{job_id}/logs")
        ]
        assert code[6:90] not in "".join([*shown, output, (service.home / "serve.log").read_text()])

        stopped_at = service.job(job_id)["progress"]["step"]
        assert service.run("resume", job_id).returncode == 0
        wait_until(lambda: service.metrics(job_id)[-1]["step"] > stopped_at + 20)
        assert service.job(job_id)["join_code"] == code


def test_a_script_job_waits_for_a_site_which_runs_its_own_copy(tmp_path):
    script = REPOSITORY / "examples/with_sites.py"
    spec = {"script": {"path": str(script)}, "cluster": {"workers": 1}}
    with serve(tmp_path / "home", "--script-root", str(script.parent)) as service:
        sites = {"listen": f"127.0.0.1:{free_port()}", "min": 2}
        job = service.client.post("/v1/jobs", json=spec | {"sites": sites}).json()
        code = job["join_code"]
        with browsing(str(service.client.base_url), f"#/jobs/{job['id']}") as (page, errors):
            expect(page.locator("main")).to_contain_text("waits for sites: 1 of 2", timeout=90_000)
            expect(page.get_by_role("button", name="Copy")).to_be_visible()
            assert "--script PATH" in gsbp("join", code).stderr
            with joining(code, tmp_path / "site", "--script", script) as site:
                output = site.communicate(timeout=180)[0]
                assert site.returncode == 0, output
            wait_until(lambda: service.job(job["id"])["state"] == "succeeded")
            assert not errors
        sites = service.client.get(f"/v1/jobs/{job['id']}/sites").json()["sites"]
        assert [site["share"] > 0.1 for site in sites] == [True, True]
