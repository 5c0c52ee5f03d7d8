"""`gsbp export`, from a service's job or from a run's folder."""

import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.records.run import ExportedModel, WhichModel
from gsbp_ray.runs.storage import Storage
from gsbp_ray.runs.store.folder import ADAPTER_CONFIG, RunFolder
from gsbp_ray.runs.store.model_archive import as_zip, save_file, save_folder, script_files_as_zip
from gsbp_ray.runs.store.script_files import ScriptFile, ScriptFiles
from gsbp_ray.spec.job import JobSpec

Save = Callable[[Path], None]


def is_a_run_folder(text: str) -> bool:
    return "/" in text or Path(text, "run.json").is_file()


def export_run(location: str, output: Path | None, best: bool, merge: bool) -> Path:
    folder = open_run(location)
    which: WhichModel = "best" if best else "last"
    spec, models = folder.require_run().spec, folder.models()
    if spec.script:
        files = ScriptFiles(folder.script_folder())
        zipped = script_files_as_zip(files)
        require_script_files(files.listed(), best)
    elif which in models:
        zipped = as_zip(folder, which)
    else:
        raise SetupError(f"{location} holds no {which} model")
    if not output and Path(folder.id, "run.json").exists():
        raise SetupError("the export would take the name of the run's own folder: pass -o")
    savers = (
        partial(save_file, folder.read_model(which)),
        partial(save_folder, zipped),
    )
    path = export_model(folder.id, spec, output, merge, *savers)
    status = folder.read_status()
    note_age(models.values(), which, status.progress.step if status else 0, spec)
    return path


def open_run(location: str) -> RunFolder:
    folder = Storage(location).as_one_run()
    try:
        if folder.read_run():
            return folder
    except ValueError as error:
        raise SetupError(str(error)) from error
    raise SetupError(f"{location} is not a run's folder: it has no run.json")


def export_model(
    run_id: str, spec: JobSpec, output: Path | None, merge: bool, as_file: Save, as_folder: Save
) -> Path:
    if merge and not spec.model.lora_rank:
        raise SetupError("--merge is for a job with LoRA")
    is_file = spec.task != "language" or bool(output and output.suffix == ".safetensors")
    if spec.script and output and output.suffix == ".safetensors":
        raise SetupError("a script's files are exported as a folder: name one with -o")
    is_file &= not spec.script
    path, merges = (
        output or Path(run_id + ".safetensors" * is_file),
        merge and spec.model.exports_adapter,
    )
    if not path.parent.is_dir():
        raise SetupError(f"there is no folder {path.parent}")
    if is_file and (path.is_dir() or merges):
        raise SetupError(
            "a merged model is a folder"
            if merges
            else f"{path} is a folder, and this model is one file"
        )
    if not is_file and path.is_file():
        raise SetupError(f"{path} is a file, and this export is a folder")
    if (path / "run.json").exists():
        raise SetupError(f"{path} is a run's own folder: export to another")
    if not merges:
        (as_file if is_file else as_folder)(path)
        return path
    if (path / ADAPTER_CONFIG).exists():
        raise SetupError(
            f"{path} holds an adapter, which would be applied twice: take another folder"
        )
    from gsbp_ray.workloads.generation import save_merged  # torch loads slowly

    with tempfile.TemporaryDirectory() as adapter:
        as_folder(Path(adapter))
        save_merged(Path(adapter), path)
    return path


def require_script_files(files: list[ScriptFile], best: bool) -> None:
    if best:
        raise SetupError("--best is not for a script, whose files are exported as they are")
    if not files:
        raise SetupError("the script has saved nothing in its folder, GSBP_CHECKPOINT_DIR")


def note_age(models: Iterable[ExportedModel], which: WhichModel, step: int, spec: JobSpec) -> None:
    for model in models:
        if model.which == which and model.step != step:
            kind = spec.task_facts.scores[0]
            score = "" if model.score is None else f" ({kind.title} {kind.spell(model.score)})"
            about = f"of step {model.step}{score}, and the job is at step {step}"
            print(f"This model is {about}.", file=sys.stderr)
