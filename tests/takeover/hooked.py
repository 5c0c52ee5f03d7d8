"""Makes a test's rank what a process of `gsbp run` is."""

import os

from gsbp_ray.script import summary
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.takeover import hooks


def take_over(**compression):
    job = ScriptJob({"method": "gsbp", "seed": 0} | compression, takes_over=True, timeout_s=60)
    os.environ.update(job.as_variables())
    hooks.install()


def totals():
    """Of each exchange that lives, on rank 0."""
    return [owner.stats() for alive in summary._living.values() if (owner := alive())]
