"""Checks `stationary`, `memory` and `homogeneous`, through the effect of the state on the outputs.

The state itself is not compared: an angle that is never wrapped is as stationary as one that is.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxsmc.rates.consistency.contrasts import (
    MEAN_TOLERANCE,
    FeaturePair,
    has_different_distributions,
)
from jaxsmc.rates.consistency.features import FeatureScaler, flatten, select_features
from jaxsmc.rates.consistency.sampler import BatchSampler, Chains, Step, take_lanes
from jaxsmc.rates.consistency.sequential import ScoreSums, find_violation

_MAX_LEAD_IN_STEPS = 256
_STATIONARITY_LAGS = 3, 31, 127, 509, 509, 509, 509  # primes, since a state may be periodic
_TIME_CONSTANTS_PER_LAG = 8
_MAX_MEMORY_LAG = 2048
_MAX_MEMORY_STEPS = 4096  # in all rounds
_MAX_CORRELATION = 0.3
_DISTANCE_SCALES = np.array([0.03, 0.3])[:, None, None]
_REGIME_WINDOW = 4
_REGIME_GAP = 16
_REGIME_TOLERANCE = 0.004


def _compute_output_features(sampler: BatchSampler, chains: Chains, seed: np.ndarray) -> np.ndarray:
    """Return features of the next two outputs. Equal seeds give equal noise and symbols."""
    sampler = sampler.with_rng(np.random.default_rng(seed))
    chains, first = sampler.step(sampler.advance(chains, sampler.get_lead_in()))
    second = sampler.step(chains)[1]

    def correlate(step: Step) -> np.ndarray:
        """Return y conj(x), for their first elements."""
        y, x = (np.ravel(_get_first_element(each)) for each in (step.y, step.x))
        return y * np.conj(x) + 0j

    products = correlate(first), correlate(second) * np.conj(correlate(first))
    energy = (flatten(first.y, sampler.num_lanes) ** 2).sum(0)
    return np.vstack(
        [select_features(first.y, sampler.num_lanes), flatten(products, sampler.num_lanes), energy]
    )


def _get_first_element(tree: object) -> np.ndarray:
    leaves = jax.tree.leaves(tree)
    return 1.0 * leaves[0].reshape(len(leaves[0]), -1)[:, 0] if leaves else np.ones(1)


def check_stationary(sampler: BatchSampler, step: Step) -> None:
    if sampler.get_lead_in() > _MAX_LEAD_IN_STEPS:
        return

    def draw_pair(index: int) -> FeaturePair:
        start, seed = sampler.start(), sampler.draw_seed()
        later = sampler.advance(start, _STATIONARITY_LAGS[index])
        first, second = (_compute_output_features(sampler, each, seed) for each in (start, later))
        return FeaturePair(first, second, first[:0])

    if has_different_distributions(draw_pair, 1, len(_STATIONARITY_LAGS) - 1):
        raise sampler.make_error(
            "stationary is set, but the outputs just after `initial` have another distribution "
            "than later ones. Draw `initial` from the stationary distribution, or remove "
            "stationary; for a state that holds past inputs, define lead_in()"
        )


def check_memory(sampler: BatchSampler, step: Step) -> None:
    """Compare a state with its own future, and with the future of an independent chain."""
    if not (memory := float(sampler.model.memory())) >= 0:
        raise sampler.make_error(f"memory() must return a number of steps >= 0; got {memory}")
    max_lag = _TIME_CONSTANTS_PER_LAG * (memory + 1)
    if max_lag > _MAX_MEMORY_LAG or sampler.get_lead_in() > _MAX_LEAD_IN_STEPS:
        return
    sampler, max_lag = sampler.with_independent_symbols(), math.ceil(max_lag)
    num_pairs, burn_in_steps = sampler.num_lanes // 2, 0 if sampler.model.stationary else 32
    scaler = FeatureScaler(_compute_output_features(sampler, sampler.start(), sampler.draw_seed()))

    def measure_distances(start: Chains, later: Chains) -> np.ndarray:
        """The axes are [own future or independent one, scale, feature, pair of lanes]."""
        independent = take_lanes(later, np.roll(np.arange(sampler.num_lanes), num_pairs))
        seed = sampler.draw_seed()
        first, *others = (
            scaler(_compute_output_features(sampler, each, seed))[:, :num_pairs]
            for each in (start, later, independent)
        )
        squares = (np.stack(others)[:, None] - first) ** 2
        return squares / (squares + _DISTANCE_SCALES**2)

    def generate_rounds() -> Iterator[dict[str, ScoreSums]]:
        for _ in itertools.count():
            start = later = sampler.advance(sampler.start(), burn_in_steps)
            lag = 0
            while lag < max_lag:
                num_steps = min(max(3 * lag, 16), max_lag - lag)
                later, lag = sampler.advance(later, num_steps), lag + num_steps
                own, independent = measure_distances(start, later)
                scores = (1 - _MAX_CORRELATION) * lag / max_lag * independent - own
                if scores.mean(-1).max() < MEAN_TOLERANCE:  # it forgets at the declared pace
                    return
            yield {"dependence": ScoreSums.from_scores(scores, MEAN_TOLERANCE)}

    max_rounds = min(_MAX_MEMORY_STEPS // (max_lag + burn_in_steps), 32)
    if find_violation(generate_rounds(), 1, max_rounds):
        raise sampler.make_error(
            f"memory() returns {memory:.4g} steps, but after {max_lag} steps the outputs still "
            f"have a correlation above {_MAX_CORRELATION} with the earlier state. Return a longer "
            "time constant, or remove memory"
        )


def check_homogeneous(sampler: BatchSampler, step: Step) -> None:
    """Test whether a chain whose outputs are more informative than another's remains so."""
    sampler = sampler.with_independent_symbols()
    center = np.median(sampler.score("log_likelihood", step.state, step.x, step.y))

    def measure_information(chains: Chains) -> tuple[Chains, np.ndarray]:
        """Return the difference between two lanes in the mean of a bounded log-likelihood ratio."""
        total, count = np.zeros((2, sampler.num_lanes))
        for _ in range(_REGIME_WINDOW):
            cursor, (chains, latest) = chains.cursor, sampler.step(chains)
            log_ratio = sampler.score("log_likelihood", latest.state, latest.x, latest.y) - center
            is_counted: np.ndarray | bool = True
            if sampler.source:
                x = sampler.draw_input(cursor)[1]
                rival = sampler.move(latest.previous, x)
                log_ratio += center - sampler.score("log_likelihood", rival, x, latest.y)
                inputs = [flatten(each, sampler.num_lanes) for each in (x, latest.x)]
                is_counted = (inputs[0] != inputs[1]).any(0)
            total += np.nan_to_num(np.tanh(log_ratio / 2)) * is_counted
            count += is_counted
        means = (total / count).reshape(2, -1)
        return chains, np.nan_to_num(means[0] - means[1]).clip(-1, 1)

    def generate_rounds() -> Iterator[dict[str, ScoreSums]]:
        gap = _REGIME_GAP + min(sampler.get_lead_in(), _MAX_LEAD_IN_STEPS)
        for _ in itertools.count():
            chains, early = measure_information(sampler.advance(sampler.start(), gap))
            late = measure_information(sampler.advance(chains, gap))[1]
            yield {"regime": ScoreSums.from_scores(early * late, _REGIME_TOLERANCE)}

    if find_violation(generate_rounds(), 1, 32):
        raise sampler.make_error(
            "homogeneous is set, but some states make the outputs more informative than others, "
            f"for over {_REGIME_GAP} steps. Remove homogeneous"
        )
