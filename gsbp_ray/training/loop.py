"""One worker's part in a job, from building the model to exporting it."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import safetensors.torch
import torch

from gsbp_ray.collective.channel import Channel
from gsbp_ray.collective.transport import Transport
from gsbp_ray.compression.agreement import require_same
from gsbp_ray.compression.auto_ratio import Setting
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.runs.folder import RunFolder, WhichModel
from gsbp_ray.runs.recorder import Recorder
from gsbp_ray.spec.records import Metric, Run
from gsbp_ray.training.batches import Sampler, derive_seed, load_batches
from gsbp_ray.training.checkpoints import Checkpoints
from gsbp_ray.training.evaluation import CALIBRATION_BATCHES, calibrate_batch_norm, evaluate
from gsbp_ray.training.meter import Meter
from gsbp_ray.training.parallel import parallelize
from gsbp_ray.training.plan import Plan
from gsbp_ray.training.precision import uses_bf16
from gsbp_ray.training.step import take_step
from gsbp_ray.workloads.tasks import open_task

logger = logging.getLogger(__name__)


class Trainer:
    """Every worker makes one and calls `train`. It continues from the folder's last checkpoint."""

    def __init__(
        self, run: Run, folder: RunFolder, transport: Transport, device: torch.device, attempt: int
    ) -> None:
        self._spec = spec = run.spec
        self._folder = folder
        self._channel = channel = Channel(transport, device)
        self._leads = channel.rank == 0
        self._recorder = Recorder(folder, run, attempt)
        if not self._leads:  # they would all say the same about the data
            logging.getLogger("gsbp_ray.workloads").setLevel(logging.ERROR)
        self._bf16 = uses_bf16(spec.training.precision, device)
        # On a CPU, loading ahead would take its time from the step.
        self._loaders = 0 if device.type == "cpu" else torch.get_num_threads()

        transport.timeout_s = spec.cluster.setup_timeout_s  # one node may have to download
        self._task = open_task(spec, device, run.data_roots)
        samples, seed = len(self._task.data.train), spec.training.seed
        self._sampler = Sampler(
            samples, spec.training.batch_size, channel.rank, channel.world_size, seed
        )
        torch.manual_seed(seed)
        self.model = self._task.build_model()
        torch.manual_seed(derive_seed(seed, channel.rank))  # each its own dropout
        self._require_same_data()
        transport.timeout_s = spec.cluster.timeout_s

        self.parallel = parallelize(spec, self.model, transport)
        self._checkpoints = Checkpoints(
            folder.checkpoints, self.parallel, channel, attempt, spec.checkpoint.keep
        )
        self._resumed, self._notice = self._checkpoints.restore()
        self._plan = Plan(spec, self._sampler, self._resumed)
        self._logged_through = self._plan.done
        self._best_score = self._resumed.best_score if self._resumed else None
        self._saved_at = time.monotonic()

    def train(self) -> None:
        plan, recorder = self._plan, self._recorder
        meter = Meter(self.parallel, self._channel, self._resumed.last if self._resumed else None)
        if self._leads:
            self._announce()
            self._folder.write_layers(meter.layers)
            recorder.begin(plan.total, self._resumed, self._notice)
        batches = self._batches(plan.done, plan.total - plan.done)
        with recorder.recording() if self._leads else nullcontext():
            for step in range(plan.done + 1, plan.total + 1):
                with meter.loading():
                    batch = next(batches)
                meter.add(take_step(self._task, self.parallel, batch, plan.rate(step), self._bf16))
                if plan.records(step) and self._pause(step, meter):
                    return

    def _pause(self, step: int, meter: Meter) -> bool:
        """Record, and evaluate and save where due. Returns whether to stop."""
        plan, every_s = self._plan, self._spec.checkpoint.every_s
        overdue = every_s is not None and time.monotonic() - self._saved_at >= every_s
        wishes = [self._recorder.stop_requested, overdue]
        metric, (stop, overdue) = meter.read(wishes, epoch=plan.epoch(step), lr=plan.rate(step))
        is_last = step == plan.total
        if plan.evaluates(step) or stop:
            self._evaluate(metric, export=is_last or stop)
            metric.elapsed_s = meter.elapsed_s()
        if self._leads:
            self._recorder.add(metric, self.parallel.decisions())
            self._log_decisions(step)
        if not is_last and (stop or overdue or plan.saves(step)):
            self._save(metric)
        meter.restart()
        return stop

    def _log_decisions(self, step: int) -> None:
        for decision in self.parallel.decisions()[1:]:
            if self._logged_through < decision["step"] <= step:
                setting = Setting(decision["ratio"], decision["delay"])
                logger.info(f"From step {decision['step']} on: {setting}. {decision['reason']}")
        self._logged_through = step

    def _save(self, metric: Metric) -> None:
        if self._leads:
            self._recorder.flush()  # no step that the checkpoint covers may go unrecorded
        epoch, samples_done = self._sampler.position_after(self._plan.sampler_steps(metric.step))
        self._checkpoints.save(
            metric.step,
            last=metric,
            summary=self._recorder.status.summary,
            best_score=self._best_score,
            epoch=epoch,
            samples_done=samples_done,
        )
        self._saved_at = time.monotonic()

    def _evaluate(self, metric: Metric, export: bool) -> None:
        """Always in fp32, so that the exported model scores the same anywhere."""
        model, task, channel = self.model, self._task, self._channel
        with self.parallel.exchange.global_weights():
            batches = self._batches(metric.step, CALIBRATION_BATCHES)
            calibrate_batch_norm(model, task, batches, channel)
            batch_size = 2 * self._spec.training.batch_size
            score = evaluate(model, task, batch_size, channel, self._loaders)
            if not math.isfinite(score.loss or 0):
                raise NonFiniteError(
                    f"the validation loss is {score.loss} at step {metric.step}: training has "
                    "diverged. A lower learning rate usually helps."
                )
            metric.accuracy, metric.eval_loss = score.accuracy, score.loss
            metric.map, metric.ap50, metric.eval_samples = score.map, score.ap50, score.samples
            assert metric.score is not None
            if self._best_score is None or metric.score > self._best_score:
                self._best_score = metric.score
                self._export("best", metric)
            if export:
                self._export("last", metric)
        if self._leads:
            ratio = f", ratio {metric.compression_ratio:.1f}" if metric.compression_ratio else ""
            logger.info(
                f"Step {metric.step} of {self._plan.total}: loss {metric.loss:.4f}, {score}{ratio}"
            )

    def _export(self, which: WhichModel, metric: Metric) -> None:
        if self._leads:
            # Copies, since safetensors refuses tied weights.
            weights = {
                name: tensor.to("cpu", copy=True).contiguous()
                for name, tensor in self.model.state_dict().items()
            }
            about = {"step": str(metric.step), "score": str(metric.score)}
            content = safetensors.torch.save(weights, self._task.model_metadata() | about)
            self._folder.write_model(content, which)

    def _batches(self, after_step: int, count: int) -> Iterator[Any]:
        orders = self._sampler.steps(self._plan.sampler_steps(after_step), count)
        return load_batches(self._task.training_batch, orders, self._loaders)

    def _require_same_data(self) -> None:
        classes = [f"the class {name}" for name in self._task.data.classes]
        require_same(self._channel, {"data": [self._task.describe_data(), *classes]})

    def _announce(self) -> None:
        spec, channel = self._spec, self._channel
        logger.info(
            f"Training {spec.model.name} ({sum(p.numel() for p in self.model.parameters()):,} "
            f"parameters) with {spec.compression.method} for {self._plan.total} steps, in "
            f"{'bf16' if self._bf16 else 'fp32'} on {channel.device.type}. "
            f"Workers: {channel.world_size}; replicas: {self.parallel.exchange.stats().replicas}. "
            f"Data: {self._task.describe_data()}."
        )
        if self._notice:
            logger.warning(f"Note: {self._notice}.")
        if self._resumed:
            logger.info(f"Continuing from the checkpoint of step {self._plan.done}.")
