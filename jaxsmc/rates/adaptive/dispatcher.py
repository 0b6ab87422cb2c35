"""Packs the jobs of many points into full batches, and keeps the workers busy with them."""

import dataclasses
import heapq
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxsmc.devices import on_cpu
from jaxsmc.errors import ModelError
from jaxsmc.filters.contract import nan_error
from jaxsmc.rates.adaptive.controller import AdaptiveController, JobRange
from jaxsmc.rates.adaptive.jobs import JobKind, Jobs, run_jobs
from jaxsmc.workers import POLL_SECONDS, Submit, num_workers

_SUBMISSION_WORK = 3e7  # small batches go to a worker together, up to this much
_ACCELERATOR_CONCURRENCY = 2  # one worker prepares a batch while another waits for the device


class Priority(NamedTuple):
    is_refinement: bool
    """False for the jobs that give a point its first interval."""
    order: int


@dataclasses.dataclass(eq=False)
class JobQueue:
    kind: JobKind
    batch_size: int
    num_jobs: int = 0
    _heap: list[tuple[Priority, JobRange]] = dataclasses.field(default_factory=list)

    @property
    def priority(self) -> Priority:
        return self._heap[0][0]

    @property
    def has_full_batch(self) -> bool:
        return self.num_jobs >= self.batch_size

    def push(self, priority: Priority, jobs: JobRange) -> None:
        heapq.heappush(self._heap, (priority, jobs))
        self.num_jobs += jobs.stop - jobs.start

    def pop(self, max_jobs: int) -> list[JobRange]:
        ranges = []
        while self._heap and max_jobs:
            priority, jobs = heapq.heappop(self._heap)
            self.num_jobs -= jobs.stop - jobs.start
            if (stop := jobs.start + max_jobs) < jobs.stop:
                self.push(priority, jobs._replace(start=stop))
                jobs = jobs._replace(stop=stop)
            ranges.append(jobs)
            max_jobs -= jobs.stop - jobs.start
        return ranges


class Dispatcher:
    """With `has_deadline`, no refinement starts while a job for a first interval is waiting."""

    def __init__(self, key: Array, report_work: Callable[[float], None], has_deadline: bool):
        self._key, self._report_work, self._has_deadline = key, report_work, has_deadline
        self._queues: dict[JobKind, JobQueue] = {}
        self._running: dict[Future, tuple[JobKind, list[JobRange]]] = {}
        self._num_jobs: Counter[AdaptiveController] = Counter()
        self._order, self._stop = itertools.count(), threading.Event()
        self._num_workers = num_workers()
        self._concurrency = self._num_workers if on_cpu() else _ACCELERATOR_CONCURRENCY

    @property
    def has_full_batch(self) -> bool:
        return any(queue.has_full_batch for queue in self._queues.values())

    def has_jobs(self, controller: AdaptiveController) -> bool:
        return controller in self._num_jobs

    def push(self, jobs: JobRange, is_refinement: bool) -> None:
        if (queue := self._queues.get(kind := jobs.plan.kinds[jobs.config])) is None:
            queue = self._queues[kind] = JobQueue(kind, kind.get_batch_size())
        queue.push(Priority(is_refinement, next(self._order)), jobs)
        self._num_jobs[jobs.controller] += jobs.stop - jobs.start

    def submit_batches(self, submit: Submit) -> None:
        while len(self._running) < 2 * self._num_workers and (queue := self._choose_queue()):
            num_batches = min(
                queue.num_jobs // queue.batch_size // self._num_workers,
                int(_SUBMISSION_WORK / queue.kind.work / queue.batch_size),
            )
            ranges = queue.pop(max(num_batches, 1) * queue.batch_size)
            future = submit(_run_ranges, self._key, queue, ranges, self._stop, self._report_work)
            self._running[future] = queue.kind, ranges

    def _choose_queue(self) -> JobQueue | None:
        """A batch that is not full runs only if a worker would be idle, or to be compiled."""
        queues = [queue for queue in self._queues.values() if queue.num_jobs]
        if self._has_deadline and (urgent := [q for q in queues if not q.priority.is_refinement]):
            queues = urgent
        # A second worker would only wait for the first one's compilation.
        compiling = {kind.signature for kind, _ in self._running.values()}
        available = [
            q for q in queues if q.kind.signature.is_compiled or q.kind.signature not in compiling
        ]
        groups = (
            [queue for queue in available if not queue.kind.signature.is_compiled],
            [queue for queue in available if queue.has_full_batch],
            available or queues if len(self._running) < self._concurrency else [],
        )
        return min(next(filter(None, groups), []), key=lambda queue: queue.priority, default=None)

    def wait(self, timeout: float) -> Iterator[tuple[list[JobRange], list, float]]:
        """Yield the ranges, the results and the seconds of each submission that ends soon."""
        for future in wait(self._running, min(timeout, POLL_SECONDS), FIRST_COMPLETED).done:
            (_, ranges), error = self._running.pop(future), future.exception()
            for jobs in ranges:
                self._num_jobs[jobs.controller] -= jobs.stop - jobs.start
            self._num_jobs = +self._num_jobs  # which drops the zeros
            results, seconds = ([error] * len(ranges), 0.0) if error else future.result()
            yield ranges, results, seconds

    def cancel(self) -> None:
        self._stop.set()


