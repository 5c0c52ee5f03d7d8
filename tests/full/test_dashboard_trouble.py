"""The dashboard in a real Chromium when things go wrong. Results are written in place of Ray."""

import random
import re

import pytest
import safetensors.numpy
import sqlalchemy as sa
from playwright.sync_api import expect

from gsbp_api.job_store import JobStore
from gsbp_ray.records.run import DecisionRecord, Heartbeat, Result, Run, Status, Summary, now
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from harness.records import metric
from harness.service import serve, wait_until
from tests.support.browser import browsing, press
from tests.support.servers import free_port

pytestmark = [pytest.mark.full, pytest.mark.timeout(120)]

NAME = "<img src=x onerror=alert(1)> " + "long" * 30


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    no_ray = "--ray-address", f"http://127.0.0.1:{free_port()}"
    with serve(tmp_path_factory.mktemp("home"), *no_ray) as running:
        yield running


@pytest.fixture(scope="module")
def end(service):
    """Ends a queued job with these scores, or fails it with this reason."""
    engine = sa.create_engine(f"sqlite:///{service.home}/jobs.db")
    store = JobStore(engine, Storage(str(service.home / "runs")), None)

    def end_job(job_id, result, step_ms=100, sent=10**8):
        if isinstance(result, str):
            assert store.change(job_id, "queued", state="failed", reason=result)
            return job_id
        figures = {"scores": result, "step_ms": step_ms, "dense_bytes": 10**8}
        records = [
            metric(
                step,
                **figures,
                bytes_sent=sent * step // 100,
                elapsed_s=step * step_ms / 1000,
                eval_samples=10_000,
            )
            for step in (50, 100)
        ]
        store.storage.folder(job_id).metrics.add(0, records)
        summary = Summary(**figures, busy_ms=20, bytes_sent=sent).model_dump()
        values = {"summary": summary, "progress": {"step": 100, "total_steps": 100}}
        assert store.change(
            job_id, "queued", state="succeeded", reason=None, finished_at=now(), **values
        )
        return job_id

    yield end_job
    engine.dispose()


@pytest.fixture(scope="module")
def browser(service):
    with browsing(str(service.client.base_url)) as (page, errors):
        yield page, errors


@pytest.fixture
def page(browser):
    page, errors = browser
    page.set_viewport_size({"width": 1280, "height": 600})
    page.evaluate("sessionStorage.clear()")
    yield page
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []


def go(page, address):
    page.evaluate("address => { location.hash = address }", f"#/{address}")


def confirmed(page, title):
    """Presses the button, agrees, and returns what was asked."""
    asked = []
    page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.accept()))
    press(page, title)
    return asked[0]


@pytest.fixture
def comparison(service, end):
    """gsbp is as good as dense, with a delay it is ruined, and topk fails."""
    body = {"spec": {"name": NAME}, "methods": ["gsbp", "topk"], "also": [{"delay": 1}]}
    made = service.client.post("/v1/comparisons", json=body).json()
    good, ruined = {"accuracy": 0.9}, {"accuracy": 0.05}
    results = (good,), (good, 25, 10**6), ("training has diverged",), (ruined, 21, 10**6)
    for entry, result in zip(made["entries"], results, strict=True):
        for job_id in entry["job_ids"]:
            end(job_id, *result)
    return made


