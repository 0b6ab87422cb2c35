"""Check a model against its contract by shapes alone, before anything is compiled."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxsmc.checks import as_array, is_traced
from jaxsmc.errors import ModelError
from jaxsmc.filters.tracing import by_shapes
from jaxsmc.model import Model, State, draw_initial, optional
from jaxsmc.source import Source


def _describe(tree: Any) -> str:
    return str(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", tree)).replace("'", "")


def check_model(model: Any, name: str = "model") -> None:
    if not isinstance(model, Model):
        hint = "call it with its parameters" if callable(model) else "subclass jaxsmc.Model"
        raise ValueError(f"{name} must be an instance of a Model; got {model!r}: {hint}")
    for field in dataclasses.fields(model):
        if field.metadata.get("scalar") and (shape := np.shape(getattr(model, field.name))):
            raise ValueError(
                f"{field.name} must be one number; got shape {shape}. Use sweep or jax.vmap for "
                "several values, or annotate the field as jax.Array"
            )


def check_source(source: Any) -> None:
    if not isinstance(source, Source):
        raise ValueError(
            "source must be a source, such as psk(M), qam(M), symbols(M), gaussian() or "
            f"Constellation(points); got {source!r}"
        )


def check_inputs(model: Any, source: Source | None, inputs: Any = None) -> None:
    """Require a model that lists its `inputs` to get no others."""
    if not optional(model, "inputs"):
        return
    if source is not None:
        inputs = [source.alphabet()[0] if source.num_points else np.nan, source.pilot]
    allowed = np.asarray(model.inputs())
    for values in map(np.asarray, [] if is_traced(inputs) else jax.tree.leaves(inputs)):
        if (strangers := values[~np.isin(values, allowed)]).size:
            got = "a continuous input" if np.isnan(strangers[0]) else f"{strangers[0].round(4):g}"
            raise ValueError(
                f"{type(model).__name__} takes the inputs {allowed.min()} to {allowed.max()}, and "
                f"got {got}; use a source of integers, such as symbols({len(allowed)})"
            )


@by_shapes
def state_shape(model: Model, x: Any) -> State:
    """The shapes of the state, which `transition` must keep. `x` is one input, or its shape."""
    key = jax.random.key(0)
    first = eqx.filter_eval_shape(draw_initial, model, key)
    second = eqx.filter_eval_shape(
        lambda model, *rest: jax.tree.map(jnp.asarray, model.transition(*rest)),
        model,
        key,
        first,
        x,
    )
    if _describe(first) != _describe(second):
        raise ModelError(
            f"{type(model).__name__}.initial returns {_describe(first)} but transition returns "
            f"{_describe(second)}; both must have the same structure, shapes and dtypes"
        )
    return first


@by_shapes
def check_scoring(model: Model, state: State, x: Any, y: Any) -> None:
    """Require `log_likelihood` to give one real number for one step's x and y."""
    try:
        score = _result(model, "log_likelihood", state, x, y)
    except TypeError as error:
        if y is None:
            raise ValueError(
                f"{type(model).__name__}.log_likelihood reads an output, and got none; pass y"
            ) from error
        error.add_note(f"log_likelihood was given one step of y, {_describe(y)}; check its shape")
        raise
    if not _is_real_number(score):
        raise ModelError(
            f"{type(model).__name__}.log_likelihood must return one real number; got "
            f"{_describe(score)} for y of {_describe(y)}. Check the shape of y, or sum the terms"
        )


def _result(model: Model, member: str, *arguments: Any) -> Any:
    def call(model: Model, *arguments: Any) -> Any:
        return jax.tree.map(jnp.asarray, getattr(model, member)(*arguments))

    return eqx.filter_eval_shape(call, model, *arguments)


def _is_real_number(value: Any) -> bool:
    return getattr(value, "shape", None) == () and value.dtype.kind != "c"


