"""A distribution with a known density, fitted to the draws of a sampler at fixed arguments."""

import math

import numpy as np
from scipy.spatial import KDTree
from scipy.special import chdtri

from jaxsmc.rates.consistency.features import NORMAL_IQR

_MIN_ATOM_COUNT = 3
_MIN_CLUSTER_SIZE = 8
_MIN_FITTED_DRAWS = 16
_MAX_CORRELATED_DIMENSION = 32
_MAX_QUADRATIC_DIMENSION = 12
_RESOLVED_ULPS = 64
SHELL_PROBABILITIES = np.array([0.2, 0.5, 0.8, 0.95])


def _get_ulp(values: np.ndarray) -> np.ndarray:
    return np.spacing(np.abs(values).astype(np.float32)).astype(float)


def _find_atoms(values: np.ndarray) -> np.ndarray:
    """Return the values that have a positive probability, and not only through rounding."""
    distinct, counts = np.unique(values, return_counts=True)
    if (distinct == np.round(distinct)).all() and np.abs(distinct).max() < 2**23:
        return distinct
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    is_isolated = np.minimum(gaps[:-1], gaps[1:]) > _RESOLVED_ULPS * _get_ulp(distinct)
    return distinct[(counts >= _MIN_ATOM_COUNT) & is_isolated]


