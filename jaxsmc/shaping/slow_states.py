"""Gradients of the rate where a symbol affects the source or the channel for many steps.

The window of the score function must cover that horizon, and its variance grows in proportion. A
long horizon therefore gets central differences instead, which have no window. Either estimate is
averaged until its noise is small enough for the tolerance.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxsmc.fields import replaced
from jaxsmc.filters.primitives import frozen, tangent_only
from jaxsmc.filters.scores import is_discrete
from jaxsmc.rates.credit import Window
from jaxsmc.rates.horizons import (
    CHUNK_LENGTH,
    MAX_BLOCKS,
    has_input_driven_state,
    run_horizon_probe,
)
from jaxsmc.rates.link import SIMULATION_WORK, step_shapes
from jaxsmc.shaping.ascent import SHARDS, sample_gradients
from jaxsmc.shaping.climb import Problem
from jaxsmc.shaping.family import Parameters
from jaxsmc.shaping.objective import RateObjective, get_state_shape, make_source

MAX_HORIZON = 2**15
_PROBE_CHAINS = 64
_PROBE_CHUNKS_PER_BLOCK = 1, 8, 64
_TIME_CONSTANTS_PER_HORIZON = 3  # at least
_HORIZON_SLACK = 1.5  # a measured horizon is about four time constants
_MAX_WINDOW_PER_PROBABILITY = 32  # beyond it, differences are less noisy than the score function
_PERTURBATIONS = Parameters(0.2, 0.1, 0.1)  # type: ignore[arg-type]
_DIRECTION_COUNTS = 2, 32
_DIFFERENCE_WORK = 1e6  # of one evaluation
_MIN_LENGTH = 256
_PILOT_SHARDS = 16
_TYPICAL_STEPS = 400
# Limits on the sum, over the parameters, of the standard deviations of one step's gradient. With
# steps of size s, Adam settles about s / 4 times that sum below the optimum.
_MAX_NOISE_PER_TOL = 40
_MAX_NOISE_PER_BIT = 1.0  # a low rate has small gradients


class AveragedObjective(eqx.Module):
    """The mean of `num_repeats` evaluations of `objective`, which is an array so as to vary."""

    objective: RateObjective
    num_repeats: Array
    num_directions: int = eqx.field(static=True)
    """Of simultaneous perturbation; 0 for the gradient of `objective` itself."""

    def value(self, parameters: Parameters, key: Array) -> Array:
        def add_repeat(index: Array, total: Any) -> Any:
            estimate = self._estimate(frozen(parameters), jax.random.fold_in(key, index))
            return optax.tree.add_scale(total, 1 / self.num_repeats, estimate)

        zeros = jnp.zeros(()), optax.tree.zeros_like(parameters)
        value, gradient = jax.lax.fori_loop(0, self.num_repeats, add_repeat, zeros)
        return value + tangent_only(optax.tree.vdot(gradient, parameters))

    def tidy(self, parameters: Parameters) -> Parameters:
        return self.objective.tidy(parameters)

    def _estimate(self, parameters: Parameters, key: Array) -> tuple[Array, Parameters]:
        if not self.num_directions:
            return jax.value_and_grad(self.objective.value)(parameters, key)

        def compute_difference(key: Array) -> tuple[Array, Parameters]:
            sign_key, sample_key = jax.random.split(key)
            signs = optax.tree.random_like(sign_key, parameters, jax.random.rademacher)
            pairs = zip(_PERTURBATIONS, signs, strict=True)
            offsets = Parameters(*(None if sign is None else size * sign for size, sign in pairs))

            def evaluate(side: Array) -> Array:  # both sides share their random numbers
                moved = optax.tree.add_scale(parameters, side, offsets)
                return self.objective.value(moved, sample_key)

            above, below = jax.vmap(evaluate)(jnp.array([1.0, -1.0]))
            return (above + below) / 2, jax.tree.map(lambda d: (above - below) / (2 * d), offsets)

        estimates = jax.vmap(compute_difference)(jax.random.split(key, self.num_directions))
        return jax.tree.map(lambda leaf: leaf.mean(0), estimates)


@dataclasses.dataclass(eq=False)
class GradientPlanner:
    """Chooses the gradient estimator for one point, and checks it again at each result."""

    objective: RateObjective
    key: Array
    tol: float
    budget: float
    message: str = ""
    """Why the last estimator cannot be trusted to find the optimum."""
    _problem: Problem | None = None
    _horizon: int = 0
    _burn_in: int = 0
    _num_repeats: int = 0

    @property
    def suffix(self) -> str:
        """Identifies the last estimator in a checkpoint."""
        sizes = f" horizon {self._horizon} burn-in {self._burn_in} repeats {self._num_repeats}"
        return "" if self._problem is self.objective else sizes

    def plan_problem(self, parameters: Parameters) -> Problem | None:
        """Return the problem to optimize from `parameters`, or None to keep the last result."""
        measured, warmup = self._measure_horizons(parameters), self.objective.warmup
        previous = self._horizon, self._burn_in
        self._horizon, self._burn_in = (
            _round_up(steps) if steps > _HORIZON_SLACK * max(planned, warmup) else planned
            for steps, planned in zip(measured, previous, strict=True)
        )
        is_unchanged = self._problem is not None and previous == (self._horizon, self._burn_in)
        self.message = ""
        if not (self._horizon or self._burn_in):
            self._problem = self.objective
            return None if is_unchanged else self._problem

        problem, work = self._build_problem(parameters)
        required = self._count_repeats(problem, parameters)
        affordable = max(self.budget / (_TYPICAL_STEPS * SHARDS * work), 1)
        if max(measured) > _HORIZON_SLACK * MAX_HORIZON:
            self.message = (
                f"the source or the channel remembers for more than {MAX_HORIZON:,} steps, the "
                "longest horizon of a gradient, so the result may be below the optimum"
            )
        elif required > 2 * affordable:
            self.message = (
                f"with a memory of {max(self._horizon, self._burn_in):,} steps the gradient is too "
                f"noisy for tol={self.tol:g}: raise budget (now {self.budget:.3g}) to about "
                f"{self.budget * required / affordable:.1g}, or raise tol"
            )
        num_repeats = math.ceil(min(required, affordable))
        if is_unchanged and num_repeats <= 2 * self._num_repeats:
            return None
        self._num_repeats = num_repeats
        self._problem = replaced(problem, num_repeats=jnp.int32(num_repeats))
        return self._problem

    def _measure_horizons(self, parameters: Parameters) -> tuple[float, float]:
        """Return the input horizon and the transient, without simulation where both are short."""
        chain = self.objective.chain
        source, channel = make_source(self.objective.family, parameters), chain.link.channel
        source_horizon = _TIME_CONSTANTS_PER_HORIZON * source.time_constant()
        may_start_unsettled = not chain.link.is_stationary and jax.tree.leaves(
            get_state_shape(chain)
        )
        if not (
            source_horizon > self.objective.warmup
            or may_start_unsettled
            or has_input_driven_state(channel, step_shapes(source, channel)[0])
        ):
            return 0, 0
        link = replaced(chain.link, source=source)
        for count in _PROBE_CHUNKS_PER_BLOCK:
            horizons = run_horizon_probe(self.key, link, _PROBE_CHAINS, count)
            steps = float(horizons.input), float(horizons.transient)
            if 2 * max(steps) < count * CHUNK_LENGTH * MAX_BLOCKS:
                break
        return steps

    def _build_problem(self, parameters: Parameters) -> tuple[AveragedObjective, float]:
        """Return the problem with one repeat, and the work of its evaluation."""
        objective, chain = self.objective, self.objective.chain
        num_probabilities = 0 if parameters.logits is None else parameters.logits.size
        has_discrete_draws = (
            num_probabilities or chain.link.holds_state or any(is_discrete(get_state_shape(chain)))
        )
        max_window = _MAX_WINDOW_PER_PROBABILITY * max(num_probabilities, 2)
        uses_differences = has_discrete_draws and self._horizon > max_window
        # Burn-in needs no filter, since a filter starts from the true state.
        burn_in = max(self._burn_in, self._horizon * bool(uses_differences), chain.link.lead)
        chain = replaced(chain, link=replaced(chain.link, lead=burn_in))
        # Steps of one chain are correlated, so scoring costs no more than about twice the burn-in.
        length = max(objective.length, _round_up(burn_in * SIMULATION_WORK / chain.work() / 4))
        if uses_differences:
            warmup, length = min(objective.warmup, _MIN_LENGTH), max(length, _MIN_LENGTH)
            num_chains, window = 1, None
        else:
            warmup = max(objective.warmup, self._horizon)
            length, window = max(length, 4 * warmup), Window(max(warmup, 1))
            num_chains = max(objective.num_chains * objective.length // length, 2)
        work = num_chains * (burn_in * SIMULATION_WORK + (warmup + length) * chain.work())
        num_directions = 0
        if uses_differences:
            count = np.clip(_round_up(_DIFFERENCE_WORK / (2 * work)), *_DIRECTION_COUNTS)
            num_directions, work = int(count), 2 * count * work
        chain.check(max(num_chains, 2 * num_directions))
        objective = RateObjective(objective.family, chain, num_chains, length, warmup, window)
        return AveragedObjective(objective, jnp.int32(1), num_directions), float(work)

    def _count_repeats(self, problem: AveragedObjective, parameters: Parameters) -> float:
        """Return how many evaluations of `problem` bring the gradient's noise within its limits."""
        values, gradients = sample_gradients(problem, parameters, self.key, _PILOT_SHARDS)
        noise = sum(leaf.std(0, ddof=1).sum() for leaf in jax.tree.leaves(gradients))
        limit = min(
            _MAX_NOISE_PER_TOL * self.tol, _MAX_NOISE_PER_BIT * max(values.mean(), self.tol)
        )
        count = float(noise / limit) ** 2 / SHARDS
        return max(count, 1) if math.isfinite(count) else 1  # the climb reports a NaN


def _round_up(count: float) -> int:
    """Return a power of two, so that similar problems share their compiled programs."""
    return 2 ** math.ceil(math.log2(min(max(count, 1), MAX_HORIZON)))
