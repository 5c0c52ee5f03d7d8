"""A Ray node on one of `harness.hosts`, whose namespaces lead nowhere else."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness.service import BIN, clean_environment

ADDRESS, TOKEN = "http://127.0.0.1:8265", {"RAY_AUTH_TOKEN": "of-the-test"}


@contextmanager
def ray_node(host, *flags, hidden=None, cpus=1):
    """It sees an empty folder in place of `hidden`. A head keeps its files in what this yields."""
    folder = tempfile.mkdtemp(prefix="gsbp-", dir="/tmp")
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={cpus}"]
    start += [f"--node-ip-address={host.address}", "--object-store-memory=100000000", *flags]
    start += [f"--temp-dir={folder}"] * ("--head" in flags)
    hiding = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', hidden] if hidden else []
    keeper = [sys.executable, "-m", "gsbp_ray.cluster.head.keeper", folder]
    quiet = {"HOME": folder, "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
    environment = clean_environment(**quiet, **TOKEN, RAY_AUTH_MODE="token")
    environment["PATH"] = f"{BIN}:{environment['PATH']}"
    command = host.command(*hiding, *keeper, *start)
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment):
        yield folder
