"""Time to +-0.002 bit: `information_rate` against the peers running the paper's algorithm.

The peers are told the fewest particles N and symbols n with |bias| + 1.96 stderr <= 0.002. These
come from the algorithm's bias c / N and its variance per symbol V + v / N, both measured here on
sequences that an accurate filter scores too. A peer's time is that of a short run of both filters
at that N on both cores, scaled up to n symbols. It is not charged for finding N and n.
"""

from functools import partial

import jax
import numpy as np
from harness import CHANNELS, QPSK, SHIPPED, Peer, run_peer, simulate, timed
from scipy.stats import gmean

import jaxsmc as smc
from jaxsmc.filters.methods import Method

TOL = 0.002
POINTS = {"wiener": (0.1, 0.5), "arma": (0.5, 1.0)}
PEERS = [*SHIPPED, Peer("cuthbert", patched=True)]  # the fastest of the patched ones
NUM_CHAINS, LENGTH = 64, 512


@jax.jit
def chain_rates(channel: smc.Model, method: smc.Bootstrap) -> jax.Array:
    def run(key: jax.Array) -> jax.Array:
        options = {"method": method, "num_symbols": LENGTH, "num_chains": 1, "warmup": 64}
        return smc.estimate_rate(key, QPSK, channel, **options).bits

    return jax.lax.map(run, jax.random.split(jax.random.key(3), NUM_CHAINS))


def least_work(channel: smc.Model, accurate: Method) -> tuple[int, int]:
    """The N and n of least product."""
    exact = np.asarray(chain_rates(channel, accurate), float)
    # The constants come from the largest N at which the bias still stands out of the noise.
    for size in (64, 256, 1024, 4096):
        errors = np.asarray(chain_rates(channel, smc.Bootstrap(size))) - exact
        if size > 64 and abs(errors.mean()) < 3 * errors.std() / np.sqrt(NUM_CHAINS):
            break
        bias, noise = size * abs(errors.mean()), size * LENGTH * errors.var()
    sizes = bias / (TOL * np.linspace(0.02, 0.98, 97))
    lengths = (LENGTH * exact.var() + noise / sizes) * (1.96 / (TOL - bias / sizes)) ** 2
    best = (sizes * lengths).argmin()
    return round(sizes[best]), round(lengths[best])


def peer_seconds(peer: Peer, channel: str, sigma_w: float, snr_db: float, size: int) -> float:
    """Per symbol, for both filters, with the sequence split between two cores."""
    snrs = np.array([snr_db] * 2)
    x, y = simulate(channel, sigma_w, snrs, int(np.clip(5_000_000 // size, 50, 1000)))
    task = {"channel": channel, "sigma_w": sigma_w, "snr_db": snrs, "x": x, "y": y, "repeats": 3}
    runs = (run_peer(peer, num_particles=size, known=known, **task) for known in (False, True))
    return sum(run["seconds"] for run in runs) / y.size


def compare(name: str, sigma_w: float, snr_db: float) -> list[float]:
    """How many times faster we are than the fastest peer as shipped, and than any peer."""
    channel = CHANNELS[name](sigma_w, snr_db)
    run = partial(smc.information_rate, source=QPSK, channel=channel, tol=TOL, progress=False)
    timings = [timed(partial(run, jax.random.key(seed)), repeats=1) for seed in range(3)]
    assert all(rate.converged for rate, _, _ in timings)
    ours = np.mean([seconds for _, _, seconds in timings])
    size, length = least_work(channel, smc.Grid(256) if name == "wiener" else smc.Guided(1024))
    peers = {p: length * peer_seconds(p, name, sigma_w, snr_db, size) for p in PEERS}
    fastest = [min(group, key=peers.get) for group in (SHIPPED, PEERS)]
    print(
        f"{name} sigma_w={sigma_w} {snr_db:2} dB: {timings[0][0].bits:.4f} bits in {ours:.2f} s "
        f"(compile {max(timings[0][1], 0):.1f} s); N={size}, n={length}: "
        + ", ".join(f"{peer} {peers[peer]:.3g} s" for peer in fastest),
        flush=True,
    )
    return [peers[peer] / ours for peer in fastest]


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name, sigmas in POINTS.items():
        shipped, patched = gmean([compare(name, s, snr) for s in sigmas for snr in (0, 10, 20)])
        print(f"{name}: {shipped:.0f} times faster; {patched:.0f} times against patched peers\n")
