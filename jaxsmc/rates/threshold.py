"""The SNR at which a rate reaches a target."""

import dataclasses
import inspect
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.channels.awgn import AWGN, MAX_SNR_DB
from jaxsmc.checks import check_number
from jaxsmc.defaults import DEFAULT_BUDGET
from jaxsmc.devices import DeviceChoice, on_device
from jaxsmc.errors import AccuracyWarning
from jaxsmc.filters import contract
from jaxsmc.model import Model
from jaxsmc.rates.adaptive.tasks import TaskFactory
from jaxsmc.rates.information import MethodChoice, estimate_tasks, refuse_tracing, settings_of
from jaxsmc.rates.rate import STOPPED, Rate
from jaxsmc.source import Source

_LOWEST_SNR_DB = -100
_SATURATED_DB = 30  # above it, a rate that has all but stopped rising is taken to stay
_MOST_ROUNDS = 12
_ROUGH_TOL = 0.02
_AWGN_RELATIVE_ERROR = 1e-5
_AWGN_ABSOLUTE_ERROR = 2e-12  # bits, from the tails that the quadrature leaves out
_BEND = 1.0
"""A bound, per dB, on how fast the slope of a rate changes in proportion to itself."""


@dataclasses.dataclass(frozen=True)
class RequiredSNR:
    """Es/N0 in dB, with a 95% interval; and the same as Eb/N0 = Es/N0 / target."""

    snr_db: float
    lower: float
    upper: float
    ebn0_db: float
    ebn0_lower: float
    ebn0_upper: float
    converged: bool
    """Whether both ends of the interval lie within `tol` of the value."""
    message: str = ""
    settings: dict = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return (
            f"Es/N0 = {self.snr_db:.3f} dB, 95% interval [{self.lower:.3f}, {self.upper:.3f}]; "
            f"Eb/N0 = {self.ebn0_db:.3f} dB{'' if self.converged else ' (not converged)'}"
        )


def _at_snr(channel: Any) -> Callable[[float], Model]:
    if not isinstance(channel, Model) and callable(channel):
        try:
            inspect.signature(channel).bind(snr_db=0)
        except TypeError as error:
            raise ValueError(
                f"channel cannot be made from snr_db alone ({error}); pass an instance, or fix the "
                "other parameters with functools.partial"
            ) from None
        return lambda snr_db: channel(snr_db=snr_db)
    contract.check_model(channel, "channel")
    paths = jax.tree.leaves_with_path(channel)
    is_snr = [getattr(path[-1], "name", None) == "snr_db" for path, _ in paths]
    if sum(is_snr) != 1:
        raise ValueError(
            f"channel must have one field snr_db, or be a function of snr_db; got {channel!r}"
        )
    path = paths[is_snr.index(True)][0]
    return lambda snr_db: jax.tree.map_with_path(
        lambda at, leaf: jnp.asarray(snr_db, float) if at == path else leaf, channel
    )


def _narrow_awgn_interval(rate: Rate) -> Rate:
    """Return a joint AWGN `rate` with the error of its quadrature, which shrinks with the rate."""
    if rate.method != "quadrature":
        return rate
    error = _AWGN_RELATIVE_ERROR * rate.bits + _AWGN_ABSOLUTE_ERROR
    lower, upper = max(rate.lower, rate.bits - error), min(rate.upper, rate.bits + error)
    return dataclasses.replace(rate, lower=lower, upper=upper, converged=True, message="")


