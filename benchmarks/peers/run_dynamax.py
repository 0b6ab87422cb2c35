"""dynamax's forward filter, vmapped over the sequences, on one host thread or on two."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from dynamax.hidden_markov_model import hmm_filter
from hmm_task import load, report

y, transitions, means, variance = load()
transitions, means = jax.device_put((transitions, means))


def log_likelihood(transitions, means, y):
    scores = -0.5 * (y[:, None] - means) ** 2 / variance - 0.5 * np.log(2 * np.pi * variance)
    return hmm_filter(np.full(len(means), 1 / len(means)), transitions, scores).marginal_loglik


def run(compiled, parts):
    values = pool.map(lambda part: np.asarray(compiled(transitions, means, part)), parts)
    return sum(value.sum() for value in values) / y.size


batched = jax.vmap(log_likelihood, (None, None, 0))
with ThreadPoolExecutor(2) as pool:
    report(
        [
            partial(run, jax.jit(batched, compiler_options=options), jax.device_put(np.split(y, n)))
            for options in ({}, {"xla_cpu_prefer_vector_width": 512})
            for n in (1, 2)
        ]
    )
