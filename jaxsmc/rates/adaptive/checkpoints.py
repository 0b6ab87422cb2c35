"""The samples of completed jobs in a checkpoint, and their replay when a run resumes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jaxsmc.rates.adaptive.controller import JobRange
from jaxsmc.rates.adaptive.jobs import SCORED_BLOCKS
from jaxsmc.rates.adaptive.programs import CHAINS_PER_JOB
from jaxsmc.rates.adaptive.tasks import EstimationTask
from jaxsmc.storage.checkpoint import Checkpoint

_MAX_BYTES_PER_SECOND = 1e8
"""Samples that are computed faster than this are cheaper to compute again than to write."""


def _describe_jobs(jobs: JobRange) -> str:
    options = jobs.plan.options
    return str((*jobs.config, options.block_length, options.burn_in_steps, options.lag))


class SavedSamples:
    def __init__(self, checkpoint: Checkpoint):
        self._checkpoint = checkpoint
        self._saved: dict[str, dict[str, dict[int, np.ndarray]]] = {}

    def load(self, task: EstimationTask) -> None:
        for (description, start, count), values in self._checkpoint.take(f"samples {task.name}"):
            means = values.reshape(count, 1, CHAINS_PER_JOB, SCORED_BLOCKS, -1)
            saved = self._saved.setdefault(task.name, defaultdict(dict))
            saved[description].update(enumerate(means, start))

    def release(self, task: EstimationTask) -> None:
        for each in filter(None, (task, task.joint_task)):
            self._saved.pop(each.name, None)

    def split(self, jobs: JobRange) -> Iterator[tuple[JobRange, np.ndarray | None]]:
        """Yield the parts of `jobs`, each with its saved means or None."""
        of_task = self._saved.get(jobs.task.name)
        if not (saved := of_task and of_task.get(_describe_jobs(jobs))):
            yield jobs, None
            return
        for number in range(jobs.start, jobs.stop):
            yield jobs._replace(start=number, stop=number + 1), saved.get(number)

    def save(self, ranges: list[JobRange], results: list, seconds: float) -> None:
        if not self._checkpoint.path:
            return
        valid = [row for row in zip(ranges, results, strict=True) if isinstance(row[1], np.ndarray)]
        if sum(means.nbytes for _, means in valid) <= _MAX_BYTES_PER_SECOND * seconds:
            for jobs, means in valid:
                note = [_describe_jobs(jobs), jobs.start, len(means)]
                self._checkpoint.add(f"samples {jobs.task.name}", note, means, is_sample=True)
