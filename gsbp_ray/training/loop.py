"""One worker's part in a job, from building the model to exporting it."""

import dataclasses
import logging
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import torch

from gsbp_ray.compression.checks.agreement import require_same
from gsbp_ray.compression.replica.sharding import reshard, whole_of
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.records.causes import Interruption
from gsbp_ray.records.run import Metric, Run, Summary, WhichModel
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.recording.recorder import Recorder
from gsbp_ray.runs.recording.trackers import tracking
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.runs.store.outage import Outage
from gsbp_ray.script import reporting
from gsbp_ray.spec.scores import spell_scores
from gsbp_ray.spec.sites import Address
from gsbp_ray.spec.tasks import SCORES
from gsbp_ray.training.batches import Loaders, Sampler, derive_seed, load_batches
from gsbp_ray.training.checkpoints import Checkpoints
from gsbp_ray.training.evaluation import CALIBRATION_BATCHES, calibrate_batch_norm, evaluate
from gsbp_ray.training.inspection import inspect, spell_findings
from gsbp_ray.training.meter import Meter, Reading
from gsbp_ray.training.parallel import parallelize
from gsbp_ray.training.plan import Plan
from gsbp_ray.training.polls import POLL_EVERY_STEPS, Polls, Requests
from gsbp_ray.training.precision import uses_bf16
from gsbp_ray.training.sharding import shard
from gsbp_ray.training.site_work import SiteWork, hub_access
from gsbp_ray.training.step import take_step
from gsbp_ray.transport.base import Transport
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.tensor_files import LazyTensors, pack
from gsbp_ray.workloads.models.layers import recompute_activations
from gsbp_ray.workloads.tasks import open_task

logger = logging.getLogger(__name__)


class _ValidationCutShortError(Exception):
    pass


