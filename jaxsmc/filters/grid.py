"""The forward recursion on a quantised angle.

A step convolves the probabilities of the bins with the wrapped normal law of the angle's step,
then multiplies them by the likelihood at the bin centres. This is the trapezoidal rule for a
smooth periodic integrand, so the error falls faster than any power of the bin width once the bins
are narrower than the likelihood's peak and than the step.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters.circle import TURN, log_wrapped_normal, wrap
from jaxsmc.filters.convolution import (
    MIN_PROBABILITY,
    Convolution,
    ConvolutionPlan,
    make_convolution,
)
from jaxsmc.filters.inputs import log_output
from jaxsmc.filters.kernel import Observation, Posterior
from jaxsmc.filters.primitives import tangent_only
from jaxsmc.model import Model
from jaxsmc.source import Source

MIN_SAMPLED_VARIANCE = 0.5
"""Of a step, in squared bins, for its probabilities to be samples of its density."""


class Bins(NamedTuple):
    origin: Array  # the angle of bin 0
    probabilities: Array  # [bin], or [memory, bin] for a source with memory


def step_probabilities(std: Array, num_bins: int) -> Array:
    """The probability of moving 0, 1, ... bins along a full circle."""
    index = jnp.arange(num_bins)
    distance = jnp.minimum(index, num_bins - index)
    width = TURN / num_bins
    sampled = jax.nn.softmax(log_wrapped_normal(distance * width, jnp.maximum(std, width / 2)))
    # Samples of a density narrower than the bins have too little variance; three taps match it.
    variance = (std / width) ** 2
    taps = (1 - variance) * (index == 0) + variance / 2 * (index == 1 % num_bins)
    taps += variance / 2 * (index == num_bins - 1)
    return jnp.where(variance < MIN_SAMPLED_VARIANCE, taps, sampled)


class GridFilter(eqx.Module):
    """The grid covers 1 / `fold` of the circle, for a likelihood that repeats `fold` times.

    An observation's `tilt` is over the bins, or over the symbols if the source has memory.
    """

    model: Model
    source: Source | None
    convolve: Convolution
    offset: Array  # of the true start from a bin's centre
    size: int = eqx.field(static=True)
    fold: int = eqx.field(static=True)
    repeats: int = eqx.field(static=True)  # of the data's likelihood, where pilots forbid a fold

    def __init__(
        self,
        model: Any,
        source: Source | None,
        num_bins: int,
        fold: int,
        is_exact: bool,
        plan: ConvolutionPlan,
    ):
        self.model, self.source = model, source
        self.repeats, fold = (fold, 1) if source and source.pilot is not None else (1, fold)
        self.size, self.fold, std = num_bins // fold, fold, model.angle_step()
        moves = step_probabilities(std, num_bins).reshape(fold, self.size).sum(0)
        # A moving angle does not stay on a centre. Starting on one would hide bins that are too
        # wide for as long as a slow angle takes to leave it.
        self.offset = jnp.where(std > 0, TURN / num_bins / 3, 0.0)
        self.convolve = make_convolution(moves, fold, plan, is_exact)

    def init(self, key: Array) -> Bins:
        uniform = jnp.full(self.size, 1 / self.size, float)
        if automaton := self.source and self.source.automaton():
            uniform = automaton.stationary[:, None] * uniform
        return Bins(jnp.zeros(()), uniform)

    def start(self, key: Array, model_state: Array, memory: Array | None = None) -> Bins:
        nothing = jnp.zeros_like(self.init(key).probabilities)
        place = 0 if nothing.ndim == 1 else (memory, 0)
        return Bins(model_state + self.offset, nothing.at[place].set(1))

    def posterior(self, state: Bins) -> Posterior:
        angles = wrap(state.origin + TURN / (self.size * self.fold) * jnp.arange(self.size))
        return Posterior(angles, state.probabilities.reshape(-1, self.size).sum(0))

    def look_back(self, state: Bins, later: Bins, observation: Observation) -> Bins:
        """A filtered law given all that the next step's law, `later`, was given.

        The step is linear but for its scale, so its transpose is the backward recursion.
        """

        def joint(probabilities: Array) -> Array:
            moved, increment = self.step(None, Bins(state.origin, probabilities), observation)
            return moved.probabilities * jnp.exp(tangent_only(increment))

        filtered, transpose = jax.vjp(joint, state.probabilities)
        ratios = later.probabilities / jnp.maximum(filtered, MIN_PROBABILITY)
        shares = jnp.maximum(state.probabilities * transpose(ratios)[0], 0)
        return Bins(state.origin, shares / shares.sum())

    def step(self, key: Any, state: Bins, observation: Observation) -> tuple[Bins, Array]:
        # The bins stay put, so a backward pass need not go through the likelihood.
        angles = jax.lax.stop_gradient(self.posterior(state).states)
        probabilities = state.probabilities
        predicted = self.convolve(probabilities)
        if predicted.ndim == 1:
            predicted = jnp.maximum(predicted, MIN_PROBABILITY * self.fold)
            likelihoods, peak = _scaled(self._scores(angles, observation), observation)
            joint = predicted * likelihoods
        else:
            predicted = jnp.maximum(
                predicted, MIN_PROBABILITY * probabilities.sum(1, keepdims=True)
            )
            joint, peak = self._along_edges(predicted, angles, observation)
        total = joint.sum()
        return Bins(state.origin, joint / total), peak + jnp.log(total)

    def _scores(self, angles: Array, observation: Observation) -> Array:
        def scores(source: Source | None, x: Any, angles: Array) -> Array:
            seen = Observation(x, observation.y)
            return jax.vmap(lambda angle: log_output(self.model, source, angle, seen))(angles)

        data = scores(self.source, observation.x, angles[: self.size // self.repeats])
        if self.source is None or observation.pilot is None:
            return data
        pilot = scores(None, self.source.pilot, angles)
        return jnp.where(observation.pilot, pilot, jnp.tile(data, self.repeats))

    def _along_edges(
        self, predicted: Array, angles: Array, observation: Observation
    ) -> tuple[Array, Array]:
        """Weigh each edge of the source's automaton, and add those that meet."""
        source: Any = self.source
        points, automaton = source.given(0, observation.pilot).alphabet()[0], source.automaton()
        score = jax.vmap(self.model.log_likelihood, (0, None, None))
        scores = jax.vmap(score, (None, 0, None))(angles, points, observation.y)
        likelihoods, peak = _scaled(scores, observation)
        edges = predicted[:, None] * jnp.exp(automaton.log_probabilities)[..., None] * likelihoods
        joint = jnp.zeros_like(predicted).at[automaton.successors].add(edges)
        if observation.pilot is not None:
            joint = jnp.where(observation.pilot, edges.sum(1), joint)
        return joint, peak


def _scaled(scores: Array, observation: Observation) -> tuple[Array, Array]:
    """The likelihoods over the largest, and its logarithm. If all are 0, they count as equal."""
    if observation.missing is not None:
        scores = jnp.where(observation.missing, 0, scores)
    if observation.tilt is not None:
        scores = (scores.T + observation.tilt).T
    peak = jax.lax.stop_gradient(scores.max())
    return jnp.exp(jnp.where(peak == -jnp.inf, 0, scores - peak)), peak