def _run_ranges(
    key: Array,
    queue: JobQueue,
    ranges: list[JobRange],
    stop: threading.Event,
    report_work: Callable[[float], None],
) -> tuple[list[np.ndarray | ModelError], float]:
    """Return the block means or the error of each range, and the seconds that they all took."""
    start_time, counts = time.monotonic(), [jobs.stop - jobs.start for jobs in ranges]
    rows = [jobs.plan.programs[jobs.config].get_arrays(jobs.task.model_arrays) for jobs in ranges]
    stacked = Jobs(
        [np.array(column) for column in zip(*rows, strict=True)],
        np.repeat(np.arange(len(ranges)), counts),
        np.array([number for jobs in ranges for number in range(jobs.start, jobs.stop)]),
        np.repeat([jobs.config.conditional for jobs in ranges], counts),
    )
    means = run_jobs(key, queue.kind, stacked, queue.batch_size, stop, report_work)
    ends = np.cumsum(counts)
    is_finite = np.isfinite(means[..., : len(ranges[0].plan.chain.terms)]).all((1, 2, 3))
    results: list[np.ndarray | ModelError] = []
    for jobs, start, end, is_valid in zip(
        ranges, ends - counts, ends, np.logical_and.reduceat(is_finite, ends - counts), strict=True
    ):
        part = means[start:end].copy()  # so that a finished point frees its own samples
        results.append((not is_valid and _find_model_error(jobs, part)) or part)
    return results, time.monotonic() - start_time


def _find_model_error(jobs: JobRange, means: np.ndarray) -> ModelError | None:
    """Only the unconditional filter of a bracket may give an output zero probability."""
    template = jobs.task.template
    terms = list(zip(template.chain.terms, template.checks, means.T, strict=False))
    for term, _, bits in terms:
        if np.isnan(bits).any():
            return nan_error(term.model(template.chain.link))
    for term, check, bits in terms:
        if np.isinf(bits).any() and (jobs.config.conditional or not check.bracket):
            name = type(term.model(template.chain.link)).__name__
            if term.auxiliary is None:
                return ModelError(
                    f"{name}.log_likelihood gives zero probability to an output that emit drew; "
                    "make the two describe the same distribution"
                )
            return ModelError(
                f"the auxiliary model {name} gives zero probability to an output of the channel"
                f"{', or all its particles do' * check.is_approximate}, so it bounds nothing; "
                "give it some noise, so that every output is possible"
            )
    return None
