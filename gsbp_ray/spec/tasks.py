"""The kinds of job. One row here and one class in `workloads` make a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gsbp_ray.spec.scores import ScoreKind, share
from gsbp_ray.spec.torchvision_models import CLASSIFIERS, DETECTORS

TaskName = Literal["classification", "detection", "language", "script"]
NAMED_SETS = ("mnist", "fashion_mnist", "cifar10", "cifar100")
SCRIPT_SCORE = "score"  # the figure that `script.score` names
TIMM, HUGGING_FACE = "timm:", "hf:"

_EVAL_LOSS = ScoreKind("eval_loss", "validation loss", higher_is_better=False, unit="nats")


@dataclass(frozen=True)
class TaskFacts:
    implementation: str | None
    # The first decides which model is the best, and what a comparison judges.
    scores: tuple[ScoreKind, ...]
    # A main score this much worse than dense's still counts as no loss.
    tolerance: float
    models: tuple[str, ...]  # names, and prefixes that end in a colon
    sources: tuple[str, ...]
    is_tolerance_relative: bool = False  # to dense's score

    def beside(self, dense_scores: Sequence[float]) -> "TaskFacts":
        """With a tolerance in the score's own unit."""
        if not (self.is_tolerance_relative and dense_scores):
            return self
        size = abs(sum(dense_scores)) / len(dense_scores) or 1
        return replace(self, tolerance=self.tolerance * size, is_tolerance_relative=False)


TASKS: dict[TaskName, TaskFacts] = {
    "classification": TaskFacts(
        "gsbp_ray.workloads.classification:Classification",
        (share("accuracy", "accuracy"), share("top5", "top-5 accuracy"), _EVAL_LOSS),
        tolerance=0.005,
        models=("resnet-mini", *CLASSIFIERS, TIMM),
        sources=("digits", *NAMED_SETS, "image_folder", "parquet", "csv", "webdataset"),
    ),
    "detection": TaskFacts(
        "gsbp_ray.workloads.detection:Detection",
        (share("map", "mAP"), share("ap50", "AP50")),
        tolerance=0.005,
        models=DETECTORS,
        sources=("voc", "coco", "yolo"),
    ),
    "language": TaskFacts(
        "gsbp_ray.workloads.language:Language",
        (_EVAL_LOSS, ScoreKind("perplexity", "perplexity", higher_is_better=False)),
        tolerance=0.01,  # 1% of the perplexity
        models=("gpt-mini", HUGGING_FACE),
        sources=("text",),
    ),
    "script": TaskFacts(
        None,
        (ScoreKind(SCRIPT_SCORE, "score", higher_is_better=True, has_any_scale=True),),
        tolerance=0.01,
        is_tolerance_relative=True,
        models=(),
        sources=(),
    ),
}
SCORES = {kind.name: kind for task in TASKS.values() for kind in task.scores}


def main_kind(scores: Mapping[str, float]) -> ScoreKind | None:
    """That of the first task which could have given these scores."""
    return next((task.scores[0] for task in TASKS.values() if task.scores[0].name in scores), None)
