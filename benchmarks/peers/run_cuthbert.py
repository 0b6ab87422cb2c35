"""Run the benchmark task with `cuthbert`. Usage: python run_cuthbert.py TASK.npz"""

import importlib.util
import sys
from functools import partial
from types import SimpleNamespace

import jax

# cuthbertlib always imports numba, but calls it only on a CPU.
if jax.default_backend() != "cpu" and not importlib.util.find_spec("numba"):
    sys.modules["numba"] = SimpleNamespace(njit=lambda function: function)

import cuthbert
import jax.numpy as jnp
from cuthbert.smc.particle_filter import build_filter
from cuthbertlib.resampling import ess_decorator
from cuthbertlib.resampling import systematic as own
from jax import Array
from jax_task import Particle, log_potential, main, move, start, systematic
from task import ESS_THRESHOLD, Task


def resample(key: Array, logits: Array, cloud: Particle, n: int) -> tuple[Array, Array, Particle]:
    """Resample systematically, avoiding the slow host callback of the built-in resampler."""
    ancestors = systematic(key, jax.nn.softmax(logits), n)
    return ancestors, jnp.zeros(n), jax.tree.map(lambda leaf: leaf[ancestors], cloud)


def run_filter(task: Task, key: Array, x: Array, y: Array, n0: Array) -> Array:
    """Return the log-likelihood estimate of one filter."""
    bootstrap = build_filter(
        init_sample=partial(start, task),
        propagate_sample=partial(move, task),
        log_potential=partial(log_potential, task, n0),
        n_filter_particles=task.num_particles,
        resampling_fn=ess_decorator(resample if task.patched else own.resampling, ESS_THRESHOLD),
    )
    start_key, filter_key = jax.random.split(key)
    # Under jit the unused history is never stored, so the driver is as fast as a bare scan.
    states = cuthbert.filter(
        bootstrap, (x, y), bootstrap.init_prepare(key=start_key), key=filter_key
    )
    return states.log_normalizing_constant[-1]


if __name__ == "__main__":
    main("cuthbert", run_filter, prng="threefry2x32")  # The fastest key type with this library.
