"""What a comparison says of runs whose results are given, so that the answers are known."""

import numpy as np
import pytest
from scipy.special import ndtr

from gsbp_api.comparisons import intervals
from gsbp_api.comparisons.analysis import tabulate
from gsbp_api.comparisons.projection import Link, project_step_ms
from gsbp_api.comparisons.request import ComparisonRequest
from gsbp_api.comparisons.schemas import ComparisonHead
from gsbp_api.comparisons.verdict import verdict
from gsbp_api.schemas import Job
from gsbp_ray.records.run import Summary, now
from gsbp_ray.spec.decisions import RoundPlan
from harness.records import metric

DENSE, CLOSE = [0.8, 0.82, 0.84], [0.799, 0.82, 0.841]
MEGABYTE_A_SECOND = 8 * 1538 / 1448


def compare(
    scores,
    step_ms=25,
    link=None,
    samples=50_000,
    dense=DENSE,
    spec=None,
    plan=None,
    added=(),
    edit=None,
    **others,
):
    """Dense takes 100 steps of 100 ms, after 2 s of warm-up, and sends 1 MB in each.

    In place of a score, a text is the reason of a failure. `edit` changes the list of jobs.
    """
    given = {"dense": dense, "gsbp": scores, **others}
    request = ComparisonRequest(
        spec=spec or {}, methods=list(given), seeds=list(range(len(scores)))
    )
    name, jobs = request.spec.task_facts.scores[0].name, []
    for each in request.specs():
        seed, method = each.training.seed, each.compression.method
        score, is_dense = given[method][seed], method == "dense"
        paces = step_ms[method] if isinstance(step_ms, dict) and not is_dense else step_ms
        pace = 100 if is_dense else paces[seed] if isinstance(paces, list) else paces
        summary = {
            "scores": {} if isinstance(score, str) else {name: score},
            "step_ms": pace + 20,
            "steady": {"steps": 90, "step_ms": pace, "busy_ms": 20},
            "bytes_sent": 10**8 if is_dense else 10**6,
            "other_bytes": 0 if is_dense else 4 * 10**6,
            "dense_bytes": 10**8,
        }
        known = {"id": each.name, "name": each.name, "created_at": now(), "stopping": False}
        known |= (
            {"state": "succeeded"} if summary["scores"] else {"state": "failed", "reason": score}
        )
        known |= {"spec": each, "summary": summary, "progress": {"step": 100}}
        jobs.append(Job(**dict.fromkeys(Job.model_fields) | known))

    def evaluations(job):
        early, pace_s = 0.5 if name == "accuracy" else 9, job.summary.pace.step_ms / 1000
        known = plan._asdict() if plan and job.spec.compression.method == "gsbp" else {}
        known["eval_samples"] = samples
        return [
            metric(step, scores={name: score}, elapsed_s=2 + step * pace_s, **known)
            for step, score in {50: early, 100: job.summary.score}.items()
        ]

    if edit:
        edit(jobs)
    table = tabulate(request, jobs, evaluations, link or Link(), added)
    head = ComparisonHead(id="", name="", created_at=now(), state="ended", runs=0, runs_ended=0)
    return table, verdict(head, request, table, link or Link())


def test_differences_are_paired_by_seed_and_times_leave_out_the_warm_up():
    ((dense, gsbp), _, target, _), _ = compare(CLOSE, samples=10**12)
    assert dense.score.margin == pytest.approx(4.303 * 0.02 / 3**0.5, rel=1e-3)
    assert gsbp.difference.margin == pytest.approx(4.303 * 0.001 / 3**0.5, rel=1e-3)
    assert (target, gsbp.speedup, gsbp.compression_ratio) == pytest.approx((0.795, 4, 100))
    assert (dense.time_to_target_s, gsbp.time_to_target_s) == (10, 2.5)
    assert compare([0.7, 0.82, 0.84])[0].entries[1].time_to_target_s is None


