"""All that is known of the earlier forms of runs and jobs. docs/formats.md has today's.

Plain data in, and plain data out. Nothing here may follow a default or a rule of the live code.
"""

from collections.abc import Mapping
from typing import Any

# A stored spec has every field that its release had, so one that it lacks was added later.
# These values do what was done without the field. A new field of a spec needs an entry.
_ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "spec": {"sites": None, "script": None},
    "model": {
        **dict.fromkeys(("pretrained", "lora_rank", "lora_alpha", "lora_targets")),
        **dict.fromkeys(("trust_remote_code", "merge_lora"), False),
        "base_dtype": "fp32",
    },
    "data": {
        **dict.fromkeys(("white_level", "boxes_refer_to", "label_column", "text_column")),
        **dict.fromkeys(("sequence_length", "messages_column", "prompt_column", "answer_column")),
        "match_case": False,
        **dict.fromkeys(("ignore_columns", "token_type")),
    },
    "compression": {"delay": 0, "decisions": None, "every": 1, "share_state": False},
    "decisions": {"every": 1},
    "optimizer": {
        "milestones": [0.5, 0.75],
        "gamma": 0.1,
        "beta2": 0.999,
        "decay_norms_and_biases": True,
        "options": {},
    },
    "training": {
        **dict.fromkeys(("mlflow", "wandb", "gradient_checkpointing", "compile"), False),
        **dict.fromkeys(("label_smoothing", "mixup", "cutmix"), 0.0),
        **dict.fromkeys(("ema_decay", "loader_processes")),
        "accumulation": 1,
    },
    "script": {"env": {}},
    "checkpoint": {"keep_best": False},
    "cluster": {
        **dict.fromkeys(("min_workers", "gpus_per_worker")),
        **dict.fromkeys(("stop_timeout_s", "storage_timeout_s"), 300.0),
        "shard": False,
    },
    # Of a comparison.
    "request": {"also": []},
    "also": {"every": None},
}
_SCORES_OF_FORMAT_1 = "accuracy", "map", "ap50", "eval_loss"


def added_fields(section: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a stored section means by the fields that it may lack."""
    added = _ADDED_FIELDS.get(section, {})
    if section == "compression" and stored.get("ratio") == "auto":
        return added | {"every": None}  # it was left to choose whatever there is to choose
    if section == "model" and stored.get("lora_rank"):
        return added | {"merge_lora": True}
    return added


def with_scores(record: dict[str, Any]) -> dict[str, Any]:
    """A metric or a summary. Format 1 had a field for each score, and no `scores`."""
    if "scores" in record:
        return record
    scores = {name: record[name] for name in _SCORES_OF_FORMAT_1 if record.get(name) is not None}
    return record | {"scores": scores}


def launch_prefix(run_format: int, launch: int) -> str:
    """Where a launch's own files are. Format 1 had them at the top of the run's folder."""
    return f"launches/{launch:04d}/" if run_format > 1 else ""
