"""The method to start with, for one filter. The controller then checks and refines its size."""

import contextlib
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxsmc.filters.circle import TURN
from jaxsmc.filters.convolution import get_step_scale
from jaxsmc.filters.discovery import NotExact
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.inputs import can_sum_inputs
from jaxsmc.filters.kalman import linear_shape
from jaxsmc.filters.methods import Grid, Method, Setting, alphabet_size
from jaxsmc.filters.particle_methods import Guided, MixtureKalman, ThinnedKalman
from jaxsmc.filters.tracing import by_values
from jaxsmc.model import Model, optional
from jaxsmc.source import Source

MIN_PARTICLES = 16
_FEWEST_BINS = 32
_MOST_BINS = 4096  # a phase that needs more is so slow that few particles track it
_MANY_POINTS = 32
_CLEAR_SHARE = 0.8  # of the entropy
_MOST_EDGES = 2**16  # beyond which particles are faster


def as_given(setting: Setting, source: Source | None, method: Method | None) -> Method:
    """`method`, prepared. A mixture whose particles have nothing to draw is one exact filter."""
    assert method is not None
    prepared = method.prepare(setting)
    if isinstance(method, MixtureKalman):
        with contextlib.suppress(NotExact):
            return Exact().prepare(setting)
    return prepared


def first_method(setting: Setting, source: Source | None, method: Method | None) -> Method:
    """`method` with a size, or the best method if it is None. `source` feeds the channel."""
    model, unknown = setting[:2]
    if method is None:
        with contextlib.suppress(NotExact):
            return Exact().replace(most_edges=_MOST_EDGES).prepare(setting)
        continuous = unknown is not None and unknown.num_points is None
        is_linear = optional(model, "linear_system") and linear_shape(model, setting.x).circular
        if _suits_grid(model, source):
            method = Grid()
        elif is_linear and not (continuous and optional(model, "equalize")):
            method = ThinnedKalman() if _suits_thinning(setting) else MixtureKalman()
        else:
            method = Guided()
    if isinstance(method, Guided) and method.size is None:
        method = method.replace(by_prior=_prior_is_cheaper(model, unknown))
    if not isinstance(method, Grid):
        return as_given(setting, source, method).resized(method.size or MIN_PARTICLES)
    if unknown and method.symmetry == 1 and model.rotation_invariant:
        method = method.replace(symmetry=unknown.marginal.rotational_symmetry())
    return method.prepare(setting).resized(method.size or min(_bins(source, model), _MOST_BINS))


def get_selection_key(source: Source, model: Model) -> Hashable:
    """Return all that `first_method` derives from the values in `model`, apart from a trellis.

    Models of the same structure and key get the same methods.
    """
    key: tuple = (model.rotation_invariant,)
    if angle_step := optional(model, "angle_step"):
        step = float(angle_step())
        key += _count_bins(source, model, step), get_step_scale(step)
    if alphabet_size(source) > _MANY_POINTS:
        is_linear = optional(model, "linear_system")
        key += _prior_is_cheaper(model, source), is_linear and _has_clear_points(model, source)
    return key


def _prior_is_cheaper(model: Model, source: Source | None) -> bool:
    """Whether a fast sum over a large QAM saves more than a forecast for each point would."""
    if not (source and (size := source.num_points) and (gain := optional(model, "proposal_gain"))):
        return False
    has_shortcut = source.automaton() is None and source.density_terms < size
    return has_shortcut and size > _MANY_POINTS and gain() < math.sqrt(size)


def _suits_thinning(setting: Setting) -> bool:
    """A smoother gains nothing by it, and flat fading only where most of many points are clear."""
    model, source = setting[:2]
    shape = linear_shape(model, setting.x)
    if setting.start != "truth" or shape.draws_regime:
        return False
    if source and not _has_distinct_points(source):
        return False
    if shape.has_regime or not shape.is_gaussian:
        return True
    return _has_clear_points(model, source)


def _has_clear_points(model: Model, source: Source | None) -> bool:
    """Return whether a receiver that knows the state tells most of many points apart."""
    coherent_rate = optional(model, "coherent_rate")
    if not (source and coherent_rate and alphabet_size(source) > _MANY_POINTS):
        return False
    return coherent_rate(source.marginal) > _CLEAR_SHARE * source.marginal.entropy


@by_values
def _has_distinct_points(source: Source) -> bool:
    return source.num_points is not None and source.num_points == len(
        np.unique(np.asarray(source.alphabet()[0]), axis=0)
    )


def _suits_grid(model: Model, source: Source | None) -> bool:
    if not optional(model, "angle_step") or (source and not can_sum_inputs(model, source)):
        return False
    bins, automaton = _bins(source, model), source and source.automaton()
    return bins <= _MOST_BINS and not (automaton and bins * automaton.successors.size > _MOST_EDGES)


@by_values
def energies(source: Source | None) -> tuple[float, float]:
    """The peak and the mean energy of a symbol."""
    if source is None or source.num_points is None:
        return 4.0, 1.0
    points, log_priors = map(np.asarray, source.alphabet())
    each = (np.abs(points).reshape(len(points), -1) ** 2).sum(1) + 1e-30
    priors = np.exp(log_priors)
    return each[priors > 0].max(), priors @ each


def _bins(source: Source | None, channel: Any) -> int:
    return _count_bins(source, channel, float(channel.angle_step()))


def _count_bins(source: Source | None, channel: Any, step: float) -> int:
    """Return a power of two that resolves the likelihood's peak and the phase's distribution."""
    if step == 0 or not hasattr(channel, "snr_db"):
        return _FEWEST_BINS
    peak_energy, mean_energy = energies(source)
    snr = 10 ** (float(channel.snr_db) / 10)
    narrowest_peak = (2 * snr * peak_energy) ** -0.5
    tracking_error = math.sqrt(step) * (2 * snr * mean_energy) ** -0.25
    width = min(1.8 * narrowest_peak, max(1.3 * step, 0.5 * tracking_error))
    return max(_FEWEST_BINS, 2 ** math.ceil(math.log2(TURN / width)))
