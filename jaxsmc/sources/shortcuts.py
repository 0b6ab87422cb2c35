"""Faster sums over a large constellation in Gaussian noise, where its shape allows them."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.filters.primitives import once
from jaxsmc.source import Source

_FEWEST_POINTS = 16
_TINY = 1e-37


def levels(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, apart from rounding, in order; and the number of each value."""
    rounded = np.round(values / (np.abs(values).max() or 1), 5)
    _, first, numbers = np.unique(rounded, return_index=True, return_inverse=True)
    return values[first], numbers


class Lattice(eqx.Module):
    """Points on even rows and columns, as in QAM: 2 sqrt(M) exponentials and a matrix product."""

    columns: Array
    rows: Array
    table: Array  # the probability at each [column, row]
    cells: Array  # where each point is in the flattened table

    @classmethod
    def find(cls, points: np.ndarray, probabilities: np.ndarray) -> Self | None:
        if points.ndim > 1 or len(points) < _FEWEST_POINTS:
            return None
        (columns, column), (rows, row) = levels(points.real), levels(points.imag)
        if len(columns) + len(rows) > len(points) / 2:
            return None
        if np.abs(columns[column] + 1j * rows[row] - points).max() > 2e-7 * np.abs(points).max():
            return None
        if any(
            np.abs(np.diff(places, 2)).max(initial=0) > 1e-6 * np.abs(points).max()
            for places in (columns, rows)
        ):
            return None
        table, cells = np.zeros((len(columns), len(rows))), column * len(rows) + row
        table[column, row] = probabilities
        parts = (jnp.asarray(part, float) for part in (columns, rows, table, cells))
        return cls(*parts) if len(np.unique(cells)) == len(points) else None

    @property
    def terms(self) -> int:
        return len(self.columns) + len(self.rows)

    def log_density(self, real: Array, imag: Array, n0: Array, tilt: Array | None) -> Array:
        table = self.table
        if tilt is not None:  # scattered, so that its gradient is a gather, which is faster
            tilt = jnp.zeros(table.size).at[self.cells.astype(int)].add(tilt)
            table *= jnp.exp(tilt.reshape(table.shape))
        log_scale, factors = -jnp.log(math.pi * n0), []
        for value, places in ((real, self.columns), (imag, self.rows)):
            gap = places[1] - places[0] if len(places) > 1 else 1
            number = jnp.clip(jnp.round((value - places[0]) / gap), 0, len(places) - 1)
            value, nearest = once(
                (value, jax.lax.stop_gradient((value - places[0] - number * gap) ** 2))
            )
            log_scale -= nearest / n0
            factors.append(jnp.exp((nearest - (value - places) ** 2) * (1 / n0)))
        total = (jnp.matmul(factors[0], table, precision="highest") * factors[1]).sum()
        return log_scale + jnp.log(total + _TINY)


class Factors(eqx.Module):
    """A vector of independent components with one law, as on two polarisations."""

    component: Source
    size: int = eqx.field(static=True)

    @staticmethod
    def find(points: np.ndarray, probabilities: np.ndarray) -> tuple[Any, Any] | None:
        """The points and the probabilities of one component."""
        if points.ndim == 1:
            return None
        values, numbers = np.unique(points, return_inverse=True)
        numbers = numbers.reshape(points.shape)
        if not len(values) ** points.shape[1] == len(points) == len(np.unique(numbers, axis=0)):
            return None
        marginal = np.bincount(numbers[:, 0], probabilities)
        independent = np.allclose(marginal[numbers].prod(1), probabilities, rtol=1e-5, atol=0)
        return (values, marginal) if independent else None

    @property
    def terms(self) -> int:
        return self.size * self.component.density_terms

    def log_density(self, real: Array, imag: Array, n0: Array, tilt: None) -> Array:
        return sum(self.component.log_density(*part, n0) for part in zip(real, imag, strict=True))  # type: ignore[return-value]
