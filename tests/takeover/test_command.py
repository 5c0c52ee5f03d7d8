"""`gsbp run` as a command."""

import re
import signal
import socket
import subprocess
import sys

import pytest

from harness.service import BIN, REPOSITORY, clean_environment


def start(*words, **environment):
    variables = clean_environment(**environment, GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([BIN / "gsbp", "run", *words], env=variables, **pipes)


def run(*words, **environment):
    process = start(*words, **environment)
    return *process.communicate(), process.returncode


def test_it_says_what_it_took_over_and_what_that_saved():
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    launcher = BIN / "torchrun", "--nproc-per-node=2", *where
    output, errors, code = run(
        "--ratio", "50", "--", *launcher, REPOSITORY / "examples/with_ddp.py"
    )
    assert code == 0, errors
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 0.92
    first, last = re.findall("^gsbp: .*", errors, re.MULTILINE)
    assert "that SGD trains, with gsbp at a ratio of 50, between 2 replicas" in first
    assert 50 < float(re.search(r"([\d.]+)x in the steps", last)[1]) < 52


def test_a_helper_is_left_alone_and_keeps_its_own_startup_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    script = "import sys; print('torch' in sys.modules, sys.argv[1:])"
    output, errors, code = run(
        sys.executable, "-c", script, "--ratio", "a b", PYTHONPATH=str(tmp_path)
    )
    assert (output.splitlines()[-2:], code) == (["own", "False ['--ratio', 'a b']"], 0)
    assert "nothing was compressed" in errors


def test_the_exit_code_is_the_commands():
    assert run("--", "sh", "-c", "exit 7")[2] == 7
    assert run("--", "sh", "-c", "kill -TERM $$")[2] == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    script = f"import signal, sys; signal.signal({int(number)}, lambda *_: sys.exit(9)); "
    process = start("--", sys.executable, "-uc", script + "print(); signal.pause()")
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=30)
    assert process.returncode == 9


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--ratio", "fast"], "--ratio"),
        (["--ratio", "["], "--ratio"),
        (["--ratio", "0.5"], "--ratio"),
        (["--method", "zip"], "one of"),
        (["--method", "topk", "--delay", "2"], "only gsbp"),
        (["--option", "heat=1"], "heat"),
        (["--option", "temperature"], "NAME=VALUE"),
        (["--join", "nonsense"], "code"),
        (["--", "no-such-command"], "no command"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_the_command_starts(words, cause):
    output, errors, code = run(*words, "echo", "started")
    assert (output, code) == ("", 2)
    assert cause in errors


def test_a_python_without_the_package_refuses_to_train_uncompressed(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    _, errors, code = run("--", tmp_path / "bin/python", "-Pc", "import torch", PYTHONPATH="")
    assert code == 1
    assert "install gsbp-ray-light" in errors


def test_a_script_may_have_replaced_print():
    script = "import builtins, functools; builtins.print = functools.partial(print, 'own'); "
    script += "import gsbp_ray.compression.gsbp.kernels.cpu; print()"
    assert run("--", sys.executable, "-c", script)[0] == "own\n"
