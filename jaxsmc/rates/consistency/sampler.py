"""Evaluates the members of a model on a batch of independent lanes, from the host.

Each member is a small program of its own, with the parameters as arguments. The checks combine
them in NumPy, so each is compiled once, however many checks and parameter values use it.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from jaxsmc.channels.isi import Filtered
from jaxsmc.checks import tree_bytes
from jaxsmc.compilation import QUICK_COMPILER_OPTIONS
from jaxsmc.errors import ModelError
from jaxsmc.fields import replaced
from jaxsmc.filters.contract import state_shape
from jaxsmc.filters.streams import particle_keys
from jaxsmc.filters.tracing import by_shapes, find_user_code, join_arrays, split_arrays
from jaxsmc.model import Model, State, defines, optional
from jaxsmc.rates.consistency.names import FLAGS
from jaxsmc.source import Cursor, Source

Member = str | Callable[..., Any]
"""The name of a method, or a module-level function whose first argument is the method's owner."""

_MAX_LANES, _MIN_LANES = 4096, 256
_THREEFRY = "threefry2x32"
_MAX_BATCH_BYTES = 2**21


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=QUICK_COMPILER_OPTIONS)
def _evaluate(
    member: Member, static: Hashable, num_lanes: int, arrays: Any, seed: Any, arguments: tuple
) -> Any:
    owner = join_arrays(arrays, static)
    function = getattr(owner, member) if isinstance(member, str) else partial(member, owner)
    batched = jax.vmap(lambda *row: jax.tree.map(jnp.asarray, function(*row)), axis_size=num_lanes)
    with jax.default_matmul_precision("highest"):
        if seed is None:
            return batched(*arguments)
        key = jax.random.wrap_key_data(seed, impl=_THREEFRY)
        try:  # these keys compile several times faster
            return batched(particle_keys(key, num_lanes), *arguments)
        except Exception:  # such as `jax.random.poisson`, which takes only threefry keys
            words = seed + jnp.arange(num_lanes, dtype=seed.dtype)[:, None]
            return batched(jax.random.wrap_key_data(words, impl=_THREEFRY), *arguments)


def _begin_source(source: Source, key: Array) -> Cursor:
    return source.begin(key)


def _draw_symbol(source: Source, key: Array, cursor: Cursor) -> tuple[Cursor, Any]:
    cursor, sent = source.stream(key[None], cursor)
    return cursor, sent.x[0]


@by_shapes
def get_step_shapes(model: Model, source: Source | None) -> tuple[Cursor, Any, State]:
    """Return the shapes of the source's cursor, of one input and of the state."""
    arrays, static = split_arrays(source)

    def draw_input(arrays: list[Any]) -> tuple[Cursor, Any]:
        source, key = join_arrays(arrays, static), jax.random.key(0)
        return (source.begin(key), source.draw(key)) if source else (Cursor(), None)

    cursor, x = jax.eval_shape(draw_input, arrays)
    return cursor, x, state_shape(model, x)


def _split_on_host(owner: Any) -> tuple[list[np.ndarray], Hashable]:
    arrays, static = split_arrays(owner)
    return list(map(np.asarray, arrays)), static


