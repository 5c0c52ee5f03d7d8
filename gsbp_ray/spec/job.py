"""The job spec. Every field has a default, and the defaults make the demo job."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gsbp_ray.spec import methods
from gsbp_ray.spec.decisions import (
    AUTO,
    MAX_DELAY,
    MAX_EVERY,
    RoundPlan,
    parse_decisions,
    require_supported,
)
from gsbp_ray.spec.fields import Line, Number, Options, Ratio, Section, Whole, names_own_code
from gsbp_ray.spec.recipe import CheckpointSpec, OptimizerSpec, TrainingSpec
from gsbp_ray.spec.script import ScriptSpec
from gsbp_ray.spec.sites import (
    DEFAULT_GRACE_S,
    DEFAULT_LISTEN,
    MAX_SITES,
    Address,
    require_fit_for_sites,
)
from gsbp_ray.spec.task_defaults import with_task_defaults
from gsbp_ray.spec.tasks import TASKS, TaskFacts, TaskName
from gsbp_ray.spec.workload import DataSpec, ModelSpec, is_own_model, require_fit, task_of

MAX_WORKERS = 1024
# Enough processes to keep a GPU fed with JPEG files.
MOST_CPUS_PER_GPU = 8
_FOR_A_SCRIPT_TOO = ("training", "seed"), ("training", "log_every_steps")


class DecisionSpec(Section):
    step: Whole = Field(ge=1, le=10**9)
    ratio: Number = Field(ge=1, le=methods.MAX_RATIO)
    every: Whole = Field(1, ge=1, le=MAX_EVERY)
    delay: Whole = Field(ge=0, le=MAX_DELAY)
    reason: Line | None = Field(None, max_length=500)


class CompressionSpec(Section):
    method: Line = Field("gsbp", max_length=200)
    ratio: Ratio = methods.DEFAULT_RATIO
    options: Options = Field({})
    workers_per_replica: Whole | None = Field(None, ge=1, le=1024)
    share_state: bool = False
    every: Whole | None = Field(None, ge=1, le=MAX_EVERY)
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

    @field_validator("ratio", "every", "delay")
    @classmethod
    def _suits_method(cls, value: Any, info: ValidationInfo) -> Any:
        if "method" in info.data:
            require_supported(info.data["method"], **{str(info.field_name): value})
        return value

    @field_validator("every", "delay", mode="before")
    @classmethod
    def _is_no_word(cls, steps: Any) -> Any:
        if steps == AUTO:
            raise ValueError("leave it out, and `ratio: auto` chooses it too")
        return steps

    @field_validator("every", "delay")
    @classmethod
    def _default_by_ratio(cls, steps: int | None, info: ValidationInfo) -> int | None:
        if steps is None and info.data.get("ratio") != AUTO:
            return RoundPlan._field_defaults[str(info.field_name)]
        return steps

    @field_validator("decisions")
    @classmethod
    def _can_be_replayed(cls, decisions: Any, info: ValidationInfo) -> Any:
        if decisions is not None and set(RoundPlan._fields) <= info.data.keys():
            parse_decisions(map(dict, decisions), *(info.data[name] for name in RoundPlan._fields))
        return decisions


class ClusterSpec(Section):
    workers: Whole = Field(2, ge=1, le=MAX_WORKERS)
    min_workers: Whole | None = Field(None, ge=1, le=MAX_WORKERS)
    use_gpu: bool = False
    shard: bool = False
    gpus_per_worker: Number | None = Field(
        None, ge=0.01, description="At most 1, the default. Below that, workers share a GPU."
    )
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

    @field_validator("gpus_per_worker")
    @classmethod
    def _is_a_share_of_a_gpu(cls, gpus: float | None, info: ValidationInfo) -> float | None:
        if gpus and gpus > 1:
            raise ValueError("a worker has at most one GPU: for more, raise cluster.workers")
        if gpus and info.data.get("use_gpu") is False:
            raise ValueError("it needs cluster.use_gpu to be true")
        return gpus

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

    @property
    def shares_gpus(self) -> bool:
        return (self.gpus_per_worker or 1) < 1

    @property
    def workers_per_gpu(self) -> int:
        """Ray never gives a worker parts of two."""
        return int(1 / (self.gpus_per_worker or 1) + 1e-6)

    @property
    def backend(self) -> str:
        """Of torch.distributed. NCCL does not support two ranks on one GPU."""
        return "nccl" if self.use_gpu and not self.shares_gpus else "gloo"

    def worker_resources(self, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """What each worker reserves. Two share a core if cores are too few and none will come."""
        shared = 0 < total_of(nodes)["CPU"] < self.fewest_workers and not self.scale_up_wait_s
        cpus = self.cpus_per_worker or (0.5 if shared else self._cpus_beside_a_gpu(nodes) or 1)
        # Ray Train finds room to grow by a node's total, and would add up the cards' remainders.
        gpus = 1 / self.workers_per_gpu if self.is_elastic else self.gpus_per_worker or 1
        return {"CPU": cpus, "GPU": gpus} if self.use_gpu else {"CPU": cpus}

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

    def idle_gpus(self, free: Sequence[Mapping[str, float]]) -> str | None:
        """A notice, if it is to train on CPUs beside them."""
        if self.use_gpu or not (gpus := int(total_of(free)["GPU"])):
            return None
        idle = "a GPU of the cluster is" if gpus == 1 else f"{gpus} GPUs of the cluster are"
        return f"this job trains on CPUs while {idle} idle: set cluster.use_gpu to use them"

    def _cpus_beside_a_gpu(self, nodes: Sequence[Mapping[str, float]]) -> int:
        """For its loaders: as many as every worker can have when all GPUs are in use."""
        with_gpus = (node for node in nodes if self.use_gpu and node.get("GPU"))
        shares = [n.get("CPU", 0) // (n["GPU"] * self.workers_per_gpu) for n in with_gpus]
        return int(min([*shares, MOST_CPUS_PER_GPU])) if shares else 0

    def _room_in(self, nodes: Sequence[Mapping[str, float]]) -> int:
        cpus = self.worker_resources(nodes)["CPU"]

        def room_in(node: Mapping[str, float]) -> int:
            room = int(node.get("CPU", 0) / cpus + 1e-6)
            on_gpus = int(node.get("GPU", 0)) * self.workers_per_gpu
            return min(room, on_gpus) if self.use_gpu else room

        return sum(map(room_in, nodes))

    def _resources_of(self, workers: int, nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
        return {name: workers * each for name, each in self.worker_resources(nodes).items()}


def total_of(nodes: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}


def spell_resources(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())


class SitesSpec(Section):
    listen: str = DEFAULT_LISTEN
    advertise: str | None = None
    min: Whole = Field(2, ge=1, le=MAX_SITES)
    grace_s: Number = Field(DEFAULT_GRACE_S, ge=0.1, le=3600)

    @field_validator("listen", "advertise")
    @classmethod
    def _is_address(cls, text: str | None) -> str | None:
        return text if text is None else str(Address.parse(text))


class JobSpec(Section):
    name: Line = Field("job", max_length=200)
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    compression: CompressionSpec = CompressionSpec()
    optimizer: OptimizerSpec = OptimizerSpec()
    training: TrainingSpec = TrainingSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    cluster: ClusterSpec = ClusterSpec()
    sites: SitesSpec | None = None
    script: ScriptSpec | None = None
    task: TaskName | None = None

    @property
    def task_facts(self) -> TaskFacts:
        assert self.task
        return self.script.facts if self.script else TASKS[self.task]

    @model_validator(mode="before")
    @classmethod
    def _add_task_defaults(cls, document: Any) -> Any:
        return with_task_defaults(document)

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

    @field_validator("cluster")
    @classmethod
    def _can_be_sharded(cls, cluster: ClusterSpec, info: ValidationInfo) -> ClusterSpec:
        if not {"model", "compression", "training"} <= info.data.keys():
            return cluster
        model, compression, training = (info.data[s] for s in ("model", "compression", "training"))
        field = "cluster.shard" if cluster.shard else "compression.share_state"
        unfit = {
            "cluster.min_workers": cluster.is_elastic,
            "training.ema_decay": training.ema_decay and cluster.shard,
            "a quantised base": model.base_dtype == "nf4" and cluster.shard,
            "compression.share_state": compression.share_state and cluster.shard,
        }
        for what, is_asked in unfit.items() if cluster.shard or compression.share_state else ():
            if is_asked:
                raise ValueError(f"{field} cannot be combined with {what}")
        return cluster

    @field_validator("sites")
    @classmethod
    def _can_join(cls, sites: SitesSpec | None, info: ValidationInfo) -> SitesSpec | None:
        if sites and (compression := info.data.get("compression")):
            require_fit_for_sites(compression.method, compression.workers_per_replica)
        if sites and not Address.parse(sites.listen).port:
            raise ValueError("a job's hub needs a port of its own, such as 7070")
        return sites

    @field_validator("script")
    @classmethod
    def _trains_by_itself(cls, script: ScriptSpec | None, info: ValidationInfo) -> Any:
        if script and (cluster := info.data.get("cluster")) and cluster.shard:
            raise ValueError("a script has no use for cluster.shard; it calls fully_shard itself")
        if script and (compression := info.data.get("compression")) and compression.share_state:
            raise ValueError("a script passes share_state to its optimizer itself")
        for section in ("model", "data", "optimizer", "training", "checkpoint") if script else ():
            usual = cls.model_fields[section].default
            for name, value in info.data.get(section, ()):
                if value != getattr(usual, name) and (section, name) not in _FOR_A_SCRIPT_TOO:
                    raise ValueError(f"a script has no use for {section}.{name}; see script.args")
        return script

    @field_validator("task")
    @classmethod
    def _fits_model_and_data(cls, task: TaskName | None, info: ValidationInfo) -> TaskName | None:
        if not {"model", "data", "training", "script"} <= info.data.keys():
            return task
        if (script := info.data["script"]) or task == "script":
            if not script or task not in (None, "script"):
                raise ValueError("the task is script where the spec names one, and only there")
            return "script"
        model, data = info.data["model"], info.data["data"]
        task = task or task_of(model) or task_of(data) or "classification"
        require_fit(task, model, data)
        for name in ("loss", "label_smoothing", "mixup", "cutmix"):
            if task != "classification" and getattr(info.data["training"], name):
                raise ValueError(f"training.{name} is for classification, and this is a {task} job")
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
            ("model", "name"): self.model.name if is_own_model(self.model.name) else "",
            ("optimizer", "name"): self.optimizer.name,
            ("data", "name"): self.data.name,
            ("compression", "method"): self.compression.method,
            ("training", "loss"): self.training.loss or "",
        }
        return {place: name for place, name in names.items() if names_own_code(name)}

    def paths(self) -> dict[tuple[str, str], str]:
        """The files and folders that workers will read, by their place in the spec."""
        paths = {
            ("data", "path"): None if self.data.address else self.data.path,
            ("model", "weights"): self.model.weights_file,
            ("model", "name"): self.model.folder,
            ("script", "path"): self.script and self.script.path,
        }
        return {place: path for place, path in paths.items() if isinstance(path, str)}
