import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gsbp_ray.runs.store.folder import ADAPTER_FILE, MODEL_FILES
from gsbp_ray.workloads.data.decoding import UnreadableImageError
from gsbp_ray.workloads.generation import Generator, is_language_model
from gsbp_ray.workloads.models.weights import read_metadata
from gsbp_ray.workloads.prediction import Predictor


def language_folder(model: Path) -> Path | None:
    """Also by the path of its weights, which `gsbp train` prints."""
    folder = model.parent if model.name in (MODEL_FILES["last"], ADAPTER_FILE) else model
    is_for_images = read_metadata(model).get("task", "language") != "language"
    return folder if is_language_model(folder) and not is_for_images else None


def run_generation(
    folder: Path,
    prompts: Sequence[str],
    max_tokens: int,
    is_raw: bool,
    models_with_code: Sequence[str],
    as_json: bool,
) -> None:
    generator = Generator(folder, models_with_code)
    answers = (generator.answer(prompt, max_tokens, is_raw) for prompt in prompts)
    if as_json:
        pairs = zip(prompts, answers, strict=True)
        print(json.dumps([{"prompt": prompt, "text": text} for prompt, text in pairs], indent=2))
    else:
        for number, text in enumerate(answers):
            print("\n" * (number > 0) + text, flush=True)


def run_prediction(
    model: Path,
    images: Sequence[Path],
    top: int,
    threshold: float,
    modules: Sequence[str],
    as_json: bool,
) -> int:
    """An unreadable image is named and makes the exit code 1; the others still get answers."""
    path = model / MODEL_FILES["last"] if model.is_dir() else model
    predictor, results = Predictor(path, modules), []
    for image in images:
        try:
            answers = predictor.predict(image, top, threshold)
        except UnreadableImageError as error:
            print(f"error: {error}", file=sys.stderr)
            continue
        results.append({"image": str(image), "predictions": answers})
        if not as_json:
            print(f"{image}: {', '.join(map(_spell, answers)) or 'nothing found'}")
    if as_json:
        print(json.dumps(results, indent=2))
    return int(len(results) < len(images))


def _spell(answer: dict[str, Any]) -> str:
    box = f" at {[round(corner) for corner in answer['box']]}" if "box" in answer else ""
    return f"{answer['class']} {answer['score']:.1%}{box}"
