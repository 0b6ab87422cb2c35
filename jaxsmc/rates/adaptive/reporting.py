"""From an error budget to a `Rate`, with advice where it misses its tolerance."""

import dataclasses
import math
from typing import NamedTuple

from jaxsmc.channels.coherent import QUADRATURE_ERROR
from jaxsmc.errors import USE_X64
from jaxsmc.rates.adaptive.range_check import find_range_error
from jaxsmc.rates.adaptive.tasks import EstimationTask
from jaxsmc.rates.rate import Rate, failed, projected

JOINT_RATE_TOL = 0.02
"""Of the joint rate, against which a receiver with side information is checked."""


class Estimate(NamedTuple):
    """One point's latest error budget."""

    bits: float
    stderr: float
    sampling_error: float
    filter_bias: float
    initialization_bias: float
    num_symbols: float
    required_budget: float
    """About the work that would meet the tolerance."""


def make_exact_rate(task: EstimationTask, tol: float) -> Rate:
    if error := find_range_error(task, task.closed_form, QUADRATURE_ERROR):
        task.error = error
        return failed(error)
    rate = projected(task.closed_form, QUADRATURE_ERROR, 0, task.template.limits, tol)
    advice = "" if rate.converged else f"no tol below {QUADRATURE_ERROR} can be met"
    return dataclasses.replace(rate, method="quadrature", message=advice)


def make_rate(task: EstimationTask, estimate: Estimate, tol: float, budget: float) -> Rate:
    """Return the rate at `task.sizes`. Its advice is for a point that can do no more work."""
    template = task.template
    half_width = estimate.sampling_error + estimate.filter_bias + estimate.initialization_bias
    if error := find_range_error(task, estimate.bits, half_width):
        task.error = error
        return failed(error)
    extra_error, limitation = _get_unreducible_error(task, tol)
    rate = projected(estimate.bits, half_width + extra_error, estimate.stderr, template.limits, tol)
    return dataclasses.replace(
        rate,
        method=template.describe_filters(template.get_finer_sizes(task.sizes)),
        num_symbols=int(estimate.num_symbols),
        message="" if rate.converged else limitation or _give_advice(task, estimate, budget),
        approximate=template.is_approximate,
    )


def _get_unreducible_error(task: EstimationTask, tol: float) -> tuple[float, str]:
    """Return the error that no amount of work would reduce, and its cause; or 0 and ""."""
    name = type(task.link.channel).__name__
    if task.mixing_fault:
        return math.inf, (
            f"{name} is not shown to have mixed: {task.mixing_fault}, so `bits` may hold only near "
            "its start. Draw `initial` from the stationary distribution (for a counter, uniformly) "
            "and set stationary = True"
        )
    if task.rounding_bits > tol / 10:
        return task.rounding_bits, (
            f"rounding in {name} can change the rate by {task.rounding_bits:.1g} bit: raise tol, "
            f"or {USE_X64}"
        )
    return 0.0, ""


def _give_advice(task: EstimationTask, estimate: Estimate, budget: float) -> str:
    template, required = task.template, max(1.5 * estimate.required_budget, 2 * budget)
    target = f" to about {required:.1g}" if math.isfinite(required) else ""
    advice = f"raise budget (now {budget:.3g}){target}, or raise tol"
    if template.chain.starts_blind and estimate.filter_bias + estimate.initialization_bias > 0.1:
        advice += "; if the outputs hide a symmetry of the symbols, send pilots"
    if estimate.filter_bias > max(estimate.sampling_error, estimate.initialization_bias):
        filters = template.describe_filters(task.sizes)
        cause = f"the bias of {filters} may be {estimate.filter_bias:.2g} bit"
        if not template.may_resize:
            return f"{cause}: make it larger, or leave its size out to have it chosen"
        return f"{cause}: give the model a better proposal, or {advice}"
    if estimate.initialization_bias > estimate.sampling_error:
        hint = "" if task.link.is_stationary else "set stationary = True if `initial` is, or "
        return f"the chains are too short for the channel's memory: {hint}{advice}"
    return f"the sampling error is {estimate.sampling_error:.2g} bit: {advice}"


def check_against_joint_rate(rate: Rate, joint: Rate) -> Rate:
    """Return `rate`, with a warning if side information has lifted it above the `joint` rate."""
    if not (rate.converged and rate.lower > joint.upper + JOINT_RATE_TOL):
        return rate
    message = (
        f"with sector_known the rate exceeds the joint rate, {joint.bits:.2f} bits, so no "
        "receiver achieves it: cycle slips are too frequent to be ignored. Send pilots"
    )
    return dataclasses.replace(rate, message=message)
