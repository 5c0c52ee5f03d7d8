"""The dashboard in a real Chromium, on a real cluster."""

import json
import re
import shlex

import pytest
import yaml
from playwright.sync_api import expect

from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.script import ScriptSpec
from harness.service import REPOSITORY, serve, wait_until
from tests.support.browser import browsing, press
from tests.support.language import text_data
from tests.support.servers import free_port

pytestmark = pytest.mark.full

NAME = "=1+1 <img src=x onerror=alert(1)> it's $HOME"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serve(
        tmp_path_factory.mktemp("home"), "--script-root", REPOSITORY / "examples"
    ) as running:
        yield running


def test_a_job_from_the_form_to_a_comparison(service):
    with browsing(str(service.client.base_url)) as (page, errors):
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        page.get_by_role("link", name="New job").last.click()
        page.get_by_label("Job name").fill(NAME)
        page.get_by_label("Epochs").fill("5000")
        page.get_by_label("Ratio", exact=True).fill("auto")
        spec = {"name": NAME, "compression": {"ratio": "auto"}, "training": {"epochs": 5000}}
        assert yaml.safe_load(page.inner_text("#yaml")) == spec
        assert json.loads(shlex.split(page.inner_text("#curl"))[-1]) == spec
        page.keyboard.press("Enter")

        def points():
            return int(page.get_by_label("Chart: Loss").get_attribute("data-points") or 0)

        expect(page.locator("h1")).to_contain_text(NAME)
        early = wait_until(points)
        wait_until(lambda: points() > early)
        tile = page.locator(".tiles .card", has_text="Ratio of all bytes")
        expect(tile).to_contain_text(re.compile(r"bytes[\d.]+xsteps alone: [\d.,]+x"))
        legend = page.get_by_label("Chart: Compression ratio")
        expect(legend).to_contain_text(re.compile("All bytes.*Steps alone"))
        expect(page.locator(".heat canvas")).to_have_count(13)
        expect(page.locator("#decisions tbody tr").nth(1)).to_contain_text("Mbit/s")
        for title in ("Ratio in use", "Period in use", "Delay in use"):
            expect(page.get_by_label(f"Chart: {title}").locator("canvas")).to_be_visible()
        press(page, "Stop")
        expect(page.locator("h1 .state")).to_have_text("stopped")
        job_id = page.url.rpartition("/")[2]
        stopped_at = service.job(job_id)["progress"]["step"]
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the model").click()
        assert download.value.path().stat().st_size > 700_000
        press(page, "Resume")
        expect(page.locator("#log")).to_contain_text(f"from the checkpoint of step {stopped_at}.")
        press(page, "Stop")
        expect(page.locator("h1 .state")).to_have_text("stopped")

        page.get_by_role("link", name="Compare with dense").click()
        page.get_by_label("Epochs").fill("3")
        page.get_by_label("Ratios").fill("100")
        page.get_by_label("Seeds").fill("4")
        press(page, "Start the comparison")
        expect(page.locator(".verdict")).to_contain_text(re.compile(r"[Rr]un (dense|gsbp)"))
        page.get_by_label("What if the link").select_option("10")
        expect(page.locator(".verdict")).to_contain_text("projected for 10 Mbit/s")
        page.reload()
        expect(page.get_by_role("columnheader", name="Step, projected")).to_be_visible()

        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_label("Search names").fill("seed 4")
        expect(page.locator("tbody tr")).to_have_count(2)
        for box in page.get_by_role("checkbox").all():
            box.check()
        press(page, "Overlay 2 jobs")
        expect(page.locator("tbody code")).to_have_text(["compression.method", "compression.ratio"])
        expect(page.locator("canvas")).to_have_count(4)
        assert page.locator("main img").count() == 0
        assert errors == []


