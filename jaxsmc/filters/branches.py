"""Finite choices inside one particle: sum over them, or draw one.

A few branches are kept as separate scalars, so that the compiled loop runs along the particles.
Many are kept as one array, so that the program stays small.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.devices import on_cpu
from jaxsmc.filters.kernel import select
from jaxsmc.filters.primitives import once, rows_of

_FEW = 8
_MOST_IN_TURN = 256
_RARE_RATIO = 2.0**-12  # to the largest probability

Branches = Any
"""One value for each branch: a Python list, or a pytree stacked along its first axis."""


def spread(values: Array) -> Branches:
    return list(values) if len(values) <= _FEW else values


def each(function: Callable[..., Any], *branches: Branches) -> Branches:
    if isinstance(branches[0], list):
        return [function(*arguments) for arguments in zip(*branches, strict=True)]
    return jax.vmap(function)(*branches)


def _rows(values: Array, neutral: float) -> Array:
    """Many values as a few rows. Arithmetic on whole rows beats XLA's short reductions."""
    return jnp.pad(values, (0, -len(values) % _FEW), constant_values=neutral).reshape(_FEW, -1)


def total(values: Branches) -> Array:
    return functools.reduce(jnp.add, values) if isinstance(values, list) else values.sum(0)


def _largest(values: Branches) -> Array:
    values = jax.lax.stop_gradient(values)
    if not isinstance(values, list):
        if len(values) > _FEW**2 or values.ndim > 1:
            return values.max()
        values = list(once(functools.reduce(jnp.maximum, list(_rows(values, -jnp.inf)))))
    return functools.reduce(jnp.maximum, values)


def _relative(log_weights: Branches) -> tuple[Branches, Array]:
    """The weights over the largest one, and its logarithm."""
    peak = _largest(log_weights)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    return each(lambda log_weight: jnp.exp(log_weight - peak), log_weights), peak


@functools.partial(jax.jit, inline=True)  # the choice of a method calls it outside any trace
def safe_log(value: Array) -> Array:
    """A logarithm whose gradient is finite at 0."""
    return jnp.where(value == 0, -jnp.inf, jnp.log(jnp.where(value == 0, 1, value)))


def log_sum(log_weights: Branches) -> Array:
    if isinstance(log_weights, list) and len(log_weights) == 1:
        return log_weights[0]
    weights, peak = _relative(log_weights)
    return peak + safe_log(total(weights))


def log_sum_of(function: Callable[..., Array], log_priors: Array, *columns: Array) -> Array:
    """`log_sum` of `function` of each row, which adds the log prior. It is slow to differentiate.

    On a CPU it takes a few rows at a time, so that the compiled loop runs along the particles.
    """
    if not on_cpu() or len(log_priors) > _MOST_IN_TURN:
        return log_sum(each(function, log_priors, *columns))

    def add(so_far: tuple[Array, Array], group: list[Array]) -> tuple[Any, None]:
        terms = each(function, *map(list, group))
        peak = once(_largest([so_far[0], *terms]))
        earlier = so_far[1] * jnp.exp(so_far[0] - peak)
        return (peak, total([earlier, *(jnp.exp(term - peak) for term in terms)])), None

    groups = [_rows(log_priors, -jnp.inf).T, *(_rows(column, 0).T for column in columns)]
    nothing = jnp.full((), jnp.finfo(log_priors.dtype).min, float), jnp.zeros(())
    (peak, whole), _ = jax.lax.scan(add, nothing, groups)
    return peak + safe_log(whole)


def _locate(position: Array, weights: list[Array], values: list[Any]) -> tuple[Any, Array]:
    """The value whose share holds `position`, and how far into its share that is."""
    found = values[0], position
    for start, weight, value in zip(
        itertools.accumulate(weights), weights[1:], values[1:], strict=False
    ):
        found = select((position >= start) & (weight > 0), (value, position - start), found)
    return found


def _descend(uniform: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Pick a group of a few weights, and then one of them: `cumsum` takes several times as long.

    It gives the index, the position within that weight, and the total.
    """
    if len(weights) <= _FEW:
        whole = total(few := list(weights))
        return *_locate(uniform * whole, few, list(range(len(few)))), whole
    rows = _rows(weights, 0)
    group, position, whole = _descend(uniform, once(total(list(rows))))
    group = once(group)
    members = [group + row * rows.shape[1] for row in range(_FEW)]
    return *_locate(position, [rows.ravel()[member] for member in members], members), whole


def _pick(uniform: Array, weights: Branches, values: Branches) -> tuple[Any, Array]:
    if isinstance(weights, list):
        return _locate(uniform * total(weights), weights, values)[0], total(weights)
    index, _, whole = _descend(uniform, once(weights))
    return rows_of(values, once(index)), whole


def pick(uniform: Array, weights: Branches, values: Branches) -> Any:
    """One value, with a chance in proportion to its weight. Weights of 0 are never picked."""
    return _pick(uniform, weights, values)[0]


def draw(key: Array, log_weights: Branches, values: Branches) -> tuple[Any, Array]:
    """One value, drawn in proportion to the weights, and the log of their sum."""
    weights, peak = _relative(log_weights)
    value, whole = _pick(jax.random.uniform(key), weights, values)
    return value, peak + safe_log(whole)


def draw_fine_uniform(key: Array) -> Array:
    """Return a uniform variate in (0, 1] with a spacing of 2^-32 near 0, not float32's 2^-23."""
    return (jax.random.bits(key, dtype=jnp.uint32).astype(float) + 0.5) * 2.0**-32


def pick_index(fine_uniform: Array, probabilities: Array) -> Array:
    """Return an index whose probability is right to 2^-32 if it is small, and is never 0.

    The rare indices come first on the unit interval, where a float is finest. A chain needs this
    for its transitions: an error of 2^-23 would change its stationary distribution.
    """
    is_rare = probabilities < _RARE_RATIO * _largest(spread(probabilities))
    rare_total = total(spread(jnp.where(is_rare, probabilities, 0)))
    picks_rare = fine_uniform < rare_total
    start = jnp.where(picks_rare, 0, rare_total)
    position = (fine_uniform - start) / jnp.where(picks_rare, rare_total, 1 - rare_total)
    weights = jnp.where(is_rare == picks_rare, probabilities, 0)
    return pick(position, spread(weights), spread(jnp.arange(len(weights))))


def sample(key: Array, values: Any, log_probabilities: Any) -> Any:
    """One of `values`, which are stacked as a model's `branches` returns them."""
    weights = _relative(spread(jnp.asarray(log_probabilities, float)))[0]
    index = pick_index(draw_fine_uniform(key), jnp.asarray(weights) / total(weights))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], values)
