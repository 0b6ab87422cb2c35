"""Move the work that does not depend on a loop's state out of the loop.

On a GPU, XLA does not hoist loop invariants, and launches a kernel at every step for each small
computation on a model's parameters, the step's key or its observation.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

Body = Callable[[Any, Any], tuple[Any, Any]]

_MAX_STEP_ELEMENTS = 2  # the words of a key


def _count_elements(variables: list[Any]) -> int:
    return max((math.prod(variable.aval.shape) for variable in variables), default=0)


def _list_operands(equations: list[Any], results: list[Any]) -> dict[Any, None]:
    """Return the variables that `equations` read and the `results`, as an ordered set."""
    atoms = [*(atom for equation in equations for atom in equation.invars), *results]
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal))


def _partition_equations(program: Any, state_count: int) -> tuple[list[Any], ...]:
    """Return the equations to run once, those to run for all steps at once, and the others.

    Broadcasts stay in the loop, where they cost no memory. So do the arrays of a step, because
    hoisting stores a value for every step.
    """
    in_loop, per_step = set(program.invars[:state_count]), set(program.invars[state_count:])
    invariant_equations, step_equations, loop_equations = [], [], []
    for equation in program.eqns:
        operands, size = _list_operands([equation], []).keys(), _count_elements(equation.outvars)
        is_broadcast = equation.primitive.name == "broadcast_in_dim" and size > 1
        is_varying = not operands.isdisjoint(per_step)
        is_stateful = equation.effects or not operands.isdisjoint(in_loop)
        if is_stateful or is_broadcast or (is_varying and size > _MAX_STEP_ELEMENTS):
            loop_equations.append(equation)
            in_loop.update(equation.outvars)
        elif is_varying:
            step_equations.append(equation)
            per_step.update(equation.outvars)
        else:
            invariant_equations.append(equation)
    return invariant_equations, step_equations, loop_equations


def _group_scalars(variables: list[Any]) -> list[list[Any]]:
    """Group the scalars by type. One kernel slices a step from all that are stacked together."""
    groups: dict[Any, list[Any]] = {}
    for variable in variables:
        groups.setdefault(variable if variable.aval.shape else variable.aval, []).append(variable)
    return list(groups.values())


def hoist_stateless_work(body: Body, state: Any, inputs: Any) -> tuple[Body, Any]:
    """Return a body and inputs for which `lax.scan` from `state` gives the same results."""
    step_inputs = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), inputs
    )
    closed, result = jax.make_jaxpr(body, return_shape=True)(state, step_inputs)
    program: Any = closed.jaxpr
    state_count = len(jax.tree.leaves(state))
    state_variables, input_variables = program.invars[:state_count], program.invars[state_count:]
    if any(
        (before.aval.shape, before.aval.dtype) != (after.aval.shape, after.aval.dtype)
        for before, after in zip(state_variables, program.outvars, strict=False)
    ):  # lax.scan promotes the state's type and traces again, or reports the mismatch
        return body, inputs

    invariant_equations, step_equations, loop_equations = _partition_equations(program, state_count)
    invariant_variables = [var for equation in invariant_equations for var in equation.outvars]
    step_variables = [var for equation in step_equations for var in equation.outvars]
    operands = _list_operands(loop_equations, program.outvars)
    groups = _group_scalars([var for var in (*input_variables, *step_variables) if var in operands])
    scanned_variables = [var for group in groups for var in group]

    def evaluate(equations: list[Any], variables: list[Any], values: Any, outputs: Any) -> Any:
        part = program.replace(eqns=equations, invars=variables, outvars=outputs)
        return jax.core.eval_jaxpr(part, closed.consts, *values)

    invariants = evaluate(invariant_equations, [], [], invariant_variables)

    def prepare_step(*values: Any) -> Any:
        variables = [*invariant_variables, *input_variables]
        outputs = evaluate(step_equations, variables, [*invariants, *values], scanned_variables)
        remaining = iter(outputs)
        return [jnp.stack([next(remaining) for _ in group]) for group in groups]

    def run_step(state: Any, prepared: list[Any]) -> tuple[Any, Any]:
        variables = [*invariant_variables, *state_variables, *scanned_variables]
        values = [*invariants, *jax.tree.leaves(state), *itertools.chain(*prepared[1:])]
        outputs = evaluate(loop_equations, variables, values, program.outvars)
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    leaves = jax.tree.leaves(inputs)  # the first gives the length, even if the body reads no input
    return run_step, [leaves[0], *jax.vmap(prepare_step)(*leaves)]
