"""Linear Gaussian models, with fixed matrices or with matrices that a Markov chain switches."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.fields import replaced
from jaxsmc.filters.gaussian import Factors, affine, dot, factor, log_gaussian, product
from jaxsmc.filters.primitives import once
from jaxsmc.filters.streams import two_keys
from jaxsmc.filters.systems import LinearState, LinearSystem
from jaxsmc.linear import LinearModel, standard_normal
from jaxsmc.models.matrices import (
    Matrices,
    check_mean_resolution,
    checked_matrices,
    gaussian_prior,
    stacked,
)
from jaxsmc.models.regimes import RegimeChain, regime_moments


class _Density(NamedTuple):
    """The Gaussian density of a value about `matrix` times a vector."""

    whitener: Array
    matrix: Array  # negated and whitened
    log_peak: Array

    @classmethod
    def about(cls, matrix: Array, covariance: Factors, is_observed: Any = True) -> Self:
        """A singular covariance has no density, and gets -inf."""
        whitener, is_full = covariance.whitener, (covariance.variances > 0).all()
        log_peak = log_gaussian(jnp.zeros(()), jnp.where(is_full, covariance.variances, 1), False)
        log_peak = jnp.where(is_full, jnp.where(is_observed, log_peak, 0).sum(), -jnp.inf)
        return cls(whitener, -product(whitener, matrix), log_peak)

    def __call__(self, value: Array, vector: Array) -> Array:
        error = affine(once(dot(self.whitener, value)), (self.matrix, vector))
        return self.log_peak - 0.5 * dot(error, error)


class _Step(NamedTuple):
    """What the particle filters need of the matrices."""

    output: _Density  # of y given the new state
    forecast: _Density  # of y given the old one
    transition: _Density
    # The new state given the old one and y:
    dynamics: Array
    gain: Array
    root: Array


class LinearGaussian(LinearModel):
    """z_k = dynamics z_{k-1} + control x_k + noise w_k, and y_k = readout z_k + output_noise v_k.

    w and v are standard normal, so `noise` and `output_noise` are square roots of covariances, and
    `noise` may have any rank. z_0 has the given `mean` and `covariance`. A number stands for that
    multiple of the identity. If `readout` is a vector, or z has one element, y is one number.
    NaN elements of a vector y are missing, and every method uses the others.

    `Exact()` is the Kalman filter, `Guided` has the full-information proposal, and `Auxiliary` is
    fully adapted. The state is `LinearState((), z)`, so the estimates are in `result.mean.z`.

    >>> import jax, jaxsmc as smc
    >>> level = smc.models.LinearGaussian(dynamics=1, noise=1, readout=1, output_noise=1)
    >>> smc.run_filter(jax.random.key(0), level, [3.0], method=smc.Exact()).mean.z.round(3).tolist()
    [[2.0]]
    """

    matrices: Matrices
    prior: tuple[Array, Array]
    _step: _Step | None
    exact_proposal: ClassVar[bool] = True

    def __init__(
        self,
        dynamics: Any,
        noise: Any,
        readout: Any,
        output_noise: Any,
        *,
        mean: Any = 0.0,
        covariance: Any = 1.0,
        control: Any = None,
    ):
        self.matrices = checked_matrices(dynamics, noise, readout, output_noise, control)
        self.prior, self._step = gaussian_prior(mean, covariance, len(self.matrices.dynamics)), None
        check_mean_resolution(mean, self.prior, self.matrices)

    @property
    def dense_transition(self) -> bool:  # type: ignore[override]
        return self.matrices.noise.shape[1] >= len(self.matrices.noise)

    def linear_prior(self) -> tuple[Array, Array]:
        return self.prior

    def linear_system(self, regime: Any, x: Any) -> LinearSystem:
        return self.matrices.system(x)

    def prepared(self) -> Self:
        """The model with its factorisations done, so that the filter's loop need not."""
        if self._step is not None:
            return self
        is_observed = jnp.ones(len(self.matrices.output_noise), bool)
        return replaced(self, _step=once(self._make_step(is_observed)))

    def _make_step(self, is_observed: Array) -> _Step:
        """Return the factorisations for an output with these elements. The others are zeros."""
        dynamics, noise, readout, output_noise, _ = self.matrices
        readout = jnp.where(is_observed[:, None], readout, 0)
        output_noise = jnp.where(is_observed[:, None], output_noise, 0)
        seen = product(readout, noise)
        output = product(output_noise, output_noise.T) + jnp.diag(~is_observed)
        forecast, ahead = factor(product(seen, seen.T) + output), product(readout, dynamics)
        gain = product(product(noise, seen.T), forecast.precision)
        left = jnp.hstack([noise - product(gain, seen), product(gain, output_noise)])
        return _Step(
            _Density.about(readout, factor(output), is_observed),
            _Density.about(ahead, forecast, is_observed),
            _Density.about(dynamics, factor(product(noise, noise.T))),
            dynamics - product(gain, ahead),
            gain,
            factor(product(left, left.T)).root,
        )

    def _get_step(self, y: Array | None = None) -> _Step:
        """Return the factorisations for the elements of `y` that are not NaN."""
        complete: Any = self.prepared()._step
        if y is None or jnp.size(y) == 1:
            return complete
        is_observed = ~jnp.isnan(y)
        return jax.lax.cond(
            is_observed.all(), lambda: complete, lambda: self._make_step(is_observed)
        )

    def _drift(self, x: Any) -> Array:
        return jnp.broadcast_to(self.matrices.system(x).drift, len(self.matrices.dynamics))

    def _output(self, y: Array, x: Any = None) -> Array:
        """y as a vector, less what an input x would add to it, with 0 for a missing element."""
        readout = self.matrices.readout
        if jnp.shape(y) != readout.shape[:-1] or jnp.iscomplexobj(y):
            raise ModelError(
                f"each step of y must be real, with the shape {readout.shape[:-1]} to match "
                f"readout; got {jnp.result_type(y)} of shape {jnp.shape(y)}"
            )
        output = jnp.reshape(y if x is None else y - dot(readout, self._drift(x)), -1)
        return output if len(output) == 1 else jnp.where(jnp.isnan(y), 0, output)

    def log_likelihood(self, state: LinearState, x: Any, y: Array) -> Array:
        output = self._output(y)
        return self._get_step(y).output(output, state.z)

    def log_predictive(self, state: LinearState, x: Any, y: Array) -> Array:
        output = self._output(y, x)
        return self._get_step(y).forecast(output, state.z)

    def propose(self, key: Array, state: LinearState, x: Any, y: Array) -> LinearState:
        output, known = self._output(y, x), self._get_step(y)
        # The same draws as `transition` makes, so that a filter which allows gaps makes them once.
        noise = standard_normal(two_keys(key)[1], len(state.z), False)
        offset = once(self._drift(x) + dot(known.gain, output))
        return LinearState((), affine(offset, (known.dynamics, state.z), (known.root, noise)))

    def log_transition(self, state: LinearState, x: Any, next_state: LinearState) -> Array:
        return self._get_step().transition(next_state.z - self._drift(x), state.z)


