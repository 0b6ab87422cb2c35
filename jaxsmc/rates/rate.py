"""A rate with its interval."""

import dataclasses
import math

_MAX_HALF_WIDTHS_OUTSIDE = 4
"""A true value at a limit puts the 95% interval outside it in up to 2.5% of runs. This many
half-widths are about 8 standard errors."""
_ROUNDING_BITS = 1e-4


@dataclasses.dataclass(frozen=True)
class Rate:
    """An information rate in bits per channel use."""

    bits: float
    """The estimate; NaN if nothing was measured."""
    lower: float
    upper: float
    """A 95% interval that counts sampling, finite particles, quantisation and start-up."""
    stderr: float
    """The standard error of `bits` from sampling alone."""
    converged: bool
    """Whether both ends of the interval lie within `tol` of `bits`."""
    method: str = ""
    """The finest filter that was run, such as "Guided(256)"."""
    num_symbols: int = 0
    """How many symbols the estimate rests on."""
    message: str = ""
    """Why it did not converge, and what would help; or a caution about its meaning."""
    approximate: bool = False
    """Whether particles scored an auxiliary model, so that their bias is estimated, not bounded."""
    settings: dict = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """The key, source, channel, options, versions and devices that gave it."""

    def __str__(self) -> str:
        note = " (approximate)" * self.approximate + " (not converged)" * (not self.converged)
        return f"{self.bits:.4f} bits, 95% interval [{self.lower:.4f}, {self.upper:.4f}]{note}"


STOPPED = "it was stopped early: allow more time, or raise tol"
UNMEASURED = Rate(math.nan, 0.0, math.inf, math.nan, False, message=STOPPED)


def failed(error: BaseException) -> Rate:
    return Rate(math.nan, math.nan, math.nan, math.nan, False, message=str(error))


def projected(
    bits: float, half_width: float, stderr: float, limits: tuple[float, float], tol: float
) -> Rate:
    """Return the rate with its interval, projected onto `limits`.

    An interval that lies wholly outside `limits` is centered on the nearer limit, so that it does
    not shrink to a point.
    """

    def clip(value: float) -> float:
        return float(min(max(value, limits[0]), limits[1]))

    center = clip(bits) if abs(bits - clip(bits)) > half_width else bits
    ends = (center - half_width, center + half_width) if math.isfinite(half_width) else limits
    bits, lower, upper = map(clip, (bits, *ends))
    return Rate(bits, lower, upper, float(stderr), bits - lower <= tol and upper - bits <= tol)


def describe_range_violation(bits: float, half_width: float, limits: tuple[float, float]) -> str:
    """Return a message if `bits` lies outside `limits` by more than chance allows, or else ""."""
    margin = _MAX_HALF_WIDTHS_OUTSIDE * half_width + _ROUNDING_BITS
    estimate = f"the estimate is {bits:.4f} +- {half_width:.2g} bits"
    if bits < limits[0] - margin:
        return f"{estimate}, but the true value cannot be below {limits[0]:g}"
    if bits > limits[1] + margin:
        return f"{estimate}, but the true value cannot exceed H(X) = {limits[1]:.4f}"
    return ""