@pytest.mark.parametrize(
    ("scores", "step_ms", "words", "choice"),
    [
        (CLOSE, 25, "Use gsbp at 100x: it is 4.0 times (4.0 to 4.0) as fast", "gsbp"),
        (CLOSE, 95, "Compression does not pay here", "dense"),
        (CLOSE, [40, 80, 120], "it is open whether it is faster at all", "dense"),
        (CLOSE, [80, 120, 170], "it is open whether it is faster at all", "dense"),
        (CLOSE, [70, 80, 95], "more seeds would settle the speed", "dense"),
        (CLOSE, [20, 80, 160], "As for the speed, more seeds would hardly settle it", "dense"),
        ([0.8], 120, "Too close to tell", "dense"),
        ([0.78, 0.83, 0.84], 25, "Too close to tell", "gsbp"),
        ([0.79, 0.76, 0.82], 25, "open whether its accuracy is within 0.5 points", "dense"),
        ([0.8], 25, "About 2 more seeds would show", "gsbp"),
        ([0.77, 0.791, 0.809], 25, "A trade", "dense"),
        ([0.77, 0.791, 0.809], [60, 130, 200], "Do not compress this way", "dense"),
        ([0.47], 25, "much worse than dense, by 33.0 points of accuracy on seed 0", "dense"),
        ([0.1, 0.5], 25, "much worse than dense, by 51.0 points", "dense"),
        (
            [0.8, 0.82, 0.1],
            25,
            "much worse than dense, by 74.0 points of accuracy on seed 2",
            "dense",
        ),
        ([0.8, "it has diverged. Try", 0.84], 25, "failed on seed 1: it has diverged.", "dense"),
    ],
)
def test_the_verdict(scores, step_ms, words, choice):
    text, recommendation = compare(scores, step_ms)[1]
    assert words in text
    assert text.endswith(recommendation.text)
    assert recommendation.spec.compression.method == choice


@pytest.mark.parametrize(
    ("scores", "step_ms"), [(CLOSE, 25), (CLOSE, 95), ([0.8], 25), ([0.77, 0.791, 0.809], 25)]
)
def test_the_verdict_gives_the_ratio_of_all_bytes_first(scores, step_ms):
    table, (text, _) = compare(scores, step_ms)
    assert [entry.overall_ratio for entry in table.entries] == [1, 20]
    assert "gsbp at 100x is 20.0x for all bytes, and 100.0x for the steps alone." in text


def test_of_undecided_methods_the_fastest_within_the_tolerance_is_taken():
    paces, one_image = {"gsbp": 22, "fp16": 62, "topk": 21}, 1 / 359
    behind = {"fp16": DENSE, "topk": [score - 6 * 0.005 for score in DENSE]}
    ours = [score - one_image for score in DENSE]
    text, recommendation = compare(ours, paces, samples=359, **behind)[1]
    assert (text.startswith("Too close"), recommendation.label) == (True, "gsbp at 100x")


def test_two_seeds_whose_speeds_differ_widely_ask_for_more():
    text, recommendation = compare(CLOSE[:2], [20, 90])[1]
    assert "would settle the speed" in text
    assert recommendation.more_seeds
    text, recommendation = compare(CLOSE[:2], [30, 150])[1]
    assert ("hardly" in text, recommendation.more_seeds) == (False, 2)


def stop_seed(seed):
    def edit(jobs):
        for job in jobs[1::2]:
            job.state = "stopped" if job.spec.training.seed == seed else job.state

    return edit


def resume_on_three(jobs):
    jobs[1].spec = jobs[1].spec.with_workers(3)


def lose_a_node(jobs):
    jobs[1].state, jobs[1].cause, jobs[1].reason = "failed", "node_lost", "a node was lost"


@pytest.mark.parametrize(
    ("first", "edit", "why"),
    [
        ("data.path: there is no /data on a", None, "failed: data.path: there is no /data on a"),
        ("OSError on rank 1: [Errno 5] I/O error", None, "failed: OSError on rank 1"),
        (0.8, lose_a_node, "failed: a node was lost"),
        (0.8, resume_on_three, "it ran on 3 workers, and not on 2"),
        (0.8, stop_seed(0), "stopped"),
    ],
)
def test_a_run_that_says_nothing_about_its_method_is_missing(first, edit, why):
    table, (text, recommendation) = compare([first, 0.82, 0.84], edit=edit)
    assert text.startswith("No verdict")
    assert f"Missing: gsbp at 100x on seed 0 ({why}" in text
    assert (table.seeds, table.entries[1].problem, recommendation) == ([1, 2], None, None)


