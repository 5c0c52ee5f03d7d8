"""Every command of the walk-throughs, as it stands on the page, on hosts that lead nowhere else."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from harness.hosts import INTERFACE, hub_and_site_hosts, two_hosts
from harness.service import BIN, REPOSITORY, clean_environment
from tests.support.language import write_tiny_llama

pytestmark = pytest.mark.full

DONE = "the block has ended"
# The shell is the first process of its namespace, so all that it started ends with it.
SHELL = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-e"


def blocks_of(page):
    text = (REPOSITORY / f"docs/walkthroughs/{page}.md").read_text()
    return re.findall(r"```sh\n(.*?)```", text, re.S)


class Terminal:
    def __init__(self, process):
        self._process = process

    def type(self, block):
        print(f"{{\n{block}}} </dev/null\necho; echo {DONE}", file=self._process.stdin, flush=True)

    def read(self):
        lines = []
        for line in self._process.stdout:
            if line.strip() == DONE:
                return "".join(lines)
            lines.append(line)
        pytest.fail(f"a command failed:\n{''.join(lines)}")

    def run(self, block):
        self.type(block)
        return self.read()


@contextmanager
def terminal_on(host, **environment):
    # Not in pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="gsbp-", dir="/tmp") as home:
        Path(home, "examples").symlink_to(REPOSITORY / "examples")
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        environment = clean_environment(HOME=home, RAY_TMPDIR=home, **environment)
        environment["PATH"] = f"{BIN}:{environment['PATH']}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = host.command(*SHELL)
        with subprocess.Popen(command, cwd=home, env=environment, text=True, **pipes) as process:
            try:
                yield Terminal(process)
            finally:
                process.kill()


def results_in(output):
    return [(float(a), float(r)) for a, r in re.findall(r"accuracy (\S+), ratio (\S+)", output)]


def test_my_script():
    with two_hosts() as (host, _), terminal_on(host, GLOO_SOCKET_IFNAME="lo") as terminal:
        output = "".join(map(terminal.run, blocks_of("my-script")))
    [dense] = re.findall(r"accuracy ([\d.]+)\s", output)
    compressed, saving, resumed = results_in(output)
    assert float(dense) == pytest.approx(0.94, abs=0.02)
    assert compressed == (pytest.approx(0.94, abs=0.02), pytest.approx(101, abs=1))
    assert output.count("continuing after step 100") == 1
    assert resumed == saving


@pytest.mark.timeout(600)
def test_my_data():
    with two_hosts() as (host, _), terminal_on(host) as terminal:
        outputs = [terminal.run(block) for block in blocks_of("my-data")]
    *_, trained, predicted, _ = outputs
    assert float(re.search(r"Accuracy\W+([\d.]+)%", trained)[1]) > 95
    assert float(re.search(r"steps alone\W+([\d.]+)x", trained)[1]) >= 100
    assert re.findall(r"photos/(\d)/\S+png\W+(\d)", predicted) == [("3", "3"), ("7", "7")]


def test_my_chats(tmp_path):
    spec = (REPOSITORY / "jobs/smollm2-chat.yaml").read_text()
    tiny = spec.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(write_tiny_llama(tmp_path, 256)))
    with two_hosts() as (host, _), terminal_on(host) as terminal:
        terminal.run(f"mkdir jobs; cat > jobs/smollm2-chat.yaml <<EOF\n{tiny}EOF\n")
        _, inspected, trained, *_ = map(terminal.run, blocks_of("my-chats"))
        exported = terminal.run("ls adapter/*.safetensors merged/*.safetensors\n").split()
    assert "[[Sum: " in inspected
    after, before = re.search(
        r"loss\W+([\d.]+)\W+before the first step\W+([\d.]+)", trained
    ).groups()
    assert float(after) < float(before)
    assert exported == ["adapter/adapter_model.safetensors", "merged/model.safetensors"]


@pytest.mark.timeout(600)
def test_one_network(tmp_path):
    placeholders, *blocks = blocks_of("one-network")
    one_core = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "OMP_NUM_THREADS": "1"}
    with two_hosts() as hosts, ExitStack() as stack:
        first, second = (stack.enter_context(terminal_on(host, **one_core)) for host in hosts)
        for node, (terminal, host) in enumerate(zip((first, second), hosts, strict=True)):
            terminal.run(placeholders)
            addresses = f"HEAD={hosts[0].address} SELF={host.address}"
            terminal.run(f"{addresses} NODE={node} NIC={INTERFACE} SHARED={tmp_path}\n")
        meant = {"both": [first, second], "the first": [first], "the second": [second]}
        outputs = []
        for block in blocks:
            terminals = meant[re.match(r"# On (.+) machines?\n", block)[1]]
            for terminal in terminals:
                terminal.type(block)
            outputs.append("".join([terminal.read() for terminal in terminals]))
    script, *_, doctor, _ = outputs
    assert results_in(script) == [(pytest.approx(0.94, abs=0.02), pytest.approx(101, abs=1))]
    assert "on 2 nodes" in doctor
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1


@pytest.mark.timeout(600)
def test_machines_anywhere():
    hub, doctor, script, job, join = blocks_of("machines-anywhere")
    with hub_and_site_hosts(1, 7070, round_trip_s=0.02) as hosts, ExitStack() as stack:
        first, second = (stack.enter_context(terminal_on(h, OMP_NUM_THREADS="1")) for h in hosts)

        def with_code(block, output):
            return block.replace("CODE", re.search(r"gsbp1-\S+", output)[0])

        assert "Mbit/s up" in second.run(with_code(doctor, first.run(f"{hub}echo $GSBP_JOIN\n")))
        first.type(f"{script}wait $!\nls run/model.safetensors\n")
        [(theirs, _)], [(ours, _)] = results_in(second.run(script)), results_in(first.read())
        assert ours == theirs > 0.9

        code = "~/.gsbp/runs/*/hub/join-code"
        started = first.run(f"{job}until [ -s {code} ]; do sleep 1; done\ncat {code}\n")
        outputs = second.run(with_code(join, started)), first.run("wait $!\n")
    assert all(float(re.search(r"Accuracy\W+([\d.]+)%", output)[1]) > 90 for output in outputs)


@pytest.mark.timeout(600)
def test_large_model(tmp_path):
    plan, data, job, join, export = blocks_of("large-model")
    job = job.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(write_tiny_llama(tmp_path, 256)))
    with hub_and_site_hosts(1, 7070, round_trip_s=0.02) as hosts, ExitStack() as stack:
        first, second = (stack.enter_context(terminal_on(h, OMP_NUM_THREADS="1")) for h in hosts)
        assert re.search(r"GPU +21.9 GB.*hub +52.2 GB.* in 14.9 s", first.run(plan), re.S)
        code = "runs/large/*/hub/join-code"
        started = first.run(f"{data}{job}until [ -s {code} ]; do sleep 1; done\ncat {code}\n")
        code = re.search(r"gsbp1-\S+", started)[0]
        join = join.replace("CODE", f"{code} --model {tmp_path}")
        theirs, ours = second.run(data + join), first.run(f"{export}ls my-model\n")
    losses = [re.search(r"Validation loss\W+([\d.]+)", output)[1] for output in (ours, theirs)]
    assert losses[0] == losses[1]
    assert "model.safetensors" in ours.split()
