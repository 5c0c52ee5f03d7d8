"""From a script's calls to the metrics of its run."""

import json
import math
import time

import pytest

from gsbp_ray.compression.stats import Stats
from gsbp_ray.records.reports import ScriptRecord
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.recording.script_recorder import FOREIGN_CHECKPOINT, ScriptRecorder
from gsbp_ray.script.report_pipe import _with_numbers
from gsbp_ray.script.step_log import StepLog
from harness.local_run import create_run


class Exchange:
    """Only counts, as an optimizer does."""

    decisions = list

    def __init__(self, log, steps=0):
        self.log, self.steps = log, steps
        log.add_exchange(self)

    def __del__(self):
        self.log.drop_exchange(self)

    def stats(self):
        return Stats(self.steps, 10 * self.steps, 1000 * self.steps, 0, 0, 0, 2)

    def step(self):
        self.steps += 1
        self.log.note_step(self, self.steps)


@pytest.fixture
def folder(tmp_path):
    return create_run(tmp_path, script={"path": "a.py", "score": "error", "goal": "minimize"})


def attempt(folder, script):
    recorder = ScriptRecorder(Launch.latest(folder), folder.begin_attempt())
    recorder.begin_script()

    def store(message):
        recorder.add_record(ScriptRecord(**json.loads(json.dumps(_with_numbers(message)))))

    script(log := StepLog(store, 10, "error"))
    log.close()
    recorder.flush()
    return {metric.step: metric for metric in folder.metrics.read()}, folder.read_status()


def training(first, last, final_error=0.5):
    def script(log):
        log.log({"error": 9}, None)
        exchange = Exchange(log, first)
        for step in range(first + 1, last + 1):
            exchange.step()
            log.log({"loss": step}, None)
            if step == 13:
                log.log({"error": 0.75, "rare": 1}, None)
        log.log({"error": 7}, None)
        log.log({"error": final_error}, None)

    return script


def test_frequent_figures_are_averaged_and_rare_ones_keep_their_step(folder):
    metrics, status = attempt(folder, training(0, 25))
    assert {step: m.loss for step, m in metrics.items()} == {1: 1, 10: 6, 13: 12, 20: 17, 25: 23}
    assert {step: m.score for step, m in metrics.items() if m.scores} == {13: 0.75, 25: 0.5}
    summary = status.summary
    assert (summary.initial_scores, summary.logged) == ({"score": 9}, {"error": 0.5, "rare": 1})
    assert (summary.bytes_sent, summary.compression_ratio, status.notice) == (250, 100, None)


@pytest.mark.parametrize(
    ("first", "steps"), [(13, [1, 10, 13, 14, 20, 22]), (0, [1, 10, 13, 20, 22])]
)
def test_a_restart_replaces_the_records_after_its_checkpoint(folder, first, steps):
    attempt(folder, training(0, 35))
    metrics, status = attempt(folder, training(first, 22, 0.25))
    assert list(metrics) == steps == [metric.step for metric in folder.metrics.overview()]
    assert (status.progress.step, status.summary.score, status.notice) == (22, 0.25, None)


def test_a_checkpoint_of_another_run_is_noticed(folder):
    assert attempt(folder, training(13, 22))[1].notice == FOREIGN_CHECKPOINT


def test_a_score_that_is_not_finite_leaves_no_earlier_one_standing(folder):
    status = attempt(folder, training(0, 25, math.nan))[1]
    assert (status.summary.score, status.notice) == (
        None,
        "the script's error was not finite at step 25",
    )


def test_several_optimizers_make_one_run(folder):
    def script(log):
        critic, generator = Exchange(log), Exchange(log)
        for _ in range(10):
            critic.step(), generator.step()
        del critic, generator
        later = Exchange(log)
        for _ in range(5):
            later.step()

    metrics, _ = attempt(folder, script)
    assert list(metrics) == [1, 10, 15]
    assert metrics[15].bytes_sent == 250


def test_without_an_optimizer_a_repeated_name_is_a_step(folder):
    def script(log):
        for step in range(12):
            log.log({"loss": step}, None)
            log.log({"other": 1}, None)
        log.log({"error": 1}, 40)

    assert list(attempt(folder, script)[0]) == [1, 10, 40]


def test_an_evaluation_is_no_part_of_a_step(folder):
    def script(log):
        exchange = Exchange(log)
        exchange.step()
        began = time.perf_counter()
        time.sleep(0.5)
        log.leave_out(time.perf_counter() - began)
        exchange.step()

    last = attempt(folder, script)[0][2]
    assert last.step_ms < 250 < 1000 * last.elapsed_s


@pytest.mark.parametrize("first", [0, 1])
def test_a_step_that_starts_again_in_each_epoch_counts_on(folder, first):
    def script(log):
        for epoch in range(3):
            for step in range(first, first + 20):
                log.log({"loss": epoch}, step)
            log.log({"error": epoch}, epoch)

    metrics, status = attempt(folder, script)
    assert (status.progress.step, status.summary.score) == (59 + first, 2)
    assert [metrics[step].loss for step in (10, 30, 50)] == pytest.approx([0, 1, 2], abs=0.11)


def test_the_largest_numbers_are_figures_like_any(folder):
    def script(log):
        for step in range(1, 21):
            log.log({"huge": 1e308, "loss": 1}, step)

    assert attempt(folder, script)[1].summary.logged == {"huge": 1e308}
