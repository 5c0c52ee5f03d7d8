"""What the commands print while they follow a job."""

from gsbp_ray.cli import display
from gsbp_ray.records.run import Progress, Summary


def test_a_log_file_gets_a_line_for_each_state_and_each_quiet_spell(capsys, monkeypatch):
    with display.JobBars({"a": "job"}) as bars:
        for step, state in enumerate(["running", "running", "running", "succeeded", "succeeded"]):
            monkeypatch.setattr(display, "_QUIET_S", -1 if step in (2, 4) else 60)
            bars.show("a", state, None, Progress(step=step, total_steps=4), Summary())
    assert capsys.readouterr().err.splitlines() == [
        "job: running, step 0 of 4",
        "job: running, step 2 of 4",
        "job: succeeded, step 3 of 4",
    ]
