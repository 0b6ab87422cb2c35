"""Inputs shaped from a uniform start with default settings. Fails if one misses its target.

Run from the repository's root: python -m benchmarks.shaping [NAME ...]
Times include compiling, and the optimiser's own two measurements, but not the score.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxsmc as smc
from jaxsmc.paper import figure_4_channel
from tests.models import binary_symmetric, erased_dicode
from tests.oracles import awgn_rate
from tests.shaping.exact import emissions_of, markov_rate
from tests.shaping.slow_channels import (
    Outage,
    compute_outage_rate,
    make_outage_channel,
)

Score = Callable[[Any, Any], tuple[float, float]]  # the least and the most that a rate can be


def by_quadrature(source: Any, channel: Any) -> tuple[float, float]:
    return (awgn_rate(source.points, np.asarray(source.probabilities), float(channel.snr_db)),) * 2


def by_recursion(source: Any, channel: Any) -> tuple[float, float]:
    return (markov_rate(source.transitions, emissions_of(channel)),) * 2


def by_simulation(source: Any, channel: Any) -> tuple[float, float]:
    rate = smc.information_rate(jax.random.key(1), source, channel, tol=0.004, progress=False)
    return rate.lower, rate.upper


class Case(NamedTuple):
    source: Any
    channel: Any
    over: Any
    score: Score
    target: float | None  # if None, the rate of the start
    margin: float = 0.0


def pam(decibels: float, target: float) -> Case:
    """Eight levels in [-1, 1], at 1 / sigma^2 = `decibels`."""
    levels = smc.Constellation(np.linspace(-1, 1, 8), normalize=False)
    channel = smc.AWGN(decibels - 10 * np.log10(2))
    return Case(levels, channel, "probabilities", by_quadrature, target, 0.003)


def make_slow_case(channel: Any, compute_rate: Callable[[Any], Any]) -> Case:
    """Independent bits, whose exact rate is `compute_rate(P(X = 1))`."""

    def score(source: Any, channel: Any) -> tuple[float, float]:
        return (compute_rate(float(source.probabilities[1])),) * 2

    optimum = compute_rate(np.linspace(0, 1, 10_001)).max()
    return Case(smc.symbols(2), channel, None, score, optimum, 0.002)


def make_outage_case(make_channel: Any, failure: float, recovery: float) -> Case:
    compute_rate = partial(compute_outage_rate, failure=failure, recovery=recovery)
    return make_slow_case(make_channel(failure, recovery), compute_rate)


COIN = np.full((2, 2), 0.5)
NO_TWO_ONES = smc.MarkovSource(np.tile([[0.5, 0.5], [1, 0]], (4, 1)))
CASES = {
    "qam-64": Case(smc.qam(64), smc.AWGN(15), "probabilities", by_quadrature, 4.879, 0.003),
    "points-64": Case(smc.qam(64), smc.AWGN(14.911), "points", by_quadrature, 4.815, 0.003),
    "pam-5": pam(5, 0.8623),
    "pam-10": pam(10, 1.3161),
    "pam-15": pam(15, 1.8749),
    "erasures": Case(
        smc.MarkovSource(COIN), erased_dicode(0.5), None, by_recursion, 0.673611, 5e-4
    ),
    "rll": Case(NO_TWO_ONES, binary_symmetric(0.05), None, by_recursion, 0.519684, 5e-4),
    "outage-100": make_outage_case(make_outage_channel, 0.1, 0.01),
    "outage-1000": make_outage_case(make_outage_channel, 0.01, 0.001),
    "own-outage": make_outage_case(Outage, 0.1, 0.001),
    "dicode": Case(
        smc.MarkovSource(COIN, smc.pam(2)),
        smc.ISI(np.array([1, -1]) / np.sqrt(2), snr_db=-5),
        None,
        by_simulation,
        None,
    ),
    "arma": Case(smc.qam(16), figure_4_channel(0.5, 15), None, by_simulation, None),
    "wiener-16": Case(smc.qam(16), smc.WienerPhaseNoise(0.1, 12), None, by_simulation, None),
    "wiener-64": Case(smc.qam(64), smc.WienerPhaseNoise(0.1, 18), None, by_simulation, 5.22),
}


def meets(name: str, case: Case) -> bool:
    wall, cpu = time.perf_counter(), time.process_time()
    result = smc.optimize_input(
        jax.random.key(0), case.source, case.channel, over=case.over, progress=False
    )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    lower, upper = case.score(result.source, case.channel)
    target = case.target or result.start.upper
    is_met = result.converged and lower >= target - case.margin
    print(
        f"{name:10} target {target:.6f} - {case.margin:<6g} reached {(lower + upper) / 2:.6f} "
        f"+- {(upper - lower) / 2:.4f}  {result.steps[-1]:5} steps {wall:5.0f} s ({cpu:.0f} s of "
        f"CPU)  {'met' if is_met else 'MISSED'}",
        flush=True,
    )
    return is_met


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"no case named {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    names = sys.argv[1:] or list(CASES)
    sys.exit(0 if all([meets(name, CASES[name]) for name in names]) else 1)
