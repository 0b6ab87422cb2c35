"""An unknown input, summed or integrated out of the likelihood of one step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters import branches
from jaxsmc.filters.kernel import Observation
from jaxsmc.model import Model, State, optional
from jaxsmc.source import Source


def can_sum_inputs(model: Model, source: Source) -> bool:
    if source.num_points is not None or optional(model, "equalize"):
        return True
    return source.marginal.is_gaussian and optional(model, "log_likelihood_gaussian") is not None


def log_likelihood_summed(
    model: Any, source: Source, state: State, y: Any, tilt: Array | None = None
) -> Array:
    """log p(y | state) for a data symbol. `tilt` adds to the log priors of the symbols."""
    if equalize := optional(model, "equalize"):
        real, imag, n0, log_scale = equalize(state, y)
        return source.log_density(real, imag, n0, tilt) + log_scale
    if source.num_points is None:
        return model.log_likelihood_gaussian(state, y)
    points, log_priors = source.alphabet()
    return branches.log_sum(
        branches.each(
            lambda x, log_prior: log_prior + model.log_likelihood(state, x, y),
            *map(branches.spread, (points, log_priors if tilt is None else log_priors + tilt)),
        )
    )


def log_output(
    model: Model, source: Source | None, state: State, observation: Observation, tilt: Any = None
) -> Array:
    """log p(y | state), for a known input, a pilot, or a symbol of a source with no memory."""
    y = observation.y
    if source is None:
        return model.log_likelihood(state, observation.x, y)
    summed = log_likelihood_summed(model, source.marginal, state, y, tilt)
    if observation.pilot is None:
        return summed
    return jnp.where(observation.pilot, model.log_likelihood(state, source.pilot, y), summed)


def symbol_law(model: Model, source: Source, states: State, weights: Array, y: Array) -> Array:
    """The weighted sum of P(x | state, y) over states, each with its own y if y has their axis.

    It is the gradient of the summed likelihood in the log priors, so it shares any shortcut.
    """

    def total(tilt: Array) -> Array:
        scores = jax.vmap(partial(log_likelihood_summed, model, source, tilt=tilt))(states, y)
        return jnp.where(jnp.isfinite(scores), weights * scores, 0).sum()

    return jax.grad(total)(jnp.zeros(source.num_points))


def distances(points: Array, x: Array) -> Array:
    """The squared distance from x to each point."""
    gaps = (points - x).reshape(len(points), -1)
    return (gaps.real**2 + gaps.imag**2).sum(1)
