"""The paper's algorithm for p(y), here and in each peer: nanoseconds per particle-step.

QPSK on the random walk with sigma_w = 0.5: one filter at 10 dB, and 32 from -10 to 21 dB.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from harness import PATCHED, QPSK, SHIPPED, run_peer, simulate, timed

import jaxsmc as smc
from jaxsmc.compilation import COMPILER_OPTIONS


def log_likelihood(method: smc.Bootstrap, snr_db: jax.Array, y: jax.Array) -> jax.Array:
    channel = smc.WienerPhaseNoise(0.5, snr_db)
    return smc.run_filter(jax.random.key(0), channel, y, source=QPSK, method=method).log_likelihood


def compare(num_particles: int, snr_db: np.ndarray) -> None:
    length = (20_000_000 if len(snr_db) == 1 else 2_000_000) // num_particles
    x, y = simulate("wiener", 0.5, snr_db, length)
    run = partial(log_likelihood, smc.Bootstrap(num_particles))
    if len(snr_db) == 1:
        plain, parts = (snr_db[0], y[0]), [(snr_db[0], y[0])]
    else:
        run, plain, parts = jax.vmap(run), (snr_db, y), [(snr_db[i::2], y[i::2]) for i in (0, 1)]
    # As `sweep` runs a batch, and as the JAX peers are run: two threads and the widest vectors.
    tuned = jax.jit(run, compiler_options=COMPILER_OPTIONS)
    with ThreadPoolExecutor(2) as pool:
        value, compile_seconds, ours = timed(
            lambda: list(pool.map(lambda part: np.asarray(tuned(*part)), parts)), repeats=5
        )

    def show(name: str, value: float, compile_seconds: float, seconds: float) -> None:
        print(
            f"  {name:22}{seconds * 1e9 / (num_particles * y.size):7.1f} ns"
            f"{seconds / ours:7.1f} x   compile {compile_seconds:4.1f} s"
            f"   log p(y) / n = {np.mean(value) / length:.3f}",
            flush=True,
        )

    print(f"N = {num_particles}, {len(snr_db)} SNR points, {length} steps")
    show("jaxsmc", value, compile_seconds, ours)
    show("jaxsmc (plain jit)", *timed(partial(jax.jit(run), *plain), repeats=5))
    task = {"channel": "wiener", "sigma_w": 0.5, "snr_db": snr_db, "x": x, "y": y, "repeats": 5}
    for peer in SHIPPED + PATCHED:
        result = run_peer(peer, num_particles=num_particles, known=False, **task)
        show(str(peer), result["log_likelihood"], result["compile_seconds"], result["seconds"])


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for points in (np.array([10.0]), np.arange(-10.0, 22)):
        for size in (1000, 10_000):
            compare(size, points)
