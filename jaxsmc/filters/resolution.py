"""Refuse outputs and inputs that change materially when they are rounded to float32.

What is material depends on the model's noise. Measuring that needs a compilation, so it is done
only for data that a test on the host finds suspect.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import FLOAT64_REMEDY, MAX_RELATIVE_SPACING, compute_spacing, is_traced
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.contract import as_sequence
from jaxsmc.filters.kernel import Posterior
from jaxsmc.model import Model, defines, draw_initial, optional
from jaxsmc.source import Source

_NUM_STATES = 8
_NUM_DRAWS = 64  # of the output, from each state
_MIN_STEPS = 16  # for the variation of a sequence to be measured
_SUSPECT_RELATIVE_SPACING = 1e-3
_SUSPECT_INCREMENT = -50  # nats: outputs so improbable may have been rounded away from the model
_MIN_LOG_DENSITY = 1e-3  # in absolute value
_FLOAT64_ROUNDING = 64 * np.finfo(float).eps


def _to_host_arrays(sequence: Any) -> list[np.ndarray]:
    return list(map(np.asarray, jax.tree.leaves(sequence, lambda node: isinstance(node, list))))


def _compute_variation(values: np.ndarray) -> np.ndarray:
    """Return the mean step size of each element. It is inf if the element is constant or rare."""
    steps = np.abs(np.diff(values + 0.0, axis=0))
    count = np.isfinite(steps).sum(0)
    variation = np.nansum(steps, 0) / np.maximum(count, 1)
    varies = variation > _FLOAT64_ROUNDING * np.nan_to_num(np.abs(values)).max(0)
    return np.where(varies & (count >= _MIN_STEPS), variation, np.inf)


def _is_suspect(values: np.ndarray, spacing: np.ndarray, increments: np.ndarray | None) -> bool:
    if not spacing.any():
        return False
    if (spacing.max(0) > _SUSPECT_RELATIVE_SPACING * _compute_variation(values)).any():
        return True
    if increments is None:
        return False
    # The density of y, times the spacing, is the probability of one float32 value.
    log_density = increments.max() / values[0].size
    is_resolved = log_density + np.log(spacing.max()) < np.log(_SUSPECT_RELATIVE_SPACING)
    return not (is_resolved and np.median(increments) > _SUSPECT_INCREMENT * values[0].size)


@jit_bounded
def _measure_outputs(
    model: Model, source: Source | None, posterior: Posterior, x: Any, shifted_x: Any
) -> tuple[Any, Any, Array]:
    """Return the output's noise, its change from `x` to `shifted_x`, and its log density.

    Each is a median over some states, which are the posterior's if that holds whole states.
    """

    def measure_state(key: Array, x: Any, shifted_x: Any) -> tuple[Any, Any, Array]:
        state_key, input_key, output_key = jax.random.split(key, 3)
        state = draw_initial(model, state_key)
        if len({jax.tree.structure(state), jax.tree.structure(posterior.states)}) == 1:
            index = jax.random.choice(state_key, len(posterior.weights), p=posterior.weights)
            state = jax.tree.map(lambda leaf: leaf[index], posterior.states)
        if source is not None:
            x = shifted_x = source.draw(input_key)

        def draw_output(keys: Array, x: Any) -> tuple[Any, Array]:
            moved = model.transition(keys[0], state, x)
            y = model.emit(keys[1], moved, x)
            return jax.tree.map(lambda leaf: 1.0 * leaf, y), model.log_likelihood(moved, x, y)

        keys = jax.random.split(output_key, (_NUM_DRAWS, 2))
        y, log_densities = jax.vmap(draw_output, (0, None))(keys, x)
        shifted_y = y if x is shifted_x else jax.vmap(draw_output, (0, None))(keys, shifted_x)[0]
        noise = jax.tree.map(lambda a: jnp.abs(a[1:] - a[:-1]).mean(0), y)
        change = jax.tree.map(lambda a, b: jnp.abs(a - b).mean(0), y, shifted_y)
        return noise, change, log_densities.mean()

    keys = jax.random.split(jax.random.key(0), _NUM_STATES)
    return jax.vmap(measure_state)(keys, x, shifted_x)


def _refuse_unresolved(name: str, values: np.ndarray, spacing: np.ndarray, scale: str) -> None:
    raise ValueError(
        f"{name} has values near {np.nanmax(np.abs(values)):.3g}, which float32 rounds to "
        f"multiples of {spacing.max():.2g}. That is too coarse for {scale}. Subtract the offset or "
        f"trend from {name} and from the model's parameters, {FLOAT64_REMEDY}"
    )


def _check_variation(name: str, values: np.ndarray, spacing: np.ndarray) -> None:
    """The test without a model: rounding must not erase the steps of a sequence."""
    if (spacing.max(0) > (variation := _compute_variation(values))).any():
        _refuse_unresolved(name, values, spacing, f"its steps of about {variation.min():.2g}")


def check_resolution(
    model: Model, source: Source | None, y: Any, inputs: Any, increments: Any, posterior: Posterior
) -> None:
    """Raise `ValueError` if float32 cannot resolve the caller's own `y` or `inputs`.

    `increments` and `posterior` are the filter's results for them.
    """
    outputs, xs = (
        [] if is_traced(sequence) else [(a, compute_spacing(a)) for a in _to_host_arrays(sequence)]
        for sequence in (y, inputs)
    )
    if not any(spacing.any() for _, spacing in outputs + xs):
        return
    can_measure = defines(model, "emit") and not is_traced(increments)
    increments = np.asarray(increments) if can_measure and len(increments) else None
    suspects = [
        (name, *pair)
        for name, pairs in (("y", outputs), ("inputs", xs))
        for pair in pairs
        if _is_suspect(*pair, increments)
    ]
    if not (suspects and can_measure):
        for suspect in suspects:
            _check_variation(*suspect)
        return

    # A model's noise may depend on its state, which is known only for the last steps.
    length = len(suspects[0][1])
    first_step = 0 if optional(model, "linear_system") else max(length - _NUM_STATES, 0)
    steps = np.linspace(first_step, length - 1, _NUM_STATES).astype(int)
    x = shifted_x = None
    if inputs is not None:
        leaves, structure = jax.tree.flatten(as_sequence("inputs", inputs)[0])
        leaves = [np.asarray(leaf)[steps] for leaf in leaves]
        shifted = [(a + b[steps]).astype(a.dtype) for a, (_, b) in zip(leaves, xs, strict=True)]
        x, shifted_x = (jax.tree.unflatten(structure, each) for each in (leaves, shifted))
    measured = _measure_outputs(model, source, posterior, x, shifted_x)
    *scales, log_density = jax.tree.map(lambda leaf: np.median(leaf, 0), measured)
    noises, changes = map(jax.tree.leaves, scales)

    for (values, spacing), noise in zip(outputs, noises, strict=False):
        spacing = spacing[first_step:]
        if np.shape(noise) != values.shape[1:]:
            continue
        if not np.all(noise):
            _check_variation("y", values, spacing)
            # Equal draws with a density, and not probability 1, lost their noise to rounding.
            is_continuous = _MIN_LOG_DENSITY < abs(log_density) < np.inf
            if is_continuous and spacing.max(0)[noise == 0].any():
                _refuse_unresolved("y", values, spacing, "the model's noise")
        if (is_coarse := (MAX_RELATIVE_SPACING * noise < spacing.max(0)) & (noise > 0)).any():
            scale = (
                f"the model's noise of about {np.min(noise, where=is_coarse, initial=np.inf):.2g}"
            )
            _refuse_unresolved("y", values, spacing, scale)
    for noise, change in zip(noises, changes, strict=True):
        if np.any((change > MAX_RELATIVE_SPACING * noise) & (noise > 0)):
            scale = f"the model, whose output then changes by about {np.max(change):.2g}"
            _refuse_unresolved("inputs", *max(xs, key=lambda pair: pair[1].max()), scale)
