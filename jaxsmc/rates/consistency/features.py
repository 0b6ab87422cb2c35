"""Real coordinates of pytrees, and bounded functions of them."""

from typing import Any

import jax
import numpy as np

_MAX_FEATURES = 8
_MIN_RELATIVE_SCALE = 1e-3  # smaller differences may be rounding
NORMAL_IQR = 1.349


def flatten(tree: Any, num_lanes: int) -> np.ndarray:
    """Return float64 coordinates with axes [coordinate, lane]. A complex number has two."""
    rows = [np.zeros((0, num_lanes))]
    for leaf in jax.tree.leaves(tree):
        matrix = leaf.reshape(num_lanes, -1).T
        rows += [matrix.real, matrix.imag] if leaf.dtype.kind == "c" else [matrix]
    return np.concatenate(rows, dtype=float)


def unflatten(coordinates: np.ndarray, example: Any) -> Any:
    """Invert `flatten`, for a pytree with the shapes and dtypes of `example`."""
    rows = iter(coordinates)

    def make_leaf(leaf: np.ndarray) -> np.ndarray:
        def read_part() -> np.ndarray:
            return np.array([next(rows) for _ in range(leaf[0].size)]).T.reshape(leaf.shape)

        values = read_part() + 1j * read_part() if leaf.dtype.kind == "c" else read_part()
        return values.astype(leaf.dtype)

    return jax.tree.map(make_leaf, example)


def select_features(tree: Any, num_lanes: int) -> np.ndarray:
    """Return at most `_MAX_FEATURES` coordinates, spread over all of them."""
    coordinates = flatten(tree, num_lanes)
    return coordinates[:: max(-(-len(coordinates) // _MAX_FEATURES), 1)]


def find_distinct_lanes(tree: Any, num_lanes: int) -> np.ndarray:
    """Return one lane for each distinct value of `tree`."""
    coordinates = np.nan_to_num(flatten(tree, num_lanes))
    hashes = np.sqrt(np.arange(len(coordinates)) + np.pi) @ coordinates
    return np.unique(hashes, return_index=True)[1]


class FeatureScaler:
    """Maps features into [-1, 1]. It is fitted to the first batch, which no test may then score."""

    def __init__(self, pilot: np.ndarray):
        pilot = np.nan_to_num(pilot[:, :1024], posinf=0, neginf=0)
        low, self._center, high = np.quantile(pilot, [0.25, 0.5, 0.75], axis=1, keepdims=True)
        min_scale = _MIN_RELATIVE_SCALE * np.abs(self._center) + 1e-6
        # The quartiles coincide if one value is frequent.
        scale = np.where(high - low > min_scale, high - low, 2 * pilot.std(1, keepdims=True))
        self._scale = np.maximum(scale, min_scale)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return an odd function of each feature, and then an even one."""
        odd = np.tanh(((features - self._center) / self._scale).astype(np.float32))
        odd[np.isnan(odd)] = 0
        return np.concatenate([odd, 2 * odd**2 - 1])
