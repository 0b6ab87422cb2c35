"""An estimate outside the range of its true value proves a fault, and is reported as an error."""

import math

from jaxsmc.errors import ModelError
from jaxsmc.rates.adaptive.tasks import EstimationTask, TaskTemplate
from jaxsmc.rates.rate import describe_range_violation


def _get_attainable_range(template: TaskTemplate) -> tuple[float, float]:
    """Return the range of the estimate's expectation, which can be wider than that of the rate."""
    (low, high), chain = template.limits, template.chain
    if template.has_auxiliary and chain.terms[0].auxiliary is None:  # an upper bound
        return low, math.inf
    # A lower bound can be negative. So can a receiver's rate, for dependent symbols or bits.
    return -math.inf if template.has_auxiliary or chain.starts_blind else low, high


def find_range_error(task: EstimationTask, bits: float, half_width: float) -> ModelError | None:
    """Return the error to report if the unclipped estimate `bits` is impossible for `task`."""
    violation = describe_range_violation(bits, half_width, _get_attainable_range(task.template))
    if not violation:
        return None
    names = " or ".join(dict.fromkeys(type(model).__name__ for model in task.template.models))
    return ModelError(
        f"{violation}. A density of {names} does not describe its sampler, an optional member is "
        "false, or float32 rounding has lost the noise. Check them, or turn on jax_enable_x64"
    )
