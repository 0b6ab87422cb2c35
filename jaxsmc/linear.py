"""Models that are linear and Gaussian once the input and a regime are given."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters import branches
from jaxsmc.filters.gaussian import dot, factor
from jaxsmc.filters.kalman import explain
from jaxsmc.filters.streams import normals, two_keys
from jaxsmc.filters.systems import LinearState, LinearSystem, log_components
from jaxsmc.model import Model, optional


def standard_normal(key: Array, size: int, is_complex: bool) -> Array:
    """`size` draws with unit variance in each real dimension."""
    parts = [normals(k, size) for k in two_keys(key)]
    return jax.lax.complex(*parts) if is_complex else parts[0]


class LinearModel(Model):
    """Subclass it with `linear_prior` and `linear_system` to get a model for the Kalman filters.

    The state is a `LinearState(regime, z)`. z is complex if the prior's mean is, and y is complex
    if any part of the system is. The regime is empty by default. List a finite one in
    `initial_regime_branches` and `regime_branches`, or draw any other in `initial_regime` and
    `next_regime`.

    >>> import jax, jax.numpy as jnp, jaxsmc as smc
    >>> class Level(smc.LinearModel):
    ...     def linear_prior(self): return jnp.zeros(1), jnp.eye(1)
    ...     def linear_system(self, regime, x):
    ...         one = jnp.eye(1)
    ...         return smc.LinearSystem(0.8 * one, 0.6 * one, one[0], variances=1)
    >>> result = smc.run_filter(jax.random.key(0), Level(), [2.0], method=smc.Exact())
    >>> round(float(result.mean.z[0, 0]), 4)
    1.0
    """

    # To define these makes no inherited member false.
    _blanks: ClassVar = ("linear_system", "next_regime")

    def linear_prior(self) -> tuple[Array, Array]:
        """The mean of z_0, and its covariance in each real dimension."""
        raise self._lacks("linear_prior(self)")

    def linear_system(self, regime: Any, x: Any) -> LinearSystem:
        """The step to z_k and y_k, in the regime of step k."""
        raise self._lacks("linear_system(self, regime, x)")

    def initial_regime(self, key: Array) -> Any:
        listed = optional(self, "initial_regime_branches")
        return branches.sample(key, *listed()) if listed else ()

    def next_regime(self, key: Array, regime: Any, x: Any) -> Any:
        listed = optional(self, "regime_branches")
        return branches.sample(key, *listed(regime, x)) if listed else regime

    def linear_parts(self, state: LinearState) -> LinearState:
        return state

    def initial(self, key: Array) -> LinearState:
        mean, covariance = self.linear_prior()
        regime_key, key = two_keys(key)
        noise = standard_normal(key, len(mean), jnp.iscomplexobj(mean))
        z = mean + dot(factor(covariance + 0.0).root, noise)
        return LinearState(self.initial_regime(regime_key), z)

    def transition(self, key: Array, state: LinearState, x: Any) -> LinearState:
        regime_key, key = two_keys(key)
        regime = self.next_regime(regime_key, state.regime, x)
        system = self.linear_system(regime, x)
        noise = standard_normal(key, system.noise.shape[1], jnp.iscomplexobj(state.z))
        return LinearState(regime, system.move(state.z, noise))

    def emit(self, key: Array, state: LinearState, x: Any) -> Any:
        system = self.linear_system(state.regime, x)
        return add_mixture(key, system.signal(state.z), *system.components)

    def _log_components(self, state: LinearState, x: Any, y: Any) -> tuple[Array, Array]:
        system = self.linear_system(state.regime, x)
        explained = explain(self, system, y)
        return log_components(system, state.z, explained), explained.log_weight

    def log_likelihood(self, state: LinearState, x: Any, y: Any) -> Array:
        return branches.log_sum(branches.spread(self._log_components(state, x, y)[0]))

    def log_draws(self, previous: LinearState, state: LinearState, x: Any, y: Any) -> Array:
        return log_share(*self._log_components(state, x, y))


def log_share(log_joints: Array, log_shares: Array) -> Array:
    """The log probability of the noise component that was drawn, averaged over its posterior."""
    if len(log_shares) == 1:
        return jnp.zeros(())
    posterior = jax.nn.softmax(jax.lax.stop_gradient(log_joints))
    return (posterior * jnp.where(posterior > 0, log_shares, 0)).sum()


def add_mixture(key: Array, signal: Array, variances: Array, log_shares: Array) -> Array:
    """Add noise whose variance, in each real dimension that the signal has, is one of several."""
    choice_key, key = jax.random.split(key)
    variance = variances[
        jax.random.categorical(choice_key, log_shares) if len(variances) > 1 else 0
    ]
    noise = jax.random.normal(key, (2, *signal.shape))
    if jnp.iscomplexobj(variance):
        return signal + dot(factor(variance).root, jax.lax.complex(*noise))
    if signal.ndim:
        noise = dot(factor(variance).root, noise[:, None])
    else:
        noise *= jnp.sqrt(variance)
    return signal + (jax.lax.complex(*noise) if jnp.iscomplexobj(signal) else noise[0])
