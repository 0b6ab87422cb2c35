"""Calls of every function that a model, a source or a resampling rule offers, for fingerprints.

A new optional member must be added to one of the tables here, or an edit to it is not detected.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxsmc.model import Model, State, draw_initial
from jaxsmc.source import Source

Signatures = Mapping[str, str | None]
"""The names of each member's arguments, separated by spaces; None for an attribute."""

_MODEL_FLAGS: Signatures = dict.fromkeys(inspect.get_annotations(Model))
TRACED_MODEL_MEMBERS: Signatures = {
    **_MODEL_FLAGS,
    **dict.fromkeys(("initial_branches", "initial_regime_branches", "linear_prior"), ""),
    **dict.fromkeys(("prepared", "additive_noise", "absorb_gaussian_input", "angle_step"), ""),
    **dict.fromkeys(("phase", "linear_parts", "log_target", "extensions"), "state"),
    **dict.fromkeys(("branches", "transition_moments"), "state x"),
    **dict.fromkeys(("equalize", "log_likelihood_gaussian"), "state y"),
    **dict.fromkeys(("log_likelihood", "log_predictive", "observe"), "state x y"),
    **dict.fromkeys(("controls", "log_draws"), "state next_state x y"),
    **dict.fromkeys(("linear_system", "regime_branches"), "regime x"),
    "transition": "key state x",
    "log_transition": "state x next_state",
    "propose": "key state x y",
    "log_proposal": "state x y next_state",
    "proposal_level": "key state x y next_state",
    "propose_independent": "key x y",
    "log_independent": "x y state",
    "initial_regime": "key",
    "next_regime": "key regime x",
    "associations": "y",
    "moments": "states weights",
}
HOST_MODEL_MEMBERS: Signatures = {
    **_MODEL_FLAGS,
    **dict.fromkeys(("memory", "lead_in", "proposal_gain", "is_coherent", "gaussian_rate"), ""),
    **dict.fromkeys(("inputs", "equivalent", "noise_filter", "angle_step"), ""),
    "coherent_rate": "marginal",
    "pilot_memory": "period",
}
TRACED_SOURCE_MEMBERS: Signatures = {
    **dict.fromkeys(("pilot", "data_share", "num_points", "is_gaussian", "density_terms")),
    **dict.fromkeys(("alphabet", "automaton"), ""),
    **dict.fromkeys(("log_drawn", "controls"), "x"),
    "stream": "keys cursor",
    "log_density": "number number number",
}
HOST_SOURCE_MEMBERS: Signatures = {"entropy": None, "time_constant": "", "rotational_symmetry": ""}


def call_member(owner: Any, name: str, signature: str | None, values: Mapping[str, Any]) -> Any:
    """Return the result of a member, None if it is absent, or the name of the error it raises.

    An error is reported later, by the code that needs the member.
    """
    try:
        member = getattr(owner, name, None)
        if signature is None or member is None:
            return member
        return member(*(values[argument] for argument in signature.split()))
    except Exception as error:
        return type(error).__name__


def _call_members(owner: Any, signatures: Signatures, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: call_member(owner, name, each, values) for name, each in signatures.items()}


def _draw_state(key: jax.Array, model: Model) -> State:
    """The barrier turns a constant initial state into a tracer, as it is in a filter."""
    return jax.lax.optimization_barrier(draw_initial(model, key))


def call_model_members(model: Model, x: Any, y: Any) -> dict[str, Any]:
    """`x` and `y` are one input and one output. If `y` is None, the model's own output is used."""
    key = jax.random.key(0)
    state = _draw_state(key, model)
    values = {"key": key, "state": state, "next_state": jax.lax.optimization_barrier(state), "x": x}
    output = call_member(model, "emit", "key state x", values)
    values |= {
        "y": output if y is None and not isinstance(output, str) else y,
        "regime": getattr(call_member(model, "linear_parts", "state", values), "regime", None),
        "states": jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (2,)), state),
        "weights": jax.lax.full((2,), 0.5),
    }
    results = _call_members(model, TRACED_MODEL_MEMBERS, values)
    if results["proposal_level"] is not None:
        results["propose_at_level"] = _propose_at_level(model, values)
    return results | {"initial": state, "emit": output}


def _propose_at_level(model: Any, values: Mapping[str, Any]) -> Any:
    try:
        arguments = (values[name] for name in ("key", "state", "x", "y"))
        return model.propose(*arguments, level=jax.random.uniform(values["key"]))
    except Exception as error:
        return type(error).__name__


def call_source_members(source: Source) -> dict[str, Any]:
    key = jax.random.key(0)
    values = {"x": source.draw(key), "cursor": source.begin(key)}
    values |= {"keys": jax.random.split(key), "number": jax.random.uniform(key)}
    return _call_members(source, TRACED_SOURCE_MEMBERS, values) | values


def call_resampling_members(resampling: Any, model: Model) -> dict[str, Any]:
    key = jax.random.key(0)
    step, age = jax.lax.optimization_barrier((jnp.int32(0), jnp.int32(0)))
    values = {"state": _draw_state(key, model), "step": step, "age": age}
    values["log_weights"] = jax.random.uniform(key, (16,))
    signatures = {"rule": "log_weights step age", "priority": "state step"}
    return _call_members(resampling, signatures, values)


def call_statistic(statistic: Any, model: Model) -> Any:
    return statistic(_draw_state(jax.random.key(0), model))