class _Search:
    """The rates measured so far. They share their random numbers, and so their errors."""

    def __init__(self, target: float, measure: Callable[..., list[Rate]], seconds: float):
        self.target, self.measure, self.deadline = target, measure, time.monotonic() + seconds
        self.rates: dict[float, Rate] = {}

    def probe(self, snrs: list[float], tol: float) -> bool:
        """Measure, and say whether there is time to go on."""
        left = max(self.deadline - time.monotonic(), 1e-9)
        rates = self.measure(snrs, tol, left if left < math.inf else None)
        self.rates |= {s: r for s, r in zip(snrs, rates, strict=True) if not math.isnan(r.bits)}
        return time.monotonic() < self.deadline

    def surround(self, tol: float) -> str:
        """Step out from Shannon's limit until two rates bracket the target; else say why not."""
        shannon = 10 * math.log10(math.expm1(min(self.target, 99) * math.log(2)))
        snr, step = min(max(shannon, _LOWEST_SNR_DB), MAX_SNR_DB), 2.0
        while self.probe([snr], tol):
            low, high = self.ends()
            if math.isfinite(high - low):
                return ""
            order = sorted(self.rates, reverse=(upward := high == math.inf))
            limit, (last, *earlier) = MAX_SNR_DB if upward else _LOWEST_SNR_DB, order
            rate, before = self.rates[last], self.rates[earlier[0]].bits if earlier else -math.inf
            is_flat = 8 * abs(rate.bits - before) < min(self.target - rate.upper, rate.bits)
            is_simulated = rate.method != "quadrature"
            is_unresolved = rate.lower <= self.target <= rate.upper
            # An interval that reaches 0 has the same upper end at every lower SNR.
            is_at_floor = (
                not (upward or rate.converged or rate.lower) and 8 * rate.bits < rate.upper
            )
            if is_unresolved and (last == limit or is_at_floor):
                return (
                    f"the rate at {last:.4g} dB lies in [{rate.lower:.3g}, {rate.upper:.3g}], too "
                    f"wide an interval to compare with target={self.target:g}; {rate.message}"
                )
            if last == limit or (last > _SATURATED_DB and is_flat and is_simulated):
                extent = "the limit of snr_db" if last == limit else "where it has levelled off"
                raise ValueError(
                    f"the rate does not {'reach' if upward else 'fall to'} target={self.target:g} "
                    f"by {last:.4g} dB, {extent}: it lies in [{rate.lower:.4g}, {rate.upper:.4g}]"
                )
            snr, step = min(last + step, limit) if upward else max(last - step, limit), 1.5 * step
        return STOPPED

    def narrow(self, tol: float, rough: float) -> str:
        """Close in on the crossing. If that fails, say why."""
        rate_tol = rough
        for _ in range(_MOST_ROUNDS):
            snr, lower, upper = self.interval()
            exact = all(self.rates[end].method == "quadrature" for end in self.ends())
            if (width := max(snr - lower, upper - snr)) <= (min(tol, 5e-4) if exact else tol):
                return ""
            missed = [rate.message for rate in self.rates.values() if not rate.converged]
            if missed and rate_tol < rough:
                return missed[-1]
            # Each round narrows the interval about fourfold, so that only the last is costly.
            aim = max(width / 4, 0 if exact else 0.7 * tol)
            rate_tol = min(max(0.9 * aim * self.slope(), 2e-6), rough)
            reach = 2 * aim if exact else max(2.5 * aim, width / 2)
            snrs = [max(snr - reach, _LOWEST_SNR_DB), min(snr + reach, MAX_SNR_DB)]
            if not self.probe(snrs, rate_tol):
                return STOPPED
        return "the rate is too flat there: raise tol"

    def ends(self) -> tuple[float, float]:
        """The nearest SNRs whose whole intervals lie below and above the target."""
        rates, target = self.rates.items(), self.target
        high = min((snr for snr, rate in rates if rate.lower > target), default=math.inf)
        low = max(
            (snr for snr, rate in rates if rate.upper < target and snr < high), default=-math.inf
        )
        return low, high

    def slope(self) -> float:
        low, high = self.ends()
        return (self.rates[high].bits - self.rates[low].bits) / (high - low)

    def interval(self) -> tuple[float, float, float]:
        """Where the rate, its upper end and its lower end cross the target, between the ends."""
        low, high = self.ends()
        if math.isinf(high - low):
            return math.nan, low, high

        def crossing(field: str) -> float:
            below, above = (getattr(self.rates[snr], field) for snr in (low, high))
            return low + (high - low) * (self.target - below) / (above - below)

        bend = _BEND * (high - low) ** 2 / 8
        return (
            crossing("bits"),
            max(crossing("upper") - bend, low),
            min(crossing("lower") + bend, high),
        )


@on_device
def required_snr(
    key: Array,
    source: Source,
    channel: Model | Callable[..., Model],
    target: float,
    *,
    receiver: str = "joint",
    sector_known: bool = False,
    tol: float = 0.05,
    method: MethodChoice = None,
    budget: float = DEFAULT_BUDGET,
    time_limit: float | None = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> RequiredSNR:
    """The least SNR at which `information_rate` reaches `target` bits per channel use.

    It takes the rate to rise with the SNR, and measures it on both sides of the crossing.

    Args:
        channel: a function or class of `snr_db`, or a channel whose `snr_db` is to be replaced.
        tol: the half-width of the interval to reach, in dB.
        budget: for each rate that it measures. The other options are those of `information_rate`.

    >>> import jax, jaxsmc as smc
    >>> round(smc.required_snr(jax.random.key(0), smc.psk(2), smc.AWGN, 0.5).ebn0_db, 3)
    0.187
    """
    refuse_tracing("required_snr", key, source, channel)
    contract.check_source(source)
    target, tol, at_snr = check_number("target", target), check_number("tol", tol), _at_snr(channel)
    if target >= source.entropy - 1e-6:
        raise ValueError(
            f"target must be below the source's entropy, {source.entropy:.6g} bits per channel "
            f"use, which no SNR can pass; got {target:g}"
        )

    factory = TaskFactory(method)

    def rates(snrs: list[float], rate_tol: float, seconds: float | None) -> list[Rate]:
        tasks = [factory.make_rate_task(source, at_snr(s), receiver, sector_known) for s in snrs]
        results = estimate_tasks(key, tasks, rate_tol, budget, seconds, progress)
        is_awgn = receiver == "joint" and type(tasks[0].link.channel) is AWGN
        return [_narrow_awgn_interval(rate) for rate in results] if is_awgn else results

    seconds = math.inf if time_limit is None else check_number("time_limit", time_limit)
    search = _Search(target, rates, seconds)
    rough = min(_ROUGH_TOL, target / 8, (source.entropy - target) / 8)
    message = search.surround(rough) or search.narrow(tol, rough)
    values = snr, lower, upper = search.interval()
    if converged := snr - lower <= tol and upper - snr <= tol:
        ends = (search.rates[end] for end in search.ends())
        message = next((rate.message for rate in ends if rate.converged and rate.message), "")
    if message:
        missed = "" if converged else f"tol={tol:g} dB was not met; "
        warnings.warn(missed + message, AccuracyWarning, stacklevel=3)
    ebn0, ebn0_lower, ebn0_upper = (value - 10 * math.log10(target) for value in values)
    link = {"source": source, "channel": at_snr(0 if math.isnan(snr) else snr), "target": target}
    options = {"receiver": receiver, "sector_known": sector_known, "method": method, "tol": tol}
    settings = settings_of(
        "required_snr", key, **link, **options, budget=budget, time_limit=time_limit
    )
    return RequiredSNR(
        snr, lower, upper, ebn0, ebn0_lower, ebn0_upper, converged, message, settings
    )
