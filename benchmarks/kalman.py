"""Time to +-0.002 bit on fading at rho = 0.99 and 20 dB: `MixtureKalman` against `Bootstrap`.

`MixtureKalman` runs through `information_rate`. Our own `Bootstrap` is told the fewest particles
and symbols that reach that accuracy, as the peers are in time_to_accuracy.py, and its time is
scaled up from a short run on both cores.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from harness import QPSK, timed
from time_to_accuracy import TOL, least_work

import jaxsmc as smc
from jaxsmc.compilation import COMPILER_OPTIONS

CHANNEL = smc.GaussMarkovFading(rho=0.99, snr_db=20)
SHORT_RUN = 500


def bootstrap_seconds(size: int) -> float:
    """Per symbol."""
    options = {
        "method": smc.Bootstrap(size),
        "num_symbols": SHORT_RUN,
        "num_chains": 1,
        "warmup": 0,
    }
    run = jax.jit(
        lambda key: smc.estimate_rate(key, QPSK, CHANNEL, **options).bits,
        compiler_options=COMPILER_OPTIONS,
    )
    keys = list(jax.random.split(jax.random.key(0)))
    with ThreadPoolExecutor(2) as pool:
        return timed(lambda: list(pool.map(lambda key: float(run(key)), keys)))[2] / SHORT_RUN / 2


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    run = partial(smc.information_rate, source=QPSK, channel=CHANNEL, tol=TOL, progress=False)
    timings = [timed(partial(run, jax.random.key(seed)), repeats=1) for seed in range(3)]
    assert all(rate.converged for rate, _, _ in timings)
    ours = np.mean([seconds for _, _, seconds in timings])
    print(f"{timings[0][0].method}: {timings[0][0]} in {ours:.2f} s")
    size, length = least_work(CHANNEL, smc.MixtureKalman(64))
    theirs = length * bootstrap_seconds(size)
    print(f"Bootstrap({size}), {length} symbols: {theirs:.0f} s, {theirs / ours:.0f} times longer")
