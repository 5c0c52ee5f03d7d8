"""Comparisons on a real service, whose runs stay in the queue."""

import pytest

from gsbp_api.comparisons.request import ComparisonRequest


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
    ours = (f"gsbp at {ratio}x (temperature 0)" for ratio in (30, 300))
    labels = ["dense", *ours, "fp16", "topk at 30x", "topk at 300x"]
    assert [entry["label"] for entry in comparison["entries"]] == labels
    for entry in comparison["entries"]:
        specs = [service.job(job_id)["spec"] for job_id in entry["job_ids"]]
        assert [spec["training"]["seed"] for spec in specs] == [7, 9]
        assert bool(specs[0]["compression"]["options"]) == (entry["method"] == "gsbp")

    stopped = service.client.post(f"/v1/comparisons/{comparison['id']}/stop").json()
    assert stopped["verdict"].startswith("No verdict")
    assert service.client.get("/v1/comparisons").json()["items"][0]["runs_ended"] == 12


def test_only_gsbp_gets_auto_and_the_specs_period_and_delay():
    def settings(compression, **lists):
        request = ComparisonRequest(spec={"compression": compression}, seeds=[0], **lists)
        found = (spec.compression for spec in request.specs())
        return [(c.method, c.ratio, c.every, c.delay) for c in found]

    dense, topk, methods = ("dense", 1, 1, 0), ("topk", 100, 1, 0), ["gsbp", "topk"]
    assert settings({"every": 4, "delay": 1}, methods=methods) == [dense, ("gsbp", 100, 4, 1), topk]
    assert settings({}, methods=methods, ratios=["auto", 100]) == [
        *(dense, ("gsbp", "auto", None, None), ("gsbp", 100, 1, 0), topk)
    ]


def test_entries_that_differ_only_in_their_period_are_told_apart():
    also = [{"every": 1}, {"every": 4, "delay": 1}, {"ratio": "auto", "every": 1}]
    assert [variant.label for variant in ComparisonRequest(also=also).variants()] == [
        *("dense", "gsbp at 100x", "gsbp at 100x (every 4, delay 1)", "gsbp at auto (every 1)")
    ]


@pytest.mark.parametrize(
    ("body", "place", "message"),
    [
        ({"methods": ["zip"]}, ["methods", 0], "unknown method"),
        ({"methods": ["theirs:Method"]}, ["methods"], "--allow-module theirs"),
        ({"methods": ["dense"]}, [], "name a method"),
        ({"also": [{"method": "topk", "delay": 1}]}, [], "topk cannot delay"),
        ({"also": [{"method": "theirs:Method"}]}, ["also"], "--allow-module theirs"),
        ({"target": 90}, [], "from 0 to 1"),
        ({"seeds": list(range(51))}, [], "102 runs"),
        ({"spec": {"cluster": {"workers": 1}}}, [], "one worker"),
        ({"spec": {"data": {"name": "mnist", "path": "/"}}}, ["spec", "data", "path"], "outside"),
    ],
)
def test_what_cannot_be_compared_is_refused(service, body, place, message):
    [problem] = service.client.post("/v1/comparisons", json=body).json()["detail"]
    assert problem["loc"] == ["body", *place]
    assert message in problem["msg"]


def test_it_is_resumed_extended_and_deleted(service):
    def call(verb, path="", **arguments):
        return service.client.request(verb, f"/v1/comparisons/{made['id']}{path}", **arguments)

    def states():
        entries = call("GET").json()["entries"]
        return {(e["label"], run["seed"]): run["state"] for e in entries for run in e["runs"]}

    body, key = {"seeds": [5], "also": [{"delay": 1}]}, {"Idempotency-Key": "resumed"}
    made = service.client.post("/v1/comparisons", json=body, headers=key).json()
    assert call("DELETE").status_code == 409
    call("POST", "/stop")
    service.client.delete(f"/v1/jobs/{made['entries'][2]['job_ids'][0]}").raise_for_status()
    assert call("GET").json()["verdict"] == (
        "No verdict: the comparison was stopped and 1 of its runs was deleted. 0 of 3 runs are "
        "finished. Missing: dense on seed 5 (stopped); gsbp at 100x on seed 5 (stopped); "
        "gsbp at 100x (delay 1) on seed 5 (deleted). Resume it to run them."
    )
    call("POST", "/resume").raise_for_status()
    call("POST", "/seeds", json={"count": 1}).raise_for_status()
    labels = "dense", "gsbp at 100x", "gsbp at 100x (delay 1)"
    assert states() == {(label, seed): "queued" for label in labels for seed in (5, 6)}
    assert "at most 100" in call("POST", "/seeds", json={"count": 40}).json()["detail"]
    assert service.client.post("/v1/comparisons", json=body, headers=key).json()["id"] == made["id"]

    [job_id, _] = call("POST", "/stop").json()["entries"][0]["job_ids"]
    assert (call("DELETE").status_code, call("GET").status_code) == (204, 404)
    assert service.job(job_id)["comparison_id"] is None

    made = service.client.post("/v1/comparisons", json=body).json()
    call("POST", "/stop")
    call("DELETE", params={"with_jobs": True}).raise_for_status()
    [job_id] = made["entries"][0]["job_ids"]
    assert service.client.get(f"/v1/jobs/{job_id}").status_code == 404
    assert not (service.home / "runs" / job_id).exists()


def test_a_run_on_other_workers_is_replaced_and_the_list_has_the_verdict(service):
    made = service.client.post("/v1/comparisons", json={"seeds": [5]}).json()
    path, [job_id] = f"/v1/comparisons/{made['id']}", made["entries"][1]["job_ids"]
    service.client.post(f"{path}/stop")
    service.client.post(f"/v1/jobs/{job_id}/resume", json={"workers": 3}).raise_for_status()
    assert service.client.get("/v1/comparisons").json()["items"][0]["verdict"].startswith("Too ea")
    verdict = service.client.post(f"{path}/stop").json()["verdict"]
    assert "gsbp at 100x on seed 5 (it ran on 3 workers, and not on 2)" in verdict
    assert service.client.get("/v1/comparisons").json()["items"][0]["verdict"] == verdict
    [new_id] = service.client.post(f"{path}/resume").json()["entries"][1]["job_ids"]
    assert service.job(new_id)["spec"]["cluster"]["workers"] == 2
    assert service.job(job_id)["comparison_id"] is None
    service.client.post(f"{path}/stop")
