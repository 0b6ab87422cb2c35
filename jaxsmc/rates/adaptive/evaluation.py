"""The error budgets of many points, from their samples and what their channels declare."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsmc.rates.adaptive import error_budget
from jaxsmc.rates.adaptive.error_budget import ErrorBudget
from jaxsmc.rates.adaptive.jobs import SCORED_BLOCKS
from jaxsmc.rates.adaptive.plans import JobPlan
from jaxsmc.rates.adaptive.sample_store import FilterConfig, SampleStore
from jaxsmc.rates.adaptive.samples import Samples
from jaxsmc.rates.adaptive.tasks import EstimationTask, TaskTemplate
from jaxsmc.rates.grid_bias import compute_grid_bias_bounds

_MAX_GROUP_JOBS = 1024  # whose samples are in one array


def _compute_bias_bounds(tasks: Sequence[EstimationTask]) -> np.ndarray:
    """Return what is known before any run of each task's filter bias at its first sizes."""
    bounds = np.empty(len(tasks))
    groups: dict[TaskTemplate, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        groups[task.template].append(index)
    for template, indices in groups.items():
        channels = [tasks[index].link.channel for index in indices]
        bounds[indices] = compute_grid_bias_bounds(template.chain, channels)
    return bounds


class Evaluator:
    """Each array has a row for each of `tasks`, and `store` has their samples."""

    def __init__(self, tasks: Sequence[EstimationTask], store: SampleStore):
        def collect_column(get_value: Callable[[EstimationTask], Any]) -> np.ndarray:
            return np.array([get_value(task) for task in tasks])

        self._store = store
        self.memory = collect_column(lambda task: task.memory)
        self.tracker_memory = collect_column(
            lambda t: t.get_tracker_memory() if t.template.min_lag else 0
        )
        self.bias_bounds = _compute_bias_bounds(tasks)
        self._limits = collect_column(lambda task: task.template.limits)
        self._is_bracket = collect_column(
            lambda task: [each.bracket for each in task.template.checks]
        )
        self._has_particles = self._is_bracket.any(1) | collect_column(
            lambda t: t.template.is_approximate
        )
        self._has_gaussian_tails = collect_column(lambda task: task.template.has_gaussian_tails)
        self._coherent_rate = collect_column(
            lambda task: task.link.coherent_rate() if math.isnan(task.closed_form) else math.nan
        )
        channel_memory = collect_column(lambda task: task.channel_memory)
        has_brief_fades = collect_column(lambda task: bool(task.link.channel.brief_fades))
        has_regimes = ~has_brief_fades & collect_column(
            lambda task: not task.link.channel.homogeneous
        )
        self._fade_steps = np.where(has_brief_fades, channel_memory, 0)
        self._regime_steps = np.maximum(
            collect_column(lambda task: task.template.source_memory),
            np.where(has_regimes, channel_memory, 0),
        )

    def evaluate(self, indices: np.ndarray, plans: Sequence[JobPlan]) -> ErrorBudget:
        """Return a row for each index and plan. The first jobs of each plan must be complete."""
        budget, groups = ErrorBudget.zeros(len(indices)), defaultdict(list)
        group_jobs: dict[tuple, int] = defaultdict(int)
        for row, (index, plan) in enumerate(zip(indices.tolist(), plans, strict=True)):
            layout = (
                len(plan.chain.terms),
                self._store.count_columns(index, plan.coarse),
                *(plan.options.lag > 0, plan.chain.starts_blind),
                *(plan.restarted is None, plan.long_burn_in is None),
            )
            group_jobs[layout] += self._store.count_jobs(index, plan.coarse)
            groups[layout, group_jobs[layout] // _MAX_GROUP_JOBS].append(row)
        for rows in groups.values():
            budget[rows] = self._evaluate_group(indices[rows], [plans[row] for row in rows])
        return budget

    def _evaluate_group(self, indices: np.ndarray, plans: list[JobPlan]) -> ErrorBudget:
        """The plans have the same columns and the same checks."""
        example, points = plans[0], indices.tolist()
        num_terms, has_lag = len(example.chain.terms), example.options.lag > 0

        def count_jobs(configs: list[FilterConfig]) -> list[int]:
            return list(map(self._store.count_jobs, points, configs))

        def gather_changes(configs: list[Any]) -> Samples:
            """Return the information density under `configs`, minus that without their change."""
            plain, counts = [FilterConfig(config.sizes) for config in configs], count_jobs(configs)
            counts = list(map(min, counts, count_jobs(plain)))
            after, before = (self._store.gather(points, each, counts) for each in (configs, plain))
            changes = (after.values - before.values)[..., :num_terms]
            return after.with_values(changes.sum(-1, keepdims=True))

        coarse_configs = [plan.coarse for plan in plans]
        pairs = [[plan.pair[side] for plan in plans] for side in (0, 1)]
        num_coarse = count_jobs(coarse_configs)
        max_fine = [n if plan.fine_cost else 1 for n, plan in zip(num_coarse, plans, strict=True)]
        num_fine = list(map(min, max_fine, *map(count_jobs, pairs)))
        first, second = (self._store.gather(points, configs, num_fine) for configs in pairs)
        coarse = self._store.gather(points, coarse_configs, num_coarse)
        columns = coarse.values[..., num_terms + has_lag - 1 :]  # the density, then the controls
        columns[..., 0] = coarse.values[..., :num_terms].sum(-1)
        columns[..., 1:2] -= coarse.repeat_for_jobs(self._coherent_rate[indices, None])
        budget = error_budget.compute_error_budget(
            first.with_values(first.values[..., :num_terms]),
            second.with_values(second.values[..., :num_terms]),
            coarse.with_values(columns),
            self._is_bracket[indices, :num_terms],
        )

        is_bounded = np.array([not plan.options.checks_size for plan in plans])
        budget.term_biases[is_bounded, 0] += self.bias_bounds[indices[is_bounded]]

        block_length = np.array([plan.options.block_length for plan in plans])
        budget.chain_length = SCORED_BLOCKS * block_length
        budget.start_bias = error_budget.compute_min_start_bias(block_length, self.memory[indices])
        if example.restarted:
            changes = gather_changes([plan.restarted for plan in plans])
            if example.chain.starts_blind:  # its chain has two ends, and only one is checked
                measured = 2 * error_budget.compute_drift(changes)
            else:
                measured = error_budget.compute_restart_bias(changes)
            budget.start_bias = np.maximum(budget.start_bias, measured)
        if example.long_burn_in:  # which may itself have been too short
            changes = gather_changes([plan.long_burn_in for plan in plans])
            budget.burn_in_bias = 2 * error_budget.compute_drift(changes)
        if has_lag:
            gains = (first.values + second.values)[..., num_terms, None] / 2
            lag = np.array([plan.options.lag for plan in plans])
            budget.lag_bias = np.fmax(
                error_budget.compute_lag_gain(first.with_values(gains)),
                error_budget.compute_min_lag_bias(lag, self.tracker_memory[indices]),
            )

        low, high = self._limits[indices].T
        distance = np.maximum(budget.bits - low, high - budget.bits)
        budget.regime_bits = np.where(distance < np.inf, distance, np.maximum(abs(budget.bits), 1))
        budget.regime_steps = self._regime_steps[indices]
        budget.fade_steps = self._fade_steps[indices]
        budget.has_particles = self._has_particles[indices]
        budget.has_gaussian_tails = self._has_gaussian_tails[indices]
        return budget