class Trainer:
    """Every worker makes one and calls `train`. It continues from the folder's last checkpoint."""

    def __init__(
        self,
        run: Run,
        folder: RunFolder,
        transport: Transport,
        device: torch.device,
        attempt: int,
        interruption: Callable[[], Interruption] = lambda: Interruption.NONE,
        hub_address: Address | None = None,
    ) -> None:
        reporting.turn_off()
        self._spec = spec = run.spec
        self._has_joined = run.has_joined
        self._interruption = interruption
        self._channel = channel = Channel(transport, device)
        self._leads = channel.rank == 0
        self._recorder = Recorder(Launch(folder, run), attempt)
        if not self._leads:  # they would all say the same about the data and the storage
            for name in ("gsbp_ray.workloads", "gsbp_ray.runs"):
                logging.getLogger(name).setLevel(logging.ERROR)
        self._bf16 = uses_bf16(spec.training.precision, device)
        self._loaders, self._folder = Loaders.of(spec, device), folder

        reading = Outage("read the run's folder", spec.cluster.storage_timeout_s)
        self._task = open_task(spec, device, run.data_roots, reading.retry(folder.earlier_data))
        self._sampler = Sampler.of(spec, self._task.data.train, channel.rank, channel.world_size)
        if not self._task.needs_loaders:
            self._loaders = Loaders()
        torch.backends.cudnn.benchmark = self._task.has_fixed_shapes
        if self._leads:
            self._report = inspect(self._task, trial_s=0)
        torch.manual_seed(spec.training.seed)
        self.model = self._task.build_model()
        torch.manual_seed(derive_seed(spec.training.seed, channel.rank))  # each its own dropout
        transport.await_setup(spec.cluster.setup_timeout_s)  # one node may have to download
        transport.timeout_s = spec.cluster.timeout_s
        self._require_same_data()
        if spec.training.gradient_checkpointing:
            recompute_activations(self.model, spec.model.name)
        if spec.cluster.shard:
            shard(self.model, spec, channel)
        if spec.model.is_pretrained and not run.has_joined:
            has_checkpoint = bool(reading.retry(folder.checkpoints.committed))
            if not channel.gather_json(has_checkpoint)[0]:
                self._score_start()

        self._site: SiteWork | None = None
        if spec.sites:
            self._join_sites(run, hub_address)
        else:
            self.parallel = parallelize(spec, self.model, channel)
        self._checkpoints = Checkpoints(
            folder.checkpoints, self.parallel, channel, attempt, spec, self._recorder.notify
        )
        self._resumed, self._notice = self._checkpoints.restore()
        self._plan = Plan(spec, self._sampler, self._resumed)
        # The best model may be from after the checkpoint, so its own score is the one to beat.
        best = reading.retry(folder.models).get("best")
        self._best_step, self._best_score = channel.gather_json(
            (best.step, best.score) if best else (None, None)
        )[0]
        self._polls = Polls(
            channel, lambda: Requests(interruption(), self._checkpoints.is_overdue())
        )
        self._is_save_requested = False

    def _score_start(self) -> None:
        """Before any exchange, and while a stop has nothing to save."""
        batch_size = 2 * self._spec.training.batch_size
        scores = evaluate(self.model, self._task, batch_size, self._channel, self._loaders).scores
        if self._leads:
            logger.info(f"Before the first step: {spell_scores(SCORES, scores)}")
        if all(map(math.isfinite, scores.values())):
            self._recorder.status.summary = Summary(initial_scores=scores)

    def _join_sites(self, run: Run, address: Address | None) -> None:
        hub = hub_access(run, self._folder, address, self._sampler, self._task.data.classes)
        self.parallel = parallelize(run.spec, self.model, self._channel, hub)
        self._site = SiteWork(run.spec, self.parallel.exchange, self._channel, self._sampler)
        self._sampler = dataclasses.replace(self._sampler, site=self._site.number)
        torch.manual_seed(derive_seed(self._sampler.own_seed, self._channel.rank))

    def train(self) -> Interruption:
        """Returns what kept the job from finishing, which is the same on all workers."""
        plan, recorder, site = self._plan, self._recorder, self._site
        last = self._resumed.last if self._resumed else None
        tokens_per_step = round(self._task.tokens_per_sample * self._sampler.per_step)
        meter = Meter(self.parallel, self._channel, last, tokens_per_step)
        with ExitStack() as stack:
            if site:
                stack.callback(site.leave)
            if self._leads:
                self._announce()
                self._track = stack.enter_context(tracking(self._folder.id, self._spec, plan.total))
                data = self._task.data
                recorder.describe(self._report, data.record, self._task.model_files())
                notice = "; ".join(filter(None, [self._notice, data.changes])) or None
                recorder.begin(plan.total, meter.layers, self._resumed, notice)
                stack.enter_context(recorder.recording())
                stack.callback(self._record_what_is_left)
            is_cut_short = last and plan.evaluates(last.step) and last.score is None
            if last and is_cut_short and (left := self._conclude(last, meter, Interruption.NONE)):
                return left
            if site:
                site.catch_up(plan)
                recorder.skip_to(plan.done)
            batches, weights = (
                self._batches(plan.done, plan.total - plan.done),
                self._sampler.weights,
            )
            for step in range(plan.done + 1, plan.total + 1):
                with meter.loading():
                    parts = list(zip(islice(batches, len(weights)), weights, strict=True))
                meter.add(take_step(self._task, self.parallel, parts, plan.rate(step), self._bf16))
                self.parallel.update_average(step)
                if site:
                    step = site.after_step(step, plan)
                    meter.tokens_per_step = round(tokens_per_step * site.batch_share)
                if (left := self._after_step(step, meter)) or step == plan.total:
                    return left
        return Interruption.NONE

    def _after_step(self, step: int, meter: Meter) -> Interruption:
        """An ordinary record waits for no other worker. Returns why to leave now, if so."""
        plan, polls = self._plan, self._polls
        records = plan.records(step)
        if step % POLL_EVERY_STEPS == 0 and not records:
            polls.start(step, meter.step_ms())
        is_asked_to_leave = self._take_answers(step)
        # A save by the clock waits for a record, so that timing does not decide which steps record.
        waits = plan.evaluates(step) or plan.saves(step) or self._is_save_requested or not polls.lag
        if is_asked_to_leave or (records and waits):
            return self._pause(step, meter)
        if records:
            polls.start(step, meter.step_ms(), self._read(step, meter))
            meter.restart()
        return Interruption.NONE

    def _take_answers(self, due_by: float) -> bool:
        """Returns whether any worker has asked to leave."""
        is_asked_to_leave = False
        for requests, metric in self._polls.answers(due_by):
            self._record(metric)
            is_asked_to_leave |= bool(requests.interruption)
            self._is_save_requested |= requests.checkpoint
        return is_asked_to_leave

    def _read(self, step: int, meter: Meter) -> Reading:
        return meter.read(epoch=self._plan.epoch(step), lr=self._plan.rate(step))

    def _pause(self, step: int, meter: Meter) -> Interruption:
        self._take_answers(math.inf)  # a checkpoint covers all records up to its step
        self._polls.start(step, meter.step_ms(), self._read(step, meter))
        [(requests, metric)] = self._polls.answers(math.inf)
        assert metric
        self._is_save_requested, saves = False, requests.checkpoint or self._plan.saves(step)
        return self._conclude(metric, meter, requests.interruption, saves)

    def _conclude(
        self, metric: Metric, meter: Meter, asked: Interruption, saves: bool = False
    ) -> Interruption:
        """Record a step, and evaluate and save where due. Returns why to leave now, if so."""
        plan, is_last = self._plan, metric.step == self._plan.total
        keeps = False
        if self._site and (is_last or (asked is Interruption.STOP and not self._has_joined)):
            self._site.end_run()
        if (plan.evaluates(metric.step) or asked is Interruption.STOP) and not asked.is_urgent:
            try:
                is_best = self._evaluate(metric, export=is_last or asked is Interruption.STOP)
                keeps = is_best and self._spec.checkpoint.keep_best
            except _ValidationCutShortError as cut:
                [asked] = cut.args
            metric.elapsed_s, metric.other_bytes = meter.elapsed_s(), meter.other_bytes()
            self._log_scores(metric)
        self._record(metric)
        is_done = is_last and metric.score is not None
        if keeps or (not is_done and (asked or saves)):
            self._save(metric, may_wait=not (asked or is_done))
        if is_done:
            return Interruption.NONE
        if asked is Interruption.STOP_NOW:  # there is no time for the exact mean
            with self.parallel.result_weights(self._channel, is_final=False):
                self._calibrate(metric.step)
                self._export("last", metric)
        meter.restart()
        return asked

    def _log_scores(self, metric: Metric) -> None:
        if self._leads and metric.scores:
            figures = f"loss {metric.loss:.4f}, {spell_scores(SCORES, metric.scores)}"
            if metric.overall_ratio:
                figures += f", ratio {metric.overall_ratio:.1f}"
                figures += f" (steps alone {metric.compression_ratio:.1f})"
            logger.info(f"Step {metric.step} of {self._plan.total}: {figures}")

    def _record(self, metric: Metric | None) -> None:
        if metric and self._leads:
            self._recorder.add(metric, self.parallel.decisions())
            reporting.note_loss({"loss": metric.loss})
            self._track(metric)

    def _record_what_is_left(self) -> None:
        """After a failure, the last records may show why."""
        with suppress(Exception):  # or it would hide the first cause
            self._take_answers(math.inf)

    def _agreed_interruption(self) -> Interruption:
        own = torch.tensor([int(self._interruption())], device=self._channel.device)
        return Interruption(int(self._channel.all_reduce(own, "max")))

    def _save(self, metric: Metric, may_wait: bool) -> None:
        epoch, samples_done = self._sampler.position_after(self._plan.sampler_steps(metric.step))
        position = {
            "last": metric,
            "summary": self._recorder.status.summary,
            "best_score": self._best_score,
            "epoch": epoch,
            "samples_done": samples_done,
        }
        # No step that the checkpoint covers may go unrecorded.
        self._checkpoints.save(metric.step, position, self._recorder.flush, may_wait)

    def _evaluate(self, metric: Metric, export: bool) -> bool:
        """In fp32, so that the export scores the same anywhere. Returns whether it is the best."""
        model, task, channel = self.model, self._task, self._channel
        with self.parallel.result_weights(channel, is_final=export):
            self._calibrate(metric.step)
            batch_size = 2 * self._spec.training.batch_size
            found = evaluate(model, task, batch_size, channel, self._loaders, self._until_urgent)
            if not math.isfinite(loss := found.scores.get("eval_loss", 0)):
                raise NonFiniteError(
                    f"the validation loss is {loss} at step {metric.step}: training has "
                    "diverged. A lower learning rate usually helps."
                )
            metric.scores = found.scores
            metric.eval_samples, kind = found.samples, self._spec.task_facts.scores[0]
            score, best = found.scores[kind.name], self._best_score
            comes_again = (metric.step, score) == (self._best_step, best)
            if is_best := best is None or comes_again or kind.gain(score - best) > 0:
                self._best_step, self._best_score = metric.step, score
                self._export("best", metric)
            if export:
                self._export("last", metric)
        return is_best

    def _until_urgent(self, batches: Iterable[Any]) -> Iterator[Any]:
        """If any worker breaks off, all raise, before they would add up their scores."""
        for batch in batches:
            if self._interruption().is_urgent:
                break
            yield batch
        if (asked := self._agreed_interruption()).is_urgent:
            raise _ValidationCutShortError(asked)

    def _calibrate(self, step: int) -> None:
        if self._site and self._site.has_ended and not self.parallel.average:
            return  # so that all sites export the same model, with the mean of their statistics
        batches = self._batches(step, CALIBRATION_BATCHES)
        calibrate_batch_norm(self.model, self._task, batches, self._channel)

    def _export(self, which: WhichModel, metric: Metric) -> None:
        if not (self._leads or self._spec.cluster.shard):
            return
        reshard(self.model)
        state = self._task.exported_state(self.model)
        weights = LazyTensors.of(state, lambda name: whole_of(state[name]))
        if not self._leads:
            deque(weights.values(), maxlen=0)  # its shards go to the first worker
            return
        about = self._task.model_metadata() | {"step": str(metric.step)}
        if metric.score is not None:
            about["score"] = str(metric.score)
        self._recorder.add_model(which, pack(weights, about))

    def _batches(self, after_step: int, count: int) -> Iterator[Any]:
        orders = self._sampler.steps(self._plan.sampler_steps(after_step), count)
        orders = self._site.sized(orders, after_step) if self._site else orders
        return load_batches(self._task.training_batch, orders, *self._loaders)

    def _require_same_data(self) -> None:
        data = self._task.data
        classes = [f"the class {name}" for name in data.classes]
        split = f"the split {zlib.crc32(data.record.sides.tobytes()):08x}"
        streamed = [] if len(data.record.sides) else [f"the files {data.record.identity}"]
        lines = [self._task.describe_data(), *classes, split, *streamed]
        require_same(self._channel, {"data": lines})

    def _announce(self) -> None:
        spec, channel = self._spec, self._channel
        logger.info(
            f"Training {spec.model.name} ({sum(p.numel() for p in self.model.parameters()):,} "
            f"parameters) with {spec.compression.method} for {self._plan.total} steps, in "
            f"{'bf16' if self._bf16 else 'fp32'} on {channel.device.type}. "
            f"Workers: {channel.world_size}; replicas: {self.parallel.exchange.stats().replicas}. "
            f"Data: {self._task.describe_data()}."
        )
        for finding in spell_findings(self._report):
            logger.warning(finding)
        if self._notice:
            logger.warning(f"Note: {self._notice}.")
        if self._resumed:
            logger.info(f"Continuing from the checkpoint of step {self._plan.done}.")
