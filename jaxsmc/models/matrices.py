"""The matrices of a linear Gaussian model, checked and in their full shapes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import FLOAT64_REMEDY, MAX_RELATIVE_SPACING, as_array, is_traced
from jaxsmc.filters.gaussian import dot, product
from jaxsmc.filters.systems import LinearSystem


class Matrices(NamedTuple):
    dynamics: Array
    noise: Array
    readout: Array  # a vector, for an output that is one number
    output_noise: Array
    control: Array | None

    def system(self, x: Any) -> LinearSystem:
        covariance = product(self.output_noise, self.output_noise.T)
        system = LinearSystem(self.dynamics, self.noise, self.readout, variances=covariance)
        if self.control is None:
            if x is not None:
                raise ValueError("the model has an input but no matrix for it: pass control=")
            return system
        if x is None or jnp.size(x) != self.control.shape[1]:
            raise ValueError(f"control needs inputs with {self.control.shape[1]} numbers a step")
        return system._replace(drift=dot(self.control, jnp.reshape(x, -1)))


def real_array(name: str, value: Any) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number or an array; got {value!r}") from None
    if jnp.iscomplexobj(array) or not (is_traced(array) or jnp.isfinite(array).all()):
        raise ValueError(f"{name} must be real and finite; for a complex state use a LinearModel")
    return array.astype(float)


def _matrix(name: str, value: Any, rows: int, columns: int | None = None) -> Array:
    """A number stands for that multiple of the identity, and a vector for one column."""
    array = real_array(name, value)
    array = array * jnp.eye(rows) if array.ndim == 0 else array
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or array.shape != (rows, columns or array.shape[1]):
        raise ValueError(
            f"{name} must be a number, or a matrix of shape ({rows}, {columns or 'any'}); got "
            f"shape {np.shape(value)}"
        )
    return array


def _noise(name: str, value: Any, rows: int) -> Array:
    if rows > 1 and real_array(name, value).ndim == 1:
        raise ValueError(
            f"{name} must be a number or a matrix, and got a vector v: pass np.diag(v) for "
            "independent noises, or v[:, None] for one that all rows share"
        )
    return _matrix(name, value, rows)


def checked_matrices(
    dynamics: Any, noise: Any, readout: Any, output_noise: Any, control: Any
) -> Matrices:
    size = len(jnp.atleast_1d(real_array("dynamics", dynamics)))
    readout = real_array("readout", readout)
    if not readout.ndim:
        readout *= jnp.ones(1) if size == 1 else jnp.eye(size)
    if readout.ndim > 2 or readout.shape[-1] != size:
        raise ValueError(
            f"readout must be a vector of {size} numbers, as dynamics has {size} rows, or a matrix "
            f"of such rows; got shape {readout.shape}"
        )
    return Matrices(
        _matrix("dynamics", dynamics, size, size),
        _noise("noise", noise, size),
        readout,
        _noise("output_noise", output_noise, readout.size // size),
        None if control is None else _matrix("control", control, size),
    )


def gaussian_prior(mean: Any, covariance: Any, size: int) -> tuple[Array, Array]:
    mean, covariance = real_array("mean", mean), _matrix("covariance", covariance, size, size)
    if mean.shape not in ((), (size,)):
        raise ValueError(f"mean must be a number or a vector of {size}; got shape {mean.shape}")
    if not is_traced(covariance):
        matrix = np.asarray(covariance, float)
        slack = 1e-5 * np.abs(matrix).max()
        if np.abs(matrix - matrix.T).max() > slack or np.linalg.eigvalsh(matrix)[0] < -slack:
            raise ValueError("covariance must be symmetric, with no negative eigenvalue")
    return jnp.broadcast_to(mean, size), covariance


def check_mean_resolution(mean: Any, prior: tuple[Array, Array], matrices: Matrices) -> None:
    """Refuse a `mean` whose rounding to `prior` changes the forecast of the first output."""
    if is_traced((prior, matrices)):
        return
    arrays = (np.asarray(array, float) for array in (*prior, *matrices[:4]))
    rounded, covariance, dynamics, noise, readout, output_noise = arrays
    forecast, readout = np.atleast_2d(readout @ dynamics, readout)
    errors = np.abs(forecast @ (np.asarray(mean, float) - rounded))
    variances = (forecast @ covariance * forecast).sum(1)
    variances += ((readout @ noise) ** 2).sum(1) + (output_noise**2).sum(1)
    if ((errors**2 > MAX_RELATIVE_SPACING**2 * variances) & (variances > 0)).any():
        raise ValueError(
            f"float32 rounds mean={mean} so that the first output moves by {errors.max():.2g}, "
            "which is not small beside its standard deviation. Subtract the offset from mean and "
            f"from y, {FLOAT64_REMEDY}"
        )


def stacked(regimes: list[Matrices]) -> Matrices:
    """Noises of different ranks are padded with zeros."""

    def padded(name: str) -> list[Array]:
        matrices = [getattr(regime, name) for regime in regimes]
        width = max(matrix.shape[1] for matrix in matrices)
        return [jnp.pad(matrix, ((0, 0), (0, width - matrix.shape[1]))) for matrix in matrices]

    columns = zip(regimes, padded("noise"), padded("output_noise"), strict=True)
    regimes = [regime._replace(noise=w, output_noise=v) for regime, w, v in columns]
    if len({str(jax.tree.map(jnp.shape, regime)) for regime in regimes}) > 1:
        raise ValueError("models must all have the same sizes of state, output and input")
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *regimes)
