"""A sequential test that a mean is at most a tolerance, with a finite-sample error bound.

Let psi(b) = -b - log(1 - b). For a score d >= -1 and a stake 0 <= b < 1,
exp(b d - psi(b) d^2) <= 1 + b d. If E d <= t given the earlier scores, the product of
exp(b (d - t) - psi(b) d^2) is therefore a supermartingale. By Ville's inequality, the probability
that its logarithm ever reaches c is at most exp(-c).
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

_STAKES = 0.7 * 2.0 ** (-np.arange(20) / 2)
_PENALTIES = -_STAKES - np.log1p(-_STAKES)

LOG_THRESHOLD = 35.0
"""With 20 stakes and up to 5,000 scores, one check rejects a correct model with probability below
1e-10. That leaves 1e-6 for a sweep that makes 10,000 checks."""
MAX_ROUNDS = 64
_MAX_EVENT_PROBABILITY = 1e-5
_EVENT_STAKE = 30


class ScoreSums(NamedTuple):
    """Sums over independent samples. Each array has one element for each score."""

    excess: np.ndarray
    """Of the score minus its tolerance."""
    squares: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, tolerance: float = 0.0) -> Self:
        """The samples are along the last axis of `scores`."""
        scores = np.atleast_2d(scores).astype(float)
        return cls(scores.sum(-1) - tolerance * scores.shape[-1], (scores**2).sum(-1))

    def compute_log_evidence(self) -> np.ndarray:
        return (self.excess[..., None] * _STAKES - self.squares[..., None] * _PENALTIES).max(-1)

    def compute_z_scores(self) -> np.ndarray:
        return self.excess / np.sqrt(self.squares + 1e-30)


class Violation(NamedTuple):
    """The score with the most evidence of a mean above its tolerance."""

    name: str
    position: tuple[int, ...]
    sums: Mapping[str, ScoreSums]


def has_excess_events(rounds: Iterable[np.ndarray], min_rounds: int = 2) -> bool:
    """Return whether the flags in `rounds` are proved to have a probability above 1e-5.

    For a flag d of probability at most p, (1 + b)^d exp(-b p) has a mean of at most 1. A dozen
    events can then reach the threshold, where a bounded score needs hundreds.
    """
    evidence = 0.0
    for count, flags in enumerate(itertools.islice(rounds, MAX_ROUNDS), 1):
        evidence += flags.sum() * np.log1p(_EVENT_STAKE)
        evidence -= flags.size * _EVENT_STAKE * _MAX_EVENT_PROBABILITY
        if evidence > LOG_THRESHOLD or (count >= min_rounds and evidence < 0):
            break
    return evidence > LOG_THRESHOLD


def find_violation(
    rounds: Iterable[Mapping[str, ScoreSums]], min_rounds: int = 2, max_rounds: int = MAX_ROUNDS
) -> Violation | None:
    """Draw `rounds` while some score is suspicious, and return a violation if one is proved.

    Early acceptance costs only power, so a correct model usually takes `min_rounds`.
    """
    totals: dict[str, ScoreSums] = {}
    for count, latest in enumerate(rounds, 1):
        for name, sums in latest.items():
            totals[name] = ScoreSums(*np.add(totals[name], sums)) if name in totals else sums
        for name, sums in totals.items():
            if (evidence := sums.compute_log_evidence()).max(initial=0) > LOG_THRESHOLD:
                position = np.unravel_index(evidence.argmax(), evidence.shape)
                return Violation(name, tuple(map(int, position)), totals)
        z_score = max(sums.compute_z_scores().max(initial=0) for sums in totals.values())
        # A mean that `max_rounds` could prove has a z-score that grows at least this fast.
        is_suspicious = z_score**2 > 6 + 2 * (LOG_THRESHOLD - 6) * count / max_rounds
        if count >= max_rounds or (count >= min_rounds and not is_suspicious):
            break
    return None
