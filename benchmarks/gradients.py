"""What a gradient costs: against the value, in memory, and against `cuthbert`'s.

Usage: python gradients.py [cost] [memory] [peer] [--small]. It fails if a target is missed.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from harness import Peer, run_peer, timed

import jaxsmc as smc
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.paper import figure_4_channel

sys.path.append(str(Path(__file__).parent / "peers"))
import toolbox_task as task

KEY = jax.random.key(0)
VOLATILITY = task.PERSISTENCE, task.SIGMA, task.VARIANCE
MOST_RATIO, MOST_GIGABYTES, LEAST_SPEEDUP = 4, 2, 2
REPEATS = 3
jit = partial(jax.jit, compiler_options=COMPILER_OPTIONS)

Case = tuple[Callable[[Any], jax.Array], Any]  # a function, and where to take its gradient


def volatility(num_particles: int, num_steps: int) -> tuple[Case, jax.Array]:
    y = smc.simulate(KEY, smc.models.StochasticVolatility(*VOLATILITY), num_steps)[1]
    method = smc.Bootstrap(num_particles, resampling=smc.Resampling(threshold=task.ESS_THRESHOLD))

    def value(values: jax.Array) -> jax.Array:
        model = smc.models.StochasticVolatility(*values)
        return smc.run_filter(KEY, model, y, method=method).log_likelihood

    return (value, jnp.array(VOLATILITY)), y


def phase(method: Any, num_steps: int) -> Case:
    """log p(y) in sigma_w."""
    source = smc.psk(4)
    y = smc.simulate(KEY, smc.WienerPhaseNoise(0.3, 10), inputs=source.sample(KEY, num_steps))[1]

    def value(sigma_w: jax.Array) -> jax.Array:
        channel = smc.WienerPhaseNoise(sigma_w, 10)
        return smc.run_filter(KEY, channel, y, source=source, method=method).log_likelihood

    return value, jnp.array(0.3)


def rate(size: int, channel: Any, method: Any, num_symbols: int) -> Case:
    """In the points and the probabilities."""

    def value(source: Any) -> jax.Array:
        return smc.estimate_rate(KEY, source, channel, method=method, num_symbols=num_symbols).bits

    return value, smc.qam(size)


def seconds(function: Callable[[Any], Any], place: Any) -> float:
    return timed(partial(jit(function), place), REPEATS)[2]


def cost(scale: int) -> Iterator[bool]:
    steps, wiener = 10_000 // scale, smc.WienerPhaseNoise(0.1, 12)
    cases = {
        "volatility, Bootstrap(1000)": volatility(1000, steps)[0],
        "phase, Bootstrap(1000)": phase(smc.Bootstrap(1000), steps),
        "phase, Guided(256)": phase(smc.Guided(256), steps),
        "rate, 16 points, Grid(64)": rate(16, wiener, smc.Grid(64), 4 * steps),
        "rate, 64 points, Grid(128)": rate(64, wiener, smc.Grid(128), steps),
        "rate, ARMA, Guided(32)": rate(16, figure_4_channel(0.5, 15), smc.Guided(32), steps),
    }
    for name, (value, place) in cases.items():
        plain, slope = seconds(value, place), seconds(jax.value_and_grad(value), place)
        times = f"value {plain:.3f} s, gradient {slope:.3f} s"
        print(f"{name:30} {times}: {slope / plain:.1f} x (at most {MOST_RATIO})", flush=True)
        yield slope <= MOST_RATIO * plain


def peak_gigabytes(num_steps: int) -> float:
    value, place = phase(smc.Bootstrap(1000), num_steps)
    if not jnp.isfinite(jit(jax.grad(value))(place)):
        raise ArithmeticError("the gradient is not finite")
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def memory(scale: int) -> Iterator[bool]:
    """The peak of a whole fresh process, JAX and its compiler included."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peak = pool.apply(peak_gigabytes, [steps := 100_000 // scale])
    print(f"{steps:,} steps, 1000 particles: {peak:.2f} GB (under {MOST_GIGABYTES})", flush=True)
    yield peak < MOST_GIGABYTES


def peer(scale: int) -> Iterator[bool]:
    for size, steps in (100, 10_000 // scale), (1000, 4000 // scale), (10_000, 400 // scale):
        (value, place), y = volatility(size, steps)
        request = {"num_particles": size, "y": y, "repeats": REPEATS}
        theirs = run_peer(Peer("cuthbert"), "gradient", **request)["seconds"]
        ours = seconds(jax.grad(value), place)
        times = f"jaxsmc {ours:.3f} s, cuthbert {theirs:.3f} s: {theirs / ours:.1f} x"
        print(f"N = {size:<6} {steps:6} steps  {times} (at least {LEAST_SPEEDUP})", flush=True)
        yield theirs >= LEAST_SPEEDUP * ours


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, cost, peer)}
    names = [name for name in sys.argv[1:] if name != "--small"]
    if unknown := set(names) - set(parts):
        sys.exit(f"no part named {', '.join(sorted(unknown))}; choose from {', '.join(parts)}")
    scale = 10 if "--small" in sys.argv else 1
    sys.exit(0 if all([met for name in names or parts for met in parts[name](scale)]) else 1)
