"""Comparisons on a real service. Their runs' results are written by hand, to know the answers."""

import pytest

from gsbp_api.comparisons.analysis import tabulate
from gsbp_api.comparisons.projection import project_step_ms
from gsbp_api.comparisons.schemas import ComparisonHead, ComparisonRequest
from gsbp_api.comparisons.verdict import verdict
from gsbp_api.schemas import Job
from gsbp_ray.spec.records import Summary, now
from harness.records import metric


def test_dense_runs_on_every_seed_and_fixed_methods_once(service):
    spec = {"name": "x" * 200, "compression": {"options": {"temperature": 0}}}
    body = {"spec": spec, "methods": ["gsbp", "fp16", "topk"], "ratios": [30, 300], "seeds": [7, 9]}
    posts = [
        service.client.post("/v1/comparisons", json=body, headers={"Idempotency-Key": "c"})
        for _ in range(2)
    ]
    comparison = posts[0].json()
    assert (posts[0].status_code, posts[1].json()["id"]) == (201, comparison["id"])
    assert comparison["verdict"] == "Too early to tell: 0 of 12 runs have ended."
    labels = ["dense", "gsbp at 30x", "gsbp at 300x", "fp16", "topk at 30x", "topk at 300x"]
    assert [entry["label"] for entry in comparison["entries"]] == labels
    for entry in comparison["entries"]:
        specs = [service.job(job_id)["spec"] for job_id in entry["job_ids"]]
        assert [spec["training"]["seed"] for spec in specs] == [7, 9]
        assert bool(specs[0]["compression"]["options"]) == (entry["method"] == "gsbp")

    stopped = service.client.post(f"/v1/comparisons/{comparison['id']}/stop").json()
    assert stopped["verdict"].startswith("No verdict")
    assert service.client.get("/v1/comparisons").json()["items"][0]["runs_ended"] == 12


def test_only_gsbp_gets_auto_and_the_specs_delay():
    def settings(compression, **lists):
        request = ComparisonRequest(spec={"compression": compression}, seeds=[0], **lists)
        return [(c.method, c.ratio, c.delay) for c in (s.compression for s in request.specs())]

    dense, topk = ("dense", 1, 0), ("topk", 100, 0)
    assert settings({"delay": 1}, methods=["gsbp", "topk"]) == [dense, ("gsbp", 100, 1), topk]
    assert settings({}, methods=["gsbp", "topk"], ratios=["auto", 100]) == [
        *(dense, ("gsbp", "auto", None), ("gsbp", 100, 0), topk)
    ]


@pytest.mark.parametrize(
    ("body", "place", "message"),
    [
        ({"methods": ["zip"]}, ["methods", 0], "unknown method"),
        ({"methods": ["theirs:Method"]}, ["methods"], "--allow-module theirs"),
        ({"methods": ["dense"]}, [], "name a method"),
        ({"seeds": list(range(51))}, [], "102 runs"),
        ({"spec": {"cluster": {"workers": 1}}}, [], "one worker"),
        ({"spec": {"data": {"name": "mnist", "path": "/"}}}, ["spec", "data", "path"], "outside"),
    ],
)
def test_what_cannot_be_compared_is_refused(service, body, place, message):
    [problem] = service.client.post("/v1/comparisons", json=body).json()["detail"]
    assert problem["loc"] == ["body", *place]
    assert message in problem["msg"]


def compare(scores, step_ms, mbit=None):
    """Dense scores 80%, 82% and 84% in 100 steps of 100 ms, and sends 1 MB in each."""
    request, jobs = ComparisonRequest(seeds=list(range(len(scores)))), []
    for spec in request.specs():
        seed, is_dense = spec.training.seed, spec.compression.method == "dense"
        summary = {
            "accuracy": 0.8 + 0.02 * seed if is_dense else scores[seed],
            "step_ms": 100 if is_dense else step_ms,
            "busy_ms": 20,
            "bytes_sent": 10**8 if is_dense else 10**6,
            "dense_bytes": 10**8,
        }
        known = {"id": spec.name, "name": spec.name, "state": "succeeded", "created_at": now()}
        known |= {"spec": spec, "summary": summary, "progress": {"step": 100}, "stopping": False}
        jobs.append(Job(**dict.fromkeys(Job.model_fields) | known))

    def evaluations(job):
        scored = {50: 0.5, 100: job.summary.accuracy}.items()
        return [metric(s, accuracy=a, elapsed_s=s * job.summary.step_ms / 1000) for s, a in scored]

    entries, target = tabulate(request, jobs, evaluations, mbit)
    head = ComparisonHead(id="", name="", created_at=now(), state="ended", runs=0, runs_ended=0)
    return entries, target, verdict(head, entries, request.spec.task_facts, mbit)


def test_differences_are_paired_by_seed():
    (dense, gsbp), target, _ = compare([0.799, 0.82, 0.841], 25)
    assert dense.score.margin == pytest.approx(4.303 * 0.02 / 3**0.5, rel=1e-3)
    assert gsbp.difference.margin == pytest.approx(4.303 * 0.001 / 3**0.5, rel=1e-3)
    assert (target, gsbp.speedup, gsbp.compression_ratio) == pytest.approx((0.795, 4, 100))
    assert (dense.time_to_target_s, gsbp.time_to_target_s) == (10, 2.5)
    assert compare([0.7, 0.82, 0.84], 25)[0][1].time_to_target_s is None


@pytest.mark.parametrize(
    ("scores", "step_ms", "start"),
    [
        ([0.799, 0.82, 0.841], 25, "Use gsbp at 100x: it is 4.0 times as fast"),
        ([0.799, 0.82, 0.841], 95, "Compression does not pay here"),
        ([0.78, 0.83, 0.84], 25, "Too close to tell"),
        ([0.8], 25, "Too close to tell"),
        ([0.77, 0.791, 0.809], 25, "A trade"),
    ],
)
def test_the_verdict(scores, step_ms, start):
    assert compare(scores, step_ms)[2].startswith(start)


def test_a_projection_changes_the_times_and_says_so():
    # TCP then carries 1 MB a second. Of gsbp's 5 ms of waiting, 0.8 were for its bytes.
    (dense, gsbp), _, sentence = compare([0.799, 0.82, 0.841], 25, mbit=8 * 1538 / 1448)
    times = dense.step_ms, gsbp.step_ms, dense.time_to_target_s
    assert times == pytest.approx((1020, 20 + 4.2 + 10, 102))
    assert sentence.startswith("Use gsbp")
    assert sentence.endswith("; projected for 8.49724 Mbit/s.")
    assert "does not pay here" in compare([0.799, 0.82, 0.841], 25, mbit=100_000)[2]


def test_ddp_hides_some_of_a_large_models_transfer():
    run = Summary(step_ms=100, busy_ms=90, bytes_sent=5 * 10**7, dense_bytes=5 * 10**7)
    times = [project_step_ms(m, run, run, 1, 1000 * 1538 / 1448) for m in ("dense", "topk")]
    assert times == pytest.approx([460, 490])
