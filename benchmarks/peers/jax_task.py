"""What the JAX workers share: the model callbacks, the resampler and the driver."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from task import WORKERS, Phase, Task, log_likelihood, qpsk, report

# Potentials receive no key, so a particle carries the bits of its symbol next to its phase.
Particle = tuple[Phase, Array]
Data = tuple[Array, Array]  # x and y at one time step.

jit = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})


def normal(bits: Array) -> Array:
    """Turn the 23 high bits of a random word into a standard normal draw."""
    centred = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
    return math.sqrt(2) * jax.lax.erf_inv(centred)


def start(task: Task, key: Array) -> Particle:
    """Draw a particle before the first symbol."""
    return task.start(jnp, jax.random.uniform(key)), jnp.uint32(0)


def move(task: Task, key: Array, particle: Particle, data: Data) -> Particle:
    """Advance a particle: 23 high bits give the normal draw, two low bits the symbol."""
    bits = jax.random.key_data(key)[0]  # A freshly split key is already random: no second hash.
    return task.step(jnp, particle[0], normal(bits)), bits


def log_potential(task: Task, n0: Array, parent: Particle, particle: Particle, data: Data) -> Array:
    """Return the log-likelihood of one observation under one particle."""
    (phase, bits), (x, y) = particle, data
    return log_likelihood(jnp, phase[0], x if task.known else qpsk(jnp, bits), y, n0)


def systematic(key: Array, weights: Array, n: int) -> Array:
    """Return systematic ancestors for normalised weights, by counting instead of searching."""
    ends = jnp.ceil(n * jnp.cumsum(weights) - jax.random.uniform(key)).astype(jnp.int32)
    passed = jnp.zeros(n, jnp.int32).at[ends].add(1, mode="drop")
    return jnp.minimum(jnp.cumsum(passed), weights.size - 1)


def main(library: str, run_filter: Callable[..., Array], prng: str) -> None:
    """Time `run_filter(task, key, x, y, n0)` on the task named on the command line."""
    task = Task.load(sys.argv[1])
    keys = jax.random.split(jax.random.key(0, impl=prng), len(task.n0))
    inputs = jax.device_put(list(zip(keys, task.x, task.y, task.n0, strict=True)))
    compiled, version = (
        jit(partial(run_filter, task)),
        f"{jax.__version__}, {jax.default_backend()}",
    )
    if jax.default_backend() != "cpu":
        batch, together = (
            jax.device_put((keys, task.x, task.y, task.n0)),
            jax.jit(jax.vmap(partial(run_filter, task))),
        )
        return report(library, version, lambda: together(*batch).tolist(), task.repeats)

    def run_one(arguments: tuple[Array, ...]) -> float:
        return float(compiled(*arguments))

    # Host threads beat vmap, which turns the ESS test into resampling at every step.
    with ThreadPoolExecutor(WORKERS) as pool:
        mapper = map if len(inputs) == 1 else pool.map
        report(library, version, lambda: list(mapper(run_one, inputs)), task.repeats)
