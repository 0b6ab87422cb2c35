"""Blind equalisation: detect symbols through a filter whose taps are not known."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.channels.awgn import check_symbol
from jaxsmc.checks import check_count, check_range
from jaxsmc.filters.contract import check_source
from jaxsmc.filters.methods import Method
from jaxsmc.filters.run import run_filter
from jaxsmc.filters.systems import LinearState, LinearSystem
from jaxsmc.linear import LinearModel
from jaxsmc.models.matrices import gaussian_prior
from jaxsmc.source import Source

_MAX_TAPS = 64


class BlindEqualizer(LinearModel):
    """y_k = z_0 x_k + z_1 x_{k-1} + ... + N(0, noise_variance), with real taps z that never change.

    The taps have a normal prior, and `MixtureKalman` integrates them out. The regime is the last
    `num_taps` inputs, as real points with the newest first.

    The outputs cannot tell a sequence from a scaled copy of it that the source could also send,
    such as its negative, unless `mean` does. A filter that resamples too often can also lock on
    to the sequence shifted by a step.

    Args:
        noise_variance: it is known to the receiver.
        mean: of the taps; one number, or one for each.
        covariance: of the taps; a matrix, or one variance for all. With 0 they are known, which
            also simulates a given channel.
        before: the source of the unknown symbols before the first step. By default they are 0.

    >>> import jax, jaxsmc as smc
    >>> key, source = jax.random.key(0), smc.Constellation([0, 1, 3], normalize=False)
    >>> channel = smc.models.BlindEqualizer(2, 0.001, mean=[1, 0.5], covariance=0)
    >>> _, y = smc.simulate(key, channel, inputs=[3.0, 1, 0, 3, 1, 1])
    >>> model = smc.models.BlindEqualizer(2, noise_variance=0.001)
    >>> model.detect(key, y, source=source, method=smc.MixtureKalman(100), lag=3).tolist()
    [3.0, 1.0, 0.0, 3.0, 1.0, 1.0]
    """

    noise_variance: float
    prior: tuple[Array, Array]
    before: Source | None

    def __init__(
        self,
        num_taps: int,
        noise_variance: float,
        *,
        mean: Any = 0.0,
        covariance: Any = 1.0,
        before: Source | None = None,
    ):
        if before is not None:
            check_source(before)
        check_range("noise_variance", noise_variance, 1e-12)
        self.noise_variance, self.before = noise_variance, before
        self.prior = gaussian_prior(
            mean, covariance, check_count("num_taps", num_taps, most=_MAX_TAPS)
        )

    def linear_prior(self) -> tuple[Array, Array]:
        return self.prior

    def initial_regime(self, key: Array) -> Array:
        size = len(self.prior[0])
        return (
            jnp.zeros(size) if self.before is None else _real(self.before.sample(key, size))[::-1]
        )

    def next_regime(self, key: Array, regime: Array, x: Any) -> Array:
        check_symbol(x, vectors=False)
        return jnp.concatenate([_real(x)[None], regime[:-1]])

    def linear_system(self, regime: Array, x: Any) -> LinearSystem:
        size = len(regime)
        return LinearSystem(
            jnp.eye(size), jnp.zeros((size, 0)), regime, variances=self.noise_variance
        )

    def detect(
        self,
        key: Array,
        y: Any,
        *,
        source: Source,
        method: Method,
        lag: int | Literal["full"] = 0,
    ) -> Array:
        """The most probable point at each step, given `lag` more outputs; NaN if the filter fails.

        `source` must be finite. Symbols within `lag` of the end have fewer outputs to wait for.
        """
        check_source(source)
        if not source.num_points or source.pilot is not None:
            raise ValueError(
                "source must be a finite alphabet with no pilots, such as pam(2); got "
                f"{type(source).__name__}. For any other, call run_filter"
            )
        points = source.alphabet()[0]
        statistic = jax.tree_util.Partial(_indicators, points)  # a closure would recompile
        result: Any = run_filter(
            key, self, y, source=source, method=method, statistic=statistic, lag=lag or 0
        )
        return jnp.where(result.failed_step < 0, points[result.smoothed.mean.argmax(1)], jnp.nan)


def _real(symbols: Any) -> Array:
    if jnp.iscomplexobj(symbols):
        raise ValueError("BlindEqualizer takes real symbols, and got complex ones; use pam(M)")
    return jnp.asarray(symbols, float)


def _indicators(points: Array, state: LinearState) -> Array:
    return state.regime[0] == points
