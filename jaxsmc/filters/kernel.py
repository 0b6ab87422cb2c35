"""The one filter loop.

A kernel has `init(key)` and `step(key, state, observation) -> (state, log_weight)`. One particle
is a kernel, and so is a grid filter; a particle filter takes a kernel and is one. For a whole
filter the log weight of step k estimates log p(y_k | y_1..y_{k-1}). `drive` runs them all.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.checks import tree_bytes
from jaxsmc.devices import on_cpu
from jaxsmc.filters.loop_invariants import Body, hoist_stateless_work
from jaxsmc.model import State

DRAWN = "drawn"
"""The `checkpoint_name` of a resampling's result, which a gradient keeps."""

_KEPT_BYTES = 2**28  # of states
_UNSIGNED = {"allow_negative_indices": False}


class Truth(NamedTuple):
    """The simulated step, which a conditional filter keeps alive in one particle."""

    state: State
    x: Any
    keep: Array


class Observation(NamedTuple):
    """What a kernel sees of one step. `x` is None where the input is absent or unknown."""

    x: Any
    y: Any
    missing: Array | None = None
    truth: Truth | None = None
    level: Array | None = None  # the particle's stratified uniform, for a proposal that takes one
    pilot: Array | None = None  # whether the unknown input is the source's pilot
    tilt: Array | None = None  # zeros added to log weights; the gradient in them is a posterior
    future: Any = None  # the next observations, stacked, for a filter that looks ahead
    reach: Any = None  # how many of those come before the end


class Posterior(NamedTuple):
    """A law over a model's states, as a mixture."""

    states: State
    """Stacked along the first axis."""
    weights: Array
    covariances: Array | None = None
    """Under a Kalman filter: E (z - m)(z - m)^H about each mean m in `states.z`."""


class Kernel(Protocol):
    def step(self, key: Array, state: Any, observation: Any) -> tuple[Any, Any]: ...


class Filter(Kernel, Protocol):
    """A kernel whose state is a law over a model's states."""

    def init(self, key: Array) -> Any: ...

    def start(self, key: Array, model_state: State, memory: Array | None = None) -> Any:
        """The filter state that is certain of the model's state and of the source's memory."""

    def posterior(self, state: Any) -> Posterior: ...


def drive(
    kernel: Kernel,
    key: Array,
    state: Any,
    observations: Any,
    steps: Array,
    record: Callable[[Any], Any] = lambda state: None,
    step_count: Array | None = None,
) -> tuple[Any, Any, Any]:
    """Run `kernel`, and return its last state, each step's output, and each `record(state)`.

    `steps` numbers the steps. A step's key depends on its number alone, so a run gives the same
    result however it is cut into chunks. With a traced `step_count`, only that many steps run, the
    outputs of the others are zero, and there is no reverse-mode gradient.
    """

    def body(state: Any, step: tuple[Array, Any]) -> tuple[Any, Any]:
        # A GPU would round a model's matrix products to TF32, which can make a filter unstable.
        with jax.default_matmul_precision("highest"):
            state, output = kernel.step(step[0], state, step[1])
            return state, (output, record(state))

    scan = long_scan if step_count is None else partial(_scan_prefix, step_count=step_count)
    state, (outputs, records) = scan(body, state, (step_keys(key, steps), observations))
    return state, outputs, records


def _scan_prefix(body: Body, state: Any, inputs: Any, step_count: Array) -> tuple[Any, Any]:
    """`lax.scan` over the first `step_count` of `inputs`, as the while loop that it lowers to."""
    step = jax.jit(body, inline=True)  # traced once, for the shapes and for the loop
    length = len(jax.tree.leaves(inputs)[0])

    def get_inputs(index: Any) -> Any:
        return jax.tree.map(
            lambda a: jax.lax.dynamic_index_in_dim(a, index, 0, False, **_UNSIGNED), inputs
        )

    def run_step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, output = step(carry[0], get_inputs(index))
        write = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0, **_UNSIGNED)
        return state, jax.tree.map(write, carry[1], output)

    _, output = step.eval_shape(state, get_inputs(0))
    outputs = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), output)
    return jax.lax.fori_loop(0, step_count, run_step, (state, outputs))


def long_scan(body: Body, state: Any, inputs: Any) -> tuple:
    """`lax.scan`, whose gradient keeps only the states, and runs each step again on the way back.

    That is faster than storing all that a step computes. Where even the n states would be too many,
    it keeps about sqrt(n), and runs each block of steps again too.
    """
    policy = jax.checkpoint_policies.save_only_these_names(DRAWN)
    length = len(jax.tree.leaves(inputs)[0])
    if not on_cpu():
        body, inputs = hoist_stateless_work(body, state, inputs)
    body = jax.checkpoint(body, prevent_cse=False, policy=policy)
    if length * tree_bytes(state) <= _KEPT_BYTES or length < 4:
        return jax.lax.scan(body, state, inputs)
    # A block that divides the length needs no second loop for the rest, which would compile again.
    most = math.isqrt(length)
    block = next((n for n in range(most, most // 8, -1) if length % n == 0 and n > 1), most)
    whole = length - length % block
    blocks = jax.tree.map(lambda a: a[:whole].reshape(whole // block, block, *a.shape[1:]), inputs)
    run_block = jax.checkpoint(lambda *start: jax.lax.scan(body, *start), prevent_cse=False)
    state, outputs = jax.lax.scan(run_block, state, blocks)
    outputs = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), outputs)
    if whole == length:
        return state, outputs
    state, rest = jax.lax.scan(body, state, jax.tree.map(lambda leaf: leaf[whole:], inputs))
    return state, jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, rest)


def with_future(
    observations: Observation, num_steps: int, length: int, valid_length: Array | None = None
) -> Observation:
    """Each of `num_steps` observations with the next `length`, cut where the sequence ends.

    A padded sequence ends after `valid_length` steps.
    """
    if not length:
        return observations
    steps = jnp.arange(num_steps, dtype=jnp.int32)
    last = (num_steps if valid_length is None else valid_length) - 1
    later = jnp.minimum(steps[:, None] + 1 + jnp.arange(length), last)
    future = jax.tree.map(lambda leaf: leaf[later], observations._replace(truth=None))
    return observations._replace(future=future, reach=jnp.minimum(last - steps, length))


def step_keys(key: Array, steps: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, steps)


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def first_step(flags: Array) -> Array:
    """The index of the first true flag along the last axis, or -1."""
    return jnp.where(flags.any(-1), flags.argmax(-1), -1)
