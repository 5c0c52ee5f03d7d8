"""`gsbp plan`."""

from pathlib import Path
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.planning.estimate import Estimate, Run, Speed, Transfer, estimate
from gsbp_ray.planning.model_size import size_of
from gsbp_ray.spec.decisions import AUTO, RoundPlan
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import DEFAULT_RATIO
from gsbp_ray.spec.reading import load_spec

_NEEDED = "parameters", "nodes", "step_s", "mbit"


def print_plan(spec_path: Path | None, flags: dict[str, Any], as_json: bool) -> None:
    """A flag that was given overrules the spec."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = _of_spec(load_spec(spec_path), given) | given if spec_path else given
    if missing := [_flag(name) for name in _NEEDED if name not in values]:
        raise SetupError(f"a plan needs {', '.join(missing)}")
    gpus = values.setdefault("gpus", 1)
    values.setdefault("shard", gpus > 1 and not values.get("share_state"))
    plan = RoundPlan(
        values.pop("ratio", DEFAULT_RATIO), values.pop("every", 1), values.pop("delay", 0)
    )
    found = estimate(Run(**values | {"parameters": round(values["parameters"]), "plan": plan}))
    print(found.model_dump_json(indent=2) if as_json else "\n".join(_lines(found)))


def _of_spec(spec: JobSpec, given: dict[str, Any]) -> dict[str, Any]:
    compression, workers = spec.compression, spec.cluster.workers
    if compression.method != "gsbp":
        raise SetupError(f"a plan is made for gsbp, and the spec has {compression.method}")
    if spec.sites:
        nodes, gpus = spec.sites.min, workers
    else:
        in_a_node = given.get("gpus") or compression.workers_per_replica
        if (spec.cluster.shard or compression.share_state) and not (in_a_node or "nodes" in given):
            raise SetupError("the memory depends on the workers in a node: pass --nodes or --gpus")
        gpus = in_a_node or max(workers // given.get("nodes", workers), 1)
        nodes = workers // gpus
    if given.get("nodes", nodes) < 2:
        raise SetupError("the spec has one replica, which exchanges nothing: pass --nodes")
    values = {
        "nodes": nodes,
        "gpus": gpus,
        "has_hub": spec.sites is not None,
        "dtype": "bf16" if spec.model.base_dtype == "bf16" and not spec.model.lora_rank else "fp32",
        "optimizer": "sgd" if spec.optimizer.name == "sgd" else "adamw",
        "shard": spec.cluster.shard,
        "share_state": compression.share_state,
    }
    if compression.ratio != AUTO:
        values |= compression.model_dump(include={"ratio", "every", "delay"})
    if "parameters" not in given:
        values["parameters"], values["frozen_bytes"] = size_of(spec)
    return values


def _lines(found: Estimate) -> list[str]:
    run, node = found.run, "site" if found.run.has_hub else "node"
    held = "sharded" if run.shard else "with a shared state" if run.share_state else "whole on each"
    rows = {
        "Memory of a GPU": f"{_size(found.gpu_bytes)} without activations, "
        f"of which {_size(found.gpu_bytes_of_gsbp)} is gsbp's"
    }
    if found.hub_bytes:
        rows["Memory of the hub"] = _size(found.hub_bytes)
        rows["Link of the hub"] = f"{found.hub_mbit:,g} Mbit/s each way, or it is the slowest"
        rows["Start"] = f"{_transfer(found.start)} from one site; none with gsbp hub --weights"
    else:
        rows["Start"] = "only checksums, where all nodes load the same weights"
    sent = f"sends {_transfer(found.checkpoint)}" if found.checkpoint.bytes else "sends nothing"
    rows |= {
        "Checkpoint": f"stores {_size(found.checkpoint_stored_bytes)}, and {sent}",
        "End": f"{_transfer(found.end)} for the exact mean",
        "DDP": f"a step takes {_duration(found.ddp_step_s)}",
        "As asked": _speed(found.asked),
        "auto": _speed(found.auto),
    }
    title = (
        f"{run.parameters:,} trained {run.dtype} weights with {run.optimizer}, on {run.nodes} "
        f"{node}s of {run.gpus} GPU{'s' * (run.gpus > 1)}{f', {held}' * (run.gpus > 1)}."
    )
    return [title, *(f"{name:<19}{text}" for name, text in rows.items())]


def _speed(speed: Speed) -> str:
    return (
        f"{speed.plan}: a round is {_transfer(speed.round)}, and a step takes "
        f"{_duration(speed.step_s)},\n{'':<19}which is {speed.times_ddp:,.1f} times DDP's speed; "
        f"the same quality may take {speed.steps_needed - 1:.0%} more steps"
    )


def _transfer(transfer: Transfer) -> str:
    return f"{_size(transfer.bytes)} in {_duration(transfer.seconds)}"


def _size(count: float) -> str:
    unit, name = next(((u, n) for u, n in ((1e9, "GB"), (1e6, "MB")) if count >= u), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:,.0f} ms"
    return f"{seconds:,.1f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
