"""Test whether an optimizer stopped at a maximum, or on a plateau, a saddle or a narrow ridge.

A variance that is far too small has almost no gradient in its logarithm, so a gradient alone cannot
tell. Parameters are those of `Space`, in which a step of 0.05 is modest.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_STEP_SIZES = 0.05 * 2.0 ** np.arange(12)  # the largest crosses the range of float32
_EDGE_RESOLUTION = 0.25
_MAX_DROP = 20  # nats; a line search ends this far below its start
_DIFFERENCE_STEP = 2e-3
_NUM_BACKTRACKS = 8

Objective = Callable[[np.ndarray], float]  # -inf where the model is not defined


class Candidate(NamedTuple):
    value: float
    parameters: np.ndarray


def _search_line(
    objective: Objective, start: Candidate, direction: np.ndarray, tolerance: float
) -> list[Candidate]:
    """Return the points that a search from `start` along `direction` evaluated."""
    candidates = []

    def compute_gain(step: float) -> float:
        parameters = start.parameters + step * direction
        candidates.append(Candidate(objective(parameters), parameters))
        return candidates[-1].value - start.value

    level_step, lower_step = 0.0, math.inf
    for step in _STEP_SIZES.tolist():
        if (gain := compute_gain(step)) < -tolerance:
            lower_step = min(lower_step, step)
        elif lower_step == math.inf:
            level_step = step
        if gain < -max(_MAX_DROP, tolerance):
            break
    # A peak at the edge of a wide plateau can lie between two of those steps.
    while _EDGE_RESOLUTION < lower_step - level_step < math.inf:
        step = (level_step + lower_step) / 2
        if compute_gain(step) < -tolerance:
            lower_step = step
        else:
            level_step = step
    return candidates


def search_directions(
    objective: Objective, start: Candidate, directions: np.ndarray, tolerance: float
) -> Candidate:
    """Return the best point found along each row of `directions`, both ways.

    It is `start`, unless it is higher by more than `tolerance`, the objective's noise.
    """
    candidates = [
        candidate
        for direction in (*directions, *-directions)
        for candidate in _search_line(objective, start, direction, tolerance)
    ]
    best = max(candidates, key=lambda candidate: candidate.value, default=start)
    return best if best.value > start.value + tolerance else start


class QuadraticModel(NamedTuple):
    newton_steps: np.ndarray  # one in each row: the full step, then shorter ones
    predicted_gain: float
    flat_directions: np.ndarray  # one in each row, along which it is convex or barely concave


def fit_quadratic_model(
    compute_gradient: Callable[[np.ndarray], np.ndarray], parameters: np.ndarray
) -> QuadraticModel:
    """Return the quadratic model at `parameters`, from central differences of the gradient."""
    differences = [
        compute_gradient(parameters - offset) - compute_gradient(parameters + offset)
        for offset in _DIFFERENCE_STEP * np.eye(len(parameters))
    ]
    hessian = np.nan_to_num(np.array(differences), posinf=0, neginf=0) / (2 * _DIFFERENCE_STEP)
    curvatures, directions = np.linalg.eigh((hessian + hessian.T) / 2)
    slopes = compute_gradient(parameters) @ directions
    steps = slopes / np.maximum(curvatures, np.abs(slopes) + 1e-12)  # each at most 1
    return QuadraticModel(
        0.25 ** np.arange(_NUM_BACKTRACKS)[:, None] * (directions @ steps),
        float(slopes @ steps / 2),
        directions.T[curvatures < 1],
    )
