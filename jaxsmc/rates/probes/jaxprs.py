"""Analyses of a model's jaxpr: the effect of rounding, and which outputs can jump."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_STEP_FUNCTIONS = {"floor", "ceil", "round", "sign", "rem"}
_ROUNDED_OPERATIONS = {
    *("add", "sub", "mul", "div", "dot_general", "reduce_sum", "cumsum"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "lgamma"),
    *("sin", "cos", "tan", "tanh", "atan2", "logistic", "erf", "erfc"),
}
_ELEMENTWISE_OPERATIONS = {
    *(_ROUNDED_OPERATIONS - {"dot_general", "reduce_sum", "cumsum"}),
    *_STEP_FUNCTIONS,
    *("neg", "abs", "min", "max", "clamp", "select_n", "convert_element_type", "copy"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"),
}
_INDEX_OPERANDS = {
    **dict.fromkeys(("slice", "squeeze", "reshape", "broadcast_in_dim", "transpose"), slice(0)),
    **dict.fromkeys(("concatenate", "split", "stack", "unstack", "rev"), slice(0)),
    **dict.fromkeys(("gather", "scatter"), slice(1, 2)),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}
"""Of the operations that only move elements."""
_CONSTANT, _VARYING, _JUMPING = 0.0, 1.0, 2.0


def _interpret(
    closed: Any, arguments: Sequence[Any], lift: Callable[[Any], Any], rule: Callable[..., Any]
) -> list[Any]:
    """Evaluate a closed jaxpr with `rule(jaxpr, equation, inputs)`, and inline its nested calls.

    `lift` converts a constant to a value of the rule's kind.
    """
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, map(lift, closed.consts), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Any:
        return lift(var.val) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if parameter := _CALLS.get(equation.primitive.name):
            outputs = _interpret(equation.params[parameter], inputs, lift, rule)
        else:
            outputs = rule(jaxpr, equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _evaluate_equation(jaxpr: Any, equation: Any, inputs: Sequence[Any]) -> list[Any]:
    pairs = zip(equation.invars, inputs, strict=True)
    values = {var: value for var, value in pairs if not isinstance(var, Literal)}
    part = jaxpr.replace(
        eqns=[equation], constvars=[], invars=list(values), outvars=equation.outvars
    )
    return jax.core.eval_jaxpr(part, [], *values.values())


def evaluate_with_rounding_noise(
    function: Callable[..., Array], signs: Array, *arguments: Any
) -> tuple[Array, Array]:
    """Return `function(*arguments)`, and its value if each rounding were off by one more ulp.

    The arguments and all results that depend on them are perturbed, up or down by the bits of the
    uint32 `signs`. Comparisons and step functions keep their unperturbed results, so a probability
    mass at one floating-point value is not mistaken for a narrow density.
    """
    count = 0

    def perturb(value: Any) -> Any:
        nonlocal count
        if not _is_inexact((value := jnp.asarray(value)).dtype):
            return jnp.copy(value)  # a new object marks it as depending on the arguments
        count += 1
        eps = jnp.finfo(value.dtype).eps
        return value + value * jnp.where((signs >> count % 32) & 1, eps, -eps)

    def evaluate_twice(jaxpr: Any, equation: Any, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        exact = _evaluate_equation(jaxpr, equation, [pair[0] for pair in inputs])
        is_smooth = [_is_inexact(var.aval.dtype) for var in equation.outvars]
        if name in _STEP_FUNCTIONS or not any(is_smooth) or all(a is b for a, b in inputs):
            return list(zip(exact, exact, strict=True))
        noisy = _evaluate_equation(jaxpr, equation, [pair[1] for pair in inputs])
        noisy = list(map(perturb, noisy)) if name in _ROUNDED_OPERATIONS else noisy
        rows = zip(exact, noisy, is_smooth, strict=True)
        return [(a, b if smooth else a) for a, b, smooth in rows]

    pairs = [(leaf, perturb(leaf)) for leaf in jax.tree.leaves(arguments)]
    closed = jax.make_jaxpr(function)(*arguments)
    return _interpret(closed, pairs, lambda constant: (constant, constant), evaluate_twice)[0]


class _Dependencies(NamedTuple):
    """Indices of a function's flattened arguments."""

    any_path: frozenset[int] = frozenset()
    discontinuous: frozenset[int] = frozenset()


def _is_discontinuous(equation: Any) -> bool:
    """Unsigned integers do not count, since they are the bits of a continuous random draw."""
    if equation.primitive.name in _STEP_FUNCTIONS:
        return True
    dtypes = [var.aval.dtype for var in equation.outvars]
    return any(jnp.issubdtype(d, kind) for d in dtypes for kind in (jnp.bool, jnp.signedinteger))


def find_jump_sources(function: Callable[..., Any], *arguments: Any) -> list[frozenset[int]]:
    """Return for each output leaf the argument leaves that reach it through a discrete decision."""

    def propagate(jaxpr: Any, equation: Any, inputs: list[_Dependencies]) -> list[_Dependencies]:
        sources = frozenset[int]().union(*(each.any_path for each in inputs))
        jumps = frozenset[int]().union(*(each.discontinuous for each in inputs))
        result = _Dependencies(sources, sources if _is_discontinuous(equation) else jumps)
        return [result] * len(equation.outvars)

    closed = jax.make_jaxpr(function)(*arguments)
    inputs = [_Dependencies(frozenset([index])) for index in range(len(closed.jaxpr.invars))]
    outputs = _interpret(closed, inputs, lambda _: _Dependencies(), propagate)
    return [each.discontinuous for each in outputs]


def find_jumping_elements(function: Callable[..., Any], arguments: tuple, varies: tuple) -> Any:
    """Return which output elements a varying element reaches through a discrete decision.

    It refines `find_jump_sources` for arrays whose elements differ, as [wrapped phase, frequency]
    does. `varies` has a mask, or one flag, for each leaf of `arguments`.
    """

    def propagate(jaxpr: Any, equation: Any, inputs: list[Any]) -> list[Any]:
        name, positions = equation.primitive.name, range(len(inputs))
        values = _evaluate_equation(jaxpr, equation, [value for value, _ in inputs])
        levels = [jnp.full(jnp.shape(value), level, jnp.float32) for value, level in inputs]
        if name in _INDEX_OPERANDS:
            indices = positions[_INDEX_OPERANDS[name]]
            operands = [inputs[i][0] if i in indices else levels[i] for i in positions]
            moved = jax.tree.leaves(equation.primitive.bind(*operands, **equation.params))
            is_fixed = jnp.array([(levels[i] == _CONSTANT).all() for i in indices], bool).all()
            moved = [jnp.where(is_fixed & ~jnp.isnan(each), each, _JUMPING) for each in moved]
            return list(zip(values, moved, strict=True))
        if name not in _ELEMENTWISE_OPERATIONS:
            levels = [level.max(initial=_CONSTANT) for level in levels]
        level = reduce(jnp.maximum, levels, jnp.float32(_CONSTANT))
        if _is_discontinuous(equation):
            level = jnp.where(level > _CONSTANT, _JUMPING, level)
        return [(value, level) for value in values]

    closed = jax.make_jaxpr(function)(*arguments)
    levels = [jnp.where(mask, _VARYING, _CONSTANT) for mask in jax.tree.leaves(varies)]
    inputs = list(zip(jax.tree.leaves(arguments), levels, strict=True))
    outputs = _interpret(closed, inputs, lambda constant: (constant, _CONSTANT), propagate)
    return [jnp.full(jnp.shape(value), level == _JUMPING) for value, level in outputs]
