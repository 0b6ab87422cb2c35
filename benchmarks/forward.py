"""The forward recursion for log p(y), here and in dynamax and hmmlearn: nanoseconds per symbol.

BPSK through random ISI taps at 5 dB, in 32 sequences. Then the CH6 curve, from a cold start.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from harness import Peer, run_peer, timed

import jaxsmc as smc
from jaxsmc.compilation import COMPILER_OPTIONS

SNR_DB, BPSK = 5.0, smc.pam(2)


def compare(num_states: int, length: int) -> None:
    taps = np.random.default_rng(0).standard_normal(num_states.bit_length())
    channel = smc.ISI(taps := taps / np.linalg.norm(taps), SNR_DB)
    keys = jax.random.split(jax.random.key(0), 32)
    y = jax.vmap(lambda key: smc.simulate(key, channel, inputs=BPSK.sample(key, length))[1])(keys)

    @jax.vmap
    def run(y: jax.Array) -> jax.Array:
        return smc.run_filter(keys[0], channel, y, source=BPSK, method=smc.Exact()).log_likelihood

    # As `sweep` runs a batch, and as dynamax is allowed to: two threads and the widest vectors.
    tuned, halves = jax.jit(run, compiler_options=COMPILER_OPTIONS), jax.numpy.split(y, 2)
    with ThreadPoolExecutor(2) as pool:
        value, _, ours = timed(lambda: list(pool.map(lambda y: np.asarray(tuned(y)), halves)))
    plain = jax.jit(run)
    rows = {"jaxsmc": (ours, np.sum(value) / y.size)}
    rows["jaxsmc (plain jit)"] = timed(lambda: plain(y))[2], rows["jaxsmc"][1]
    for name in ("dynamax", "hmmlearn"):
        result = run_peer(Peer(name), taps=taps, snr_db=SNR_DB, y=y)
        rows[name] = result["seconds"], result["log_likelihood"]
    print(f"{num_states} trellis states, {y.size:,} symbols")
    for name, (seconds, value) in rows.items():
        print(
            f"  {name:20}{seconds * 1e9 / y.size:12.1f} ns{seconds / ours:9.1f} x"
            f"   log p(y) / n = {value:.3f}",
            flush=True,
        )


def ch6_curve() -> None:
    axes = {"taps": ["ch6"], "snr_db": np.arange(-10, 21)}
    for name in ("first call", "warm"):
        start = time.perf_counter()
        table = smc.sweep(jax.random.key(0), BPSK, smc.ISI, axes, tol=0.002, progress=False)
        assert table.converged.all()
        print(f"CH6, 31 points to 0.002 bit, {name}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    ch6_curve()
    for num_states, length in ((4, 100_000), (64, 10_000), (1024, 300)):
        compare(num_states, length)
