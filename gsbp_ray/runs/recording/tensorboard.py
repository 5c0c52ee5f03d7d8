"""A run's metrics as TensorBoard event files, one for each chunk."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboardX import SummaryWriter

from gsbp_ray.records.run import Metric
from gsbp_ray.runs.store.files import Files


def add_events(files: Files, metrics: Sequence[Metric]) -> None:
    with tempfile.TemporaryDirectory() as draft:
        # The purge hides what an earlier attempt recorded for these steps.
        with SummaryWriter(draft, purge_step=metrics[0].step) as writer:
            for metric in metrics:
                for name, value in metric.figures().items():
                    writer.add_scalar(name, value, metric.step)
        content = b"".join(path.read_bytes() for path in sorted(Path(draft).iterdir()))
    files.write(f"tensorboard/events.out.tfevents.{time.time_ns()}", content)