def test_the_verdict_names_failures_and_never_changes_in_silence(page, comparison):
    go(page, f"comparisons/{comparison['id']}")
    verdict = page.locator(".verdict")
    expect(verdict).to_contain_text(
        re.compile(r"^Use gsbp at 100x: it is 4.0 times \(4.0 to 4.0\)")
    )
    expect(verdict).to_contain_text("topk at 100x failed on seeds 0, 1, 2: training has diverged.")
    expect(verdict).to_contain_text("gsbp at 100x (delay 1) is much worse than dense, by 85.0")
    expect(page.locator("tbody tr").nth(1)).to_contain_text("90.0% ± 0.6")
    expect(page.locator("h1 .state")).to_have_text("3 failed")

    page.locator("tbody tr").nth(1).get_by_role("link", name="2").click()
    expect(page.get_by_role("link", name="Its comparison")).to_be_visible()
    assert "will have no verdict" in confirmed(page, "Delete")
    expect(page.locator("h1")).to_have_text("Jobs")
    go(page, f"comparisons/{comparison['id']}")
    expect(verdict).to_contain_text("No verdict: 1 of its runs was deleted")
    press(page, "Resume")
    expect(verdict).to_contain_text("Too early to tell: 8 of 12")
    press(page, "Stop all")
    expect(page.locator("h1 .state")).to_have_text("stopped")
    assert "12 jobs go too" in confirmed(page, "Delete with its jobs")
    expect(page.get_by_text("No comparisons yet")).to_be_visible()


