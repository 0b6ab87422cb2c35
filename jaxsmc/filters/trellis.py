"""The trellis of a model and a source, laid out for the forward recursion.

Only its shape comes from the host. The values on it are computed from the model where it is used,
so that gradients reach them.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxsmc.caches import BoundedCache
from jaxsmc.checks import is_traced
from jaxsmc.filters.contract import state_shape
from jaxsmc.filters.discovery import (
    Grammar,
    Graph,
    NotExact,
    children,
    discover,
    initial_states,
)
from jaxsmc.filters.kernel import select
from jaxsmc.filters.primitives import rows_of
from jaxsmc.filters.tracing import get_signature, hash_arrays, join_arrays, reads, split_arrays
from jaxsmc.model import Model, Remembering, State, optional

_MOST_PADDING = 4
_graphs = BoundedCache[Graph | str](8)
"""A graph, or the message of the `NotExact` that its search raised."""


class Trellis(eqx.Module):
    """Edges have axes [incoming edge, state], or are in one row if that would be mostly padding."""

    states: State  # a model state for each trellis state
    memory: Any  # the source's, for each trellis state
    points: Any
    y: Any  # a stand-in
    vertices: Any  # the number of each state in the trellis that has them all
    origin: Any
    child: Any  # among the children of its origin; -1 for padding
    destination: Any
    log_initial: Any  # of each [memory, initial state], and its trellis state
    roots: Any
    fault: Any  # 0, or NaN if traced values have another trellis than their stand-ins
    labelled: bool = eqx.field(static=True)  # whether each edge has its own symbol
    lead: int = eqx.field(static=True)  # the steps after which only these states occur
    is_shift: bool = eqx.field(static=True)  # whether `origin` is that of a shift register


def _stand_in(array: Any, seed: int) -> Any:
    """The array, or for a traced one, values with no coincidences."""
    if not is_traced(array):
        return array
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise NotExact("the trellis depends on integers that are traced: close over them in jit")
    real, imag = np.random.default_rng(seed).uniform(0.1, 0.9, (2, *array.shape))
    return np.asarray(real + 1j * imag if jnp.iscomplexobj(array) else real, array.dtype)


def _graph(model: Model, x: Any, points: Any, y: Any, grammar: Grammar, most_edges: int) -> Graph:
    """The graph for the model's values. The points of a sweep mostly share one."""
    read = reads(model, x, y)
    arrays, static = split_arrays(model)
    *arrays, points = (_stand_in(array, seed) for seed, array in enumerate([*arrays, points]))
    used = [array for array, flag in zip(arrays, read.parameters, strict=True) if flag]
    values = hash_arrays(jax.tree.leaves((used, points, y, grammar)))

    def find_graph() -> Graph | str:
        concrete_model = join_arrays(arrays, static)
        try:
            with jax.core.eval_context():
                return discover(concrete_model, read.initial_key, points, y, grammar, most_edges)
        except NotExact as error:
            return str(error)

    # An array whose values are not read still matters by its shape, as in `zeros(len(taps))`.
    key = static, get_signature(arrays), jax.tree.structure((points, y)), values, most_edges
    if isinstance(graph := _graphs.get_or_compute(key, find_graph), str):
        raise NotExact(graph)
    return graph


def _replay(model: Model, first: State, points: Any, y: Any, graph: Graph) -> tuple[State, Array]:
    """The vertices' states for traced values, and whether the graph holds for those."""
    count, edge = len(graph.memory), np.maximum(graph.parent, 0)
    first = rows_of(first, np.maximum(-1 - graph.parent, 0))

    def grow(_: Array, states: State) -> State:
        grown = children(model, states, count, points, y).settled
        grown = rows_of(grown, graph.origin[edge], graph.child[edge])
        return jax.vmap(select)(jnp.asarray(graph.parent < 0), first, grown)

    states = jax.lax.fori_loop(0, graph.depth, grow, first)
    kin = children(model, states, count, points, y)
    reached = rows_of(kin.settled, graph.origin, graph.child)
    theirs = children(model, reached, len(graph.origin), points, y)
    same = jax.tree.map(jnp.allclose, theirs, rows_of(kin, graph.destination))
    return states, jnp.stack(jax.tree.leaves(same)).all()


