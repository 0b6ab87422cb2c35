"""From the bits of consecutive symbols to a rate with its interval."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import t

from jaxsmc.rates.rate import Rate, describe_range_violation, projected

_BATCHES = 48
_SEGMENTS = 16
_UNSEEN_BITS = 12  # what rare errors that happen not to occur could have cost, in all


class Tally(NamedTuple):
    """Rows of a sum of bits and a count."""

    parts: np.ndarray  # in the order of time
    folds: np.ndarray  # by the place in the pattern, if x repeats one


def tally(bits: np.ndarray, places: np.ndarray, period: int) -> Tally:
    """Each row of `bits` is consecutive symbols."""
    ends = np.unique(np.linspace(0, bits.shape[-1], _SEGMENTS + 1).astype(int))
    sums = np.add.reduceat(bits, ends[:-1], -1, float)
    parts = np.stack(np.broadcast_arrays(sums, np.diff(ends)), -1).reshape(-1, 2)
    folds = np.zeros((_BATCHES, 2))
    if period:
        bins = places.ravel() % period * _BATCHES // period
        folds = np.stack([np.bincount(bins, w, _BATCHES) for w in (bits.ravel(), None)], -1)
    return Tally(parts, folds)


def merged(tallies: Sequence[Tally]) -> Tally:
    parts, folds = zip(*tallies, strict=True)
    return Tally(np.concatenate(parts), np.sum(folds, 0))


def batches(parts: np.ndarray) -> np.ndarray:
    """Few and long, so that they are independent, and so that a slow drift widens the interval."""
    starts = np.unique(np.linspace(0, len(parts), _BATCHES + 1).astype(int))[:-1]
    return np.add.reduceat(parts, starts).T


def _error(sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The half-width and the standard error of the mean of independent batches."""
    total, number = counts.sum(), np.count_nonzero(counts)
    if number < 2:
        return 0, 0
    squares = ((sums - sums.sum() / total * counts) ** 2).sum()
    stderr = math.sqrt(squares * number / (number - 1)) / total
    return t.ppf(0.975, number - 1) * stderr, stderr


def batch_rate(bits: Tally, excess: float, most: float, tol: float, method: str) -> Rate:
    """What a repeated pattern does to the channel is the same in each batch, so the folds count."""
    total, count = bits.parts.sum(0)
    half_width, stderr = max(_error(*batches(bits.parts)), _error(*bits.folds.T))
    half_width = math.hypot(half_width, _UNSEEN_BITS / count)
    rate = projected(mean := total / count - excess, half_width, stderr, (0, most), tol)
    # A mismatched model can give a negative bound, but none can give more than the input has.
    if violation := describe_range_violation(mean, half_width, (-math.inf, most)):
        message = f"{violation}; check that x follows the source"
        rate = dataclasses.replace(rate, lower=0.0, converged=False, message=message)
    return dataclasses.replace(rate, method=method, num_symbols=int(count))
