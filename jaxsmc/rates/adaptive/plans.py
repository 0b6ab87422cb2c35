"""The filter configurations that a point runs at given sizes and lengths, and their costs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsmc.rates.adaptive import phases
from jaxsmc.rates.adaptive.jobs import SCORED_BLOCKS, JobKind
from jaxsmc.rates.adaptive.programs import (
    CHAINS_PER_JOB,
    MAX_CHUNK_LENGTH,
    MAX_SEGMENT_LENGTH,
    ChainProgram,
)
from jaxsmc.rates.adaptive.sample_store import FilterConfig
from jaxsmc.rates.adaptive.tasks import EstimationTask, Sizes, TaskTemplate

MIN_JOBS = 2
"""Of any configuration whose variance matters."""

_COARSE_JOBS_PER_LONG_BURN_IN = 8
_WARMUP_TIME_CONSTANTS = 2.5  # after which the initial state needs no check
_SHORT_WARMUP_TIME_CONSTANTS = 4  # the same for a block shorter than a chunk


class PlanOptions(NamedTuple):
    sizes: Sizes
    coarse_sizes: Sizes | None
    """None while one filter of the fine pair serves as the coarse level."""
    block_length: int
    burn_in_steps: int
    lag: int
    checks_start: bool
    checks_size: bool
    """False where a bound on the filter bias replaces the comparison with a finer filter."""


class JobPlan:
    """Points with the same template and options share one. It raises ValueError if too large."""

    def __init__(self, template: TaskTemplate, options: PlanOptions):
        self.options, self.chain, sizes = options, template.chain, options.sizes
        finer = template.get_finer_sizes(sizes) if options.checks_size else sizes
        self.pair = FilterConfig(sizes, conditional=not template.has_bracket), FilterConfig(finer)
        """The difference between these two measures the filter bias."""
        self.coarse = self.pair[template.has_bracket]
        if options.coarse_sizes:
            self.coarse = FilterConfig(options.coarse_sizes)
        self.restarted = self.long_burn_in = None
        if options.checks_start:
            # With too few particles, a receiver's result does not depend on its start.
            is_on_pair = template.chain.starts_blind and template.has_bracket
            self.restarted = (self.pair[1] if is_on_pair else self.coarse)._replace(restart=True)
        if options.burn_in_steps:
            self.long_burn_in = self.coarse._replace(long_burn_in=True)

        self.programs: dict[FilterConfig, ChainProgram] = {}
        self.kinds: dict[FilterConfig, JobKind] = {}
        for config in filter(None, (*self.pair, self.coarse, self.restarted, self.long_burn_in)):
            program = self.programs[config] = template.get_program(config.sizes, options.lag)
            # Chains burn in for 1 to 2 times `burn_in_steps`, and the check for 7 times more.
            burn_in = options.burn_in_steps * (9 if config.long_burn_in else 2)
            lengths = options.block_length, burn_in, options.burn_in_steps
            self.kinds[config] = JobKind(program.signature, *lengths, config.restart)
        self.job_work = {config: kind.work for config, kind in self.kinds.items()}
        self.fine_cost = sum(self.job_work[each] for each in set(self.pair) - {self.coarse})
        self.coarse_cost = self.job_work[self.coarse]
        if self.long_burn_in:
            self.coarse_cost += self.job_work[self.long_burn_in] / _COARSE_JOBS_PER_LONG_BURN_IN

        has_particles = template.has_bracket or template.is_approximate
        self.first_jobs = self.count_jobs(MIN_JOBS if has_particles else 1, MIN_JOBS)
        self.first_work = sum(self.job_work[each] * n for each, n in self.first_jobs.items())

    def count_jobs(self, num_fine: int, num_coarse: int) -> dict[FilterConfig, int]:
        """Return the number of jobs of each configuration, with those that check the start."""
        counts = dict.fromkeys(self.pair, num_fine) | {self.coarse: num_coarse}
        if self.restarted:
            counts[self.restarted] = MIN_JOBS
        if self.long_burn_in:
            num_checks = math.ceil(num_coarse / _COARSE_JOBS_PER_LONG_BURN_IN)
            counts[self.long_burn_in] = max(num_checks, MIN_JOBS)
        return counts


def get_plan(template: TaskTemplate, options: PlanOptions) -> JobPlan:
    if (plan := template.plans.get(options)) is None:
        plan = template.plans[options] = JobPlan(template, options)
    return plan


def _get_unchecked_memory(task: EstimationTask) -> float:
    """Return the time constant of the state that may exceed the minimum allowance for the start.

    The true value of a walking angle carries half a bit, which that allowance covers.
    """
    return task.template.source_memory if task.template.tracks_one_angle else task.memory


def needs_start_check(task: EstimationTask, block_length: int) -> bool:
    is_short = block_length < _WARMUP_TIME_CONSTANTS * _get_unchecked_memory(task)
    return is_short or task.template.chain.starts_blind


def _get_min_block_length(task: EstimationTask, chunk_length: int) -> float:
    """A block is at least a chunk wherever something happens at the boundaries of chunks."""
    template, chain = task.template, task.template.chain
    if task.burn_in_steps:  # burn-ins differ by whole chunks of the greatest length
        return max(MAX_CHUNK_LENGTH, template.min_block_length)
    length: float = chunk_length
    if not (chain.starts_blind or template.has_auxiliary or template.looks_ahead):
        length = min(length, _SHORT_WARMUP_TIME_CONSTANTS * _get_unchecked_memory(task))
    return max(length, min(chunk_length, MAX_SEGMENT_LENGTH), template.min_block_length)


def choose_first_lengths(
    tasks: Sequence[EstimationTask], tracker_memory: np.ndarray, tol: np.ndarray, budget: float
) -> phases.ChainLengths:
    min_lag = np.array([task.template.min_lag for task in tasks])
    lags = phases.choose_first_lag(min_lag, tracker_memory, tol)
    rows = []
    for task, lag in zip(tasks, lags.tolist(), strict=True):
        template = task.template
        # The smallest filter has the longest chunks.
        chunk_length = template.get_program(template.smallest_sizes, lag).signature.chunk_length
        symbol_work = template.get_program(template.first_sizes, lag).signature.work
        min_length = max(_get_min_block_length(task, chunk_length), 2 * lag)
        rows.append((min_length, symbol_work, task.memory, bool(task.link.channel.homogeneous)))
    min_length, symbol_work, memory, is_homogeneous = np.array(rows).T
    # The fine pair's first jobs may take an eighth of the budget.
    max_length = budget / 8 / (2 * MIN_JOBS * CHAINS_PER_JOB * (1 + SCORED_BLOCKS) * symbol_work)
    block_length = phases.choose_first_block_length(
        min_length, max_length, memory, tol, is_homogeneous > 0
    )
    burn_in_steps = np.array(list(map(EstimationTask.choose_burn_in_steps, tasks, tol.tolist())))
    return phases.ChainLengths(block_length, burn_in_steps, lags)
