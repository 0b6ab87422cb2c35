"""Shape the input of a channel with memory."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmc.checks import check_count, check_key
from jaxsmc.defaults import DEFAULT_BUDGET, DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxsmc.devices import DeviceChoice, on_device
from jaxsmc.errors import AccuracyWarning, OptimizationInterrupted
from jaxsmc.filters import contract
from jaxsmc.filters.edits import track_function
from jaxsmc.filters.methods import check_method
from jaxsmc.model import Model
from jaxsmc.rates.adaptive.controller import Limits
from jaxsmc.rates.adaptive.scheduler import Scheduler
from jaxsmc.rates.adaptive.tasks import EstimationTask, TaskFactory
from jaxsmc.rates.information import MethodChoice, check_limits, refuse_tracing
from jaxsmc.rates.rate import UNMEASURED
from jaxsmc.shaping.ascent import ascend
from jaxsmc.shaping.climb import Climb
from jaxsmc.shaping.family import Family
from jaxsmc.shaping.input_search import InputSearch, run_searches
from jaxsmc.shaping.objective import jittered, make_source, rate_objective
from jaxsmc.shaping.optimizers import check_optimizer, take_trial_step
from jaxsmc.shaping.results import PARTS, Optimized, OptimizedGrid
from jaxsmc.shaping.slow_states import GradientPlanner
from jaxsmc.shaping.smoothness import check_smooth
from jaxsmc.source import Source
from jaxsmc.storage.checkpoint import CheckpointChoice
from jaxsmc.storage.settings import describe, digest, stamped
from jaxsmc.sweeps.axes import Axes, format_point, point_at
from jaxsmc.sweeps.execution import GridRun

_RESOLUTION = 0.05  # of the tolerance
_COLLAPSE = 0.1  # bits below the start


@dataclasses.dataclass(eq=False)
class _Point:
    """One source and channel, from the start to the result."""

    name: str
    family: Family
    channel: Model
    start: Source
    before: EstimationTask
    search: InputSearch | None = None
    after: EstimationTask | None = None

    @property
    def climb(self) -> Climb | None:
        return self.search.climbs[-1] if self.search and self.search.climbs else None

    @property
    def source(self) -> Source:
        return make_source(self.family, self.climb.best) if self.climb else self.start

    @property
    def error(self) -> BaseException | None:
        if self.before.error or not self.search:
            return self.before.error
        for climb in self.search.climbs:
            scores = climb.scores
            fell = scores and scores[-1] < scores[0] - _COLLAPSE
            if climb.error or (fell and max(scores) < scores[0] + _COLLAPSE):
                cause = (
                    climb.error or f"the rate fell from {scores[0]:.3f} to {scores[-1]:.3f} bits"
                )
                return ValueError(
                    f"the optimisation diverged: {cause}. Lower the optimizer's learning rate, "
                    "limit the power, or check that the channel has a finite gradient for every "
                    "input"
                )
        return self.after.error if self.after else None

    def result(self, settings: dict) -> Optimized:
        start, rate = self.before.rate, self.after.rate if self.after else UNMEASURED
        search, source, error = self.search, self.source, self.error
        message = str(error or (search.message if search else "it was stopped before any step"))
        converged = not message
        # A measurement that was cut short is too rough to give up the result for.
        is_worse = rate.bits < start.bits if rate.converged else rate.upper < start.lower
        if is_worse or (error and not self.after):
            source, rate = self.start, start
            message = message or "nothing better than the start was found, so that is the result"
        history = np.array(search.history if search else [])
        return Optimized(source, rate, start, history, converged, message, settings)


@on_device
def optimize_input(
    key: Array,
    source: Source | Callable[..., Source],
    channel: Model | Callable[..., Model],
    axes: Mapping[str, Any] | None = None,
    *,
    over: str | Sequence[str] | None = None,
    average_power: float | None = None,
    peak_amplitude: float | None = None,
    symmetry: int = 1,
    receiver: str = "joint",
    sector_known: bool = False,
    optimizer: Any = None,
    method: MethodChoice = None,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    budget: float = DEFAULT_BUDGET,
    time_limit: float | None = None,
    checkpoint: CheckpointChoice = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> Any:
    """Climb the information rate from `source` to a local maximum, and return an `Optimized`.

    The start and the result are measured by `information_rate` on fresh keys, so a bias that the
    climb has exploited does not show as a gain. Zero probabilities and labels stay as they are.
    Ctrl-C raises `OptimizationInterrupted`, whose `result` holds the best source so far.

    Args:
        axes: as for `sweep`. Every point is then shaped, and the result is an `OptimizedGrid`.
        over: any of "probabilities", "points" and, for a Markov source, "transitions". By default
            a constellation's probabilities and points, or a Markov source's transitions.
        average_power: a limit on the mean energy of a source with `normalize=False`. Any other
            source keeps unit mean energy.
        peak_amplitude: a limit on |x|.
        symmetry: keep the input the same under a turn of 1 / `symmetry`, which is also faster.
        receiver, sector_known, method, tol, budget: as for `information_rate`. Gains below
            `tol` / 20 are not pursued. `budget` also limits the samples for the gradient of a
            channel with a long memory.
        optimizer: any of optax's, by default Adam. It sees log probabilities, and points in units
            of about their spacing. Its steps are scaled down as the gains stop. It has converged
            only if the default optimizer gains less than `tol` / 4 from its result.
        max_steps, time_limit: when to give up. Steps come in whole rounds of 25, and the two
            measurements come on top.
        checkpoint, device: as for `sweep`. Several devices or hosts share the points of a grid.

    >>> import jax, jaxsmc as smc
    >>> z_channel = smc.FiniteStateChannel([[[[1, 0]], [[0.5, 0.5]]]])
    >>> best = smc.optimize_input(jax.random.key(0), smc.symbols(2), z_channel, progress=False)
    >>> [round(float(p), 1) for p in best.source.probabilities], round(best.rate.bits, 1)
    ([0.6, 0.4], 0.3)
    """
    refuse_tracing("optimize_input", key, source, channel)
    jitter_key, climb_key, measure_key = jax.random.split(check_key(key), 3)
    plan_key = jax.random.fold_in(jitter_key, 1)
    optimizer, max_steps = check_optimizer(optimizer), check_count("max_steps", max_steps)
    tol, budget, time_limit = check_limits(tol, budget, time_limit)
    chosen = None if method is None else check_method(method)
    roles = {"source": source, "channel": channel}
    grid = Axes.single(**roles) if axes is None else Axes(axes, **roles)
    limits = {"average_power": average_power, "peak_amplitude": peak_amplitude}
    options: dict[str, Any] = {"key": key, "over": over, "symmetry": symmetry, **limits}
    options |= {"receiver": receiver, "sector_known": sector_known, "method": method}
    ends = {"tol": tol, "budget": budget, "max_steps": max_steps, "time_limit": time_limit}

    def family_of(source: Source, channel: Model) -> Family:
        contract.check_source(source)
        order = symmetry
        if sector_known and receiver != "joint" and symmetry == 1:  # the sectors must last
            order = source.rotational_symmetry(roughly=True) if source.num_points else 1
        return Family(source, over, average_power, peak_amplitude, order)

    # A method's size is for the ascent; the measurement chooses one that meets the tolerance.
    factory = TaskFactory(chosen and chosen.resized(None))

    def measurement(name: str, source: Source, channel: Model) -> EstimationTask:
        task = factory.make_rate_task(source, channel, receiver, sector_known)
        task.set_name(f"{name} {digest([describe(source)])}")
        return task

    def begin(name: str, source: Source, channel: Model) -> _Point:
        family = family_of(source, channel)
        start = make_source(family, family.first())
        before = measurement(name, start, channel)
        if family.over[1] or family.normalize:
            check_smooth(channel, start)
        return _Point(name, family, channel, start, before)

    def shape(points: list[_Point], poll: Callable[[], None]) -> None:
        scheduler = Scheduler(measure_key, Limits(tol, budget), None, saved, poll)
        scheduler.run_tasks([point.before for point in points], progress)
        starts = []
        for point in (point for point in points if not point.error):
            family, start = point.family, jittered(point.family, jitter_key)
            trusted = point.before.methods
            problem = rate_objective(
                family, start, point.channel, chosen, receiver, sector_known, trusted
            )
            planner = GradientPlanner(problem, plan_key, tol, budget)
            point.search = InputSearch(planner, optimizer, _RESOLUTION * tol, point.name)
            starts.append((point.search, start))
        run_climbs = partial(
            ascend, climb_key, progress=progress, unit="bits", checkpoint=saved, poll=poll
        )
        run_searches(starts, run_climbs, max_steps, time_limit)
        for point in (point for point in points if not point.error):
            point.after = measurement(point.name, point.source, point.channel)
        scheduler.run_tasks([point.after for point in points if point.after], progress)

    def so_far() -> dict[int, Optimized]:
        return {index: point.result(stamp) for index, point in enumerate(points)}

    def outcome(results: dict[int, Optimized]) -> Any:
        in_order = [results[index] for index in range(grid.size)]
        return OptimizedGrid.of(in_order, grid.labels, stamp) if grid.axes else results[0]

    fingerprint = track_function(take_trial_step, optimizer, grid.at(0, family_of).first())
    run = GridRun("optimize_input", grid, options, ends, checkpoint, optimizer=lambda: fingerprint)
    stamp = stamped(run.settings)
    with run.checkpoint as saved:
        points = [grid.at(index, partial(begin, str(index))) for index in range(grid.size)]
        work = partial(shape, [point for index, point in enumerate(points) if run.is_mine(index)])
        results = run.share(work, so_far, outcome, OptimizationInterrupted, PARTS)
        if all(point.error for point in points) and (error := points[0].error):
            raise error
    _warn(results, grid, tol)
    return outcome(results)


def _warn(results: dict[int, Optimized], grid: Axes, tol: float) -> None:
    for index, result in sorted(results.items()):
        missed = next((r for r in (result.rate, result.start) if not r.converged), None)
        if missed or not result.converged:
            problem = missed and f"tol={tol:g} was not met; {missed.message}"
            place = f"at {format_point(point_at(grid.labels, index))}: " if grid.axes else ""
            text = problem if result.converged else result.message
            warnings.warn(f"{place}{text}", AccuracyWarning, stacklevel=4)
            return
