"""Array operations for the inner loop, in the forms that XLA compiles well."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxsmc.devices import on_cpu
from jaxsmc.filters.kernel import select
from jaxsmc.filters.platforms import define_operation

SHORT = 8
"""Up to this length a vector is handled as separate numbers, so that loops run along particles."""

_materialize = define_operation(
    "materialize", cpu=jax.lax.optimization_barrier, accelerator=lambda value: value
)


def once(values: Any) -> Any:
    """Store `values`. XLA on the CPU would compute them anew in each loop that reads them."""
    return jax.tree.map(_materialize, values)


class Columns(NamedTuple):
    """A short vector of real numbers, as one array for each element."""

    columns: list[Array]


def to_columns(tree: Any, axis: int) -> Any:
    """The tree with `Columns` for each short vector, whose elements lie along the last `axis`."""

    def split(leaf: Array) -> Any:
        is_short = (
            leaf.ndim == axis + 1 and 1 < leaf.shape[axis] <= SHORT and leaf.dtype.kind == "f"
        )
        return Columns([leaf[..., i] for i in range(leaf.shape[axis])]) if is_short else leaf

    return jax.tree.map(lambda leaf: split(jnp.asarray(leaf)), tree) if on_cpu() else tree


def from_columns(tree: Any) -> Any:
    def is_split(node: Any) -> bool:
        return isinstance(node, Columns)

    return jax.tree.map(
        lambda node: jnp.stack(node.columns, -1) if is_split(node) else node, tree, is_leaf=is_split
    )


def frozen(tree: Any) -> Any:
    """`stop_gradient` for a pytree that holds more than arrays."""
    return jax.tree.map(lambda a: jax.lax.stop_gradient(a) if eqx.is_inexact_array(a) else a, tree)


def flatten_pairs(tree: Any) -> Any:
    """Each array with its first two axes as one."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def rows_of(tree: Any, *index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def joined(*trees: Any) -> Any:
    """The trees one after another along the first axis; on the host, if the first one is."""

    def join(*leaves: Any) -> Any:
        return leaves[0].__array_namespace__().concatenate(leaves)

    return jax.tree.map(join, *trees)


@jax.custom_jvp
def tangent_only(value: Array) -> Array:
    """Zero, with the gradient of a finite `value`, which a forward run therefore never computes."""
    return jnp.where(False, value, 0)  # unlike plain zeros, it has the axes that vmap adds


tangent_only.defjvps(lambda tangent, _, value: jnp.where(jnp.isfinite(value), tangent, 0))


def cheap_cond(if_true: Callable[..., Any], if_false: Callable[..., Any]) -> Callable[..., Any]:
    """`lax.cond` as a function of the predicate and the operands, for results with no gradient.

    Under vmap, `lax.cond` runs both branches and copies their constants to every lane, which turns
    one matrix product into many. This runs both and copies nothing.
    """

    @custom_vmap
    def cond(predicate: Array, *operands: Any) -> Any:
        return jax.lax.cond(predicate, if_true, if_false, *operands)

    def both(predicate: Array, *operands: Any) -> Any:
        return select(predicate, if_true(*operands), if_false(*operands))

    @cond.def_vmap
    def _(size: int, is_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        result = jax.vmap(both)(*_batched(size, is_batched, *arguments))
        return result, jax.tree.map(lambda _: True, result)

    return cond


def flatten_indices(indices: Array, row_length: int) -> Array:
    """Indices into the rows of an array, as indices into the same array flattened."""
    rows = jnp.arange(indices.size // indices.shape[-1], dtype=indices.dtype)
    return indices + row_length * rows.reshape(*indices.shape[:-1], 1)


def _batched(size: int, is_batched: list[Any], *arguments: Any) -> list[Any]:
    return jax.tree.map(
        lambda has_axis, a: a if has_axis else jnp.broadcast_to(a, (size, *a.shape)),
        list(is_batched),
        list(arguments),
    )


# Under vmap, JAX indexes by (row, column) pairs. Flat indices are about three times faster.


def _gather(values: Array, indices: Array) -> Array:
    rows = values.reshape(indices.size, *values.shape[indices.ndim :])
    flat = rows.at[flatten_indices(indices, indices.shape[-1])]
    return flat.get(mode="promise_in_bounds", wrap_negative_indices=False)


_flat_gather = custom_vmap(_gather)
_flat_gather.def_vmap(lambda *batch: (_flat_gather(*_batched(*batch)), True))


@jax.custom_jvp
def take(values: Array, ancestors: Array) -> Array:
    """`values[ancestors]`, for as many ancestors as there are values.

    The result is stored on every platform, so that the next kernel can overwrite `values`.
    """
    return jax.lax.optimization_barrier(_flat_gather(values, ancestors))


take.defjvps(lambda tangent, _, values, ancestors: _gather(tangent, ancestors), None)
