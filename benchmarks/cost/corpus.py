"""A text job's start and memory, by the size of its corpus. It needs 10 GB of temporary space."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.saved import Results, Rows
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.local_run import create_run
from harness.memory import resident
from harness.ranks import run_ranks

FILE_BYTES, FILES, STEPS = 10**8, (1, 100), 200
KINDS = {"bin": {"token_type": "uint16"}, "parquet": {}}


def write_tokens(path: Path) -> None:
    """Parquet keeps a random byte as about one byte."""
    tokens = np.random.default_rng(0).integers(256, size=FILE_BYTES, dtype=np.uint16)
    if path.suffix == ".bin":
        tokens[: FILE_BYTES // 2].tofile(path)
    else:
        rows = pa.ListArray.from_arrays(np.arange(0, FILE_BYTES + 1, 1000), tokens)
        pq.write_table(pa.table({"input_ids": rows}), path, row_group_size=1000)


def train(rank: int, folder: RunFolder, attempt: int) -> dict[str, float]:
    began, ends = time.perf_counter(), []
    trainer = Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), attempt)
    after_step = trainer._after_step

    def note_time(*arguments: object) -> object:
        ends.append(time.perf_counter())
        return after_step(*arguments)

    trainer._after_step = note_time
    trainer.train()
    step_s = (ends[-1] - ends[0]) / (STEPS - 1)
    return {"first_step_s": ends[0] - began, "step_s": step_s, "peak_bytes": resident("VmHWM")}


def measure(kind: str, files: int, _: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as storage:
        first, *others = paths = [Path(corpus, f"{number}.{kind}") for number in range(files)]
        write_tokens(first)
        for path in others:
            shutil.copyfile(first, path)
        for path in paths:  # so that they are read from the disk
            with path.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        data = {"name": "text", "path": corpus, **KINDS[kind]}
        folder = create_run(
            storage, model={"name": "gpt-mini"}, data=data, training={"max_steps": STEPS}
        )
        return run_ranks(2, train, folder, folder.begin_attempt(), deadline_s=3600)[0]


TRIALS = {f"{kind}/{files}": partial(measure, kind, files) for kind in KINDS for files in FILES}


def table(results: Results) -> Rows:
    yield ["Files", "Size", "To the first step", "A step", "A worker's peak"]
    for name in TRIALS:
        (kind, files), trial = name.split("/"), results[name]
        yield [
            f"`.{kind}`",
            f"{int(files) * FILE_BYTES / 1e9:g} GB",
            f"{trial['first_step_s']:.1f} s",
            f"{1000 * trial['step_s']:.0f} ms",
            f"{trial['peak_bytes'] / 1e6:,.0f} MB",
        ]
