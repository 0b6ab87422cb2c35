"""One rate, bound or entropy, to a stated tolerance."""

import dataclasses
import math
import warnings
from typing import Any

from jax import Array

from jaxsmc.checks import check_key, check_number, is_traced
from jaxsmc.defaults import DEFAULT_BUDGET, DEFAULT_TOL
from jaxsmc.devices import DeviceChoice, on_device
from jaxsmc.errors import NO_UPPER_BOUND, AccuracyWarning
from jaxsmc.filters.methods import Method
from jaxsmc.model import Model
from jaxsmc.rates.adaptive.controller import Limits
from jaxsmc.rates.adaptive.scheduler import Scheduler
from jaxsmc.rates.adaptive.tasks import EstimationTask, TaskFactory
from jaxsmc.rates.rate import Rate
from jaxsmc.source import Source
from jaxsmc.storage.settings import Settings, described, stamped

MethodChoice = Method | type[Method] | None


def check_limits(tol: Any, budget: Any, time_limit: Any) -> tuple[float, float, float | None]:
    time_limit = None if time_limit is None else check_number("time_limit", time_limit)
    return check_number("tol", tol), check_number("budget", budget), time_limit


def refuse_tracing(name: str, *arguments: Any) -> None:
    if is_traced(arguments):
        raise ValueError(
            f"{name} decides as it goes, so it cannot run under jit, vmap or grad; "
            "use estimate_rate there, or sweep for a grid"
        )


def estimate_tasks(
    key: Array,
    tasks: list[EstimationTask],
    tol: float,
    budget: float,
    time_limit: float | None,
    progress: bool,
) -> list[Rate]:
    """Return the rate of each task, or raise the first error."""
    tol, budget, time_limit = check_limits(tol, budget, time_limit)
    Scheduler(check_key(key), Limits(tol, budget), time_limit).run_tasks(tasks, progress)
    for task in tasks:
        if task.error:
            raise task.error
    return [task.rate for task in tasks]


def settings_of(function: str, key: Array, **arguments: Any) -> Settings:
    return stamped(described(function, key=check_key(key), **arguments))


def _warned(rate: Rate, settings: Settings, what: str = "") -> Rate:
    if rate.message:
        missed = "" if rate.converged else f"tol={settings['tol']} was not met{what}; "
        warnings.warn(missed + rate.message, AccuracyWarning, stacklevel=4)
    return dataclasses.replace(rate, settings=settings)