class ConditionalLinear(LinearModel):
    """A `LinearGaussian` whose matrices are those of a hidden regime, which is a Markov chain.

    `MixtureKalman` draws the regimes and integrates z out. In the estimates, `regime` holds the
    probability of each regime. For any other law of the regimes, subclass `LinearModel`.

    Args:
        models: a `LinearGaussian` for each regime. z_0 has the law that the first one gives it.
        transitions: [i, j] is the probability of going from regime i to regime j. A vector makes
            the regimes independent.
        initial: the law of the regime before the first step; by default the stationary one.

    >>> import jax, jaxsmc as smc
    >>> calm, wild = (smc.models.LinearGaussian(1, step, 1, 0.5) for step in (0.1, 3))
    >>> model = smc.models.ConditionalLinear([calm, wild], transitions=[0.9, 0.1])
    >>> result = smc.run_filter(jax.random.key(0), model, [0, 0, 9.0], method=smc.MixtureKalman(50))
    >>> result.mean.regime.round().tolist()
    [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]
    """

    matrices: Matrices  # stacked
    prior: tuple[Array, Array]
    chain: RegimeChain

    def __init__(self, models: Any, transitions: Any, *, initial: Any = None):
        if not (isinstance(models, list | tuple) and models) or not all(
            isinstance(model, LinearGaussian) for model in models
        ):
            raise ValueError(f"models must be a list of LinearGaussian models; got {models!r}")
        self.matrices = stacked([model.matrices for model in models])
        self.prior, self.chain = models[0].prior, RegimeChain(transitions, len(models), initial)

    def linear_prior(self) -> tuple[Array, Array]:
        return self.prior

    def linear_system(self, regime: Array, x: Any) -> LinearSystem:
        return jax.tree.map(lambda leaf: leaf[regime], self.matrices).system(x)

    def initial_regime_branches(self) -> tuple[Array, Array]:
        return self.chain.first()

    def regime_branches(self, regime: Array, x: Any) -> tuple[Array, Array]:
        return self.chain.following(regime)

    def moments(self, states: LinearState, weights: Array) -> tuple[Any, Any]:
        regimes = regime_moments(states.regime, weights, self.chain.count)
        mean, variance = map(LinearState, regimes, super().moments(states.z, weights))
        return mean, variance