def test_stopping_added_seeds_keeps_the_verdict():
    dense, ours = [*DENSE, 0.8], [*CLOSE, 0.8]
    text, recommendation = compare(ours, dense=dense, added=[3], edit=stop_seed(3))[1]
    assert text.startswith(compare(CLOSE)[1].text.partition(". ")[0])
    assert "Added runs are missing: gsbp at 100x on seed 3 (stopped)" in text
    assert recommendation.label == "gsbp at 100x"


@pytest.mark.parametrize(
    ("speedup", "change", "true", "false"),
    [
        (3, 0, "Use", ("Compression does not pay", "A trade")),
        (1.15, 0, None, ("Compression does not pay", "A trade")),
        (0.5, 0, "Compression does not pay", ("Use",)),
        (1, 0, None, ("Use",)),
        (3, -0.03, "A trade", ("Use", "Compression does not pay")),
        (3, -0.006, None, ("Use",)),
    ],
)
def test_a_firm_verdict_is_seldom_false_on_noisy_runs(speedup, change, true, false):
    random, texts = np.random.default_rng(0), []
    for seeds in [1, 2, 3, 5] * 30:
        dense = random.normal(0.8, 0.01, seeds)
        ours, paces = dense + random.normal(change, 0.001, seeds), random.lognormal(0, 0.2, seeds)
        texts.append(compare(list(ours), list(100 * paces / speedup), dense=list(dense))[1].text)
    assert np.mean([text.startswith(false) for text in texts]) <= 0.05
    assert not true or np.mean([text.startswith(true) for text in texts[3::4]]) >= 0.9


def test_the_recommendation_gives_the_setting_and_the_time():
    assert compare(CLOSE)[1].recommendation.text == (
        "Run gsbp at 100x with no delay. It reached 79.5% in 2.5 s, and dense in 10.0 s."
    )


def test_a_lower_loss_is_better():
    spec, dense = {"data": {"name": "text", "path": "t"}}, [2, 2.1, 2.2]
    table, (text, _) = compare([1.9, 2.001, 2.099], dense=dense, spec=spec)
    assert text.startswith("Use gsbp")
    assert (table.target, table.entries[1].time_to_target_s) == (pytest.approx(2.21), 2.5)
    assert compare([2.1, 2.201, 2.299], dense=dense, spec=spec)[1].text.startswith("A trade")


def test_all_rows_are_over_the_same_seeds():
    table, (text, _) = compare(CLOSE, dense=["lost", 0.82, 0.84], topk=[0.9, 0.9, "lost"])
    dense, gsbp, topk = table.entries
    assert table.seeds == [1, 2]
    assert gsbp.score.mean - dense.score.mean == pytest.approx(gsbp.difference.mean)
    assert (topk.score, topk.difference) == (None, None)
    assert "dense failed on seed 0: lost. topk at 100x failed on seed 2: lost." in text
    assert compare(["lost"] * 3)[1].text.startswith("No verdict")


def test_equal_scores_are_no_surer_than_the_evaluation_set_allows():
    table, (text, recommendation) = compare([1.0] * 3, dense=[1.0] * 3, samples=100)
    assert table.entries[0].score.margin > 0.03 <= table.entries[1].difference.margin
    assert text.startswith("Too close to tell")
    assert (recommendation.more_seeds, "hardly settle it" in text) == (None, True)


def test_so_many_more_seeds_do_settle_it():
    changes = [-0.004, 0, 0.004]
    more = intervals.seeds_to_settle(changes, 10_000, -0.005)
    for count, is_settled in {3 + more: True, 2 + more: False}.items():
        values = np.arange(count) - (count - 1) / 2
        estimate = intervals.estimate_difference(list(values * 0.004 / values.std(ddof=1)), 10_000)
        assert (estimate.margin <= 0.005) == is_settled