@on_device
def information_rate(
    key: Array,
    source: Source,
    channel: Model,
    *,
    receiver: str = "joint",
    sector_known: bool = False,
    tol: float = DEFAULT_TOL,
    method: MethodChoice = None,
    budget: float = DEFAULT_BUDGET,
    time_limit: float | None = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> Rate:
    """The information rate I(X; Y) in bits per channel use, with a 95% interval.

    The method, its size, the warm-up and the length are chosen from trial runs, and the interval
    counts the error of each. If the budget or the time runs out first, an `AccuracyWarning` says
    what would help, `converged` is false, and the interval is wider but still true.

    Args:
        receiver: "joint" for I(X; Y). "symbol" and "bit" are the rates of a detector that passes
            the posterior of each symbol, or of each bit, to a separate decoder.
        sector_known: for those two, assume that the phase never slips by a symmetry of the input.
        tol: the half-width of the interval to reach.
        method: by default `Exact`, `Grid`, `MixtureKalman` or `Guided`, the first that suits.
            `Guided()` fixes the method and leaves its size to be chosen; `Guided(64)` fixes both.
        budget: the most work to do, in steps of one bootstrap particle. The default is one or
            two minutes on two cores. One short trial runs whatever the budget.
        time_limit: seconds after which to stop, compilation included. A result that it cuts short
            depends on the machine's speed.
        device: "cpu", "gpu", "gpu:0,1" or JAX devices. By default all GPUs, if there is one.
        progress: show a bar once the work has taken two seconds.

    >>> import jax, jaxsmc as smc
    >>> channel = smc.WienerPhaseNoise(sigma_w=0.5, snr_db=10)
    >>> rate = smc.information_rate(jax.random.key(0), smc.psk(4), channel, progress=False)
    >>> round(rate.bits, 1), rate.converged
    (1.4, True)
    """
    refuse_tracing("information_rate", key, source, channel)
    task = TaskFactory(method).make_rate_task(source, channel, receiver, sector_known)
    (rate,) = estimate_tasks(key, [task], tol, budget, time_limit, progress)
    link = {
        "source": source,
        "channel": channel,
        "receiver": receiver,
        "sector_known": sector_known,
    }
    options = {"method": method, "tol": tol, "budget": budget, "time_limit": time_limit}
    return _warned(rate, settings_of("information_rate", key, **link, **options))


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The information rate lies between `lower_bound.lower` and `upper_bound.upper`."""

    lower_bound: Rate
    """The rate that a receiver built for the auxiliary model achieves."""
    upper_bound: Rate
    """Its `bits` is NaN if the channel has no `log_likelihood`."""

    def __str__(self) -> str:
        return f"lower bound: {self.lower_bound}\nupper bound: {self.upper_bound}"


def no_upper_bound(source: Source) -> Rate:
    return Rate(math.nan, 0.0, source.entropy, math.nan, False, message=NO_UPPER_BOUND)


@on_device
def auxiliary_bounds(
    key: Array,
    source: Source,
    channel: Model,
    auxiliary: Model,
    *,
    tol: float = DEFAULT_TOL,
    method: MethodChoice = None,
    budget: float = DEFAULT_BUDGET,
    time_limit: float | None = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> Bounds:
    """Bounds on the rate of `channel`, from an `auxiliary` model q that is easier to filter.

    The data come from the channel p. The lower bound is E log q(y | x) / q(y), and the upper bound
    is E log p(y | x) / q(y). Each has its own interval, and both meet the rate as q nears p.

    `method` scores q; a `Grid` of a given size is then itself part of the model. The other options
    are those of `information_rate`, for each bound. Under q, particles have no bracket: their
    number grows until the value is stable, and the result is marked `approximate`.

    >>> import jax, jaxsmc as smc
    >>> channel, shorter = smc.ISI([0.8, 0.55, 0.2], snr_db=3), smc.ISI([0.8, 0.55], snr_db=2.5)
    >>> key, source = jax.random.key(0), smc.pam(2)
    >>> bounds = smc.auxiliary_bounds(key, source, channel, shorter, progress=False)
    >>> bounds.lower_bound.upper < bounds.upper_bound.lower
    True
    """
    refuse_tracing("auxiliary_bounds", key, source, channel, auxiliary)
    tasks = TaskFactory(method).make_bound_tasks(source, channel, auxiliary)
    lower, *upper = estimate_tasks(key, tasks, tol, budget, time_limit, progress)
    link = {"source": source, "channel": channel, "auxiliary": auxiliary}
    options = {"method": method, "tol": tol, "budget": budget, "time_limit": time_limit}
    settings = settings_of("auxiliary_bounds", key, **link, **options)
    return Bounds(
        _warned(lower, settings, " for the lower bound"),
        _warned(upper[0], settings, " for the upper bound") if upper else no_upper_bound(source),
    )


@on_device
def entropy_rate(
    key: Array,
    model: Model,
    source: Source | None = None,
    *,
    tol: float = DEFAULT_TOL,
    method: MethodChoice = None,
    budget: float = DEFAULT_BUDGET,
    time_limit: float | None = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> Rate:
    """The entropy rate of a model's output in bits per step; differential, if y is continuous.

    `source` feeds a model that has an input. The options are those of `information_rate`.

    >>> import jax, jaxsmc as smc
    >>> channel = smc.GilbertElliott(good_to_bad=0.1, bad_to_good=0.1)
    >>> round(smc.entropy_rate(jax.random.key(0), channel, smc.symbols(1), progress=False).bits, 1)
    0.7
    """
    if isinstance(model, Source):
        raise ValueError(
            "entropy_rate takes the model first; a source's own rate is source.entropy"
        )
    refuse_tracing("entropy_rate", key, model, source)
    task = TaskFactory(method).make_entropy_task(source, model)
    (rate,) = estimate_tasks(key, [task], tol, budget, time_limit, progress)
    options = {"method": method, "tol": tol, "budget": budget, "time_limit": time_limit}
    return _warned(rate, settings_of("entropy_rate", key, model=model, source=source, **options))
