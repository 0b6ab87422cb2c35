"""Checks the members that restate a model in another form, such as `branches` and `equalize`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from jaxsmc.linear import LinearModel
from jaxsmc.model import Remembering, State
from jaxsmc.rates.consistency.contrasts import (
    FeaturePair,
    differs,
    has_different_distributions,
    is_frequent,
)
from jaxsmc.rates.consistency.densities import compute_state_features
from jaxsmc.rates.consistency.features import find_distinct_lanes, flatten, select_features
from jaxsmc.rates.consistency.sampler import BatchSampler, Step, take_lanes
from jaxsmc.sources.alphabet import log_noise

_MAX_LISTED_ELEMENTS = 2**24  # in one batch
_PROBABILITY_TOLERANCE = 1e-3
_MAX_REPORTED_CANDIDATES = 32
_MAX_MISMATCH_FRACTION = 0.01  # of the lanes of an identity, which rounding can break at an edge


def _check_listing(
    sampler: BatchSampler, listing_name: str, sampler_name: str, arguments: tuple
) -> None:
    """Check that `listing_name` returns the values that `sampler_name` draws, with their odds."""
    num_lanes, lanes = sampler.num_lanes, np.arange(sampler.num_lanes)
    function = getattr(sampler.model, listing_name)
    shapes = jax.eval_shape(lambda *row: function(*row), *take_lanes(arguments, 0))
    if sum(leaf.size for leaf in jax.tree.leaves(shapes)) * num_lanes > _MAX_LISTED_ELEMENTS:
        return
    values, log_probabilities = sampler.call(listing_name, *arguments)
    probabilities = np.exp(log_probabilities.astype(float))
    totals = probabilities.sum(1)
    if (is_wrong := np.abs(totals - 1) > _PROBABILITY_TOLERANCE).any():
        raise sampler.make_error(
            f"{listing_name} returns probabilities that sum to {totals[is_wrong][0]:.4g}; return "
            "log probabilities whose exponentials sum to 1"
        )
    merged = jax.tree.map(lambda leaf: leaf.reshape(probabilities.size, -1), values)
    listed = flatten(merged, probabilities.size).reshape(-1, *probabilities.shape)
    cumulative = probabilities.cumsum(1) / totals[:, None]

    def match(points: np.ndarray, index: Any = slice(None)) -> np.ndarray:
        """Return which listed values equal `points`, with axes [lane, value]."""
        points = points[..., None]
        is_equal = np.abs(listed[:, index] - points) <= 1e-4 * (1 + np.abs(points))
        return is_equal.all(0) & (probabilities[index] > 0)

    def draw(index: Any = slice(None)) -> np.ndarray:
        return flatten(sampler.draw(sampler_name, *take_lanes(arguments, index)), num_lanes)

    def measure_frequencies(lane: int) -> tuple[np.ndarray, np.ndarray]:
        index = np.full(num_lanes, lane)
        return probabilities[lane], match(draw(index), index).mean(0)

    def compute_features(points: np.ndarray) -> np.ndarray:
        matches = match(points)
        probability = (probabilities * matches).sum(1)
        indicators = matches[:, :: -(-matches.shape[1] // 8)].T
        return np.vstack([probability, matches.argmax(1), indicators])

    def draw_pair(_: int) -> FeaturePair:
        index = (cumulative[:, :-1] <= sampler.rng.random((num_lanes, 1))).sum(1)
        first, second = map(compute_features, (draw(), listed[:, lanes, index]))
        return FeaturePair(first, second, select_features(arguments, num_lanes))

    if is_frequent(lambda: ~match(draw()).any(1)):
        raise sampler.make_error(
            f"{listing_name} does not describe {sampler_name}: it omits "
            f"{np.mean(~match(draw()).any(1)):.1%} of the draws, or gives them zero probability"
        )
    if has_different_distributions(draw_pair):
        candidates = find_distinct_lanes(arguments, num_lanes)[:_MAX_REPORTED_CANDIDATES]
        stated, frequencies = max(
            map(measure_frequencies, candidates), key=lambda pair: np.abs(pair[0] - pair[1]).max()
        )
        raise sampler.make_error(
            f"{listing_name} does not describe {sampler_name}: in one case it gives the "
            f"probabilities {stated.round(3)}, and those values are drawn with the frequencies "
            f"{frequencies.round(3)}. Correct one of them"
        )


def check_branches(sampler: BatchSampler, step: Step) -> None:
    _check_listing(sampler, "branches", "transition", (step.previous, step.x))


def check_initial_branches(sampler: BatchSampler, step: Step) -> None:
    _check_listing(sampler, "initial_branches", "initial", ())


def check_regime_branches(sampler: BatchSampler, step: Step) -> None:
    regime = sampler.call("linear_parts", step.previous).regime
    _check_listing(sampler, "regime_branches", "next_regime", (regime, step.x))


def check_initial_regime_branches(sampler: BatchSampler, step: Step) -> None:
    _check_listing(sampler, "initial_regime_branches", "initial_regime", ())


def _check_equal_likelihood(
    sampler: BatchSampler, step: Step, function: Callable[..., Any], description: str
) -> None:
    """Compare `function` with `log_likelihood`, at the true input and at others."""
    lanes = np.arange(sampler.num_lanes)
    arguments = step.state, take_lanes(step.x, np.where(lanes % 2, lanes, lanes[::-1])), step.y
    values, expected = (sampler.score(each, *arguments) for each in (function, "log_likelihood"))
    # Far in the tail either may be clipped, or rounded, with no effect on a rate.
    is_wrong = differs(values, expected) & (
        np.fmax(values, expected) > np.median(expected[1::2]) - 20
    )
    if is_wrong.mean() > _MAX_MISMATCH_FRACTION:
        lane = is_wrong.argmax()
        raise sampler.make_error(
            f"{description} does not describe log_likelihood: in one case it gives "
            f"{values[lane]:.4g} nats for {expected[lane]:.4g}. Correct it, or remove it"
        )


def _score_equalized(model: Any, state: State, x: Any, y: Any) -> Array:
    real, imag, n0, log_scale = model.equalize(state, y)
    return log_noise(real - x.real, imag - x.imag, n0) + log_scale


def check_equalize(sampler: BatchSampler, step: Step) -> None:
    if sampler.source:
        _check_equal_likelihood(sampler, step, _score_equalized, "equalize")


def _check_equal_transition(
    sampler: BatchSampler, step: Step, function: Callable[..., Any], description: str
) -> None:
    def draw_pair(_: int) -> FeaturePair:
        draws = [sampler.draw(each, step.previous, step.x) for each in (function, "transition")]
        first, second = compute_state_features(sampler, step, draws)
        return FeaturePair(first, second, select_features(step[:2], sampler.num_lanes))

    if has_different_distributions(draw_pair):
        raise sampler.make_error(
            f"{description} does not describe transition: their next states have different "
            "distributions. Correct it, or remove it"
        )


def _score_prepared(model: Any, state: State, x: Any, y: Any) -> Array:
    return model.prepared().log_likelihood(state, x, y)


def _move_prepared(model: Any, key: Array, state: State, x: Any) -> State:
    return model.prepared().transition(key, state, x)


def check_prepared(sampler: BatchSampler, step: Step) -> None:
    _check_equal_likelihood(sampler, step, _score_prepared, "prepared()")
    _check_equal_transition(sampler, step, _move_prepared, "prepared()")


def check_linear_system(sampler: BatchSampler, step: Step) -> None:
    """The Kalman filters read `linear_system`, and the simulator reads the replaced methods."""
    cls = type(sampler.model)
    if not issubclass(cls, LinearModel) or sampler.has("observe"):
        return
    if cls.log_likelihood is not LinearModel.log_likelihood:
        _check_equal_likelihood(sampler, step, LinearModel.log_likelihood, "linear_system")
    if cls.transition is not LinearModel.transition:
        _check_equal_transition(sampler, step, LinearModel.transition, "linear_system")


def check_angle_step(sampler: BatchSampler, step: Step) -> None:
    std = float(sampler.model.angle_step())

    def draw_pair(_: int) -> FeaturePair:
        drawn = sampler.move(step.previous, step.x).astype(float) - step.previous
        steps = np.angle(
            np.exp(1j * np.stack([drawn, std * ndtri(sampler.rng.random(len(drawn)))]))
        )
        # Rounding hides a smaller step.
        first, second = np.round(steps[:, None] / max(std, 1e-2), 2)
        return FeaturePair(first, second, select_features(step[:2], sampler.num_lanes))

    if jnp.shape(step.state) == (sampler.num_lanes,) and has_different_distributions(draw_pair):
        raise sampler.make_error(
            f"angle_step() does not describe transition: the steps are not N(0, {std:.4g}^2). "
            "Correct it, or remove it"
        )


def check_rotation_invariance(sampler: BatchSampler, step: Step) -> None:
    """A `Grid` relies on it for the turns that keep the source."""
    source = sampler.source
    if not source or (order := min(source.marginal.rotational_symmetry(), 8)) == 1:
        return
    angle = np.float32(2 * np.pi / order)
    factor = np.exp(1j * angle) if np.iscomplexobj(step.x) else -1
    rotated_x = (factor * step.x).astype(step.x.dtype)
    y = sampler.draw("emit", step.state, rotated_x)
    expected = sampler.score("log_likelihood", step.state, rotated_x, y)
    fractions = (
        differs(sampler.score("log_likelihood", step.state + each, step.x, y), expected).mean()
        for each in (angle, -angle)
    )
    if min(fractions) > 10 * _MAX_MISMATCH_FRACTION:
        raise sampler.make_error(
            f"rotation_invariant is set, but rotating x by 1/{order} of a turn does not change "
            "log_likelihood as rotating the state does. Remove rotation_invariant"
        )


def check_remembered_outputs(sampler: BatchSampler, step: Step) -> None:
    """Check the contract of `Remembering`, on which `Exact` relies."""
    if not isinstance(step.state, Remembering):
        return

    def differ(first: Any, second: Any) -> bool:
        first, second = (flatten(each, sampler.num_lanes) for each in (first, second))
        return not np.allclose(first, second, rtol=1e-4, equal_nan=True)

    seed, others = sampler.draw_seed(), sampler.rng.permutation(sampler.num_lanes)
    other_x, other_hidden = take_lanes((step.x, step.state.hidden), others)
    swapped = step.previous._replace(outputs=take_lanes(step.previous.outputs, others))
    moved, swapped_moved = (sampler.move(each, step.x, seed) for each in (step.previous, swapped))
    observed = sampler.observe(step.state, step.x, step.y)
    other_observed = sampler.observe(step.state._replace(hidden=other_hidden), other_x, step.y)
    faults = {
        "transition changes `outputs`": (moved.outputs, step.previous.outputs),
        "transition makes `hidden` depend on `outputs`": (moved.hidden, swapped_moved.hidden),
        "observe changes `hidden`": (observed.hidden, step.state.hidden),
        "observe makes `outputs` depend on `hidden` or x": (
            observed.outputs,
            other_observed.outputs,
        ),
    }
    for fault, pair in faults.items():
        if differ(*pair):
            raise sampler.make_error(f"{fault}, which Remembering forbids; use a plain tuple")
