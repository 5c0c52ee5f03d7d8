"""The demo as users get it: from a wheel, outside the checkout, with loopback as its network."""

import ipaddress
import re
import subprocess
import sys

import pytest

from harness.service import REPOSITORY, clean_environment

pytestmark = pytest.mark.full

SCRIPT = """
ip link set lo up
strace --follow-forks --seccomp-bpf --quiet=all --output=trace --signal=none \\
    --trace=connect,sendto,sendmmsg installed/bin/gsbp demo
"""


@pytest.mark.timeout(900)
def test_the_demo_from_a_wheel_stays_on_loopback(tmp_path):
    pip = sys.executable, "-m", "pip", "--quiet"
    build = "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, REPOSITORY
    subprocess.run([*pip, *build], check=True)
    install = "install", "--no-deps", "--no-index", "--target", tmp_path / "installed"
    subprocess.run([*pip, *install, *tmp_path.glob("*.whl")], check=True)

    # strace waits for every descendant, so a process that is left behind fails the time limit.
    done = subprocess.run(
        [
            "unshare",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            SCRIPT,
        ],
        cwd=tmp_path,
        env=clean_environment(PYTHONPATH=str(tmp_path / "installed")),
        capture_output=True,
        text=True,
        timeout=850,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert any((tmp_path / "installed").rglob("*.nbi")), "the workers ran the wheel's kernels"
    accuracies = re.search(r"Accuracy\W+([\d.]+)%\W+([\d.]+)%", done.stdout).groups()
    overall, ratios = (
        re.search(rf"{row}\W+([\d.]+)x\W+([\d.]+)x", done.stdout).groups()
        for row in ("Ratio of all bytes", "of the steps alone")
    )
    assert min(map(float, accuracies)) >= 95
    assert float(ratios[0]) == 1
    assert float(ratios[1]) >= 100
    assert 45 < float(overall[1]) < float(ratios[1])

    trace = (tmp_path / "trace").read_text()
    found = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', trace))
    assert "127.0.0.1" in found
    assert [address for address in found if not ipaddress.ip_address(address).is_loopback] == []
    assert "htons(53)" not in trace, "no name was looked up"
