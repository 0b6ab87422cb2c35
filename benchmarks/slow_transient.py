"""Rates of a channel whose gain settles slowly from `initial`. Fails if one is wrong.

Run from the repository's root: python -m benchmarks.slow_transient
"""

import sys
import time

import jax

import jaxsmc as smc
from tests import oracles
from tests.rates.test_information import QPSK, Settling

TOL = 0.01

if __name__ == "__main__":
    expected = oracles.awgn_rate(QPSK.points, [0.25] * 4, 0)
    for time_constant in 5000, 50_000:
        start_time = time.perf_counter()
        rate = smc.information_rate(jax.random.key(0), QPSK, Settling(time_constant), tol=TOL)
        seconds = time.perf_counter() - start_time
        print(f"time constant {time_constant:,}: {rate}, for {expected:.4f}, in {seconds:.0f} s")
        if not rate.converged or abs(rate.bits - expected) > 2 * TOL:
            sys.exit(1)
