"""Tests on pairs of draws, which hold for any base measure and any support."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jaxsmc.rates.consistency.features import FeatureScaler
from jaxsmc.rates.consistency.normalization import LOG_DENSITY_TOLERANCE
from jaxsmc.rates.consistency.sequential import ScoreSums, find_violation, has_excess_events

_LOG_RATIO_EDGES = np.array([0.25, 1, 3, 8])[:, None]
_MAX_EXCEPTION_FRACTION = 2e-4  # such as draws that rounding puts outside a bounded support
_OUTLIER_LOG_RATIO = 12  # exceeded with a probability below exp(-12), by Markov's inequality
MEAN_TOLERANCE = 1e-3
"""Of a score in [-1, 1]."""


class ScoredPair(NamedTuple):
    """In each lane, one draw of a first sampler and one of a second."""

    log_densities: np.ndarray
    """With axes [sampler that drew, density that scored, lane]."""
    features: np.ndarray
    """One function of the arguments and the draw, with axes [sampler, feature, lane]."""


def has_wrong_ratio(draw_pair: Callable[[], ScoredPair]) -> bool:
    """Test the ratio of two densities p and q, by E_p[w q / (p + q)] = E_q[w p / (p + q)]."""
    scaler = FeatureScaler(np.hstack(list(draw_pair().features)))
    slack = np.float32(np.exp(-LOG_DENSITY_TOLERANCE))

    def compute_weights(log_ratio: np.ndarray, features: np.ndarray) -> np.ndarray:
        scaled = scaler(features)
        regions = [log_ratio > _LOG_RATIO_EDGES, log_ratio < -_LOG_RATIO_EDGES]
        return np.vstack([np.ones(len(log_ratio), bool), *regions, scaled > 0, scaled <= 0])

    def generate_rounds() -> Iterator[dict[str, ScoreSums]]:
        for _ in itertools.count():
            log_densities, features = draw_pair()
            log_densities = np.where(np.isnan(log_densities), -np.inf, log_densities)
            log_ratios = np.nan_to_num(log_densities[:, 0] - log_densities[:, 1])
            shares = expit(log_ratios * [[-1], [1]]).astype(np.float32)
            first, second = np.stack(list(map(compute_weights, log_ratios, features)))
            first, second = first * shares[0], second * shares[1]
            scores = np.stack([slack * first - second, slack * second - first])
            yield {"ratio": ScoreSums.from_scores(scores, _MAX_EXCEPTION_FRACTION)}

    return find_violation(generate_rounds()) is not None


def has_outliers(draw_pair: Callable[[], ScoredPair]) -> bool:
    """Test P_p(q / p > t) <= 1 / t, which a tail that the density p leaves out breaks."""

    def draw_flags(_: int) -> np.ndarray:
        log_densities = draw_pair().log_densities
        own, other = log_densities[[0, 1], [0, 1]], log_densities[[0, 1], [1, 0]]
        return np.isfinite(own) & (other - own > _OUTLIER_LOG_RATIO)

    return has_excess_events(map(draw_flags, itertools.count()), min_rounds=4)


class FeaturePair(NamedTuple):
    """Features of two draws that should have one distribution. The last axis is the lane."""

    first: np.ndarray
    second: np.ndarray
    arguments: np.ndarray
    """Features of what both draws are conditioned on."""


def has_different_distributions(
    draw_pair: Callable[[int], FeaturePair], min_rounds: int = 2, max_rounds: int = 64
) -> bool:
    """Compare the means of bounded features. `draw_pair` takes the number of the round."""
    pilot = draw_pair(0)
    scaler = FeatureScaler(np.hstack([pilot.first[:, :512], pilot.second[:, :512]]))
    argument_scaler = FeatureScaler(pilot.arguments)

    def generate_rounds() -> Iterator[dict[str, ScoreSums]]:
        for index in itertools.count(1):
            first, second, arguments = draw_pair(index)
            changes, num_lanes = (scaler(first) - scaler(second)) / 2, first.shape[1]
            weights = np.vstack([np.ones(num_lanes, np.float32), argument_scaler(arguments)])
            total, squares = changes @ weights.T, changes**2 @ (weights**2).T
            excess = np.stack([total, -total]).astype(float) - MEAN_TOLERANCE * num_lanes
            yield {"mean": ScoreSums(excess, np.stack([squares, squares]).astype(float))}

    return find_violation(generate_rounds(), min_rounds, max_rounds) is not None


def is_frequent(draw_flags: Callable[[], np.ndarray]) -> bool:
    """Return whether an event that should be impossible has a positive probability."""
    rounds = (
        {"event": ScoreSums.from_scores(draw_flags(), _MAX_EXCEPTION_FRACTION)}
        for _ in itertools.count()
    )
    return find_violation(rounds, min_rounds=1) is not None


def differs(values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return where two log densities differ by more than rounding."""
    return ~np.isclose(values, expected, rtol=1e-3, atol=LOG_DENSITY_TOLERANCE, equal_nan=True)