@by_shapes
def check_members(model: Model, x: Any, y: Any, *members: str) -> None:
    """Require those of the optional `members` that the model has to return the right shapes."""
    key, state = jax.eval_shape(jax.random.key, 0), state_shape(model, x)
    draws = {
        "observe": (state, x, y),
        "propose": (key, state, x, y),
        "propose_independent": (key, x, y),
    }
    densities = {
        "log_transition": (state, x, state),
        "log_proposal": (state, x, y, state),
        "log_predictive": (state, x, y),
        "log_independent": (x, y, state),
    }
    for member in (member for member in members if optional(model, member)):
        if member in draws:
            found, wanted = _result(model, member, *draws[member]), f"a state, {_describe(state)}"
            fits = _describe(found) == _describe(state)
        elif member in densities:
            found, wanted = _result(model, member, *densities[member]), "one real number"
            fits = _is_real_number(found)
        else:
            one = state if member == "branches" else _result(model, "linear_parts", state).regime
            found = _result(model, member, one, x)
            wanted = f"n values like {_describe(one)}, stacked, and n log probabilities"
            fits = _is_listing(found, one)
        if not fits:
            raise ModelError(
                f"{type(model).__name__}.{member} must return {wanted}; got {_describe(found)}"
            )


def _is_listing(found: Any, one: Any) -> bool:
    if not (isinstance(found, tuple | list) and len(found) == 2):
        return False
    values, log_probabilities = found
    count = np.shape(log_probabilities)
    stacked = jax.tree.map(lambda leaf: (*count, *leaf.shape), one)
    return len(count) == 1 and jax.tree.map(np.shape, values) == stacked


@by_shapes
def _get_output_shape(model: Model, source: Source | None, x: Any) -> Any:
    """Return the shapes that `emit` draws; None if it is absent or faulty, which is told later."""
    key = jax.eval_shape(jax.random.key, 0)
    try:
        if source is not None:
            x = eqx.filter_eval_shape(lambda source, key: source.draw(key), source, key)
        return _result(model, "emit", key, state_shape(model, x), x)
    except Exception:
        return None


def promote_integer_outputs(model: Model, source: Source | None, inputs: Any, y: Any) -> Any:
    """Return `y` with its integers in the dtype that `emit` draws, if that is wider.

    Arithmetic on raw samples, such as `y**2` for int16, would otherwise overflow silently.
    """
    leaves, structure = jax.tree.flatten(y)
    if not any(leaf.dtype.kind in "iu" for leaf in leaves):
        return y
    drawn = _get_output_shape(model, source, one_step(inputs))
    if len({jax.tree.structure(drawn), structure}) > 1:
        drawn = y

    def promote(leaf: Any, example: Any) -> Any:
        if leaf.dtype.kind not in "iu":
            return leaf
        dtype = jnp.promote_types(leaf.dtype, example.dtype)
        dtype = jax.dtypes.canonicalize_dtype(float if dtype.kind in "fc" else dtype)
        if dtype == leaf.dtype:
            return leaf
        return as_array((leaf if is_traced(leaf) else np.asarray(leaf)).astype(dtype))

    return jax.tree.map(promote, y, drawn)


def one_step(sequence: Any) -> Any:
    """The shapes of one step of a sequence."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), sequence)


def check_same_steps(sequence: Any, earlier: Any) -> None:
    """Require the steps of (y, inputs) to keep their shapes, and to stay real if they were."""
    new, old = one_step(sequence), one_step(earlier)
    if jax.tree.map(np.shape, new) != jax.tree.map(np.shape, old) or any(
        a.dtype.kind == "c" != b.dtype.kind
        for a, b in zip(*map(jax.tree.leaves, (new, old)), strict=True)
    ):
        raise ValueError(
            f"each step's (y, input) must be like the first, {_describe(old)}; got {_describe(new)}"
        )


def as_sequence(name: str, sequence: Any) -> tuple[Any, int]:
    """Arrays with time along their first axis, and their common length. A list is one array."""
    try:
        sequence = jax.tree.map(as_array, sequence, is_leaf=lambda node: isinstance(node, list))
    except (TypeError, ValueError):
        gaps = ", and NaN, not None or a mask, where one is missing" * (name == "y")
        raise ValueError(
            f"{name} must hold numbers, with the same shape at every step{gaps}"
        ) from None
    lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in jax.tree.leaves(sequence)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"{name} must have at least one step, with time along the first axis of each array; "
            f"got {_describe(sequence)}"
        )
    return sequence, lengths.pop()


def nan_error(model: Model, step: int | None = None) -> ModelError:
    members = (
        "log_target is"
        if optional(model, "log_target")
        else "transition, emit and log_likelihood are"
    )
    position = "" if step is None else f" at step {step}"
    return ModelError(
        f"{type(model).__name__} gave NaN (or a likelihood of +inf){position}; check its "
        f"parameters, and that {members} defined for every state"
    )
