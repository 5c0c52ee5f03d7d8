import json
import math
import sys
from pathlib import Path

import torch
from rich.table import Column, Table
from rich.text import Text

from gsbp_ray.cli.display import console
from gsbp_ray.errors import SetupError
from gsbp_ray.records.data_report import DataReport
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.spec.reading import load_spec
from gsbp_ray.training.inspection import TRIAL_S, inspect, require_a_step, spell_findings
from gsbp_ray.workloads.contact_sheet import write_contact_sheet
from gsbp_ray.workloads.data.decoding import with_advice
from gsbp_ray.workloads.tasks import find_task

_CLASSES_SHOWN = 100


def run_inspection(spec_path: Path, sheet: Path | None, all_images: bool, as_json: bool) -> int:
    log_to_stderr()
    report = None
    try:
        if (spec := load_spec(spec_path)).script:
            raise SetupError("a script reads its own data, so there is nothing to inspect")
        task = find_task(spec, torch.device("cpu"))
        report = inspect(task, math.inf if all_images else TRIAL_S)
        if not as_json:
            _show(report)
        if sheet:
            write_contact_sheet(task.data, sheet)
            print(f"Contact sheet: {sheet}", file=sys.stderr)
        require_a_step(task)  # last, since what was left out may be why there are too few samples
    except SetupError as error:
        cause = with_advice(error)
        if as_json:
            print(json.dumps((report.model_dump() if report else {}) | {"error": cause}, indent=2))
        raise SetupError(cause) from error
    if as_json:
        print(report.model_dump_json(indent=2))
    return 0


def _show(report: DataReport) -> None:
    console.print(f"{report.task.capitalize()}: {report.description}.", soft_wrap=True)
    splits = report.train, report.validation
    if report.train.per_class:
        noun = "Objects" if report.task == "detection" else "Images"
        figures = (Column(title, justify="right") for title in ("Training", "Validation"))
        table = Table(f"{noun} of", *figures, box=None, pad_edge=False)
        for name in report.classes[:_CLASSES_SHOWN]:
            table.add_row(Text(name), *(f"{(s.per_class or {})[name]:,}" for s in splits))
        console.print(table)
        if (more := len(report.classes) - _CLASSES_SHOWN) > 0:
            console.print(f"--json has {more:,} more classes.")
        decoded, total = sum(s.decoded or 0 for s in splits), sum(s.samples for s in splits)
        if decoded < total:
            console.print(f"Decoded {decoded:,} of {total:,} images; --all-images decodes each.")
    if report.example:
        console.print("An example as the model reads it, with what is scored in [[ ]]:\n")
        parts = ((f"[[{p.text}]]", "green") if p.scored else p.text for p in report.example)
        console.print(Text.assemble(*parts, "\n"), soft_wrap=True)
    for finding in spell_findings(report):
        console.print(finding, soft_wrap=True)
    if not report.left_out:
        console.print("Nothing is left out.")