@pytest.mark.parametrize("seeds", [2, 3, 6])
@pytest.mark.parametrize(
    ("samples", "skill", "noise"), [(50, 2, 0), (360, 1, 0.1), (2000, 1, 0.02)]
)
def test_the_intervals_cover_as_often_as_they_claim(seeds, samples, skill, noise):
    """A run is right on a sample if its skill, with some luck, exceeds that one's difficulty."""
    random, trials, luck, gap = np.random.default_rng(0), 400, 2 * noise, 0.05
    truths = [ndtr(each / np.sqrt(1 + noise**2 + luck**2)) for each in (skill, skill - gap)]
    covered = np.zeros(3)
    for _ in range(trials):
        difficulty = random.normal(size=samples)
        skills = np.array([skill, skill - gap])[:, None] + random.normal(0, noise, (2, seeds))
        dense, ours = (
            skills[..., None] + random.normal(0, luck, (2, seeds, samples)) > difficulty
        ).mean(2)
        score = intervals.estimate_score(list(dense), samples)
        change = intervals.estimate_difference(list(ours - dense), samples)
        slow, quick = random.lognormal(0, 0.1, (2, seeds)) * [[2], [1]]
        low, high = intervals.speedup_interval(slow.sum() / quick.sum(), list(slow / quick))
        covered += [
            abs(score.mean - truths[0]) <= score.margin,
            abs(change.mean - (truths[1] - truths[0])) <= change.margin,
            low <= 2 <= high,
        ]
    # Two standard errors of this simulation are 2 points.
    assert all(covered / trials >= 0.93)
    assert covered[2] / trials <= 0.98


def test_a_projection_changes_the_times_and_says_so():
    # Of gsbp's 5 ms of waiting, 0.8 were for its bytes.
    ((dense, gsbp), *_), (text, _) = compare(CLOSE, link=Link(MEGABYTE_A_SECOND))
    times = dense.step_ms, gsbp.step_ms, dense.time_to_target_s, dense.runs[0].added_ms
    assert times == pytest.approx((1020, 20 + 4.2 + 10, 102, 920))
    assert text.startswith("Use gsbp")
    assert ". Speeds and times are projected for 8.49724 Mbit/s. Run" in text
    assert "It would reach" in text
    assert "does not pay here" in compare(CLOSE, link=Link(100_000))[1].text


def test_ddp_hides_some_of_a_large_models_transfer():
    run = Summary(step_ms=100, busy_ms=90, bytes_sent=5 * 10**7, dense_bytes=5 * 10**7)
    link = Link(1000 * 1538 / 1448)
    times = [project_step_ms(method, run, run, 1, link) for method in ("dense", "topk")]
    assert times == pytest.approx([460, 490])


@pytest.mark.parametrize(
    ("latency_ms", "every", "delay", "replicas", "expected"),
    [
        (0, 1, 0, 2, 130),
        (0, 1, 1, 2, 100),
        (100, 1, 0, 2, 180),
        (100, 1, 0, 4, 230),
        (100, 1, 1, 4, 130),
        (100, 1, 2, 4, 100),
        (100, 4, 0, 4, 155),
        (100, 4, 1, 4, 130),
    ],
)
def test_a_period_divides_the_latency_and_a_delay_hides_the_exchange(
    latency_ms, every, delay, replicas, expected
):
    run, link = (
        Summary(step_ms=100, busy_ms=100, bytes_sent=30_000),
        Link(MEGABYTE_A_SECOND, latency_ms),
    )
    plan = RoundPlan(100, every, delay)
    assert project_step_ms("gsbp", run, run, 1, link, plan, replicas) == pytest.approx(expected)


def test_the_plan_that_auto_came_to_is_named_and_projected():
    def with_auto(link):
        spec, plan = {"compression": {"ratio": "auto"}}, RoundPlan(50, every=5, delay=1)
        return compare(CLOSE, link=link, spec=spec, plan=plan)

    assert "which chose 50x every 5 steps with a delay of 1" in with_auto(Link())[1].text
    # One step of 25 ms hides that much of a round's way, and of its five steps' bytes.
    stall_ms = 200 / 2 + 5 * 0.8 - 25
    assert with_auto(Link(None, 200))[0].entries[1].step_ms == pytest.approx(25 + stall_ms / 5)
