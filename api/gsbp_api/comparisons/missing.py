"""Which runs say nothing about their method, and have to be run again."""

import re
from collections.abc import Sequence

from gsbp_api.schemas import Job
from gsbp_ray.records.causes import Cause
from gsbp_ray.records.run import Metric
from gsbp_ray.runs.recording.script_recorder import FOREIGN_CHECKPOINT
from gsbp_ray.script.job import CHECKPOINT_DIR
from gsbp_ray.spec.job import ClusterSpec

# Only a job's reason tells its errors apart. These are of the data, the model's files and the
# machines, which all methods share.
_OF_THE_ENVIRONMENT = re.compile(
    r"^(data[.:]|model\.|script\.|cannot read |the ranks have different data)"
    r"|^out of memory: Ray ended"
    r"|\[Errno \d+]|outside the (data|script) roots|the storage "
)


def why_missing(job: Job | None, cluster: ClusterSpec, records: Sequence[Metric]) -> str | None:
    """`cluster` is the comparison's, and `records` are the job's if it has succeeded."""
    if job is None:
        return "deleted"
    if workers := other_workers(job, cluster, records):
        return f"it ran on {workers} worker{'s' * (workers > 1)}, and not on {cluster.workers}"
    if job.spec.script and job.state == "succeeded":
        return _why_no_trial(job)
    if job.state == "failed":
        reason = job.reason or "no cause was given"
        if job.cause not in (Cause.JOB_ERROR, None) or _OF_THE_ENVIRONMENT.search(reason):
            return f"failed: {first_sentence(reason)}"
    return "stopped" if job.state == "stopped" else None


def mistake_in(jobs: Sequence[Job]) -> str | None:
    """A misspelt path or score, which a script's first run shows, and which all others share."""
    if any(job.summary.score is not None for job in jobs):
        return None
    for job in jobs:
        script, summary = job.spec.script, job.summary
        if script and job.state == "failed" and (job.reason or "").startswith("script.path:"):
            return first_sentence(job.reason or "")
        if script and job.state == "succeeded" and "not finite" not in (job.notice or ""):
            names = [*summary.logged, *["loss"] * (summary.loss is not None)]
            found = f"only {', '.join(sorted(set(names)))[:300]}" if names else "nor anything else"
            return f"script.score: the script did not log {script.score}, {found}"
    return None


def _why_no_trial(job: Job) -> str | None:
    """Of a script that has run to its end."""
    assert job.spec.script
    if FOREIGN_CHECKPOINT in (job.notice or ""):
        return f"{FOREIGN_CHECKPOINT}; keep its checkpoints in {CHECKPOINT_DIR}"
    if not job.summary.dense_bytes:
        return "the script took no step with a CompressedOptimizer, an adapter or the hook"
    if job.summary.score is None:
        return f"the script logged no finite {job.spec.script.score}"
    return None


def other_workers(job: Job, cluster: ClusterSpec, records: Sequence[Metric]) -> int | None:
    """The number of workers that an ended job was resumed on, if that is not the comparison's."""
    counts = [job.spec.cluster.workers, *(m.workers for m in records if not cluster.is_elastic)]
    return None if job.is_active else next((n for n in counts if n and n != cluster.workers), None)


def first_sentence(text: str) -> str:
    return " ".join(text.split()).partition(". ")[0][:200]
