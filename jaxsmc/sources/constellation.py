"""Finite alphabets of points or of integers, used independently from symbol to symbol."""

from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import check_count, check_range, is_traced
from jaxsmc.filters import branches
from jaxsmc.sources.alphabet import MAX_POINTS, FiniteSource
from jaxsmc.sources.labels import check_labels, default_labels, gray
from jaxsmc.sources.shortcuts import Factors, Lattice

MAX_DIMENSIONS = 64


class Labelled(FiniteSource):
    """Points with probabilities and labels."""

    probabilities: Array
    _labels: Array  # floats, so that jax.grad accepts a whole source

    if TYPE_CHECKING:

        @property
        def points(self) -> Array: ...

    @property
    def labels(self) -> Array:
        """The bits of each point, as integers of shape (M, bits)."""
        return self._labels.astype(int)

    @property
    def num_points(self) -> int:
        return len(self.probabilities)

    def alphabet(self) -> tuple[Array, Array]:
        return self.points, branches.safe_log(self.probabilities)

    def _probabilities(self) -> Array:
        return self.probabilities

    def with_probabilities(self, probabilities: Any) -> Self:
        """The same points and labels, normalised anew if they were."""
        raise NotImplementedError


class Constellation(Labelled):
    """Real or complex points with their probabilities.

    Args:
        points: of shape (M,), or (M, D) for vector symbols such as two polarisations.
        probabilities: one for each point, summing to 1; equal by default. Zeros are allowed.
        labels: one row of bits for each point. By default Gray, if the points fill a rectangular
            lattice or lie on one circle, and otherwise each point's index in binary.
        normalize: scale the points to unit mean energy under `probabilities`.

    >>> import jaxsmc as smc
    >>> on_off = smc.Constellation([0, 1], probabilities=[0.75, 0.25])
    >>> on_off.points.tolist(), round(on_off.entropy, 3)
    ([0.0, 2.0], 0.811)
    """

    points: Array
    shortcut: Lattice | Factors | None
    normalize: bool = eqx.field(static=True)

    def __init__(
        self, points: Any, probabilities: Any = None, labels: Any = None, normalize: bool = True
    ):
        points = finite_array("points", points, 2)
        size = len(points)
        probabilities = check_probabilities(probabilities, size, "points")
        labels = default_labels(points) if labels is None else check_labels(labels, size)
        if normalize:
            energies = (points * points.conj()).real.reshape(size, -1).sum(1)
            energy = (probabilities * energies).sum()
            if not is_traced(energy) and energy == 0:
                raise ValueError("points have no energy to normalise; pass normalize=False")
            points = points / energy**0.5
        self.points = jnp.asarray(points)
        self.probabilities = jnp.asarray(probabilities)
        self._labels = jnp.asarray(labels, float)
        self.shortcut, self.normalize = None, bool(normalize)

    def with_probabilities(self, probabilities: Any) -> Self:
        return type(self)(self.points, probabilities, self._labels, self.normalize)

    def tuned(self) -> Self:
        if self.shortcut is not None or is_traced(self):
            return self
        with jax.core.eval_context():
            return self._tuned()

    def _tuned(self) -> Self:
        values = np.asarray(self.points), np.asarray(self.probabilities)
        shortcut: Any = Lattice.find(*values)
        if component := Factors.find(*values):
            one = Constellation(*component, normalize=False)
            shortcut = Factors(one.tuned(), self.points.shape[1])
        if shortcut is None:
            return self
        return eqx.tree_at(lambda s: s.shortcut, self, shortcut, is_leaf=lambda node: node is None)

    def log_density(self, real: Array, imag: Array, n0: Array, tilt: Any = None) -> Array:
        if self.shortcut is None or (tilt is not None and isinstance(self.shortcut, Factors)):
            return super().log_density(real, imag, n0, tilt)
        return self.shortcut.log_density(real, imag, n0, tilt)

    @property
    def density_terms(self) -> int:
        return self.shortcut.terms if self.shortcut else self.num_points


class Symbols(Labelled):
    """The integers 0, ..., M - 1."""

    def __init__(self, size: int, probabilities: Any):
        self.probabilities = jnp.asarray(check_probabilities(probabilities, size, "the alphabet"))
        self._labels = jnp.asarray(gray(size), float)

    @property
    def points(self) -> Array:
        with jax.core.eval_context():  # a trellis needs their values, even under jit
            return jnp.arange(self.num_points, dtype=jnp.int32)

    def with_probabilities(self, probabilities: Any) -> Self:
        return type(self)(self.num_points, probabilities)


def symbols(M: int, probabilities: Any = None) -> Symbols:
    """The integers 0, ..., M - 1, for a discrete channel; equally likely by default."""
    return Symbols(check_count("M, the number of symbols,", M, 1, MAX_POINTS), probabilities)


def finite_array(name: str, values: Any, most_axes: int = 1, most: int = MAX_POINTS) -> Any:
    """An array of finite numbers: in double precision on the host, unless it is traced."""
    array: Any = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    shaped = 1 <= array.ndim <= most_axes and array.size and array.shape[1:] <= (MAX_DIMENSIONS,)
    if not shaped or len(array) > most or array.dtype.kind not in "iufc":
        vectors = f", or as many rows of up to {MAX_DIMENSIONS}" * (most_axes > 1)
        raise ValueError(
            f"{name} must be a one-dimensional array of 1 to {most:,} numbers{vectors}; got "
            f"{array.dtype} of shape {array.shape}"
        )
    if is_traced(array):
        return array
    if not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
        raise ValueError(f"{name} must be finite; entry {finite.argmin()} is not")
    return array.astype(complex if array.dtype.kind == "c" else float)


def check_probabilities(
    probabilities: Any, size: int, owner: str, name: str = "probabilities"
) -> Any:
    if probabilities is None:
        return np.full(size, 1 / size)
    probabilities = finite_array(name, probabilities)
    if len(probabilities) != size:
        raise ValueError(
            f"{name} has {len(probabilities)} entries but {owner} has {size}; give one for each"
        )
    if not is_traced(probabilities):
        check_range(f"each of {name}", probabilities, 0)
        if abs(probabilities.sum() - 1) > 1e-4:
            raise ValueError(
                f"{name} must sum to 1; got {probabilities.sum():.6g}. Divide them by their sum"
            )
    return probabilities / probabilities.sum()
