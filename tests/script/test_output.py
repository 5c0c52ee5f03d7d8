"""What a script prints, and the error that it ends with."""

import pytest

from gsbp_ray.cluster.worker.script_process import last_error
from gsbp_ray.runs.recording import script_output
from gsbp_ray.runs.recording.script_output import ScriptOutput, print_script_output
from harness.local_run import create_run


def test_beyond_the_limit_the_end_is_kept_and_the_gap_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(script_output, "MOST_CHARACTERS", 6)
    monkeypatch.setattr(script_output, "LAST_CHARACTERS", 6)
    files = create_run(tmp_path).files
    output = ScriptOutput(files, attempt=0, rank=0, secrets=["1"])
    for number in range(100):
        output.write(f"{number:02}\n")
        if number % 30 == 9:
            output.store()
            print_script_output(files, is_over=False)
    print_script_output(files, is_over=True)
    assert capsys.readouterr().out == "00\n01\n[Left out: 96 lines of rank 0.]\n98\n99\n"
    assert not files.names_in("output")


TRACEBACK = """Traceback (most recent call last):
  File "train.py", line 1, in <module>
    raise Odd(text)
Odd: no 'batch_size' in:
  a.yaml
"""
IGNORED = f"Exception ignored in: <object>\n{TRACEBACK.replace('Odd', 'OSError')}"


@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
@pytest.mark.parametrize("later", ["", "[rank1]:[W102 12:00:00 group.cpp] not destroyed", IGNORED])
def test_an_error_is_given_with_all_its_lines_and_nothing_else(prefix, later):
    lines = [prefix + line for line in TRACEBACK.splitlines()] + later.splitlines()
    assert (
        last_error(["ValueError: only a warning", *lines]) == "Odd: no 'batch_size' in:\n  a.yaml"
    )
