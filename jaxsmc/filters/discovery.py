"""Walk the states of a finite-state model and source on the host, to find their graph.

An edge is a symbol and one of the model's branches. Model states with the same children, such as
two that differ only in an input that is about to be forgotten, share one vertex.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.filters.primitives import joined, rows_of
from jaxsmc.model import Model, Remembering, State, draw_initial, optional

_BATCH_EDGES = 2**13
_EDGES_PER_LEVEL = 128  # what a level counts as at least, so that a clock in the state fails soon
_MIXING_MULTIPLIER = 0x9E3779B97F4A7C15  # odd, so that distinct words stay distinct
_SAMPLED_ROOTS = 64  # for a random `initial` that the model does not list


class NotExact(ModelError):
    """The model has no exact filter, or none of a practical size."""


class Grammar(NamedTuple):
    """The shape of a source's automaton, with axes [memory, symbol]."""

    allowed: np.ndarray
    successors: np.ndarray
    keeps_dead: bool = False  # branches of probability 0, which other values may bring to life


class Children(NamedTuple):
    """With axes [state, symbol and branch]."""

    scored: State
    settled: State  # after `observe`
    log_probabilities: Array


class Graph(NamedTuple):
    """A vertex's `parent` edge is the one that found it, or -1 - r for initial state number r."""

    states: State
    memory: np.ndarray
    parent: np.ndarray
    roots: np.ndarray  # the vertex of each [memory, initial state]
    origin: np.ndarray  # of each edge
    child: np.ndarray  # among the children of its origin
    destination: np.ndarray
    depth: int


def children(model: Model, states: State, count: int, points: Any, y: Any) -> Children:
    """Of `count` states, under each of `points`. The states do not depend on the value of `y`."""

    def under(state: State, x: Any) -> Children:
        if listed := optional(model, "branches"):
            moved, log_probabilities = listed(state, x)
            moved = jax.tree.map(jnp.asarray, moved)
        else:
            moved, log_probabilities = model.transition(jax.random.key(0), state, x), [0]
            moved = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], moved)
        log_probabilities = jnp.asarray(log_probabilities, float)
        observe = jax.vmap(lambda s: model.observe(s, x, y), axis_size=len(log_probabilities))
        settled = moved if isinstance(moved, Remembering) else observe(moved)
        return Children(moved, settled, log_probabilities)

    each = jax.vmap(under, (None, 0), axis_size=1 if points is None else len(points))
    found = jax.vmap(each, (0, None), axis_size=count)(states, points)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 1, 3), found)


@eqx.filter_jit
def initial_states(model: Model, is_random: bool) -> tuple[State, Array]:
    """The initial states and their log probabilities; a sample, if the model lists none."""
    if listed := optional(model, "initial_branches"):
        states, log_probabilities = listed()
        return jax.tree.map(jnp.asarray, states), jnp.asarray(log_probabilities, float)
    keys = jax.random.split(jax.random.key(0), _SAMPLED_ROOTS if is_random else 1)
    return jax.vmap(lambda key: draw_initial(model, key))(keys), jnp.zeros(len(keys))


_children = eqx.filter_jit(children)


def _fingerprints(tree: Any, count: int) -> np.ndarray:
    """A 64-bit hash of the bytes of each row. Adding 0 makes -0.0 equal to 0.0."""
    rows = [np.ascontiguousarray(leaf + 0).reshape(count, -1) for leaf in jax.tree.leaves(tree)]
    words = np.hstack([row.view(np.uint8) for row in rows])
    words = np.pad(words, ((0, 0), (0, -words.shape[1] % 4))).view(np.uint32)
    # Without this mixing, rows that differ only in sign bits would have 33-bit hashes.
    mixed: np.ndarray = words * np.uint64(_MIXING_MULTIPLIER)
    mixed ^= mixed >> np.uint64(32)
    return mixed @ np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)


def _number(known: dict[int, int], fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each fingerprint, in order of first sight, and where each new one occurs."""
    before = len(known)
    numbers = np.array([known.setdefault(f, len(known)) for f in fingerprints.tolist()], int)
    distinct, first = np.unique(numbers, return_index=True)
    return numbers, first[distinct >= before]


def discover(
    model: Model, is_random: bool, points: Any, y: Any, grammar: Grammar, most_edges: int
) -> Graph:
    """Search breadth first. A node is a model state with a memory of the source."""
    num_memories, num_symbols = grammar.allowed.shape
    first, log_first = jax.device_get(initial_states(model, is_random))
    too_many = NotExact(
        f"{type(model).__name__} has more than {most_edges:,} trellis edges with this input, or a "
        "state that is not finite"
    )
    width = eqx.filter_eval_shape(children, model, first, len(log_first), points, y)[2].shape[1]
    batch, symbol = max(_BATCH_EDGES // width, 1), np.arange(width) // (width // num_symbols)

    nodes: dict[int, int] = {}
    vertices: dict[int, int] = {}
    memory, root = np.divmod(np.arange(num_memories * len(log_first)), len(log_first))
    root_nodes, new = _number(nodes, _fingerprints((rows_of(first, root), memory), len(root)))
    frontier = rows_of((rows_of(first, root), memory, -1 - root), new)
    vertex_of_node, found, edges, num_edges, depth = [], [], [], 0, 0
    while count := len(frontier[1]):
        following, depth = [], depth + 1
        if depth > most_edges // _EDGES_PER_LEVEL:
            raise too_many
        for start in range(0, count, batch):
            rows = np.arange(start, min(start + batch, count))
            states, memory, _ = part = rows_of(frontier, rows)
            padded = rows_of(states, np.minimum(np.arange(batch), len(rows) - 1))
            kin = rows_of(jax.device_get(_children(model, padded, batch, points, y)), rows - start)
            numbers, new = _number(vertices, _fingerprints((kin, memory), len(rows)))
            vertex_of_node.append(numbers)
            found.append(rows_of(part, new))

            live = ((kin.log_probabilities[new] != -np.inf) | grammar.keeps_dead) & grammar.allowed[
                memory[new]
            ][:, symbol]
            row, child = np.nonzero(live)
            row = new[row]
            if not len(row):
                continue
            reached = (
                rows_of(kin.settled, row, child),
                grammar.successors[memory[row], symbol[child]],
            )
            targets, new = _number(nodes, _fingerprints(reached, len(row)))
            following.append(rows_of((*reached, num_edges + np.arange(len(row))), new))
            edges.append((numbers[row], child, targets))
            if (num_edges := num_edges + len(row)) > most_edges:
                raise too_many
        frontier = joined(*following) if following else (None, (), None)
    if not edges:
        raise ModelError(f"{type(model).__name__}.branches gives every branch zero probability")
    vertex = np.concatenate(vertex_of_node)
    origin, child, targets = joined(*edges)
    roots = vertex[root_nodes].reshape(num_memories, -1)
    return Graph(*joined(*found), roots, origin, child, vertex[targets], depth)  # type: ignore[call-arg]
