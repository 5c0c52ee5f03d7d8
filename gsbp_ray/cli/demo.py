"""The whole product in one command: a service, its Ray head, and a comparison posted to it."""

import sys
import tempfile
from pathlib import Path

from gsbp_api.access import Access
from gsbp_api.client import Client
from gsbp_api.server import running_server
from gsbp_ray.cli.display import console
from gsbp_ray.cli.remote import follow
from gsbp_ray.cli.serve import serve_until_interrupted
from gsbp_ray.cli.tables import summary_table
from gsbp_ray.runs.storage import Storage


def run_demo(keep: bool) -> int:
    console.print("Starting Ray, then training resnet-mini on handwritten digits with 2 workers.")
    with (
        tempfile.TemporaryDirectory(prefix="gsbp-demo-") as home,
        running_server("127.0.0.1", 0, Path(home), Storage(f"{home}/runs"), Access()) as server,
        Client(server.url) as client,
    ):
        console.print(f"Watch it at {server.url}")
        entries = client.compare({"name": "demo"}, seeds=[0]).entries
        jobs = follow(client, [client.job(entry.job_ids[0]) for entry in entries])
        console.print(summary_table({job.spec.compression.method: job.summary for job in jobs}))
        console.print("All bytes include the set-up, the validations and the model's final mean.")
        console.print("On one machine the network is not the bottleneck, so step times are alike.")
        failed = [job for job in jobs if job.state != "succeeded"]
        for job in failed:
            print(f"The job {job.name} {job.state}: {job.reason}", file=sys.stderr)
        if keep:
            serve_until_interrupted(server)
    return int(bool(failed))
