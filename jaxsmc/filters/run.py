"""Filter a recorded or simulated sequence."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import check_key, is_traced, tree_bytes
from jaxsmc.fields import replaced
from jaxsmc.filters import contract
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.edits import track_filter
from jaxsmc.filters.inference import FULL, Carry, Row
from jaxsmc.filters.kernel import first_step
from jaxsmc.filters.methods import Method
from jaxsmc.filters.plan import Data, Plan, check_data, check_wanted
from jaxsmc.filters.primitives import joined, rows_of
from jaxsmc.filters.resolution import check_resolution
from jaxsmc.filters.results import FilterResult
from jaxsmc.filters.summaries import Summary
from jaxsmc.model import Model, State
from jaxsmc.padding import get_padded_length, select_steps
from jaxsmc.source import Source

_TOTALS = "log_likelihood", "posterior", "failed_step"  # the fields with no axis of steps


@jit_bounded
def _run(plan: Plan, data: Data) -> FilterResult:
    inference, length = plan.inference, data.length
    if opening := plan.opening:
        lead = plan.method.lead
        start = data.part(0, lead + plan.window)
        carry, first = plan.advance(opening, plan.begin(opening, data), start, lead)
        carry = carry._replace(state=inference.filter.take_over(carry.state))
        carry, rest = plan.advance(inference, carry, data.part(lead, length), length - lead)
        rows = joined(first, rest)
    else:
        carry, rows = plan.advance(inference, plan.begin(inference, data), data, length)
    smoothed, posterior = _smooth(plan, data, carry, rows), inference.filter.posterior(carry.state)
    failed_step = first_step(~jnp.isfinite(rows.increment))  # the padding's increments are 0
    return FilterResult.from_rows(rows, smoothed, posterior, rows.increment.sum(), failed_step)


def _smooth(plan: Plan, data: Data, carry: Carry, rows: Row) -> Summary | None:
    """Return the smoothed estimates of all steps, followed by any padding."""
    lag, length, valid_length = plan.wanted.lag, data.length, data.valid_length
    if not lag:
        return rows.smoothed
    if lag == FULL:
        offset = 0 if valid_length is None else valid_length - length
        tape = _roll(rows_of(rows.entry, slice(None, None, -1)), offset)
        return _roll(plan.last_steps(carry, tape, length, valid_length), offset)
    last_rows = plan.last_steps(carry, carry.tape, lag)
    smoothed = joined(rows_of(rows.smoothed, slice(lag, None)), last_rows)
    if valid_length is None:
        return smoothed
    write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=valid_length - lag, axis=0)
    return jax.tree.map(write, smoothed, last_rows)


def _roll(sequence: Any, offset: Any) -> Any:
    return (
        jax.tree.map(lambda a: jnp.roll(a, offset, 0), sequence) if is_traced(offset) else sequence
    )


def _run_padded(plan: Plan, data: Data) -> FilterResult:
    """Run a program that similar lengths share, unless padding is impossible or too large."""
    step_bytes = tree_bytes((data.x, data.y)) / data.length * (1 + plan.window)
    if plan.wanted.history or plan.wanted.lag == FULL:
        step_bytes += plan.tape_step_bytes
    if not (padded_length := get_padded_length(data.length, step_bytes)):
        return _run(plan, data)
    result = _run(plan, data.with_padding(padded_length))
    per_step = {name: value for name, value in vars(result).items() if name not in _TOTALS}
    return replaced(result, **select_steps(per_step, slice(data.length)))


def run_filter(
    key: Array,
    model: Model,
    y: Any = None,
    *,
    method: Method,
    inputs: Any = None,
    source: Source | None = None,
    num_steps: int | None = None,
    statistic: Callable[[State], Any] | None = None,
    quantiles: Sequence[float] | None = None,
    lag: int | Literal["full"] | None = None,
    horizon: int = 0,
    history: bool = False,
) -> FilterResult:
    """Estimate log p(y) and the law of each state given the outputs so far.

    Args:
        y: the outputs, with time along the first axis. NaN marks a missing output, where the
            filter only predicts. A linear model uses the other elements of a vector.
        method: `Exact()`, `Grid(num_bins)`, `MixtureKalman(n)`, `Guided(n)`, `Auxiliary(n)`,
            `Independent(n)` or `Bootstrap(n)`.
        inputs: the input at each step, if it is known; the result is then log p(y | x).
        source: the law of the input, if it is unknown. If it has pilots, the first step is one.
        num_steps: in place of y, for a `Growth`.
        statistic: a function of one state. All estimates are then of its value, any pytree.
        quantiles: levels between 0 and 1, for every element of the state or the statistic.
        lag: fill `smoothed`, each step given so many later outputs, or all of them if "full".
        horizon: fill `predicted`, for the state so many steps ahead. It is NaN where that depends
            on inputs beyond the last.
        history: keep every step's particles. Without it or a full smoothing, the filter's memory
            does not grow with the length.

    A pure function. If the model gives NaN it raises `ModelError`; under `jax.jit` or `jax.vmap`,
    where it cannot, read `failed_step`.

    >>> import jax, jaxsmc as smc
    >>> key, channel = jax.random.key(0), smc.WienerPhaseNoise(sigma_w=0.1, snr_db=10)
    >>> x = smc.psk(4).sample(key, 200)
    >>> phases, y = smc.simulate(key, channel, inputs=x)
    >>> smc.run_filter(key, channel, y, inputs=x, method=smc.Guided(100)).mean.shape
    (200,)
    """
    key = check_key(key)
    wanted = check_wanted(model, statistic, quantiles, lag, horizon, history)
    data = check_data(y, inputs, num_steps).with_promoted_outputs(model, source)
    track_filter(model, source, data.x, data.y, statistic)
    if isinstance(wanted.lag, int):
        wanted = dataclasses.replace(wanted, lag=min(wanted.lag, data.length))
    result = _run_padded(Plan(key, method, source, wanted, data, is_whole=True), data)
    check_resolution(model, source, y, inputs, result.increments, result.posterior)
    if not is_traced(result) and (faults := np.isnan(np.asarray(result.increments))).any():
        raise contract.nan_error(model, int(faults.argmax()))
    return result
