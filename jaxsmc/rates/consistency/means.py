"""Checks the members that state an expectation: `controls`, and the exact rates.

No sample can bound the mean of an arbitrary variable. These tests assume that values beyond
`_TAIL_FACTOR` times the largest of about a million draws contribute nothing to it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.filters.gaussian_input import log_marginal
from jaxsmc.filters.inputs import can_sum_inputs, log_likelihood_summed
from jaxsmc.filters.kernel import Truth
from jaxsmc.filters.tracing import reads
from jaxsmc.model import State
from jaxsmc.rates.consistency.sampler import BatchSampler, Step
from jaxsmc.rates.consistency.sequential import LOG_THRESHOLD, ScoreSums
from jaxsmc.rates.link import step_shapes
from jaxsmc.source import Source

Quantities = Callable[[Step], np.ndarray]
"""Returns values whose means should be 0, with axes [lane, quantity]."""

_TAIL_FACTOR = 8
_SUSPICIOUS_Z_SCORE = 3.5
_BURN_INS_AND_WINDOWS = (32, 12), (96, 12), (256, 256)
_CONTROL_TOLERANCE = 1e-4
_RATE_TOLERANCE_BITS = 0.002
_COHERENCE_TOLERANCE_BITS = 0.01
_MAX_DENSITY_TERMS = 256


class _Design(NamedTuple):
    burn_in_steps: int
    window: int
    num_rounds: int


class _Sample(NamedTuple):
    means: np.ndarray
    """Over each chain's window, with axes [quantity, chain]. The chains are independent."""
    bound: np.ndarray
    """Of the absolute value of each quantity's `means`."""

    def get_mean(self) -> np.ndarray:
        return self.means.mean(1)

    def get_stderr(self) -> np.ndarray:
        return self.means.std(1) / math.sqrt(self.means.shape[1])

    def compute_log_evidence(self, tolerance: float) -> np.ndarray:
        scores = self.means * (np.sign(self.get_mean()) / self.bound)[:, None]
        excess = scores.sum(1) - scores.shape[1] * tolerance / self.bound
        return ScoreSums(excess, (scores**2).sum(1)).compute_log_evidence()


def _draw_sample(sampler: BatchSampler, quantities: Quantities, design: _Design) -> _Sample:
    means, largest = [], np.zeros(1)
    for _ in range(design.num_rounds):
        chains, total = sampler.advance(sampler.start(), design.burn_in_steps), np.zeros(1)
        for _ in range(design.window):
            chains, step = sampler.step(chains)
            values = np.ascontiguousarray(quantities(step).reshape(sampler.num_lanes, -1).T, float)
            total, largest = total + values, np.maximum(largest, np.abs(values).max(1))
        means.append(total / design.window)
    stacked = np.hstack(means)
    # A regime that no chain has visited may shift a whole window, by about 1.
    regime_bound = np.maximum(2 * np.abs(stacked).max(1), 1)
    return _Sample(stacked, np.maximum(_TAIL_FACTOR * largest / design.window, regime_bound))


def _find_nonzero_mean(
    sampler: BatchSampler, quantities: Quantities, tolerance: float, two_sided: bool = True
) -> tuple[int, float] | None:
    """Return the index and the stationary mean of a quantity that is not within `tolerance` of 0.

    Unless the test is `two_sided`, any negative mean is allowed.
    """
    lead_in = sampler.get_lead_in()
    is_stationary = sampler.model.stationary or not sampler.has_state
    if is_stationary and lead_in <= 8:
        designs = [_Design(lead_in, 4, 3), _Design(lead_in, 4, 64)]
    else:
        designs = [_Design(lead_in + steps, window, 1) for steps, window in _BURN_INS_AND_WINDOWS]
    is_suspicious, samples = np.array(True), []
    for design in designs:
        samples.append(sample := _draw_sample(sampler, quantities, design))
        mean, stderr = sample.get_mean(), sample.get_stderr()
        excess = (np.abs(mean) if two_sided else mean) - tolerance
        is_suspicious = is_suspicious & (excess > _SUSPICIOUS_Z_SCORE * stderr)
        if not is_stationary:  # a mean that still changes says nothing of the stationary one
            drift_error = _SUSPICIOUS_Z_SCORE * np.hypot(stderr, samples[0].get_stderr())
            is_suspicious &= np.abs(mean - samples[0].get_mean()) <= drift_error
        if not is_suspicious.any():
            return None
    is_wrong = is_suspicious & (sample.compute_log_evidence(tolerance) > LOG_THRESHOLD)
    return (index := int(is_wrong.argmax()), float(mean[index])) if is_wrong.any() else None