def test_a_comparison_of_language_models_is_stopped_resumed_and_acted_on(service, tmp_path):
    data = text_data(tmp_path)
    (tmp_path / "picture.png").touch()
    spec = {
        "model": {"name": "gpt-mini", "options": {"layers": 1, "width": 64}},
        "data": data | {"path": str(tmp_path)},
        "training": {"max_steps": 300, "batch_size": 8, "eval_every_steps": 100},
    }
    made = service.client.post("/v1/comparisons", json={"spec": spec, "seeds": [1, 2]}).json()
    path, [halfway, _] = f"/v1/comparisons/{made['id']}", made["entries"][1]["job_ids"]
    with browsing(str(service.client.base_url), f"/#/comparisons/{made['id']}") as (page, errors):
        service.wait_for_steps(halfway)
        service.client.post(f"{path}/stop").raise_for_status()
        expect(page.locator("h1 .state")).to_have_text("stopped")
        expect(page.locator(".verdict")).to_contain_text("No verdict: the comparison was stopped")
        press(page, "Resume")
        expect(page.get_by_text("4 of 4 runs finished")).to_be_visible()
        expect(page.get_by_role("columnheader", name="Against dense, nats")).to_be_visible()
        result = service.client.get(path).json()
        assert (result["score_name"], result["seeds"]) == ("eval_loss", [1, 2])
        assert result["entries"][0]["score"]["mean"] < result["target"] < 1
        summary = service.job(result["entries"][0]["job_ids"][0])["summary"]
        assert summary["steady"]["steps"] == 290

        page.get_by_role("button", name="Start a job with").click()
        expect(page.locator("#data")).to_contain_text("1 left out, as it is an image: picture.png")
        expect(page.locator("h1 .state")).to_have_text("succeeded")
        expect(page.get_by_text("Tokens a second")).to_be_visible()
        job = service.job(page.url.rpartition("/")[2])
        assert job["spec"] == result["recommendation"]["spec"]
        assert errors == []
    assert service.run("export", job["id"], "-o", tmp_path / "model").returncode == 0
    for path in (tmp_path / "model").iterdir():
        assert path.read_bytes() == (service.home / "runs" / job["id"] / path.name).read_bytes()
    assert len(list((tmp_path / "model").iterdir())) == 4


def test_the_form_has_every_field_and_shows_errors_beside_them(service):
    with browsing(str(service.client.base_url)) as (page, _):
        page.get_by_role("link", name="New job").first.click()
        page.get_by_label("Epochs").fill("many")
        script = ScriptSpec(path="a.py").model_dump()
        places = {
            f"{section}.{name}" if name else section
            for section, fields in (JobSpec(sites={}).model_dump() | {"script": script}).items()
            for name in (fields if isinstance(fields, dict) else [None])
        }
        assert (
            set(page.eval_on_selector_all("input, select", "all => all.map(e => e.id)")) == places
        )
        press(page, "Start the job")
        expect(page.get_by_label("Epochs")).to_be_focused()
        expect(page.get_by_label("Epochs")).to_have_accessible_description(
            re.compile("Enter a whole number")
        )
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_it_asks_for_the_token_and_reconnects_after_a_restart(tmp_path):
    port, token = free_port(), {"GSBP_TOKEN": "s3cret"}
    flags = "--port", str(port), "--ray-address", f"http://127.0.0.1:{free_port()}"
    with (
        serve(tmp_path, *flags, **token) as first,
        browsing(str(first.client.base_url)) as (page, _),
    ):
        page.get_by_label("token").fill("wrong")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("not the service's token")
        page.get_by_label("token").fill("s3cret")
        press(page, "Sign in")
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        first.process.kill()
        expect(page.get_by_text("The service does not answer")).to_be_visible()
        with serve(tmp_path, *flags, **token) as second:
            second.client.headers["authorization"] = "Bearer s3cret"
            second.submit({"name": "after the restart"})
            expect(page.get_by_role("link", name="after the restart")).to_be_visible()
            expect(page.get_by_text("The service does not answer")).to_be_hidden()
            press(page, "Sign out")
            expect(page.get_by_label("token")).to_be_visible()
            assert page.context.cookies() == []


def test_a_script_from_the_form_shows_its_own_figures(service):
    with browsing(str(service.client.base_url), "#/new") as (page, errors):
        page.get_by_label("Your own script").fill("as_a_job.py")
        page.get_by_label("Arguments").fill("""--title "it's two" $HOME ''""")
        script = {"path": "as_a_job.py", "args": ["--title", "it's two", "$HOME", ""]}
        assert yaml.safe_load(page.inner_text("#yaml"))["script"] == script
        page.get_by_label("Arguments").fill("--steps 120")
        press(page, "Start the job")
        expect(page.locator("h1 .state")).to_have_text("succeeded")
        for title in ("Loss", "accuracy", "Compression ratio"):
            expect(page.get_by_label(f"Chart: {title}").locator("canvas")).to_be_visible()
        expect(page.locator(".tiles")).to_contain_text("120 of 120")
        page.get_by_role("link", name="Clone").click()
        expect(page.get_by_label("Arguments")).to_have_value("--steps 120")
    assert errors == []
