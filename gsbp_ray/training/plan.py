"""A run's steps: how many, with what learning rate, and which end with something else to do."""

from gsbp_ray.records.run import Manifest
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Sampler


class Plan:
    """Steps are counted from 1, over all attempts."""

    def __init__(self, spec: JobSpec, sampler: Sampler, resumed: Manifest | None) -> None:
        self._spec, self._sampler = spec, sampler
        self.done = resumed.last.step if resumed else 0
        # With another number of workers, the same place in the data is another step of the sampler.
        place = sampler.steps_to(resumed.epoch, resumed.samples_done) if resumed else 0
        self._shift = place - self.done
        by_epochs = spec.training.epochs * sampler.steps_per_epoch - self._shift
        self.total = min(by_epochs, spec.training.max_steps or by_epochs)
        self._ends_with_epochs = self.total == by_epochs

    def sampler_steps(self, step: int) -> int:
        return step + self._shift

    def epoch(self, step: int) -> float:
        return self.sampler_steps(step) / self._sampler.steps_per_epoch

    def rate(self, step: int) -> float:
        shift = self._shift * self._ends_with_epochs
        return self._spec.optimizer.rate_at(step - 1 + shift, self.total + shift)

    def evaluates(self, step: int) -> bool:
        if every := self._spec.training.eval_every_steps:
            return step == self.total or step % every == 0
        return step == self.total or self.epoch(step).is_integer()

    def saves(self, step: int) -> bool:
        every = self._spec.checkpoint.every_steps
        return every is not None and step % every == 0

    def records(self, step: int) -> bool:
        logs = step % self._spec.training.log_every_steps == 0
        return logs or self.evaluates(step) or self.saves(step)
