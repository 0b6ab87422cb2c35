"""Draw states and outputs from a model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import check_count, check_key, check_memory, is_traced, tree_bytes
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.contract import (
    as_sequence,
    check_inputs,
    check_model,
    nan_error,
    one_step,
    state_shape,
)
from jaxsmc.filters.edits import track_model
from jaxsmc.filters.hoisting import hoist_draws
from jaxsmc.filters.kernel import drive, first_step, step_keys
from jaxsmc.filters.scores import hold_state
from jaxsmc.model import Model, State, draw_initial
from jaxsmc.padding import get_padded_length, pad_sequence, select_steps

# Keys are folded with a tag, so that a filter given the simulator's key cannot replay its path.
_TAG = 0x51A1


class _Simulator(NamedTuple):
    """A kernel whose output is the state. Its observation holds the step's draws and input."""

    advance: Callable[[Any, State, Any], tuple[State, State]]

    def step(self, key: Array, state: State, observation: tuple[Any, Any]) -> tuple[State, State]:
        return self.advance(observation[0], state, observation[1])


def continue_path(
    key: Array, model: Model, state: State, inputs: Any, steps: Array, is_held: bool = False
) -> tuple[State, State, Any]:
    """The last state, and the states and outputs at `steps`, going on from `state`.

    States that are held carry no gradient.
    """

    def advance(keys: list[Array], state: State, x: Any) -> tuple[State, State]:
        state = model.transition(keys[0], state, x)
        return model.observe(state, x, model.emit(keys[1], state, x)), state

    keys = [step_keys(each, steps) for each in jax.random.split(key)]
    with jax.default_matmul_precision("highest"):  # as in `drive`, which comes after this trace
        draws, rest = hoist_draws(advance, keys, state, one_step(inputs))
    last, states, _ = drive(_Simulator(rest), key, state, (draws, inputs), steps)
    if is_held:
        last, states = hold_state(model, last), hold_state(model, states)
    # Outputs are drawn all at once; the loop's own draw is compiled away unless `observe` reads it.
    with jax.default_matmul_precision("highest"):
        return last, states, jax.vmap(model.emit)(keys[1], states, inputs)


def any_nan(sequence: Any) -> Array:
    """For each step, whether any part of it is NaN."""
    flags = [jnp.isnan(leaf).reshape(len(leaf), -1).any(1) for leaf in jax.tree.leaves(sequence)]
    return jnp.stack(flags).any(0)


def as_inputs(inputs: Any) -> tuple[Any, int]:
    """As `as_sequence`. An input, unlike an output, cannot be missing."""
    inputs, length = as_sequence("inputs", inputs)
    for leaf in [] if is_traced(inputs) else jax.tree.leaves(inputs):
        if (gaps := np.isnan(np.asarray(leaf))).any():
            raise ValueError(f"inputs has a NaN at step {np.argwhere(gaps)[0, 0]}; remove it")
    return inputs, length


@jit_bounded
def _simulate(key: Array, model: Model, inputs: Any, num_steps: int) -> tuple[State, Any]:
    initial_key, path_key = jax.random.split(jax.random.fold_in(key, _TAG))
    state = draw_initial(model, initial_key)
    return continue_path(path_key, model, state, inputs, jnp.arange(num_steps))[1:]


def simulate(
    key: Array, model: Model, num_steps: int | None = None, *, inputs: Any = None
) -> tuple[State, Any]:
    """Draw the states S_1..S_n and the outputs Y_1..Y_n, with time along the first axis.

    Give `num_steps` for a model with no input, or `inputs` for a channel.

    >>> import jax, jaxsmc as smc
    >>> x = smc.psk(4).sample(jax.random.key(0), 100)
    >>> phases, y = smc.simulate(jax.random.key(1), smc.WienerPhaseNoise(0.1, 10), inputs=x)
    >>> phases.shape, y.shape
    ((100,), (100,))
    """
    key = check_key(key)
    check_model(model)
    if inputs is not None:
        inputs, length = as_inputs(inputs)
        if num_steps not in (None, length):
            raise ValueError(f"num_steps is {num_steps} but inputs has {length} steps; give one")
        num_steps = length
        check_inputs(model, None, inputs)
    elif num_steps is None or jnp.ndim(num_steps):
        raise ValueError("simulate needs num_steps=n, or inputs=x for a channel")
    num_steps = check_count("num_steps", num_steps)
    track_model(model, x=one_step(inputs))
    step_bytes = tree_bytes(state_shape(model, one_step(inputs))) + 32
    check_memory(step_bytes * num_steps, f"num_steps={num_steps:,}", "simulate fewer steps")
    if padded_length := get_padded_length(num_steps, step_bytes + tree_bytes(one_step(inputs))):
        inputs = pad_sequence(inputs, padded_length)
    path = _simulate(key, model, inputs, padded_length or num_steps)
    if not is_traced(path) and 0 <= (step := int(first_step(any_nan(path)))) < num_steps:
        raise nan_error(model, step)
    return select_steps(path, slice(num_steps)) if padded_length else path
