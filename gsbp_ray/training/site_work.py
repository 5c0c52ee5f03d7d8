"""What a job's workers do otherwise as one site of several."""

from collections.abc import Iterable, Iterator

from gsbp_ray.compression.frontends.framework import FrameworkOptimizer
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.pacing import IN_STEP
from gsbp_ray.records.run import Run
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.recipe import MAX_EPOCHS
from gsbp_ray.spec.sites import Address
from gsbp_ray.training.batches import Order, Sampler
from gsbp_ray.training.plan import Plan
from gsbp_ray.transport.channel import Channel

RESIZE_EVERY_STEPS = 12
# With less, a step's fixed costs are most of it. A site that is slower still takes fewer steps.
LEAST_BATCH_SHARE = 1 / 8


def hub_access(
    run: Run, folder: RunFolder, address: Address | None, sampler: Sampler, classes: list[str]
) -> HubAccess:
    code = folder.hub().own_code(address)
    # Other sites have other workers, and maybe other data. Their schedule must be the same.
    total = Plan(run.spec, sampler, None).total
    shared = run.spec.changed("training", max_steps=total, epochs=MAX_EPOCHS)
    job = None if run.has_joined else shared.model_dump_json(exclude={"cluster"})
    return HubAccess(code, run.spec.cluster.setup_timeout_s, job, {"classes": classes})


def next_batch_size(size: int, full: int, step_s: float, pace_s: float) -> int:
    """One that takes about as long as the fastest site's full batch."""
    if not (step_s and pace_s) or pace_s <= step_s <= IN_STEP * pace_s:
        return size
    least = max(round(full * LEAST_BATCH_SHARE), min(full, 2))  # batch norm needs two
    return min(max(round(size * pace_s / step_s), least), full)


class SiteWork:
    """A job's steps and batches at a site. All of its workers make the same calls."""

    def __init__(self, spec: JobSpec, exchange: object, channel: Channel, sampler: Sampler) -> None:
        assert isinstance(exchange, FrameworkOptimizer)
        assert exchange.hub
        self._optimizer, self._site = exchange, exchange.hub
        self._channel, self._per_step = channel, sampler.per_step
        self._full, self._parts = spec.training.batch_size, len(sampler.weights)
        # Loaders run ahead, so a new size holds only from a step for which none has begun.
        self._size = self._next_size = self._full
        self._step = self._resized_at = self._last_loaded = 0
        self._site.samples = self._per_step

    @property
    def number(self) -> int:
        return self._optimizer.site

    @property
    def has_ended(self) -> bool:
        return self._site.finished

    @property
    def batch_share(self) -> float:
        """Of the step that has just been taken."""
        return self._size_at(self._step) / self._full

    def catch_up(self, plan: Plan) -> None:
        """Go on from the step that the run has come to."""
        plan.done = max(plan.done, min(self._site.progress.step, plan.total - 1))
        self._optimizer.skip_to(plan.done)
        self._resized_at = plan.done

    def sized(self, orders: Iterable[Order], after_step: int) -> Iterator[Order]:
        for number, (positions, seed) in enumerate(orders):
            step = after_step + 1 + number // self._parts
            self._last_loaded = max(self._last_loaded, step)
            share = self._size_at(step) / self._full
            yield positions[: max(round(len(positions) * share), 2)], seed

    def after_step(self, step: int, plan: Plan) -> int:
        """Returns the step to count this one as: the last, if another site has ended the run."""
        site = self._site
        if site.finished:
            plan.total = max(step, min(site.progress.step, plan.total))
            self._optimizer.skip_to(plan.total)
            return plan.total
        self._step = step
        if step >= self._resized_at + RESIZE_EVERY_STEPS:  # so its time is that of this size
            step_s, loaded = zip(
                *self._channel.gather_json([site.step_s, self._last_loaded]), strict=True
            )
            self._size, self._resized_at = self._next_size, max(step, *loaded) + 1
            self._next_size = next_batch_size(
                self._size, self._full, step_s[0], site.progress.pace_s
            )
        size = self._size_at(step + 1)
        site.samples = max(round(self._per_step * size / self._full), 1)
        site.has_full_batch = size == self._full
        return step

    def _size_at(self, step: int) -> int:
        return self._next_size if step >= self._resized_at else self._size

    def end_run(self) -> None:
        """For all sites, whichever leads."""
        self._site.ends_run = True
        self._optimizer.finish()

    def leave(self) -> None:
        self._site.leave()
