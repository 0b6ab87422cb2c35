"""Filter outputs as they arrive."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxsmc.checks import check_key
from jaxsmc.filters import contract
from jaxsmc.filters.edits import track_filter
from jaxsmc.filters.inference import FULL, Carry, Row
from jaxsmc.filters.methods import Method, check_method
from jaxsmc.filters.plan import Data, Plan, check_data, check_wanted
from jaxsmc.filters.primitives import joined, rows_of
from jaxsmc.filters.resolution import check_resolution
from jaxsmc.filters.results import FilterResult
from jaxsmc.filters.tracing import join_arrays, split_arrays
from jaxsmc.model import Model, State
from jaxsmc.source import Source


@eqx.filter_jit
def _begin(plan: Plan, data: Data) -> Carry:
    return plan.begin(plan.inference, data)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance(
    static: Hashable, count: int, arrays: list[Array], carry: Carry, data: Data
) -> tuple[Carry, Row, Any]:
    """The plan comes split, as splitting it at each call would take longer than a step."""
    plan = join_arrays(arrays, static)
    inference = plan.inference
    carry, rows = plan.advance(inference, carry, data, count)
    return carry, rows, inference.filter.posterior(carry.state)


@eqx.filter_jit
def _last_steps(plan: Plan, carry: Carry, count: int) -> Any:
    return plan.last_steps(carry, carry.tape, count)


class OnlineFilter:
    """`run_filter` in parts: the same arguments but for the data, the same draws and results.

    Each call returns the rows that have become known, possibly none, as a `FilterResult` whose
    `log_likelihood` and `failed_step` count from the very start. A filter that looks ahead holds
    back that many steps, and `smoothed` comes `lag` steps later still; `finish` gives the rest.
    A call that raises leaves the filter as it was. Memory does not grow.

    >>> import jax, jaxsmc as smc
    >>> model = smc.models.StochasticVolatility(phi=0.9, sigma=0.3, beta=1)
    >>> online = smc.OnlineFilter(jax.random.key(0), model, method=smc.Guided(100))
    >>> online.step(0.4).mean.shape, online.feed([1.2, -0.1]).mean.shape, online.num_steps
    ((1,), (2,), 3)
    """

    def __init__(
        self,
        key: Array,
        model: Model,
        *,
        method: Method,
        source: Source | None = None,
        statistic: Callable[[State], Any] | None = None,
        quantiles: Sequence[float] | None = None,
        lag: int | None = None,
        horizon: int = 0,
        history: bool = False,
    ):
        self._wanted = check_wanted(model, statistic, quantiles, lag, horizon, history)
        if self._wanted.lag == FULL:
            raise ValueError('lag="full" needs the whole sequence; use run_filter, or a fixed lag')
        self._request = check_key(key), check_method(method), source, self._wanted
        self._run: _Run | None = None
        self._finished = False

    @property
    def num_steps(self) -> int:
        """How many steps have been filtered."""
        return self._run.num_steps if self._run else 0

    def step(self, y: Any, x: Any = None) -> FilterResult:
        """Take one output, with its input if that is known."""
        is_list = lambda node: isinstance(node, list)  # noqa: E731
        y, x = jax.tree.map(lambda leaf: np.asarray(leaf)[None], (y, x), is_leaf=is_list)
        return self.feed(y, inputs=x)

    def feed(self, y: Any = None, *, inputs: Any = None, num_steps: int | None = None) -> Any:
        """Take several outputs, with time along the first axis."""
        self._check_open()
        summarise, source = self._wanted.summarise, self._request[2]
        data = check_data(y, inputs, num_steps).with_promoted_outputs(summarise.model, source)
        data = jax.device_get(data)
        if self._run is None:
            track_filter(summarise.model, source, data.x, data.y, summarise.statistic)
        run = self._run or _Run.begin(Plan(*self._request, data, is_whole=False), data)
        run, result = run.extended(data).advanced(is_last=False)
        check_resolution(summarise.model, source, y, inputs, result.increments, result.posterior)
        self._run = run
        return result

    def finish(self) -> FilterResult:
        """End the sequence, and return the rows that were held back."""
        self._check_open()
        if self._run is None:
            raise ValueError("the filter has had no outputs; call feed or step first")
        self._run, result = self._run.advanced(is_last=True)
        self._finished = True
        return result

    def _check_open(self) -> None:
        if self._finished:
            raise ValueError("the filter has finished; make a new OnlineFilter")


def _canonical(array: np.ndarray) -> np.ndarray:
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _promoted(carry: Carry, data: Data) -> Carry:
    """With a tape that can hold this data, where earlier steps happened to be whole numbers."""
    if carry.tape is None:
        return carry
    seen = carry.tape.observation
    x, y = jax.tree.map(lambda old, new: old.astype(new.dtype), (seen.x, seen.y), (data.x, data.y))
    return carry._replace(tape=carry.tape._replace(observation=seen._replace(x=x, y=y)))


class _Run(NamedTuple):
    plan: Plan
    advance: Callable[[int, Carry, Data], tuple[Carry, Row, Any]]
    carry: Carry
    held: Data
    no_rows: Row
    posterior: Any
    num_steps: int = 0
    log_likelihood: float = 0.0
    failed_step: int = -1

    @classmethod
    def begin(cls, plan: Plan, data: Data) -> "_Run":
        first, (arrays, static) = data.part(0, 1), split_arrays(plan)

        def advance(count: int, carry: Carry, data: Data) -> tuple[Carry, Row, Any]:
            return _advance(static, count, arrays, carry, data)

        carry = _begin(plan, first)
        _, rows, posterior = jax.device_get(advance(0, carry, first))
        return cls(plan, advance, carry, data.part(0, 0), rows, posterior)

    def extended(self, data: Data) -> "_Run":
        held = self.held
        contract.check_same_steps((data.y, data.x), (held.y, held.x))
        contract.check_inputs(self.plan.wanted.summarise.model, self.plan.source, data.x)
        self.plan.check_gaps(data)
        x, y = jax.tree.map(_canonical, joined((held.x, held.y), (data.x, data.y)))
        joint = Data(x, y, held.length + data.length, held.gaps or data.gaps)
        return self._replace(held=joint, carry=_promoted(self.carry, joint))

    def advanced(self, is_last: bool) -> tuple["_Run", FilterResult]:
        plan, carry, held, posterior = self.plan, self.carry, self.held, self.posterior
        parts = [self.no_rows]
        while (ready := held.length - plan.window * (not is_last)) > 0:
            count = 1 << (ready.bit_length() - 1)  # so that few lengths are ever compiled
            carry, rows, posterior = self.advance(count, carry, held.part(0, count + plan.window))
            parts.append(jax.device_get(rows))
            held = held.part(count, held.length)
        rows, lag = joined(*parts), plan.wanted.lag or 0
        if (faults := np.isnan(rows.increment)).any():
            raise contract.nan_error(plan.wanted.summarise.model, self.num_steps + faults.argmax())

        num_steps = self.num_steps + len(rows.increment)
        smoothed = rows_of(rows.smoothed, slice(max(lag - self.num_steps, 0), None))
        if is_last and lag:
            smoothed = joined(
                smoothed, jax.device_get(_last_steps(plan, carry, min(lag, num_steps)))
            )
        log_likelihood = self.log_likelihood + rows.increment.sum(dtype=float)
        failed_step = self.failed_step
        if failed_step < 0 and (deaths := np.isinf(rows.increment)).any():
            failed_step = self.num_steps + int(deaths.argmax())
        totals = log_likelihood, failed_step
        run = _Run(plan, self.advance, carry, held, self.no_rows, posterior, num_steps, *totals)
        return run, FilterResult.from_rows(rows, smoothed, posterior, *totals)
