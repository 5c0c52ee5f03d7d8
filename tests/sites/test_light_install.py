"""The light distribution, in an environment that has only what it declares."""

import re
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from harness.service import REPOSITORY, clean_environment
from tests.support.servers import free_port

pytestmark = pytest.mark.full


def declared_in(path):
    return tomllib.loads(path.read_text())["project"]["dependencies"]


def with_dependencies(requirements, extras=("",), found=None):
    found = {} if found is None else found
    for each in map(Requirement, requirements):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            own = distribution(each.name)
            if (key := (own.name, *sorted(each.extras))) not in found:
                found[key] = own
                with_dependencies(own.requires or (), ("", *each.extras), found)
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The dependencies are links to this environment's, since the tests download nothing."""
    folder = tmp_path_factory.mktemp("light")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for own in with_dependencies(declared_in(REPOSITORY / "light/pyproject.toml")).values():
        for top in {file.parts[0] for file in own.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(own.locate_file(top))
    pip = sys.executable, "-m", "pip", "--quiet"
    build = (
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--wheel-dir",
        folder,
        REPOSITORY / "light",
    )
    subprocess.run([*pip, *build], check=True)
    there = *pip, "--python", folder / "bin/python"
    subprocess.run([*there, "install", "--no-index", *folder.glob("*.whl")], check=True)
    subprocess.run([*there, "check"], check=True)
    environment = clean_environment(PYTHONPATH="", OMP_NUM_THREADS="1")
    environment["PATH"] = f"{folder}/bin:{environment['PATH']}"
    return lambda line: subprocess.run(
        ["sh", "-ec", line], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_it_declares_nothing_that_the_whole_does_not():
    light, whole = (declared_in(REPOSITORY / at / "pyproject.toml") for at in ("light", ""))
    assert set(light) < set(whole)


def test_a_hub_and_its_site_run_and_report(run):
    done = run(f"""
        gsbp --version
        gsbp hub --listen 127.0.0.1:{free_port()} --sites 1 --home hub &
        until [ -s hub/join-code ]; do kill -0 $!; sleep 0.2; done
        export GSBP_JOIN=$(cat hub/join-code)
        gsbp doctor --join $GSBP_JOIN
        GSBP_STORAGE=runs python {REPOSITORY}/examples/with_sites.py
        wait $!; ls hub/model.safetensors; cat runs/*/result.json
        gsbp doctor --torchrun || true
    """)
    assert done.returncode == 0, done.stderr
    assert '"succeeded"' in done.stdout
    assert " host " in done.stdout


@pytest.mark.parametrize("command", ["demo", "serve", "train jobs", "doctor", "predict a b"])
def test_a_command_that_needs_more_says_so(run, command):
    done = run(f"gsbp {command}".replace("jobs", f"{REPOSITORY}/jobs/digits-gsbp.yaml"))
    assert (done.returncode, "uninstall gsbp-ray-light" in done.stderr) == (2, True), done.stderr


def test_its_help_lists_only_what_it_can_run(run):
    listed = set(re.findall(r"^  ([a-z-]+)  ", run("gsbp --help").stdout, re.M))
    assert listed >= {"run", "hub", "plan", "doctor", "submit"}
    assert not listed & {"demo", "serve", "train", "join", "inspect", "predict"}
    assert run("gsbp plan --parameters 1e9 --nodes 2 --step-s 1 --mbit 100").returncode == 0
