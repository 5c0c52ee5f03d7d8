"""Real servers on loopback, which the tests start and end."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from harness.service import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, **arguments):
    with subprocess.Popen(list(map(str, command)), **arguments) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def postgres():
    """Yields its address, and a function that runs pg_ctl."""
    binaries = max(Path("/usr/lib/postgresql").glob("*/bin"))
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)

        def control(*words):
            options = f"-p {port} -k {folder} -h 127.0.0.1"
            starting = ["-o", options, "-l", f"{folder}/log"] if "start" in words[0] else []
            command = [binaries / "pg_ctl", "-s", "-D", f"{folder}/data", *starting, *words]
            subprocess.run(command, user=user, cwd=folder, check=True)

        control("initdb", "-o", "-U gsbp -A trust -E UTF8 --no-sync")
        control("start")
        try:
            yield f"postgresql://gsbp:pa55word@127.0.0.1:{port}/postgres", control
        finally:
            control("stop", "-m", "immediate")


@contextmanager
def s3(folder):
    """SeaweedFS. Yields a storage address, and the environment that its clients need."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    flags += [
        "-ip=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-s3",
    ]
    keys = {"AWS_ACCESS_KEY_ID": "gsbp", "AWS_SECRET_ACCESS_KEY": "secret"}
    endpoint = f"127.0.0.1:{ports['s3']}"

    def has_made_the_bucket():
        try:
            url = f"http://127.0.0.1:{ports['filer']}/buckets/bucket/"
            made = httpx.post(url, trust_env=False).status_code in (201, 409)
            return made and httpx.get(f"http://{endpoint}/status", trust_env=False).is_success
        except httpx.TransportError:
            return False

    folder.mkdir()
    command = ["weed", "server", f"-dir={folder}", *flags]
    with (folder / "log").open("w") as log, running(command, env=os.environ | keys, stderr=log):
        wait_until(has_made_the_bucket, 120)
        address = f"s3://bucket/runs?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        yield address, keys | {"AWS_EC2_METADATA_DISABLED": "true"}