def _lasting(graph: Graph) -> tuple[np.ndarray, int]:
    """The vertices that can be reached after any number of steps, and the steps after which the
    model's state is that of an edge between them."""
    lasting, steps = np.ones(len(graph.memory), bool), 1
    while True:
        reached = np.bincount(graph.destination[lasting[graph.origin]], minlength=len(lasting)) > 0
        if (reached == lasting).all():
            return lasting, steps
        lasting, steps = reached, steps + 1


def _by_destination(destination: np.ndarray, count: int) -> np.ndarray:
    """The numbers of the edges, with axes [incoming edge, state] and -1 for none; or in a row."""
    order, degrees = np.argsort(destination, kind="stable"), np.bincount(destination, None, count)
    if degrees.max() * count > _MOST_PADDING * len(order):
        return order
    table = np.full((degrees.max(), count), -1)
    table[
        np.arange(len(order)) - (degrees.cumsum() - degrees)[destination[order]], destination[order]
    ] = order
    return table


def make_trellis(
    model: Model,
    x: Any,
    y: Any,
    points: Array | None,
    grammar: Grammar | None,
    *,
    from_initial: bool,
    most_edges: int,
) -> Trellis:
    """The trellis with edges labelled by `points`, or with no labels if there is no `grammar`.

    Unless it is to start `from_initial`, it leaves out the states that occur only at the start.
    """
    name, read = type(model).__name__, reads(model, x, y)
    sampled = read.initial_key and not optional(model, "initial_branches")
    reads_y = read.y and not isinstance(state_shape(model, x), Remembering)
    if reads_y or (read.key and not optional(model, "branches")):
        cause = "depends on y" if reads_y else "is random, and it has no `branches` to list it"
        raise NotExact(f"the next state of {name} {cause}")
    if sampled and from_initial:
        raise NotExact(f"{name}.initial is random, and it has no `initial_branches` to list it")
    zeros, y = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), (x, y))
    if not (labelled := grammar is not None):
        points = jax.tree.map(lambda leaf: leaf[None], zeros)
    grammar = grammar or Grammar(np.ones((1, 1), bool), np.zeros((1, 1), int))
    used = [a for a, flag in zip(split_arrays(model)[0], read.parameters, strict=True) if flag]
    traced = is_traced((used, points))
    graph = _graph(model, x, points, y, grammar._replace(keeps_dead=traced), most_edges)
    count = len(graph.memory)
    if sampled:
        links = coo_array(
            (np.ones(len(graph.origin)), (graph.origin, graph.destination)), [count] * 2
        )
        if connected_components(links, directed=False)[0] > 1:
            raise NotExact(f"{name} keeps its random `initial`, and has no `initial_branches`")

    states = graph.states
    holds: Any = True
    if traced:
        states, holds = _replay(model, initial_states(model, read.initial_key)[0], points, y, graph)
    kept, lead = (np.ones(count, bool), 0) if from_initial else _lasting(graph)
    number, edges = kept.cumsum() - 1, np.flatnonzero(kept[graph.origin])
    table = _by_destination(number[graph.destination[edges]], count := int(kept.sum()))
    origin = number[graph.origin[edges[table]]]
    shifted = np.arange(table.size).reshape(table.shape) // len(table)
    return Trellis(
        states=rows_of(states, np.flatnonzero(kept)),
        memory=graph.memory[kept],
        points=points,
        y=y,
        vertices=np.flatnonzero(kept),
        origin=origin,
        child=np.where(table < 0, -1, graph.child[edges[table]]),
        destination=number[graph.destination[edges[table]]],
        log_initial=initial_states(model, False)[1] if from_initial else None,
        roots=graph.roots if from_initial else None,
        fault=(jnp if is_traced(holds) else np).where(holds, 0.0, np.nan),
        labelled=labelled,
        lead=lead,
        is_shift=bool(table.ndim == 2 and count % len(table) == 0 and (origin == shifted).all()),
    )