class Reference:
    """One stratum of the sampler: fixed values of some coordinates, and a Gaussian in the others.

    The fixed coordinates are those at which the draw `anchor` is an atom. A density is relative to
    the counting measure in these, and to the Lebesgue measure in the free ones. All points have the
    axes [coordinate, draw].
    """

    def __init__(self, pilot: np.ndarray, anchor: np.ndarray):
        has_ties = (np.diff(np.sort(pilot, axis=1)) == 0).any(1)
        may_have_atoms = np.flatnonzero(has_ties | (anchor == np.round(anchor)))
        atoms = {row: _find_atoms(pilot[row]) for row in may_have_atoms}
        self.anchor, self.is_free = anchor, np.ones(len(anchor), bool)
        self.is_free[may_have_atoms] = [anchor[row] not in atoms[row] for row in may_have_atoms]
        self._excluded = {row: each for row, each in atoms.items() if self.is_free[row]}
        free = pilot[self.is_free][:, self.contains(pilot)]
        self.dimension, count = free.shape
        self.probability = count / pilot.shape[1]
        self.is_constant = not self.dimension and self.probability == 1
        self.is_valid = bool(np.isfinite(free).all()) and (
            not self.dimension or count >= _MIN_FITTED_DRAWS
        )
        if self.is_valid:
            self._fit_gaussian(free)

    def _fit_gaussian(self, free: np.ndarray) -> None:
        """Quartiles and clipped correlations keep the fit useful under heavy tails."""
        count, ordered = free.shape[1], np.sort(free, axis=1)
        indices = [0, count // 4, count // 2, 3 * count // 4, -1]
        self._min, low, self._center, high, self._max = ordered[:, indices].T[..., None]
        self._scale = np.maximum((high - low) / NORMAL_IQR, 1e-30)
        self._axes, deviations = None, np.ones(self.dimension)
        if 1 < self.dimension <= min(_MAX_CORRELATED_DIMENSION, count // 8):
            correlation = np.corrcoef(((free - self._center) / self._scale).clip(-4, 4))
            variances, self._axes = np.linalg.eigh(np.nan_to_num(correlation))
            deviations = np.sqrt(np.maximum(variances, 1e-8))
        self._deviations = deviations[:, None]
        log_volume = np.log(self._scale * self._deviations * math.sqrt(math.tau)).sum()
        self._log_peak = math.log(self.probability) - log_volume
        self.shell_radii = chdtri(max(self.dimension, 1), 1 - SHELL_PROBABILITIES)
        """The squared radii, after `whiten`, that hold `SHELL_PROBABILITIES` of the Gaussian."""

    def contains(self, points: np.ndarray) -> np.ndarray:
        is_inside = (points[~self.is_free] == self.anchor[~self.is_free, None]).all(0)
        for row, atoms in self._excluded.items():
            is_inside &= ~np.isin(points[row], atoms)
        return is_inside

    def is_in_range(self, points: np.ndarray) -> np.ndarray:
        """Return whether each free coordinate lies within the range of the pilot draws."""
        free = points[self.is_free]
        return ((self._min < free) & (free < self._max)).all(0)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        scaled = (points[self.is_free] - self._center) / self._scale
        return (scaled if self._axes is None else self._axes.T @ scaled) / self._deviations

    def compute_log_density(self, squared_radii: np.ndarray) -> np.ndarray:
        """The density integrates to `probability`."""
        return self._log_peak - squared_radii / 2

    def draw(self, rng: np.random.Generator, count: int, inflation: float = 1.0) -> np.ndarray:
        noise = inflation * self._deviations * rng.standard_normal((self.dimension, count))
        points = np.repeat(self.anchor[:, None], count, 1)
        rotated = noise if self._axes is None else self._axes @ noise
        points[self.is_free] = self._center + self._scale * rotated
        return points

    def lies_on_hyperplane(self, draws: np.ndarray) -> bool:
        """Return whether the free coordinates of `draws` satisfy a linear equation."""
        scaled = (draws[self.is_free] - self._center) / self._scale
        scaled = scaled[:, np.abs(scaled).max(0) < 1e3]
        if self.dimension < 2 or scaled.shape[1] < _MIN_FITTED_DRAWS:
            return False
        variances = np.linalg.eigvalsh(np.cov(scaled))
        return bool(variances[0] < 1e-6 * variances[-1])

    def is_regular(self, draws: np.ndarray, rng: np.random.Generator) -> bool:
        """Return whether many `draws` look as if they had a density in the free coordinates.

        If they lie on a lattice or a manifold, the model's density is relative to another measure,
        and cannot be compared with this one.
        """
        draws = draws[:, self.contains(draws) & np.isfinite(draws).all(0)]
        free = draws[self.is_free]
        if free.shape[1] < 16 * _MIN_FITTED_DRAWS:
            return False
        if _is_ordered(free) or any(map(_has_repeated_values, [*free, *_list_norms(free)])):
            return False
        if self.dimension > 1 and _lies_on_quadric((free - self._center) / self._scale):
            return False
        probes = self.draw(rng, 1024)
        is_central = (self.whiten(probes) ** 2).sum(0) < self.shell_radii[1]
        probes = probes[:, is_central & self.is_in_range(probes)]
        return self.dimension > _MAX_QUADRATIC_DIMENSION or _fills_space(
            self.whiten(draws).T, self.whiten(probes).T
        )


def _list_norms(free: np.ndarray) -> list[np.ndarray]:
    """Return the norm of all coordinates, and of each pair that could be a complex number."""
    head = free[:_MAX_QUADRATIC_DIMENSION]
    pairs = [np.hypot(first, second) for index, first in enumerate(head) for second in head[:index]]
    return [np.linalg.norm(free, axis=0), *pairs] if len(free) > 1 else []


def _has_repeated_values(values: np.ndarray) -> bool:
    """Under a density, distances of a few ulps are much rarer than the next larger ones."""
    ordered = np.sort(values)
    ulps = _get_ulp(ordered)
    gaps = np.diff(ordered) / ulps[1:]
    is_lattice = (gaps <= 2).sum() > 6 + ((gaps > 2) & (gaps <= _RESOLVED_ULPS)).sum()
    near, far = (
        np.searchsorted(ordered, ordered + radius) - np.searchsorted(ordered, ordered - radius)
        for radius in (3 * ulps, 3 * _RESOLVED_ULPS * ulps)
    )
    return bool(is_lattice or ((near >= _MIN_CLUSTER_SIZE) & (4 * near > far)).any())


def _lies_on_quadric(points: np.ndarray) -> bool:
    """Return whether the points satisfy a linear or quadratic equation, as on a sphere."""
    points = points[:, np.abs(points).max(0) < 1e3]
    dimension, count = points.shape
    if dimension <= _MAX_QUADRATIC_DIMENSION:
        first, second = np.triu_indices(dimension)
    else:
        first = second = np.arange(dimension)
    terms = np.concatenate([np.ones((1, count)), points, points[first] * points[second]])
    if count < 2 * len(terms):
        return True
    terms /= np.linalg.norm(terms, axis=0)
    variances = np.linalg.eigvalsh(terms @ terms.T)
    return bool(variances[0] < 1e-7 * variances[-1])


def _is_ordered(points: np.ndarray) -> bool:
    """Return whether one coordinate always exceeds the next, or the reverse, as after sorting."""
    differences = np.diff(points, axis=0)
    do_ranges_overlap = (points[1:].min(1) < np.median(points[:-1], 1)) & (
        points[1:].max(1) > np.median(points[:-1], 1)
    )
    return bool((((differences >= 0).all(1) | (differences <= 0).all(1)) & do_ranges_overlap).any())


def _fills_space(draws: np.ndarray, probes: np.ndarray) -> bool:
    """Return whether `draws` are nowhere flat, and leave no hole in which many `probes` fall.

    Both have the axes [draw, coordinate].
    """
    tree = KDTree(draws)
    distances, neighbors = tree.query(draws[:256], draws.shape[1] + 4)
    widths = np.linalg.svd(draws[neighbors] - draws[:256, None], compute_uv=False)
    if (widths[:, -1] < 1e-3 * widths[:, 0]).mean() > 0.02:
        return False
    spacing = np.quantile(distances[:, 1], 0.9)
    return bool((tree.query(probes)[0] > 1.5 * spacing).sum() <= 0.03 * len(probes))
