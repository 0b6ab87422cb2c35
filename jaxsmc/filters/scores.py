"""The gradient of a draw that does not move smoothly with the parameters.

Such a draw is held still, and its weight gets the gradient of its log probability: its score. A
model with a `dense_transition` is treated so too. A moving state would carry the effect of every
earlier step, and for a random walk that noise grows without end.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsmc.errors import ModelError
from jaxsmc.filters.inputs import distances
from jaxsmc.filters.primitives import frozen
from jaxsmc.filters.tracing import by_shapes, join_arrays, split_arrays
from jaxsmc.model import Model, State, optional


def is_discrete(tree: Any) -> list[bool]:
    return [jnp.result_type(leaf).kind in "biu" for leaf in jax.tree.leaves(tree)]


def _get_inner_model(model: Any) -> Model | None:
    """Return the model that a wrapper holds, whose state is the field `inner` of the wrapper's.

    The rest of a wrapper's state is a function of the inputs, and keeps its gradient.
    """
    return getattr(model, "inner_model", None)


def holds_still(model: Model) -> bool:
    """Whether a filter takes the gradient of a continuous move from its score."""
    if inner := _get_inner_model(model):
        return holds_still(inner)
    return bool(model.dense_transition) and not optional(model, "linear_system")


def hold_state(model: Model, state: State) -> State:
    """Return `state` without the gradient of its random part."""
    inner = _get_inner_model(model)
    return state._replace(inner=hold_state(inner, state.inner)) if inner else frozen(state)


def is_discrete_draw(model: Model, state: State) -> bool:
    """Return whether the random part of `state` holds only integers."""
    inner = _get_inner_model(model)
    return is_discrete_draw(inner, state.inner) if inner else all(is_discrete(state))


def _log_listed(options: tuple[Any, Any], drawn: Any) -> Array:
    """Return the log probability of `drawn`, summed over the branches that lead to it."""
    log_priors = jnp.asarray(options[1], float)
    pairs = zip(*map(jax.tree.leaves, frozen((options[0], drawn))), strict=True)
    gaps = sum((distances(1.0 * jnp.asarray(a), 1.0 * b) for a, b in pairs), jnp.zeros(()))
    gaps = jnp.where(log_priors > -jnp.inf, gaps, jnp.inf)
    return jax.nn.logsumexp(log_priors, where=gaps == gaps.min())


def log_moved(model: Any, state: State, x: Any, moved: State, is_held: bool) -> Any:
    """The log probability of the part of a `transition` that carries no gradient itself."""
    if is_held or (optional(model, "log_transition") and is_discrete_draw(model, moved)):
        return model.log_transition(state, x, moved)
    if optional(model, "branches"):
        return _log_listed(model.branches(state, x), moved)
    if optional(model, "regime_branches"):
        before, after = (model.linear_parts(each).regime for each in (state, moved))
        return _log_listed(model.regime_branches(before, x), after)
    arrays = split_arrays(model)[0]
    flags = _unscored(model, state, x) if any(is_discrete(moved)) else ()
    hidden = [
        a for a, flag in zip(jax.tree.leaves((arrays, state, x)), flags, strict=False) if flag
    ]
    return _refusing(type(model).__name__, hidden) if hidden else 0.0


def log_first(model: Any, state: State) -> Any:
    """The same for `initial`."""
    if optional(model, "initial_branches"):
        return _log_listed(model.initial_branches(), state)
    if optional(model, "initial_regime_branches"):
        return _log_listed(model.initial_regime_branches(), model.linear_parts(state).regime)
    return 0.0


@by_shapes
def _unscored(model: Model, state: State, x: Any) -> list[bool]:
    """For each array of the arguments, whether it is a real number that steers a discrete draw."""
    arrays, static = split_arrays(model)

    def discrete_part(key: Array, arrays: list[Any], state: State, x: Any) -> list[Array]:
        moved = jax.tree.leaves(join_arrays(arrays, static).transition(key, state, x))
        return [leaf for leaf, flag in zip(moved, is_discrete(moved), strict=True) if flag]

    arguments = jax.eval_shape(jax.random.key, 0), arrays, state, x
    program = jax.make_jaxpr(discrete_part)(*arguments).jaxpr
    is_random, *used = dce_jaxpr(program, True)[1][-len(jax.tree.leaves(arguments)) :]
    flags = zip(used, is_discrete(arguments[1:]), strict=True)
    return [is_random and is_used and not is_whole for is_used, is_whole in flags]


def _refusing(name: str, values: list[Array]) -> Array:
    """Zero, or an error if a gradient is asked to pass through `values`."""

    @jax.custom_jvp
    def zero(values: list[Array]) -> Array:
        return jnp.zeros(())

    @zero.defjvp
    def _(*arguments: Any) -> Any:
        raise ModelError(
            f"{name}.transition draws whole numbers, which have no gradient in their "
            "probabilities; list them in `branches`, or define `log_transition` and set "
            "dense_transition = True"
        )

    return zero(values)
