"""Runs the controllers of a grid, a window of points at a time.

A job's result does not depend on its batch, so a run resumes by replaying saved results.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax import Array

from jaxsmc.devices import devices, on_cpu, on_host
from jaxsmc.keys import as_batchable_key
from jaxsmc.rates.adaptive.checkpoints import SavedSamples
from jaxsmc.rates.adaptive.controller import AdaptiveController, Limits, get_spanning_order
from jaxsmc.rates.adaptive.dispatcher import Dispatcher
from jaxsmc.rates.adaptive.progress import Progress, describe_stop
from jaxsmc.rates.adaptive.tasks import EstimationTask
from jaxsmc.rates.rate import STOPPED
from jaxsmc.storage.checkpoint import Checkpoint
from jaxsmc.workers import progress_bar, workers

_PLANNING_INTERVAL_SECONDS = 3  # while the workers have full batches, ready points accumulate


def get_window_size() -> int:
    """Return how many points one controller has. It bounds the memory of a large grid."""
    return 512 if on_cpu() else 2048 * min(len(devices()), 4)


def split_into_windows[Item](items: Sequence[Item]) -> list[list[Item]]:
    """Return windows of equal size, each in the order of `items` and spread over all of them."""
    order = get_spanning_order(len(items))
    parts = np.array_split(order, max(math.ceil(len(items) / get_window_size()), 1))
    return [[items[index] for index in sorted(part.tolist())] for part in parts]


class Scheduler:
    """Runs tasks until they finish or `time_limit` passes, and then gives each its rate."""

    def __init__(
        self,
        key: Array,
        limits: Limits,
        time_limit: float | None = None,
        checkpoint: Checkpoint | None = None,
        poll: Callable[[], None] = lambda: None,
    ):
        self._key, self._limits, self._poll = as_batchable_key(key), limits, poll
        self._deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
        self._checkpoint = checkpoint or Checkpoint(first={"limits": limits})
        self._saved = SavedSamples(self._checkpoint)
        self.stop_message = STOPPED
        """For the points that the latest run left unfinished, with the time that they need."""

    def run(
        self,
        windows: Iterable[list[EstimationTask]],
        num_points: int,
        show_progress: bool,
        on_result: Callable[[EstimationTask, bool], None] = lambda task, is_finished: None,
        first_round_only: bool = False,
    ) -> None:
        """Draw `windows` as they are needed, and call `on_result` once for each of their tasks."""
        first_limits = Limits(*self._checkpoint.first["limits"])
        waiting = (AdaptiveController(each, self._limits, first_limits) for each in windows if each)
        active: list[AdaptiveController] = []
        progress = Progress(num_points)
        dispatcher = Dispatcher(self._key, progress.add_work, self._deadline < math.inf)

        def advance(controller: AdaptiveController, is_refinement: bool) -> None:
            requests, finished = controller.advance()
            for task in finished:
                progress.num_finished += 1
                self._saved.release(task)
                on_result(task, True)
            for requested in requests:
                for jobs, means in self._saved.split(requested):
                    if means is not None:
                        progress.restored_work += jobs.plan.job_work[jobs.config]
                        controller.record(jobs, means)
                    elif not (is_refinement and first_round_only):
                        dispatcher.push(jobs, is_refinement)

        def retire(controller: AdaptiveController) -> None:
            active.remove(controller)
            progress.retire(controller)
            for task in controller.stop(self.stop_message):
                on_result(task, False)

        def plan_points() -> bool:
            """Decide all points that are ready, and return whether any window is left."""
            for controller in list(active):
                while controller.ready_points:
                    advance(controller, is_refinement=True)
                if not dispatcher.has_jobs(controller):
                    retire(controller)
            if sum(controller.num_open for controller in active) > get_window_size() / 2:
                return True
            if new := next(waiting, None):
                active.append(new)
                for task in new.tasks:
                    self._saved.load(task)
                advance(new, is_refinement=False)
            return bool(active)

        name, planning_time = "first intervals" if first_round_only else "rates", -math.inf
        with workers() as submit, progress_bar(name, 1, show_progress) as bar:
            try:
                while (now := time.monotonic()) < self._deadline:
                    if not dispatcher.has_full_batch or now > planning_time:
                        planning_time = now + _PLANNING_INTERVAL_SECONDS
                        with on_host():
                            if not plan_points():
                                break
                    dispatcher.submit_batches(submit)
                    for ranges, results, seconds in dispatcher.wait(self._deadline - now):
                        for jobs, result in zip(ranges, results, strict=True):
                            jobs.controller.record(jobs, result)
                        self._saved.save(ranges, results, seconds)
                    progress.show(bar, active)
                    self._checkpoint.save_if_due()
                    self._poll()
            finally:
                dispatcher.cancel()
                if not math.isnan(seconds_left := progress.estimate_seconds_left(active)):
                    self.stop_message = describe_stop(seconds_left)
                progress.show(bar, active)
                for controller in list(active):
                    retire(controller)

    def run_tasks(self, tasks: list[EstimationTask], show_progress: bool) -> None:
        self.run(split_into_windows(tasks), len(tasks), show_progress)