def take_lanes(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


class Chains(NamedTuple):
    """One chain in each lane, between two steps."""

    cursor: Cursor
    state: State


class Step(NamedTuple):
    """One step in each lane. `state` is S_k before `observe`."""

    previous: State
    x: Any
    state: State
    y: Any


class BatchSampler:
    """All arguments and results are pytrees of NumPy arrays, with the lanes on the first axis."""

    def __init__(self, model: Model, source: Source | None, rng: np.random.Generator):
        self.model: Any = model
        self.source: Any = source
        self.rng = rng
        self._inner: Any = model
        while type(self._inner) is Filtered:
            self._inner = self._inner.channel
        self.name = type(self._inner).__name__
        self._cursor_shape, self.x_shape, self.state_shape = get_step_shapes(model, source)
        self.has_state = any(leaf.size for leaf in jax.tree.leaves(self.state_shape))
        max_lanes = _MAX_BATCH_BYTES // max(tree_bytes(self.state_shape), 1)
        self.num_lanes = int(np.clip(2 ** max_lanes.bit_length(), _MIN_LANES, _MAX_LANES))
        self._model_parts, self._source_parts = map(_split_on_host, (model, source))
        self._alphabet = None
        is_plain = not (
            jax.tree.leaves(self._cursor_shape) or find_user_code(self._source_parts[1])
        )
        if source and source.num_points and is_plain:
            points, log_probabilities = map(np.asarray, source.alphabet())
            self._alphabet = (
                points.astype(self.x_shape.dtype),
                softmax(log_probabilities.astype(float)),
            )

    def with_rng(self, rng: np.random.Generator) -> "BatchSampler":
        """Return a sampler that draws from `rng`. Equal generators give common random numbers."""
        return replaced(self, rng=rng)

    def with_independent_symbols(self) -> "BatchSampler":
        return BatchSampler(self.model, self.source and self.source.marginal, self.rng)

    def has(self, *members: str) -> bool:
        """Return whether the model implements all of `members`."""
        return all(map(self._has_member, members))

    def _has_member(self, name: str) -> bool:
        if name in FLAGS:
            return bool(getattr(self.model, name))
        if hasattr(Model, name):
            return defines(self._inner, name)
        return optional(self.model, name) is not None

    def get_lead_in(self) -> int:
        return int(self.model.lead_in()) if self.has("lead_in") else 0

    def make_error(self, message: str) -> ModelError:
        return ModelError(f"{self.name}.{message}")

    def draw_seed(self) -> np.ndarray:
        return self.rng.integers(2**32, size=2, dtype=np.uint32)

    def _run(self, parts: Any, member: Member, seed: Any, arguments: tuple) -> Any:
        result = _evaluate(member, parts[1], self.num_lanes, parts[0], seed, arguments)
        return jax.tree.map(np.asarray, result)

    def call(self, member: Member, *arguments: Any) -> Any:
        return self._run(self._model_parts, member, None, arguments)

    def call_on(self, owner: Any, member: Member, *arguments: Any) -> Any:
        return self._run(_split_on_host(owner), member, None, arguments)

    def score(self, member: Member, *arguments: Any) -> np.ndarray:
        """Return the log density `member` in float64."""
        return self.call(member, *arguments).astype(float)

    def draw(self, member: Member, *arguments: Any, seed: np.ndarray | None = None) -> Any:
        """Call `member` with an independent key in each lane, before `arguments`."""
        seed = self.draw_seed() if seed is None else seed
        return self._run(self._model_parts, member, seed, arguments)

    def start(self) -> Chains:
        cursor, state = self._cursor_shape, self.state_shape
        if jax.tree.leaves(cursor):
            cursor = self._run(self._source_parts, _begin_source, self.draw_seed(), ())
        return Chains(cursor, self.draw("initial") if jax.tree.leaves(state) else state)

    def draw_input(self, cursor: Cursor) -> tuple[Cursor, Any]:
        if self.source is None:
            return cursor, None
        if self._alphabet:  # which saves a compilation
            points, probabilities = self._alphabet
            return cursor, points[self.rng.choice(len(points), self.num_lanes, p=probabilities)]
        return self._run(self._source_parts, _draw_symbol, self.draw_seed(), (cursor,))

    def move(self, state: State, x: Any, seed: np.ndarray | None = None) -> State:
        return self.draw("transition", state, x, seed=seed) if jax.tree.leaves(state) else state

    def observe(self, state: State, x: Any, y: Any) -> State:
        return self.call("observe", state, x, y) if self.has("observe") else state

    def step(self, chains: Chains, emits: bool = True) -> tuple[Chains, Step]:
        """The output is None if the model has no `emit`, or if `emits` is false."""
        cursor, x = self.draw_input(chains.cursor)
        state = self.move(chains.state, x)
        y = self.draw("emit", state, x) if emits and self.has("emit") else None
        following = state if y is None else self.observe(state, x, y)
        return Chains(cursor, following), Step(chains.state, x, state, y)

    def advance(self, chains: Chains, num_steps: int) -> Chains:
        emits = self.has("observe")
        for _ in range(num_steps if self.has_state else 0):
            chains = self.step(chains, emits)[0]
        return chains
