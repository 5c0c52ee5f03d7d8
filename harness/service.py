"""A real `gsbp serve` process, and a client for it."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

REPOSITORY = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ENDED = ("succeeded", "failed", "stopped")


def wait_until(condition, seconds=400):
    deadline, pause_s = time.monotonic() + seconds, 0.01
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(pause_s := min(1.5 * pause_s, 0.2))
    return result


def clean_environment(**extra):
    """Without this shell's settings for the product, and for Ray's addresses and tokens."""
    inherited = {k: v for k, v in os.environ.items() if not re.match("GSBP_|RAY_[A-Z]", k)}
    own = extra.pop("PYTHONPATH", f"{REPOSITORY}:{REPOSITORY / 'api'}")
    return inherited | extra | {"PYTHONPATH": python_path(own)}


def python_path(*folders):
    return ":".join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))


def gsbp(*arguments, **environment):
    command = [BIN / "gsbp", *map(str, arguments)]
    environment = clean_environment(**environment)
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def processes(ancestor, title):
    found = []
    for process in ancestor.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


@dataclass
class Service:
    process: subprocess.Popen
    client: httpx.Client
    home: Path
    ray_environment: dict
    flags: tuple

    def submit(self, spec):
        response = self.client.post("/v1/jobs", json=spec)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.client.get(f"/v1/jobs/{job_id}").raise_for_status().json()

    def wait(self, job_id, states=ENDED, seconds=400):
        return wait_until(lambda: (job := self.job(job_id))["state"] in states and job, seconds)

    def wait_for_steps(self, job_id):
        wait_until(lambda: self.metrics(job_id) or self.job(job_id)["state"] in ENDED)
        assert self.job(job_id)["state"] not in ENDED, self.job(job_id)

    def metrics(self, job_id, **parameters):
        response = self.client.get(f"/v1/jobs/{job_id}/metrics", params=parameters)
        return response.raise_for_status().json()["items"]

    def logs(self, job_id):
        return self.client.get(f"/v1/jobs/{job_id}/logs").raise_for_status().text

    def cpus(self):
        return (self.client.get("/healthz").json()["resources"] or {}).get("CPU")

    def named(self, name):
        return self.client.get("/v1/jobs", params={"name": name}).json()["items"]

    def run(self, *arguments):
        return gsbp(*arguments, GSBP_URL=str(self.client.base_url))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def processes(self, title):
        return processes(psutil.Process(self.process.pid), title)


@contextmanager
def serve(home, *flags, **environment):
    home.mkdir(exist_ok=True)
    log = home / "serve.log"
    command = [BIN / "gsbp", "serve", "--port", "0", "--home", home, *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=clean_environment(**environment), stdout=output, stderr=output, cwd=home
        )
    try:
        wait_until(lambda: "Serving on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        url = re.search(r"Serving on (\S+)", log.read_text())[1]
        ray_environment = dict(re.findall(r"(RAY_\w+)=(\S+)", log.read_text()))
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield Service(process, client, home, ray_environment, ("--home", home, *flags))
    finally:
        process.terminate()
        process.wait(120)