def test_a_projection_a_phone_the_report_and_more_seeds(page, comparison, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    go(page, f"comparisons/{comparison['id']}?x=time")
    page.get_by_label("What if the link").select_option("10")
    page.get_by_label("Latency").select_option("50")
    expect(page.locator(".verdict")).to_contain_text("for 10 Mbit/s and 50 ms more latency")
    for title in ("Accuracy, projected", "Step time, projected"):
        expect(page.get_by_role("heading", name=title)).to_be_visible()
    expect(page.get_by_label("Chart: Step time")).to_contain_text("970 ms")
    widths = "[...document.querySelectorAll('html, .scrolls')].map(e => e.scrollWidth)"
    assert max(page.evaluate(widths)) <= 390

    with page.expect_download() as download:
        page.get_by_role("link", name="Export as HTML").click()
    download.value.save_as(path := tmp_path / "report.html")
    report, addresses = page.context.browser.new_page(), []
    report.on("request", lambda request: addresses.append(request.url))
    report.goto(path.as_uri())
    assert report.inner_text("h1") == NAME
    assert report.inner_text(".verdict") == page.inner_text(".verdict")
    assert (report.locator("polyline").count(), addresses) == (6, [path.as_uri()])
    for words in "not reached", "the curves show seed 0", "0: failed":
        assert all(words in each.inner_text("body") for each in (report, page))
    report.close()

    page.once("dialog", lambda dialog: dialog.accept("2"))
    press(page, "Add seeds")
    expect(page.locator(".verdict")).to_contain_text(re.compile("^Use gsbp.*yet to end"))
    expect(page.get_by_text("9 of 20 runs finished")).to_be_visible()
    press(page, "Stop all")
    expect(page.locator(".verdict")).to_contain_text(
        re.compile("^Use gsbp.*Added runs are missing")
    )
    expect(page.get_by_text("9 of 20 runs finished")).to_be_visible()


def press_twice(page, title):
    """Before the page has heard of the first press."""
    page.get_by_role("button", name=title).evaluate("button => { button.click(); button.click() }")


def test_the_list_a_rate_of_zero_and_a_second_press(service, page, comparison):
    go(page, "comparisons")
    expect(page.locator("tbody tr").first).to_contain_text("Use gsbp at 100x")
    for rate in "0", "fast":
        go(page, f"comparisons/{comparison['id']}?mbit={rate}")
        expect(page.locator(".verdict")).to_contain_text("Use gsbp at 100x")
    expect(page.get_by_text("The address's mbit is ignored")).to_be_visible()
    press_twice(page, "Start a job with")
    expect(page.get_by_role("link", name="Compare with dense")).to_be_visible()
    assert [job["comparison_id"] is None for job in service.named(NAME)[:2]] == [True, False]

    page.set_viewport_size({"width": 360, "height": 640})
    go(page, "jobs")
    expect(page.get_by_text("90.0%").first).to_be_visible()
    assert page.locator(".scrolls").evaluate("list => list.scrollWidth <= list.clientWidth")
    page.set_viewport_size({"width": 390, "height": 640})
    assert page.locator("td.name").first.bounding_box()["width"] > 120


# Values that a clone is apt to lose: each is a default for some other job, or is none.
CLONED = {
    "data": [{}, {"augment": []}, {"name": "text", "path": "t"}, {"name": "csv", "path": "none"}],
    "compression": [
        *({}, {"delay": 0}, {"every": 4, "delay": 2}, {"method": "topk", "ratio": 30}),
        *({"ratio": "auto", "delay": 0}, {"ratio": "auto", "every": 1}, {"ratio": "auto"}),
    ],
    "optimizer": [
        *({}, {"clip_norm": None}, {"name": "sgd"}, {"name": "adamw", "lr": 0.001}),
        {"decay_norms_and_biases": True, "beta2": 0.999, "weight_decay": 0},
    ],
    "training": [{}, {"max_steps": None}, {"eval_every_steps": None, "epochs": 14}, {"epochs": 10}],
    "checkpoint": [{}, {"every_s": None}, {"keep_best": True}],
    "cluster": [{}, {"workers": 3, "min_workers": 2}, {"max_failures": 0}],
}


@pytest.mark.parametrize("seed", range(16))
def test_a_clone_has_the_same_spec(service, page, seed):
    choose = random.Random(seed)
    job_id = service.submit({section: choose.choice(own) for section, own in CLONED.items()})
    go(page, f"new?from={job_id}")
    press(page, "Start the job")
    page.wait_for_url("**/jobs/*")
    assert service.job(page.url.rpartition("/")[2])["spec"] == service.job(job_id)["spec"]


def test_a_preset_keeps_what_was_typed_and_errors_use_the_forms_words(page):
    go(page, "new")
    page.get_by_label("Job name").fill("mine")
    press(page, "CIFAR-10 (downloaded)")
    press(page, "Fine-tune on my images")
    for label, value in {"Job name": "mine", "Epochs": "10", "Workers": ""}.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    page.get_by_label("Path", exact=True).fill("photos")
    page.get_by_text("More cluster settings").click()
    page.get_by_label("Fewest workers").fill("5")
    press(page, "Start the job")
    expect(page.locator(".problem:visible, [role=alert]")).not_to_contain_text("min_workers")


def test_a_forced_stop_offers_the_models_that_exist(service, page):
    run = Run(spec=JobSpec(name="forced", compression={"ratio": "auto"}))
    launch = Launch(folder := Storage(str(service.home / "runs")).create(run), run)
    folder.metrics.add(0, [metric(step, ratio=50) for step in (10, 20, 310, 320)])
    plans = {1: 100, 13: 50}
    folder.write_decisions(
        [
            DecisionRecord(step=step, ratio=ratio, delay=0, reason="")
            for step, ratio in plans.items()
        ]
    )
    folder.write_status(Status(progress={"step": 310, "total_steps": 900}))
    folder.write_model(safetensors.numpy.save({}, {"step": "300", "score": "0.994"}), "best")
    launch.write_result(Result(state="stopped"))
    wait_until(lambda: service.named("forced"))
    go(page, f"jobs/{folder.id}")
    models = page.get_by_role("link", name="Download the")
    expect(models).to_have_text(["Download the best model (step 300, accuracy 99.4%)"])
    expect(page.get_by_text("Resume starts it from the beginning")).to_be_visible()
    chart = page.get_by_label("Chart: Ratio in use")
    expect(chart).to_have_attribute("data-steps", "[[1,13,310],[100,50,50]]")
    page.set_viewport_size({"width": 390, "height": 800})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 390)


