"""The job spec. Every field has a default, and the defaults make the demo job."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from gsbp_ray.spec import methods
from gsbp_ray.spec.decisions import AUTO, MAX_DELAY, parse_decisions, require_supported
from gsbp_ray.spec.fields import Line, Number, Options, Ratio, Section, Whole, names_own_code
from gsbp_ray.spec.workload import DataSpec, ModelSpec, TaskName, require_fit, task_of

DEFAULT_RATES = {"sgd": 0.1, "adamw": 0.001}
MAX_WORKERS = 1024


class DecisionSpec(Section):
    step: Whole = Field(ge=1, le=10**9)
    ratio: Number = Field(ge=1, le=methods.MAX_RATIO)
    delay: Whole = Field(ge=0, le=MAX_DELAY)
    reason: Line | None = Field(None, max_length=500)


class CompressionSpec(Section):
    method: Line = Field("gsbp", max_length=200)
    ratio: Ratio = methods.DEFAULT_RATIO
    options: Options = Field({})
    workers_per_replica: Whole | None = Field(None, ge=1, le=1024)
    delay: Whole | None = Field(None, ge=0, le=MAX_DELAY)
    decisions: list[DecisionSpec] | None = None

    @field_validator("method")
    @classmethod
    def _is_known(cls, method: str) -> str:
        methods.require_method_name(method)
        return method

    @field_validator("options")
    @classmethod
    def _fit_method(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if info.data.get("method") in methods.METHODS:
            methods.parse_options(info.data["method"], options)
        return options

    @field_validator("ratio", "delay")
    @classmethod
    def _suits_method(cls, value: Any, info: ValidationInfo) -> Any:
        if "method" in info.data:
            require_supported(info.data["method"], **{str(info.field_name): value})
        return value

    @field_validator("delay", mode="before")
    @classmethod
    def _is_no_word(cls, delay: Any) -> Any:
        if delay == AUTO:
            raise ValueError("leave it out, and `ratio: auto` chooses the delay too")
        return delay

    @field_validator("delay")
    @classmethod
    def _default_by_ratio(cls, delay: int | None, info: ValidationInfo) -> int | None:
        return delay if info.data.get("ratio") == AUTO else delay or 0

    @field_validator("decisions")
    @classmethod
    def _can_be_replayed(cls, decisions: Any, info: ValidationInfo) -> Any:
        if decisions is not None and {"ratio", "delay"} <= info.data.keys():
            parse_decisions(map(dict, decisions), info.data["ratio"], info.data["delay"])
        return decisions


class OptimizerSpec(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    lr: Number | None = Field(None, gt=0, le=1e6)
    momentum: Number = Field(0.9, ge=0, lt=1)
    nesterov: bool = True
    weight_decay: Number = Field(0.0005, ge=0, le=10)
    clip_norm: Number | None = Field(None, gt=0, le=1e9)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_fraction: Number = Field(0.15, ge=0, lt=1)

    @field_validator("lr")
    @classmethod
    def _default_by_name(cls, lr: float | None, info: ValidationInfo) -> float | None:
        return lr or DEFAULT_RATES.get(info.data.get("name", ""))

    def rate_at(self, step: int, total_steps: int) -> float:
        """The learning rate of a step, counted from 0."""
        assert self.lr is not None
        warmup = math.floor(self.warmup_fraction * total_steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / (total_steps - warmup)
        factors = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return self.lr * factors[self.schedule]


class TrainingSpec(Section):
    epochs: Whole = Field(14, ge=1, le=100_000)
    batch_size: Whole = Field(32, ge=1, le=65_536)
    seed: Whole = Field(0, ge=0, lt=2**32)
    max_steps: Whole | None = Field(None, ge=1, le=10**9)
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    log_every_steps: Whole = Field(10, ge=1, le=10**9)
    eval_every_steps: Whole | None = Field(None, ge=1, le=10**9)
    loss: Line | None = Field(None, max_length=200)
    tensorboard: bool = False

    @field_validator("loss")
    @classmethod
    def _is_a_factory(cls, loss: str | None) -> str | None:
        if loss and not names_own_code(loss):
            raise ValueError("expected package.module:factory")
        return loss


class CheckpointSpec(Section):
    every_s: Number | None = Field(600, ge=1, le=10**7)
    every_steps: Whole | None = Field(None, ge=1, le=10**9)
    keep: Whole = Field(2, ge=1, le=1000)


class ClusterSpec(Section):
    workers: Whole = Field(2, ge=1, le=MAX_WORKERS)
    min_workers: Whole | None = Field(None, ge=1, le=MAX_WORKERS)
    use_gpu: bool = False
    cpus_per_worker: Number | None = Field(None, ge=0.1, le=1024)
    max_failures: Whole = Field(3, ge=0, le=100)
    network_interface: str | None = Field(None, pattern=r"^[A-Za-z0-9_.:-]{1,15}$")
    timeout_s: Number = Field(300, ge=1, le=86_400)
    setup_timeout_s: Number = Field(3600, ge=1, le=86_400)
    scale_up_wait_s: Number = Field(0, ge=0, le=86_400)
    stop_timeout_s: Number = Field(300, ge=1, le=86_400)
    storage_timeout_s: Number = Field(300, ge=1, le=86_400)

    @field_validator("min_workers")
    @classmethod
    def _is_at_most_workers(cls, fewest: int | None, info: ValidationInfo) -> int | None:
        if fewest and fewest > info.data.get("workers", MAX_WORKERS):
            raise ValueError(f"it is more than cluster.workers, which is {info.data['workers']}")
        return fewest

    @field_validator("cpus_per_worker")
    @classmethod
    def _is_schedulable(cls, cpus: float | None) -> float | None:
        if cpus and cpus > 1 and not cpus.is_integer():
            raise ValueError("Ray takes fractions of a CPU only below 1")
        return cpus

    @property
    def fewest_workers(self) -> int:
        return self.min_workers or self.workers

    @property
    def is_elastic(self) -> bool:
        return self.fewest_workers < self.workers

    def worker_resources(self, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """What each worker reserves. Two share a core if cores are too few and none will come."""
        shared = 0 < total_of(nodes)["CPU"] < self.fewest_workers and not self.scale_up_wait_s
        cpus = self.cpus_per_worker or (0.5 if shared else 1)
        return {"CPU": cpus, "GPU": 1} if self.use_gpu else {"CPU": cpus}

    def resources_in_use(self, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """By as many of its workers as these nodes hold."""
        return self._resources_of(min(self.workers, self._room_in(nodes)), nodes)

    def crowding(
        self, nodes: Sequence[Mapping[str, float]], free: Mapping[str, float], others: str
    ) -> str | None:
        """Asked against free, if `others` leave too little of these nodes."""
        asked = self._resources_of(self.fewest_workers, nodes)
        left = {name: free.get(name, 0) for name in asked}
        if all(amount <= left[name] + 1e-6 for name, amount in asked.items()):
            return None
        return f"it needs {spell_resources(asked)}, and {others} leave {spell_resources(left)}"

    def shortfall(self, nodes: Sequence[Mapping[str, float]]) -> str | None:
        """Asked against available, if these nodes cannot hold the workers even when idle."""
        if (room := self._room_in(nodes)) >= self.fewest_workers:
            return None
        return (
            f"the job asks for {'at least ' * self.is_elastic}{self.fewest_workers} workers of "
            f"{spell_resources(self.worker_resources(nodes))} each, but the cluster has "
            f"{spell_resources(total_of(nodes))}, which is room for {room}"
        )

    def _room_in(self, nodes: Sequence[Mapping[str, float]]) -> int:
        each = self.worker_resources(nodes)
        return sum(min(int(n.get(k, 0) / v + 1e-6) for k, v in each.items()) for n in nodes)

    def _resources_of(self, workers: int, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
        return {name: workers * each for name, each in self.worker_resources(nodes).items()}


def total_of(nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}


def spell_resources(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


class JobSpec(Section):
    name: Line = Field("job", max_length=200)
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    compression: CompressionSpec = CompressionSpec()
    optimizer: OptimizerSpec = OptimizerSpec()
    training: TrainingSpec = TrainingSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    cluster: ClusterSpec = ClusterSpec()
    task: TaskName | None = None

    @field_validator(
        *("model", "data", "compression", "optimizer", "training", "checkpoint", "cluster"),
        mode="before",
    )
    @classmethod
    def _empty_means_defaults(cls, section: Any) -> Any:
        """In YAML, a heading whose lines are all commented out is null."""
        return {} if section is None else section

    @field_validator("cluster")
    @classmethod
    def _can_be_resized(cls, cluster: ClusterSpec, info: ValidationInfo) -> ClusterSpec:
        compression = info.data.get("compression")
        if cluster.is_elastic and compression and (compression.workers_per_replica or 1) > 1:
            raise ValueError(
                "with min_workers, replicas cannot have a fixed size: leave out "
                "compression.workers_per_replica, and each node is one"
            )
        return cluster

    @field_validator("task")
    @classmethod
    def _fits_model_and_data(cls, task: TaskName | None, info: ValidationInfo) -> TaskName | None:
        if not {"model", "data", "training"} <= info.data.keys():
            return task
        model, data = info.data["model"], info.data["data"]
        task = task or task_of(model) or task_of(data) or "classification"
        require_fit(task, model, data)
        if task == "detection" and info.data["training"].loss:
            raise ValueError("a detector computes its own losses: leave out training.loss")
        return task

    def with_workers(self, workers: int) -> "JobSpec":
        fewest = self.cluster.min_workers
        return self.changed("cluster", workers=workers, min_workers=fewest and min(fewest, workers))

    def changed(self, section: str, **values: Any) -> "JobSpec":
        """A checked copy, with other values in one section."""
        document = self.model_dump()
        return JobSpec.model_validate(document | {section: document[section] | values})

    def own_code(self) -> dict[tuple[str, str], str]:
        """The package.module:name entries, by their place in the spec."""
        names = {
            ("model", "name"): self.model.name,
            ("data", "name"): self.data.name,
            ("compression", "method"): self.compression.method,
            ("training", "loss"): self.training.loss or "",
        }
        return {place: name for place, name in names.items() if names_own_code(name)}

    def paths(self) -> dict[tuple[str, str], str]:
        """The files and folders that workers will read, by their place in the spec."""
        paths = {("data", "path"): self.data.path, ("model", "weights"): self.model.weights_file}
        return {place: path for place, path in paths.items() if path}
