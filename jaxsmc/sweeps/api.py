"""Information rates over a grid of parameters."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xarray as xr
from jax import Array

from jaxsmc.checks import check_key
from jaxsmc.defaults import DEFAULT_BUDGET, DEFAULT_TOL
from jaxsmc.devices import DeviceChoice, on_device
from jaxsmc.errors import NO_UPPER_BOUND, AccuracyWarning, SweepInterrupted
from jaxsmc.model import Model
from jaxsmc.rates.adaptive.controller import Limits
from jaxsmc.rates.adaptive.tasks import EstimationTask, TaskFactory
from jaxsmc.rates.information import MethodChoice, check_limits, no_upper_bound
from jaxsmc.rates.rate import Rate
from jaxsmc.source import Source
from jaxsmc.storage.checkpoint import CheckpointChoice
from jaxsmc.storage.settings import stamped
from jaxsmc.sweeps.axes import Axes, format_point, point_at, rate_table, read_axis
from jaxsmc.sweeps.cells import GridCells
from jaxsmc.sweeps.execution import GridRun


def _result_axis(auxiliary: Any, receiver: Any) -> dict[str, dict]:
    """The axis, if there is one, along which a point has several results."""
    if auxiliary is None:
        return {} if isinstance(receiver, str) else {"receiver": read_axis("receiver", receiver)}
    if receiver != "joint":
        raise ValueError(f'with auxiliary, receiver must be "joint"; got {receiver!r}')
    return {"bound": read_axis("bound", ["lower", "upper"])}


@on_device
def sweep(
    key: Array,
    source: Source | Callable[..., Source],
    channel: Model | Callable[..., Model],
    axes: Mapping[str, Any],
    *,
    auxiliary: Model | Callable[..., Model] | None = None,
    receiver: str | Sequence[str] = "joint",
    sector_known: bool = False,
    tol: float = DEFAULT_TOL,
    method: MethodChoice = None,
    budget: float = DEFAULT_BUDGET,
    time_limit: float | None = None,
    checkpoint: CheckpointChoice = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> xr.Dataset:
    """`information_rate` at every point of the outer product of `axes`.

    `source`, `channel` and `auxiliary` may each be a function or a class, and an axis goes to
    those that name it as a parameter. An axis is a sequence, or a dict from labels to values. The
    result has one variable for each field of a `Rate`. `budget` is for each point, `time_limit`
    for all of them.

    With `auxiliary`, the points are `auxiliary_bounds`, along a first axis `bound` of "lower" and
    "upper". A list of receivers likewise adds the axis `receiver`.

    The points share their random numbers, so curves are smooth and their errors are correlated.
    A point whose model fails is NaN, with a warning and its `message`; the others go on. Ctrl-C
    raises `SweepInterrupted`, a `KeyboardInterrupt` whose `table` holds the results so far.

    `checkpoint` names a directory that keeps the work as it is done. The same call resumes from
    it, and one with a tighter `tol` builds on it. Under `jax.distributed` every process makes the
    same call, computes a share of the points, and gets the whole table.

    >>> import jax, jaxsmc as smc
    >>> axes = {"M": [2, 4], "snr_db": [0, 10]}
    >>> table = smc.sweep(jax.random.key(0), smc.psk, smc.AWGN, axes)
    >>> table.bits.sel(M=4).values.round(3).tolist()
    [0.972, 1.994]
    """
    key, (tol, budget, time_limit) = check_key(key), check_limits(tol, budget, time_limit)
    roles = {} if auxiliary is None else {"auxiliary": auxiliary}
    own = Axes(axes, source=source, channel=channel, **roles)
    extra = _result_axis(auxiliary, receiver)
    if clash := extra.keys() & own.axes.keys():
        raise ValueError(f"the axis {clash.pop()!r} has the name of a result; rename the parameter")
    labels = {name: list(axis) for name, axis in extra.items()} | own.labels
    depth = math.prod(map(len, extra.values()))

    factory = TaskFactory(method)

    def make_tasks(
        source: Source, channel: Model, auxiliary: Model | None = None
    ) -> Sequence[EstimationTask | Rate]:
        if auxiliary is not None:
            bounds = factory.make_bound_tasks(source, channel, auxiliary)
            return bounds if len(bounds) == 2 else [*bounds, no_upper_bound(source)]
        names: Any = extra.get("receiver", [receiver])
        return [factory.make_rate_task(source, channel, name, sector_known) for name in names]

    options = {"key": key, "receiver": receiver, "sector_known": sector_known, "method": method}
    ends = {"tol": tol, "budget": budget, "time_limit": time_limit}
    run = GridRun("sweep", own, options, ends, checkpoint)
    cells = GridCells(run, depth, Limits(tol, budget), make_tasks)

    def compute_cells(poll: Callable[[], None]) -> None:
        cells.compute(key, time_limit, progress, poll)

    def order_rates(rates: dict[int, Rate]) -> list[Rate]:
        return [rates.get(cell, cells.unmeasured) for cell in range(depth * own.size)]

    def make_table(rates: dict[int, Rate]) -> xr.Dataset:
        return rate_table(order_rates(rates), labels, stamped(run.settings))

    with run.checkpoint:
        rates = run.share(compute_cells, cells.get_rates, make_table, SweepInterrupted, [Rate])
        measured = [(i, r) for i, r in enumerate(order_rates(rates)) if r.message != NO_UPPER_BOUND]
        if cells.error and all(math.isnan(rate.lower) for _, rate in measured):
            raise cells.error
    _warn(measured, labels, tol)
    return make_table(rates)


def _warn(rates: list[tuple[int, Rate]], labels: dict[str, list], tol: float) -> None:
    def describe_cell(cell: int, rate: Rate) -> str:
        return f"{format_point(point_at(labels, cell))}: {rate.message}"

    if missed := [(cell, rate) for cell, rate in rates if not rate.converged]:
        errors = [(cell, rate) for cell, rate in missed if math.isnan(rate.lower)]
        warnings.warn(
            f"of {len(rates)} points, {len(errors)} failed and {len(missed) - len(errors)} did "
            f"not meet tol={tol:g}. At {describe_cell(*(errors or missed)[0])}",
            AccuracyWarning,
            stacklevel=4,
        )
    if cautions := [(cell, rate) for cell, rate in rates if rate.converged and rate.message]:
        warnings.warn(f"at {describe_cell(*cautions[0])}", AccuracyWarning, stacklevel=4)
