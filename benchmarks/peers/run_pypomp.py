"""Run the benchmark task with `pypomp`. Usage: python run_pypomp.py TASK.npz

pypomp finds the arguments of a model's functions by their names, and stores states as floats.
"""

import math
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pypomp
from jax import Array
from jax_task import main, normal, systematic
from pypomp.core.algorithms import helpers
from pypomp.functional.structs import PompStruct
from task import ESS_THRESHOLD, Task, log_likelihood, qpsk

DATA_COLUMNS = ["x_real", "x_imag", "y_real", "y_imag"]


def build_model(task: Task) -> PompStruct:
    """Return the model of the task, with zeros for its data."""
    phase_names = [f"phase_{index}" for index in range(len(task.start(np, np.float32(0))))]

    def rinit(theta_: dict, key: Array, covars: dict, t0: Array) -> dict:
        phase = task.start(jnp, jax.random.uniform(key))
        return dict(zip(phase_names, phase, strict=True), symbol=0.0)

    @pypomp.vectorized  # its documented fast path: one key for all particles
    def rproc(X_: dict, theta_: dict, key: Array, covars: dict, t: Array, dt: Array) -> dict:
        bits = jax.random.bits(key, X_["symbol"].shape)
        phase = task.step(jnp, tuple(X_[name] for name in phase_names), normal(bits))
        return dict(zip(phase_names, phase, strict=True), symbol=(bits & 3).astype(float))

    def dmeas(Y_: dict, X_: dict, theta_: dict, covars: dict, t: Array) -> Array:
        data = [Y_[name] for name in DATA_COLUMNS]
        x = data[:2] if task.known else qpsk(jnp, jnp.asarray(X_["symbol"], jnp.int32))
        return log_likelihood(jnp, X_[phase_names[0]], x, data[2:], theta_["n0"])

    times = np.arange(1.0, task.y.shape[1] + 1)
    return pypomp.Pomp(
        ys=pd.DataFrame(0.0, times, DATA_COLUMNS),
        theta=pypomp.PompParameters({"n0": 1.0}),
        statenames=[*phase_names, "symbol"],
        t0=0.0,
        rinit=rinit,
        rproc=rproc,
        dmeas=dmeas,
        nstep=1,
    ).to_struct()


def compute_weight_ratio(num_particles: int) -> float:
    """Return the ratio of the largest to the smallest weight at which pypomp is to resample.

    It has no test of the ESS. Log-normal weights have about this ratio at `ESS_THRESHOLD`.
    """
    return math.exp(2 * math.sqrt(-2 * math.log(num_particles) * math.log(ESS_THRESHOLD)))


def run_filter(model: PompStruct, task: Task, key: Array, x: Array, y: Array, n0: Array) -> Array:
    """Return the log-likelihood estimate of one filter."""
    result = pypomp.functional.pfilter(
        model._replace(ys=jnp.concatenate([x, y], -1)),
        n0[None, None],
        task.num_particles,
        key[None, None],
        thresh=compute_weight_ratio(task.num_particles),
    )
    return result["logLik"][0, 0]


def draw_ancestors(log_weights: Array, subkey: Array) -> Array:
    """Resample systematically, without the two running maxima of the built-in resampler."""
    return systematic(subkey, jnp.exp(log_weights), log_weights.size)


if __name__ == "__main__":
    task = Task.load(sys.argv[1])
    if task.patched:
        helpers._resample = draw_ancestors
    # On a CPU, rbg is the fastest key type with this library.
    prng = "rbg" if jax.default_backend() == "cpu" else "threefry2x32"
    main("pypomp", partial(run_filter, build_model(task)), prng=prng)