def check_controls(sampler: BatchSampler, step: Step) -> None:
    def compute_controls(step: Step) -> np.ndarray:
        return sampler.call("controls", step.previous, step.state, step.x, step.y)

    if fault := _find_nonzero_mean(sampler, compute_controls, _CONTROL_TOLERANCE):
        raise sampler.make_error(
            f"controls must return quantities of mean 0, but element {fault[0]} has the mean "
            f"{fault[1]:.3g}. Subtract its exact mean, or remove it"
        )


class _ModelAndSource(eqx.Module):
    model: Any
    source: Source

    def score_output(self, state: State, y: Any) -> Array:
        return jnp.asarray(log_likelihood_summed(self.model, self.source, state, y))


def _find_other_rate(sampler: BatchSampler, num_states: int, tolerance: float) -> float | None:
    """Return I(X; Y | S) in bits if it differs from `coherent_rate`.

    With `num_states` above 1, the receiver knows only that S is one of so many successors of the
    previous state.
    """
    if not (sampler.source and can_sum_inputs(sampler.model, sampler.source)):
        return None
    sampler = sampler.with_independent_symbols()
    source = sampler.source.tuned()
    rate = float(sampler.model.coherent_rate(source))
    if math.isnan(rate) or source.density_terms > _MAX_DENSITY_TERMS:
        return None
    pair = _ModelAndSource(sampler.model, source)

    def compute_deviation(step: Step) -> np.ndarray:
        states = [step.state, *(sampler.move(step.previous, step.x) for _ in range(num_states - 1))]
        given = [sampler.score("log_likelihood", state, step.x, step.y) for state in states]
        summed = [sampler.call_on(pair, "score_output", state, step.y) for state in states]
        return (np.logaddexp.reduce(given) - np.logaddexp.reduce(summed)) / math.log(2) - rate

    fault = _find_nonzero_mean(sampler, compute_deviation, tolerance)
    return fault and rate + fault[1]


def check_coherent_rate(sampler: BatchSampler, step: Step) -> None:
    if (measured := _find_other_rate(sampler, 1, _RATE_TOLERANCE_BITS)) is not None:
        raise sampler.make_error(
            f"coherent_rate returns {sampler.model.coherent_rate(sampler.source.marginal):.4f} "
            f"bits, but emit and log_likelihood give I(X; Y | S) = {measured:.3f} bits. Correct "
            "it, or remove it"
        )


def check_is_coherent(sampler: BatchSampler, step: Step) -> None:
    if not (sampler.has_state and sampler.model.is_coherent()):
        return
    if (measured := _find_other_rate(sampler, 2, _COHERENCE_TOLERANCE_BITS)) is not None:
        raise sampler.make_error(
            "is_coherent() returns True, but a receiver that does not know the state gets at most "
            f"about {measured:.3f} bits, which is less than coherent_rate. Remove is_coherent"
        )


def _bracket_gaussian_information(model: Any, key: Array, state: State, x: Any, y: Any) -> Array:
    """Return two estimates in nats, whose means lie below and above I(X; Y | S)."""

    def estimate(is_conditional: Array) -> Array:
        truth = Truth(state, x, is_conditional)
        log_output = log_marginal(key, lambda x: model.log_likelihood(state, x, y), truth)
        return model.log_likelihood(state, x, y) - log_output

    return jax.vmap(estimate)(jnp.array([True, False]))


def check_gaussian_rate(sampler: BatchSampler, step: Step) -> None:
    """I(X; Y | S) is the rate of a model with no state, and bounds it if the state ignores x."""
    if not (sampler.source and sampler.source.is_gaussian):
        return
    if (
        sampler.has("observe")
        or reads(sampler.model, *step_shapes(sampler.source, sampler.model)).x
    ):
        return
    rate = float(sampler.model.gaussian_rate())

    def compute_excesses(step: Step) -> np.ndarray:
        nats = sampler.draw(_bracket_gaussian_information, step.state, step.x, step.y)
        return (nats / math.log(2) - rate) * [not sampler.has_state, -1]

    if fault := _find_nonzero_mean(sampler, compute_excesses, _RATE_TOLERANCE_BITS, False):
        bound = f"at most {rate - fault[1]:.3f}" if fault[0] else f"at least {rate + fault[1]:.3f}"
        raise sampler.make_error(
            f"gaussian_rate returns {rate:.4f} bits, but emit and log_likelihood give {bound} "
            "bits. Correct it, or remove it"
        )
