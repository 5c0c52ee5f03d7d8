from pathlib import Path

import pytest

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import Heartbeat, Result, Run, Status, Summary
from gsbp_ray.runs.launch import Launch, ReplacedError
from gsbp_ray.runs.storage import Storage
from gsbp_ray.runs.store.thinning import thin
from gsbp_ray.spec.job import JobSpec
from harness.records import metric


@pytest.fixture
def folder(tmp_path):
    return Storage(str(tmp_path / "my runs #1 %20é")).create(Run(spec=JobSpec()))


def test_a_later_attempt_replaces_the_steps_that_it_repeats(folder):
    folder.metrics.add(0, [metric(10), metric(20)])
    folder.metrics.add(0, [metric(30), metric(40)])
    folder.metrics.rewind(10)
    folder.metrics.add(1, [metric(20, loss=2)])
    assert [(m.step, m.loss) for m in folder.metrics.read()] == [(10, 1), (20, 2)]
    folder.metrics.add(1, [metric(30, loss=2), metric(100, loss=2)])
    assert [m.step for m in folder.metrics.read(after_step=20)] == [30, 100]


def test_a_chunk_that_seemed_to_fail_and_was_written_again_counts_once(folder):
    folder.metrics.add(0, [metric(10)])
    folder.metrics.rewind(0)
    folder.metrics.add(0, [metric(10), metric(20)])
    assert [m.step for m in folder.metrics.read()] == [10, 20]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_replaced_launch_cannot_speak_for_the_next(folder, version):
    folder.write_run(Run(format=version, spec=JobSpec()))
    old = Launch.latest(folder)
    old.write_result(Result(state="failed"))
    folder.request_stop()
    new = old.next()
    assert (new.is_untouched(), folder.files.exists("result.json")) == (True, False)
    with pytest.raises(ReplacedError):
        old.require_current()
    old.write_heartbeat(Heartbeat())
    old.write_result(Result(state="failed"))
    assert Launch.latest(folder).is_untouched()


def test_a_deleted_run_stays_deleted(folder):
    folder.remove()
    with pytest.raises(FileNotFoundError):
        folder.add_log("late")
    assert not Path(folder.path).exists()


def test_the_overview_stays_small_and_keeps_spikes(folder):
    odd = {777: {"loss": 90}, 5001: {"step_ms": 4000}, 9100: {"accuracy": 0.5}}
    for first in range(1, 10_001, 500):
        folder.metrics.add(0, [metric(s, **odd.get(s, {})) for s in range(first, first + 500)])
    assert len(folder.metrics.overview()) <= 2000
    steps = [m.step for m in thin(folder.metrics.overview(), 50)]
    assert len(steps) <= 50
    assert {1, *odd, 10_000} <= set(steps)
    assert len(list(folder.metrics.read())) == 10_000


def test_a_score_is_stored_once(folder):
    scores = {"accuracy": 0.5}
    folder.metrics.add(0, [metric(10, scores=scores)])
    folder.write_status(Status(summary=Summary(scores=scores)))
    for name in ("overview.jsonl", "status.json"):
        assert folder.files.read(name).count(b"accuracy") == 1
    assert folder.read_status().summary.model_dump()["accuracy"] == 0.5


def test_the_end_of_the_log(folder):
    for text in ("one\ntw", "o\n", "three\n"):
        folder.add_log(text)
    assert folder.read_log_tail(folder.log_chunks(), 2) == b"two\nthree\n"


def test_a_file_uri_is_the_same_storage_as_its_path(tmp_path):
    run_id = Storage(tmp_path.as_uri()).create(Run(spec=JobSpec(name="a"))).id
    (tmp_path / "notes").mkdir()
    assert Storage(str(tmp_path)).run_ids() == [run_id]
    assert Storage(str(tmp_path)).folder(run_id).read_run().spec.name == "a"


def test_a_newer_format_is_refused(folder):
    folder.write_run(Run(format=5, spec=JobSpec()))
    with pytest.raises(ValueError, match=r"has format 5, and this .* formats up to 4"):
        folder.read_run()
    folder.files.write("data.json", b'{"format": 2}')
    with pytest.raises(ValueError, match=r"data\.json has format 2"):
        folder.read_data_report()


def test_an_id_cannot_leave_the_storage(tmp_path):
    with pytest.raises(SetupError, match="not the id of a run"):
        Storage(str(tmp_path)).folder("../elsewhere")