def test_an_overlay_of_two_tasks_and_a_deleted_job(service, end, page):
    detector = {"model": {"name": "ssd300_vgg16"}, "data": {"name": "voc", "path": "v"}}
    ids = [
        end(service.submit({"name": "boxes"} | detector), {"map": 0.25}),
        end(service.submit({"name": "classes"}), {"accuracy": 0.75}),
        end(service.submit({"name": "gone"}), {"accuracy": 0.5}),
    ]
    go(page, f"overlay?jobs={','.join(ids)}")
    expect(page.locator("h1")).to_have_text("3 jobs overlaid")
    service.client.delete(f"/v1/jobs/{ids[2]}").raise_for_status()
    expect(page.get_by_text(f"Deleted, and so not shown: {ids[2]}")).to_be_visible()
    for title, label, value in ("mAP", "boxes", "25.0%"), ("Accuracy", "classes", "75.0%"):
        legend = page.get_by_label(f"Chart: {title}").first.locator(".u-series")
        expect(legend).to_have_text([re.compile("Steps"), f"{label}{value}"])


@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_a_cloned_rate_does_not_follow_to_another_optimizer(service, page, rate):
    go(page, f"new?from={service.submit({'optimizer': {'lr': rate, 'momentum': 0.5}})}")
    optimizer, field = (
        page.get_by_label("Optimizer", exact=True),
        page.get_by_label("Peak learning"),
    )
    expect(field).to_have_value("0.3" if rate == 0.3 else "")
    optimizer.fill("adamw")
    expect(field).to_have_value("")
    field.fill("0.02")
    optimizer.fill("sgd")
    expect(field).to_have_value("0.02")


def test_the_form_keeps_its_input_and_brings_a_problem_into_view(page):
    go(page, "new")
    page.get_by_label("Job name").fill("kept")
    page.get_by_label("Workers", exact=True).fill("0")
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.locator("h1")).to_have_text("Jobs")
    page.go_back()
    expect(page.get_by_label("Job name")).to_have_value("kept")
    page.get_by_label("Job name").press("Enter")
    expect(page.get_by_label("Workers", exact=True)).to_be_focused()
    expect(page.get_by_text("It must be at least 1.")).to_be_in_viewport()

    page.get_by_label("Workers", exact=True).fill("2")
    page.route(
        "**/v1/jobs", lambda route: route.fulfill(status=500, body="Internal Server Error"), times=1
    )
    press(page, "Start the job")
    expect(page.get_by_role("alert")).to_contain_text("Something went wrong in the service")
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_a_comparisons_seeds_take_the_place_of_the_jobs(service, page):
    go(page, f"new?compare=1&from={service.submit({'training': {'seed': 7}})}")
    expect(page.get_by_label("Seeds")).to_have_value("7, 8, 9")
    expect(page.get_by_label("Momentum")).to_be_visible()
    expect(page.get_by_label("Seed", exact=True)).to_be_hidden()


def test_search_a_failed_resume_and_a_deletion_that_keeps_the_filter(service, end, page):
    ids = [end(service.submit({"name": f"école {n}"}), "it broke") for n in range(15)]
    (service.home / "runs" / ids[0] / "run.json").unlink()
    go(page, "jobs")
    for text, count in {f"\t{ids[3]}": 1, "ÉCOLE ": 15}.items():
        page.get_by_label("Search names").fill(text)
        expect(page.locator("tbody tr")).to_have_count(count)
    page.get_by_role("button", name="Resume").last.click()
    expect(page.get_by_role("alert")).to_contain_text("Resume did not work")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.get_by_role("alert").locator("..")).to_be_focused()

    page.get_by_role("link", name="école 7").click()
    expect(page.locator("h1")).to_contain_text("école 7")
    confirmed(page, "Delete")
    expect(page.get_by_label("Search names")).to_have_value("ÉCOLE ")
    expect(page.locator("tbody tr")).to_have_count(14)


