"""One calling convention for the optimizers of optax, which differ in the arguments they need."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

DEFAULT_OPTIMIZER = optax.adam(0.05, b2=0.99)
_HESSIAN_STEP = 0.05

LossFunction = Callable[[Any], Array]


def check_optimizer(optimizer: Any) -> Any:
    """Return `optimizer` as a transformation of plain parameters, or the default for None."""
    if optimizer is None:
        return DEFAULT_OPTIMIZER
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        raise ValueError(
            f"optimizer must be one of optax's, as optax.adam(0.02); got {optimizer!r}"
        )
    return _adapt_optimizer(optimizer)


@functools.lru_cache(16)  # a new object would be compiled again
def _adapt_optimizer(optimizer: Any) -> Any:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    try:
        example = optax.LookaheadParams.init_synced(jnp.zeros(1))
        is_lookahead = isinstance(jax.eval_shape(optimizer.init, example), optax.LookaheadState)
    except (TypeError, ValueError, AttributeError):  # it needs the true parameters' structure
        is_lookahead = False
    return _with_slow_parameters(optimizer) if is_lookahead else optimizer


def _with_slow_parameters(lookahead: Any) -> Any:
    """Return `lookahead` with its slow parameters in its state."""

    def init(parameters: Any) -> Any:
        return parameters, lookahead.init(optax.LookaheadParams.init_synced(parameters))

    def update(gradient: Any, state: Any, parameters: Any) -> Any:
        slow, inner = state
        updates, inner = lookahead.update(gradient, inner, optax.LookaheadParams(parameters, slow))
        return updates.fast, (optax.apply_updates(slow, updates.slow), inner)

    return optax.GradientTransformation(init, update)


def _find_states(state: Any, state_type: type) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def _with_hessian_by_differences(loss_function: LossFunction) -> LossFunction:
    """A score-function term has no valid second derivative, so differences replace it."""

    @jax.custom_jvp
    def compute_gradient(parameters: Any) -> Any:
        return jax.grad(loss_function)(parameters)

    @compute_gradient.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        def compute_at(offset: Array) -> Any:
            return jax.grad(loss_function)(optax.tree.add_scale(primals[0], offset, tangents[0]))

        ends = jax.lax.map(compute_at, jnp.array([_HESSIAN_STEP, -_HESSIAN_STEP]))
        return (
            jax.tree.map(lambda pair: pair.mean(0), ends),
            jax.tree.map(lambda pair: (pair[0] - pair[1]) / (2 * _HESSIAN_STEP), ends),
        )

    wrapped = jax.custom_vjp(lambda parameters: loss_function(parameters))
    wrapped.defvjp(
        lambda parameters: (loss_function(parameters), parameters),
        lambda parameters, weight: (optax.tree.scale(weight, compute_gradient(parameters)),),
    )
    return wrapped


def compute_updates(
    optimizer: Any,
    state: Any,
    parameters: Any,
    shard_gradients: Any,
    loss: Array,
    loss_function: LossFunction,
) -> tuple[Any, Any]:
    """Return the updates and the new state. `shard_gradients` have a leading axis of shards."""
    gradient = jax.tree.map(lambda leaf: leaf.mean(0), shard_gradients)
    # Line searches and SAM reject keyword arguments that they do not use.
    extras: dict[str, Any] = {"value": loss, "grad": gradient, "value_fn": loss_function}
    if _find_states(state, contrib.SAMState):
        extras = {"grad_fn": lambda at, _: jax.grad(loss_function)(at)}
    if _find_states(state, contrib.SophiaState):
        extras["obj_fn"] = _with_hessian_by_differences(loss_function)
    if _find_states(state, contrib.DifferentiallyPrivateAggregateState):
        gradient = shard_gradients
    return optax.with_extra_args_support(optimizer).update(gradient, state, parameters, **extras)


def get_evaluation_parameters(state: Any, parameters: Any) -> Any:
    """Return a schedule-free optimizer's average, and otherwise `parameters`."""
    for inner in _find_states(state, contrib.ScheduleFreeState):
        if len({jax.tree.structure(tree) for tree in (inner.z, parameters)}) == 1:
            return contrib.schedule_free_eval_params(inner, parameters)
    return parameters


def take_trial_step(optimizer: Any, parameters: Any) -> tuple[Any, Any]:
    """Return one step on a linear loss. Tracing it rejects an optimizer that cannot be used."""
    gradients = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), parameters)
    try:
        state, loss = optimizer.init(parameters), optax.tree.sum(parameters)
        result = compute_updates(optimizer, state, parameters, gradients, loss, optax.tree.sum)
        shapes = jax.tree.map(jnp.shape, (result[0], parameters))
        if shapes[0] != shapes[1]:
            raise ValueError(f"its updates have the shapes {shapes[0]}, not {shapes[1]}")
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"optimizer cannot be used ({error}). Its update receives the gradient, the state and "
            "the parameters, and may use value, grad and value_fn; try optax.adam(0.02)"
        ) from error
    return result
