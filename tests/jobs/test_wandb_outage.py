"""The real client of Weights & Biases, with a server of the test's own that goes away."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gsbp_ray.runs.recording import trackers
from gsbp_ray.spec.job import JobSpec
from harness.records import metric
from harness.sites import Process

PROJECT = {"name": "gsbp-ray", "entity": {"name": "us"}}
DATA = {
    "viewer": {"id": "1", "entity": "us", "username": "us"},
    "upsertBucket": {"bucket": {"id": "1", "name": "run", "project": PROJECT}, "inserted": True},
}


class Answers(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(503 if self.server.is_away else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": DATA}).encode())

    def log_message(self, *_):
        pass


def track_through_an_outage(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Answers)
    server.is_away, trackers.PATIENCE_AT_THE_END_S = False, 2
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(
        WANDB_BASE_URL=f"http://127.0.0.1:{server.server_port}", WANDB_API_KEY="a" * 40
    )
    os.environ.update(WANDB_DIR=str(folder), HOME=str(folder))
    with trackers.tracking("run", JobSpec(training={"wandb": True}), total_steps=1) as add:
        server.is_away = True
        add(metric(1))
    return "ended"


@pytest.mark.full
def test_a_job_ends_while_wandb_is_away(tmp_path):
    assert Process(track_through_an_outage, tmp_path).result(60) == "ended"