def test_a_job_that_is_stopping_can_be_forced(service, page):
    run = Run(spec=JobSpec(name="hangs"))
    launch = Launch(Storage(str(service.home / "runs")).create(run), run)
    launch.write_heartbeat(Heartbeat())
    launch.folder.write_status(Status())
    wait_until(lambda: service.named("hangs"))
    go(page, f"jobs/{launch.folder.id}")
    expect(page.locator("h1 .state")).to_have_text("running")
    press(page, "Stop")
    expect(page.locator("h1 .state")).to_have_text("stopping")
    expect(page.get_by_role("button", name="Stop", exact=True)).to_be_disabled()
    assert "is thrown away" in confirmed(page, "Force stop")
    wait_until(lambda: launch.folder.read_stop() == "forced", 30)


def test_one_worker_has_nothing_to_exchange(service, end, page):
    go(page, f"jobs/{end(service.submit({'cluster': {'workers': 1}}), {'accuracy': 0.5}, sent=0)}")
    expect(page.get_by_text("With one worker there is nothing to exchange")).to_be_visible()
    expect(page.get_by_label("Chart: Loss").locator("canvas")).to_be_visible()
    for title in ("Compression ratio", "Residual norm"):
        expect(page.get_by_label(f"Chart: {title}")).to_be_hidden()


def test_a_clone_says_that_it_has_earlier_edits_and_can_drop_them(service, page):
    job_id = service.submit({"training": {"epochs": 7}})
    for address in f"new?from={job_id}", "jobs", f"new?from={job_id}":
        go(page, address)
        expect(page.locator("h1")).to_have_text("Jobs" if address == "jobs" else "New job")
        if address != "jobs":
            page.get_by_label("Epochs", exact=True).fill("9")
    expect(page.get_by_text("Start from")).to_have_count(0)
    press(page, "Discard them")
    expect(page.get_by_label("Epochs", exact=True)).to_have_value("7")


def test_the_form_names_a_script_and_opens_no_hub_without_an_address(page):
    go(page, "new")
    page.get_by_label("Your own script").fill("code/train.py")
    expect(page.get_by_label("Job name")).to_have_value("train.py")
    page.get_by_text("More cluster settings").click()
    page.get_by_label("Sites to start with").fill("3")
    press(page, "Start the job")
    expect(page.locator(".problem:visible")).to_contain_text("Give this address")


def test_a_comparison_can_be_cloned(service, page, comparison):
    go(page, f"comparisons/{comparison['id']}")
    page.get_by_role("link", name="Clone").click()
    press(page, "Start the comparison")
    page.wait_for_url("**/comparisons/*")
    made = service.client.get(f"/v1/comparisons/{page.url.rpartition('/')[2]}").json()
    assert [e["label"] for e in made["entries"]] == [e["label"] for e in comparison["entries"]]


def test_a_scripts_page_has_its_own_words_files_and_figures(service, end, page):
    run = Run(spec=JobSpec(name="own", script={"path": "train.py"}))
    launch = Launch(folder := Storage(str(service.home / "runs")).create(run), run)
    folder.files.write("script/<b>.txt", b"saved")
    folder.metrics.add(0, [metric(n, logged={"huge": (-1) ** n * 1e308}) for n in (1, 2, 3)])
    folder.write_status(Status(progress={"step": 3}))
    own = "KeyError: 'batch_size'\n  in a.yaml"
    reason = f"the script's rank 0 ended with exit code 1: {own}"
    launch.write_result(Result(state="failed", reason=reason))
    wait_until(lambda: service.named("own"))
    go(page, f"jobs/{folder.id}")
    assert page.inner_text(".note .own") == own
    expect(page.get_by_label("Chart: huge")).to_have_attribute("data-points", "3")
    with page.expect_download() as download:
        page.get_by_role("link", name="<b>.txt").click()
    assert download.value.path().read_text() == "saved"

    ids, rows = [folder.id, end(service.submit({}), {"accuracy": 0.5})], []
    for order in ids, ids[::-1]:
        go(page, f"overlay?jobs={','.join(order)}")
        expect(page.locator("thead a").first).to_have_attribute("href", f"#/jobs/{order[0]}")
        rows.append(page.locator("td code").all_inner_texts())
    assert rows[0] == rows[1] != []
