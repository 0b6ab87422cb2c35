"""Detectors for the fading links, and their bit error rates."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import check_count, check_key
from jaxsmc.filters import branches
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.edits import track_method, track_model
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.methods import Method
from jaxsmc.filters.run import run_filter
from jaxsmc.filters.simulation import simulate
from jaxsmc.filters.systems import LinearState
from jaxsmc.model import Model
from jaxsmc.models.receiver import (
    DifferentialPSK,
    FadingLink,
    check_order,
    nearest_point,
)
from jaxsmc.sources.labels import gray


def _check_link(link: Any) -> None:
    if not isinstance(link, FadingLink):
        raise ValueError(
            f"link must be DifferentialPSK(channel) or ConvolutionalBPSK(channel); got {link!r}"
        )


class _KnownFading(Model):
    """A link whose fading state z is the input, which leaves a finite state."""

    link: FadingLink

    def initial(self, key: Array) -> Any:
        return self.link.initial_regime(key)

    def branches(self, state: Any, x: Array) -> tuple[Any, Array]:
        return self.link._following(state)

    def transition(self, key: Array, state: Any, x: Array) -> Any:
        return branches.sample(key, *self.branches(state, x))

    def log_likelihood(self, state: Any, x: Array, y: Array) -> Array:
        return self.link.log_likelihood(LinearState(state, x), None, y)

    def indicators(self, state: Any) -> Array:
        return self.link.indicators(LinearState(state, jnp.zeros(0)))


def known_channel_posterior(link: FadingLink, y: Any, z: Any) -> Array:
    """P(information symbol of step k | all outputs, the fading), with a row for each step.

    It is exact, so no receiver of the same outputs errs on fewer symbols on average. `z` is the
    fading's state at each step: the `z` of the states that `simulate` returns.
    """
    _check_link(link)
    if jnp.shape(z)[1:] != (size := link.linear_prior()[0].shape):
        raise ValueError(
            f"z must be the simulated states' z, of shape (steps, {size[0]}); got {jnp.shape(z)}"
        )
    model, unused = _KnownFading(link), jax.random.key(0)
    result: Any = run_filter(
        unused, model, y, inputs=z, method=Exact(), statistic=model.indicators, lag="full"
    )
    return result.smoothed.mean


def differential_detector(y: Any, order: int = 2) -> Array:
    """The number of the point nearest to y_k conj(y_{k-1}), with y_0 = 1. Time is the last axis.

    For two points that is the sign of the real part. Under Rayleigh fading whose neighbours have
    the correlation rho it errs with probability (1 - rho / (1 + N0)) / 2, which is never 0.

    >>> import jaxsmc as smc
    >>> smc.models.differential_detector([1, -0.8 + 0.3j, -0.7 + 0.5j]).tolist()
    [0, 1, 0]
    """
    if not (y := jnp.asarray(y)).ndim:
        raise ValueError(f"y must be a sequence of outputs; got {y}")
    before = jnp.roll(y, 1, -1).at[..., 0].set(1)
    return nearest_point(y * before.conj(), check_order(order))


class BitErrors(NamedTuple):
    """What `bit_error_rate` returns."""

    rate: Array
    stderr: Array
    """From the spread between blocks, as errors come in bursts. It means little if they are few."""
    num_errors: Array
    num_bits: Array
    depth: Array
    """How many steps the filter looked ahead, on average."""


def bit_error_rate(
    key: Array,
    link: FadingLink,
    detector: Method | Literal["differential", "known"],
    *,
    lag: int = 0,
    num_blocks: int = 16,
    block_length: int = 1000,
    margin: int = 20,
) -> BitErrors:
    """Simulate independent blocks, choose each most probable symbol, and count wrong Gray bits.

    The same key and sizes give every detector the same bits, fading and noise. A pure function:
    `jax.vmap` or `jax.lax.map` over the link's `snr_db` gives a curve. The rate is NaN if a
    filter fails.

    Args:
        detector: a method such as `MixtureKalman(50, lookahead=...)`; "differential"; or "known",
            the best receiver that is told the fading.
        lag: how many steps a method's decision waits, beyond any look-ahead. A coded bit's wait
            starts at its last step.
        block_length: the information symbols that are counted in each block.
        margin: further symbols at each end of a block, which are not counted: the first have no
            phase reference, and the last no delay.

    >>> import jax, jaxsmc as smc
    >>> link = smc.models.DifferentialPSK(smc.GaussMarkovFading(rho=0.8, snr_db=60))
    >>> round(float(smc.models.bit_error_rate(jax.random.key(0), link, "differential").rate), 1)
    0.1
    """
    key = check_key(key)
    _check_link(link)
    if not (isinstance(detector, Method) or str(detector) in ("differential", "known")):
        raise ValueError(
            'detector must be a method such as MixtureKalman(50), "differential" or "known"; '
            f"got {detector!r}"
        )
    if (lag := check_count("lag", lag, 0)) and not isinstance(detector, Method):
        raise ValueError(f"lag={lag} is for a filter; leave it out for detector={detector!r}")
    if detector == "differential" and not isinstance(link, DifferentialPSK):
        raise ValueError('detector="differential" cannot decode; use MixtureKalman(n) or "known"')
    num_blocks = check_count("num_blocks", num_blocks, 2)
    length, margin = check_count("block_length", block_length), check_count("margin", margin)
    track_model(link, link.source)
    track_method(detector, link)
    # Compiled apart, so that all detectors share one simulator.
    blocks = _transmit(key, link, num_blocks, (length + 2 * margin) * link.steps_per_symbol)
    return _count_errors(*blocks, link, detector, lag, margin)


@jit_bounded
def _transmit(
    key: Array, link: FadingLink, num_blocks: int, num_steps: int
) -> tuple[Array, Any, Array]:
    """For each block: a key for its filter, the states and the outputs."""

    def block(key: Array) -> tuple[Array, Any, Array]:
        source_key, channel_key, filter_key = jax.random.split(key, 3)
        x = link.source and link.source.sample(source_key, num_steps)
        return filter_key, *simulate(channel_key, link, num_steps, inputs=x)

    return jax.vmap(block)(jax.random.split(key, num_blocks))


@jit_bounded
def _count_errors(
    keys: Array, states: Any, y: Array, link: FadingLink, detector: Any, lag: int, margin: int
) -> BitErrors:
    stride, labels = link.steps_per_symbol, jnp.asarray(gray(link.order))
    edge = margin * stride

    def block(key: Array, z: Array, y: Array) -> tuple[Array, Any, Any]:
        """The decisions, the mean depth, and whether the filter failed."""
        if detector == "differential":
            return differential_detector(y, link.order), 0.0, False
        if detector == "known":
            return known_channel_posterior(link, y, z).argmax(1), 0.0, False
        result: Any = run_filter(
            key, link, y, source=link.source, method=detector, statistic=link.indicators, lag=lag
        )
        depth = 0.0 if result.depth is None else result.depth[edge:-edge].mean()
        return result.smoothed.mean.argmax(1), depth, result.failed_step >= 0

    decided, depths, failed = jax.vmap(block)(keys, states.z, y)
    wrong = (labels[decided] != labels[states.regime.symbol])[:, edge + stride - 1 : -edge : stride]
    rates = jnp.where(failed, jnp.nan, wrong.mean((1, 2)))
    stderr = rates.std(ddof=1) / np.sqrt(len(keys))
    return BitErrors(rates.mean(), stderr, wrong.sum(), jnp.array(wrong.size), depths.mean())
