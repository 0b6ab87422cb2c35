"""This process's share of a sweep's results. A point has a task only while it is worked on."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from jax import Array

from jaxsmc.rates.adaptive.controller import Limits
from jaxsmc.rates.adaptive.scheduler import Scheduler, get_window_size, split_into_windows
from jaxsmc.rates.adaptive.tasks import EstimationTask
from jaxsmc.rates.rate import UNMEASURED, Rate, failed
from jaxsmc.sweeps.axes import FIELDS
from jaxsmc.sweeps.execution import GridRun


class GridCells:
    """Each point has `depth` results. Its k-th is in the cell k * size + the point's index.

    `make_tasks` takes the source and the models of a point, and returns a task or a rate for each.
    """

    def __init__(
        self,
        run: GridRun,
        depth: int,
        limits: Limits,
        make_tasks: Callable[..., Sequence[EstimationTask | Rate]],
    ):
        self._axes, self._checkpoint = run.axes, run.checkpoint
        self._depth, self._limits, self._make_tasks = depth, limits, make_tasks
        self._indices = list(filter(run.is_mine, range(run.axes.size)))
        self._finished: dict[int, Rate] = {}
        self._unfinished: dict[int, Rate] = {}
        self._has_started = False
        self.unmeasured = UNMEASURED
        self.error: BaseException | None = None
        for index in self._indices if self._checkpoint.path else ():
            self._restore_point(index)

    def get_rates(self) -> dict[int, Rate]:
        message = self.unmeasured.message
        unfinished = {
            cell: rate if rate.converged else dataclasses.replace(rate, message=message)
            for cell, rate in self._unfinished.items()
        }
        return unfinished | self._finished

    def compute(
        self, key: Array, time_limit: float | None, show_progress: bool, poll: Callable[[], None]
    ) -> None:
        scheduler = Scheduler(key, self._limits, time_limit, self._checkpoint, poll)

        def run_pass(first_round_only: bool) -> None:
            cells = [cell for index in self._indices for cell in self._list_cells(index)]
            cells = [cell for cell in cells if cell not in self._finished]
            windows = self._make_windows(list(dict.fromkeys(c % self._axes.size for c in cells)))
            scheduler.run(windows, len(cells), show_progress, self._record, first_round_only)

        try:
            # Within one window, the scheduler itself gives first intervals priority.
            if time_limit is not None and len(self._indices) > get_window_size():
                run_pass(first_round_only=True)
            run_pass(first_round_only=False)
        finally:
            self.unmeasured = dataclasses.replace(UNMEASURED, message=scheduler.stop_message)

    def _list_cells(self, index: int) -> range:
        return range(index, self._depth * self._axes.size, self._axes.size)

    def _restore_point(self, index: int) -> None:
        for cell in self._list_cells(index):
            for (limits, fields), _ in self._checkpoint.take(f"rate {cell}"):
                rate = Rate(**fields)
                is_narrow = max(rate.bits - rate.lower, rate.upper - rate.bits) <= self._limits.tol
                if tuple(limits) == self._limits or (rate.converged and is_narrow):
                    self._finished[cell] = rate

    def _make_windows(self, indices: list[int]) -> Iterator[list[EstimationTask]]:
        """The first window is built at once, so that an error in it stops the call before any work.

        After that, a point that cannot be built fails alone.
        """
        windows = map(self._make_window, split_into_windows(indices))
        if self._has_started:
            return windows
        first = [next(windows)]
        self._has_started = True
        return itertools.chain((first.pop() for _ in range(1)), windows)

    def _make_window(self, indices: list[int]) -> list[EstimationTask]:
        tasks = []
        for index in indices:
            try:
                results = self._axes.at(index, self._make_tasks)
            except ValueError as error:
                if not self._has_started:
                    raise
                results = [failed(error)] * self._depth
            for cell, result in zip(self._list_cells(index), results, strict=True):
                if isinstance(result, Rate):
                    self._finished.setdefault(cell, result)
                elif cell not in self._finished:
                    result.set_name(str(cell))
                    tasks.append(result)
        return tasks

    def _record(self, task: EstimationTask, is_finished: bool) -> None:
        cell, rate = int(task.name), task.rate
        self.error = self.error or task.error
        if is_finished or task.error:
            self._finished[cell] = rate
            self._unfinished.pop(cell, None)
        elif rate.num_symbols or cell not in self._unfinished:
            self._unfinished[cell] = rate
        if is_finished and not task.error and self._checkpoint.path:
            fields = {name: getattr(rate, name) for name in FIELDS}
            self._checkpoint.add(f"rate {cell}", [list(self._limits), fields])
