"""Decides the next jobs of many points at once, from all that has been run for them.

A point is decided only when all its jobs are complete, and from its own samples alone. So neither
the other points nor the order of events changes its result.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxsmc.filters.streams import GOLDEN
from jaxsmc.rates.adaptive import phases, reporting
from jaxsmc.rates.adaptive.error_budget import ErrorBudget
from jaxsmc.rates.adaptive.evaluation import Evaluator
from jaxsmc.rates.adaptive.phases import ChainLengths, JobCosts
from jaxsmc.rates.adaptive.plans import (
    JobPlan,
    PlanOptions,
    choose_first_lengths,
    get_plan,
    needs_start_check,
)
from jaxsmc.rates.adaptive.sample_store import FilterConfig, SampleStore
from jaxsmc.rates.adaptive.tasks import EstimationTask
from jaxsmc.rates.rate import failed

_MAX_BLOCK_LENGTH = 2**20
_MAX_RECEIVER_BLOCK_LENGTH = 2**14  # a receiver keeps its whole chain in memory
_MAX_FILTER_SIZE = 2**18


class Limits(NamedTuple):
    tol: float
    budget: float


class JobRange(NamedTuple):
    """The jobs from number `start` to before `stop`, of one point under one configuration."""

    controller: "AdaptiveController"
    point: int
    plan: JobPlan
    config: FilterConfig
    start: int
    stop: int

    @property
    def task(self) -> EstimationTask:
        return self.controller.tasks[self.point]


def get_spanning_order(num_points: int) -> np.ndarray:
    """Return a permutation of the points in which every run of indices spans the whole grid."""
    return np.argsort(np.arange(num_points) * GOLDEN % 1)


class AdaptiveController:
    """Call `advance`, `record` the results of its jobs, and repeat until `num_open` is 0.

    The chains begin as long as they would for `first_limits`, so that the samples of an earlier
    run with those limits serve again.
    """

    def __init__(self, tasks: Sequence[EstimationTask], limits: Limits, first_limits: Limits):
        owners = [index for index, task in enumerate(tasks) if task.joint_task]
        self.tasks = [*tasks, *(task.joint_task for task in tasks if task.joint_task)]
        joint_points = range(len(tasks), len(self.tasks))
        self._partners = dict(zip([*owners, *joint_points], [*joint_points, *owners], strict=True))
        self.num_requested, self.num_open = len(tasks), len(self.tasks)
        is_joint = np.arange(self.num_open) >= len(tasks)
        self._tol = np.where(is_joint, max(limits.tol, reporting.JOINT_RATE_TOL), limits.tol)
        self._tol = self._tol.clip(1e-30, 1e30)  # so that its square is finite
        self._budget = np.where(is_joint, limits.budget / 4, limits.budget)
        self._store = SampleStore(self.num_open)
        self._evaluator = Evaluator(self.tasks, self._store)

        templates = [task.template for task in self.tasks]
        self._growth = np.array([[check.growth for check in t.checks] for t in templates])
        self._unit_work = np.array([t.unit_work for t in templates])
        self._has_bracket = np.array([t.has_bracket for t in templates])
        is_receiver = np.array([t.chain.starts_blind for t in templates])
        self._max_block_length = np.where(
            is_receiver, _MAX_RECEIVER_BLOCK_LENGTH, _MAX_BLOCK_LENGTH
        )
        # Short chains would make a much tighter tolerance need very many samples.
        first_tol, first_budget = first_limits if first_limits.tol <= 2 * limits.tol else limits
        self._lengths = choose_first_lengths(
            self.tasks,
            self._evaluator.tracker_memory,
            np.where(is_joint, self._tol, np.clip(first_tol, 1e-30, 1e30)),
            first_budget,
        )
        self._checks_size = phases.needs_size_check(self._evaluator.bias_bounds, self._tol).tolist()
        self._sizes = np.array([t.first_sizes for t in templates])
        self._coarse_sizes = np.zeros_like(self._sizes)  # 0 while the fine pair serves
        self._is_settled = np.zeros(self.num_open, bool)  # whether the coarse level is chosen
        self._is_open = np.ones(self.num_open, bool)
        self._latest = ErrorBudget.zeros(self.num_open)
        self._latest_sizes = self._sizes.copy()
        self.spent_work = np.zeros(self.num_open)
        """With the jobs that are requested but not complete."""
        self.predicted_work = np.full(self.num_open, np.nan)
        """About what the tolerance needs in all; NaN before the first round is complete."""

        self._plans: dict[int, JobPlan] = {}
        self._num_pending = [0] * self.num_open  # jobs
        self._requests: list[JobRange] = []
        self._finished: list[EstimationTask] = []
        self.ready_points: list[int] = []
        is_exact = np.isfinite([task.closed_form for task in self.tasks])
        self._finish(np.flatnonzero(is_exact))
        # In an order that spans the grid, so that the first results predict the work of the rest.
        order = get_spanning_order(len(is_exact))
        self._start_plans(order[~is_exact[order]])
        self.first_work = self.spent_work.copy()

    def record(self, jobs: JobRange, result: np.ndarray | BaseException) -> None:
        if isinstance(result, BaseException):
            jobs.task.error = jobs.task.error or result
        else:
            self._store.add(jobs.point, jobs.config, jobs.start, result)
        self._num_pending[jobs.point] -= jobs.stop - jobs.start
        if not self._num_pending[jobs.point]:
            self.ready_points.append(jobs.point)

    def advance(self) -> tuple[list[JobRange], list[EstimationTask]]:
        """Decide the points that are ready. Return the new jobs, and the newly finished tasks."""
        while self.ready_points:
            points, self.ready_points = np.array(self.ready_points), []
            has_error = np.array([self.tasks[point].error is not None for point in points])
            self._finish(points[has_error])
            if len(points := points[~has_error]):
                self._decide(points)
        results = self._requests, self._finished
        self._requests, self._finished = [], []
        return results

    def stop(self, message: str) -> list[EstimationTask]:
        """Return the tasks that `advance` has not, each with its rate so far.

        One that misses its tolerance gets `message`.
        """
        if not len(points := np.flatnonzero(self._is_open)):
            return self._finished
        has_samples = [
            self._has_first_jobs(point, self._plans.get(point)) for point in points.tolist()
        ]
        self._update_budgets(points[np.array(has_samples, bool)])
        self._write_rates(points)
        for point in points:
            if not ((task := self.tasks[point]).rate.converged or task.error):
                task.rate = dataclasses.replace(task.rate, message=message)
        requested = {min(point, self._partners.get(point, point)) for point in points.tolist()}
        return [*self._finished, *(self.tasks[point] for point in requested)]

    def get_remaining_work(self) -> np.ndarray:
        """Return about what each point has yet to request; NaN if that is not known."""
        total_work = np.minimum(self.predicted_work, self._budget)
        return np.where(self._is_open, np.maximum(total_work - self.spent_work, 0), 0)

    def _decide(self, points: np.ndarray) -> None:
        """Each phase acts on some of the points, and returns which ones go on to the next."""
        self._update_budgets(points)
        for phase in self._resize_filters, self._lengthen_chains, self._select_coarse_level:
            if not len(points := points[phase(points, self._latest[points])]):
                return
        self._allocate_chains(points, self._latest[points])

    def _update_budgets(self, points: np.ndarray) -> None:
        budget = self._evaluator.evaluate(points, self._get_plans(points))
        self._latest[points], self._latest_sizes[points] = budget, self._sizes[points]
        costs, tol = _get_job_costs(self._get_plans(points)), self._tol[points]
        remaining = phases.predict_remaining_work(budget, costs, tol)
        self.predicted_work[points] = self.spent_work[points] + remaining

    def _get_target_error(self, points: np.ndarray, budget: ErrorBudget) -> np.ndarray:
        costs = _get_job_costs(self._get_plans(points))
        max_jobs = self._budget[points] / (costs.fine + costs.coarse)
        return phases.compute_target_error(budget, self._tol[points], max_jobs)

    def _resize_filters(self, points: np.ndarray, budget: ErrorBudget) -> np.ndarray:
        target = self._get_target_error(points, budget)
        term_work = self._unit_work[points] * self._sizes[points]
        arguments = self._growth[points], term_work, target, self._is_settled[points]
        factors = np.stack(phases.choose_filter_size(budget, *arguments), axis=1)
        # A bracket bounds the bias whatever its size, so an interval that fits needs no more.
        is_enough = self._has_bracket[points] & (budget.half_width <= self._tol[points])
        is_resized = np.zeros(len(points), bool)
        for row in np.flatnonzero((factors > 1).any((1, 2)) & ~is_enough):
            for sizes in self._sizes[point := points[row]] * factors[row]:
                if self._fits_budget(point, sizes=tuple(sizes.tolist()), coarse_sizes=None):
                    self._sizes[point], is_resized[row] = sizes, True
                    break
        resized = points[is_resized]
        self._coarse_sizes[resized], self._is_settled[resized] = 0, False
        self._start_plans(resized)
        is_unbounded = np.isinf(budget.filter_bias) & ~is_resized
        self._finish(points[is_unbounded])
        return ~is_resized & ~is_unbounded

    def _lengthen_chains(self, points: np.ndarray, budget: ErrorBudget) -> np.ndarray:
        """Longer chains discard the samples so far."""
        target, plans = self._get_target_error(points, budget), self._get_plans(points)
        allowance = phases.compute_sampling_allowance(budget, self._tol[points])
        num_chains = phases.estimate_required_chains(budget, _get_job_costs(plans), allowance)[1]
        current = ChainLengths(*(column[points] for column in self._lengths))
        lengths = np.array(
            phases.choose_chain_length(
                budget, current, self._max_block_length[points], target, num_chains
            )
        )
        is_longer = (lengths != current).any(0)
        for row in np.flatnonzero(is_longer):
            block_length, burn_in_steps, lag = lengths[:, row].tolist()
            changes = {"block_length": block_length, "burn_in_steps": burn_in_steps, "lag": lag}
            is_longer[row] = self._fits_budget(points[row], **changes)
        for column, values in zip(self._lengths, lengths, strict=True):
            column[points[is_longer]] = values[is_longer]
        for point in points[is_longer]:
            self._store.clear(point)
        self._start_plans(points[is_longer])
        is_done = (budget.sampling_error <= allowance) & ~is_longer
        self._finish(points[is_done])
        return ~is_longer & ~is_done

    def _select_coarse_level(self, points: np.ndarray, budget: ErrorBudget) -> np.ndarray:
        """Choose among the sizes that were run on the way up, or take one for a fixed size."""
        candidates: dict[int, list[JobPlan]] = {}
        chosen: dict[int, JobPlan] = {}
        for point in points[self._has_bracket[points] & ~self._is_settled[points]].tolist():
            template, options = self.tasks[point].template, self._plans[point].options
            sizes = dict.fromkeys(config.sizes for config in self._store.list_configs(point))
            if not template.may_resize:
                smallest = template.smallest_sizes
                chosen[point] = get_plan(template, options._replace(coarse_sizes=smallest))
            elif len(sizes) > 1:
                plans = (get_plan(template, options._replace(coarse_sizes=each)) for each in sizes)
                candidates[point] = [plan for plan in plans if self._has_first_jobs(point, plan)]
        if candidates:
            counts = np.array(list(map(len, candidates.values())))
            rows = np.repeat(list(candidates), counts)
            flat = [plan for plans in candidates.values() for plan in plans]
            budgets = self._evaluator.evaluate(rows, flat)
            allowance = phases.compute_sampling_allowance(self._latest[rows], self._tol[rows])
            best = phases.choose_coarse_level(budgets, _get_job_costs(flat), allowance, counts)
            chosen |= {point: flat[row] for point, row in zip(candidates, best, strict=True)}
        self._is_settled[points] = True
        changed = [
            point
            for point, plan in chosen.items()
            if plan.coarse != self._plans[point].coarse
            and self.spent_work[point] < self._budget[point]
        ]
        for point in changed:
            self._coarse_sizes[point] = chosen[point].coarse.sizes
        self._start_plans(np.array(changed, int))
        return ~np.isin(points, changed)

    def _allocate_chains(self, points: np.ndarray, budget: ErrorBudget) -> None:
        plans, spent = self._get_plans(points), self.spent_work[points]
        allowance = phases.compute_sampling_allowance(budget, self._tol[points])
        available = np.maximum(self._budget[points] - spent, 0)
        counts = phases.allocate_chains(budget, _get_job_costs(plans), allowance, available, spent)
        rows = zip(points.tolist(), plans, *(each.tolist() for each in counts), strict=True)
        has_jobs = [self._request(point, plan.count_jobs(*n)) for point, plan, *n in rows]
        self._finish(points[~np.array(has_jobs)])

    def _get_plans(self, points: np.ndarray) -> list[JobPlan]:
        return [self._plans[point] for point in points.tolist()]

    def _start_plans(self, points: np.ndarray) -> None:
        """Make the plans for the current sizes and lengths, and request their first jobs."""
        columns = self._sizes, self._coarse_sizes, *self._lengths
        rows = zip(points.tolist(), *(column[points].tolist() for column in columns), strict=True)
        for point, sizes, coarse_sizes, block_length, burn_in_steps, lag in rows:
            task, coarse = self.tasks[point], tuple(coarse_sizes) if any(coarse_sizes) else None
            checks = needs_start_check(task, block_length), self._checks_size[point]
            options = tuple(sizes), coarse, block_length, burn_in_steps, lag, *checks
            plan = self._plans[point] = get_plan(task.template, PlanOptions(*options))
            if not self._request(point, plan.first_jobs):
                self.ready_points.append(point)

    def _request(self, point: int, num_jobs: dict[FilterConfig, int]) -> bool:
        """Request those of `num_jobs` that are missing, and return whether there were any."""
        plan, work = self._plans[point], 0.0
        for config, stop in num_jobs.items():
            if (start := self._store.count_jobs(point, config)) < stop:
                self._requests.append(JobRange(self, point, plan, config, start, stop))
                self._num_pending[point] += stop - start
                work += (stop - start) * plan.job_work[config]
        self.spent_work[point] += work
        return work > 0

    def _has_first_jobs(self, point: int, plan: JobPlan | None) -> bool:
        counts = plan.first_jobs.items() if plan else ()
        return bool(plan) and all(self._store.count_jobs(point, each) >= n for each, n in counts)

    def _fits_budget(self, point: int, **changes: object) -> bool:
        """Return whether the first jobs of a changed plan fit in half of the remaining budget."""
        options = self._plans[point].options._replace(**changes)  # type: ignore[arg-type]
        if max(options.sizes) > _MAX_FILTER_SIZE:
            return False
        try:
            work = get_plan(self.tasks[point].template, options).first_work
        except ValueError:  # it would not fit in memory
            return False
        return bool(work <= (self._budget[point] - self.spent_work[point]) / 2)

    def _finish(self, points: np.ndarray) -> None:
        if not len(points):
            return
        self._write_rates(points)
        self.num_open -= len(points)
        for point in points.tolist():
            self._is_open[point] = False
            self._store.clear(point)
            if (partner := self._partners.get(point)) is None:
                self._finished.append(self.tasks[point])
            elif not self._is_open[partner]:
                task, joint = (self.tasks[each] for each in sorted((point, partner)))
                task.rate = reporting.check_against_joint_rate(task.rate, joint.rate)
                self._finished.append(task)

    def _write_rates(self, points: np.ndarray) -> None:
        for point, estimate in zip(points.tolist(), self._list_estimates(points), strict=True):
            task, tol = self.tasks[point], float(self._tol[point])
            if task.error:
                task.rate = failed(task.error)
            elif math.isfinite(task.closed_form):
                task.rate = reporting.make_exact_rate(task, tol)
            elif estimate.num_symbols:
                task.sizes = tuple(self._latest_sizes[point].tolist())
                task.rate = reporting.make_rate(task, estimate, tol, self._budget[point])
                if not self._checks_size[point]:
                    method = task.template.describe_filters(task.sizes)
                    task.rate = dataclasses.replace(task.rate, method=method)

    def _list_estimates(self, points: np.ndarray) -> Iterable[reporting.Estimate]:
        budget = self._latest[points]
        with np.errstate(invalid="ignore", divide="ignore"):  # points with no samples
            columns = (
                *(budget.bits, budget.stderr, budget.sampling_error, budget.filter_bias),
                *(budget.initialization_bias, budget.num_coarse * budget.chain_length),
                self.predicted_work[points],
            )
        return map(reporting.Estimate, *(column.tolist() for column in columns))


def _get_job_costs(plans: Sequence[JobPlan]) -> JobCosts:
    return JobCosts(*np.array([(p.fine_cost, p.coarse_cost) for p in plans]).reshape(-1, 2).T)
