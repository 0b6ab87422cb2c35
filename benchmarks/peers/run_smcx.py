"""Run the benchmark task with `smcx`. Usage: python run_smcx.py TASK.npz"""

from functools import partial

import jax
import smcx
from jax import Array
from jax_task import Data, Particle, log_potential, main, move, start, systematic
from task import ESS_THRESHOLD, Task


def run_filter(task: Task, key: Array, x: Array, y: Array, n0: Array) -> Array:
    """Return the log-likelihood estimate of one filter."""

    def first_cloud(key: Array, n: int, data: Data) -> Particle:
        keys = jax.random.split(key, (n, 2))
        return jax.vmap(lambda pair: move(task, pair[0], start(task, pair[1]), data))(keys)

    model = smcx.FeynmanKac(
        m0=first_cloud,
        m=partial(move, task),
        log_g=partial(log_potential, task, n0),
        contexts=(x, y),
    )
    posterior = smcx.run_smc(
        key,
        model,
        task.num_particles,
        resampling_fn=systematic if task.patched else smcx.systematic,
        resampling_threshold=ESS_THRESHOLD,
        store_history=False,
    )
    return posterior.marginal_loglik


if __name__ == "__main__":
    main("smcx", run_filter, prng="philox4x32")  # The fastest key type with this library.
