"""A script's spec, and what that makes of its optimizers' settings."""

import pytest

from gsbp_ray.errors import SetupError
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import load_spec

GSBP = {"method": "gsbp", "ratio": 30, "delay": 1, "seed": 4, "temperature": 0}
DENSE = {"method": "dense", "ratio": 100, "seed": 4}


@pytest.mark.parametrize(
    ("job", "overrules", "given", "expected"),
    [
        (GSBP, False, {}, GSBP),
        (GSBP, False, {"ratio": "auto", "seed": 0}, GSBP | {"ratio": "auto", "seed": 0}),
        (GSBP, False, {"method": "topk"}, {"method": "topk", "seed": 4}),
        (DENSE, False, {"ratio": "auto", "delay": 2}, DENSE),
        (DENSE, True, {"method": "gsbp", "ratio": "auto", "seed": 1}, DENSE),
        (GSBP, True, {"every": 4, "workers_per_replica": 1}, GSBP | {"workers_per_replica": 1}),
    ],
)
def test_whose_settings_count(job, overrules, given, expected):
    assert ScriptJob(job, overrules).compression_for({}, **given) == expected


def test_outside_a_job_a_scripts_settings_stay_as_they_are():
    job, own = ScriptJob.current(), {"method": "topk", "ratio": 5}
    assert job.compression_for({}, method=None, ratio=None) == {"method": "gsbp", "seed": 0}
    assert job.compression_for({"a": None}, **own) == own | {"seed": 0, "a": None}


def test_arguments_are_text_as_it_was_written(tmp_path):
    words = ["--lr", "1e-3", "1.10", "010", "true", "null", "-1"]
    (path := tmp_path / "a.yaml").write_text(
        f"script: {{path: a.py, args: [{', '.join(words)}, '']}}"
    )
    assert load_spec(path).script.args == [*words, ""]
    path.write_text("script: {path: a.py, args: [[a]]}")
    with pytest.raises(SetupError, match=r"script\.args\.0"):
        load_spec(path)


@pytest.mark.parametrize(
    ("script", "others", "message"),
    [
        ({}, {"training": {"epochs": 3}}, "no use for training.epochs"),
        ({}, {"model": {"name": "resnet18"}}, "no use for model.name"),
        ({}, {"task": "language"}, "the task is script"),
        ({"score": "loss"}, {}, "minimize or maximize"),
        ({"args": ["a\0"]}, {}, "zero byte"),
    ],
)
def test_what_a_script_would_ignore_is_refused(script, others, message):
    with pytest.raises(ValueError, match=message):
        JobSpec(script={"path": "a.py", **script}, **others)
