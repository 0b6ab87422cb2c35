"""An achievable rate from recorded inputs and outputs."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmc.capture.batches import batch_rate, batches
from jaxsmc.capture.bitwise import choose_detector
from jaxsmc.capture.carrier import Sums, mismatch, nothing_explained
from jaxsmc.capture.chains import Chains, lay_out
from jaxsmc.capture.choice import choose_scorer
from jaxsmc.capture.fitting import Fit, family, fit_channel
from jaxsmc.capture.flaws import input_flaw, output_flaws
from jaxsmc.capture.memoryless import memoryless_rates
from jaxsmc.capture.recording import (
    Correction,
    Recording,
    check_recording,
    with_recorded_law,
    without_outliers,
)
from jaxsmc.capture.results import Achieved, Trace, nothing_achieved
from jaxsmc.channels.awgn import AWGN
from jaxsmc.checks import check_count, check_key, check_number
from jaxsmc.defaults import DEFAULT_TOL
from jaxsmc.devices import DeviceChoice, on_device
from jaxsmc.errors import AccuracyWarning
from jaxsmc.filters.contract import check_model
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.methods import Method, check_method
from jaxsmc.filters.particle_methods import ParticleMethod
from jaxsmc.model import Model
from jaxsmc.rates.consistency.api import ModelChecker
from jaxsmc.rates.goals import Request
from jaxsmc.rates.information import MethodChoice, refuse_tracing, settings_of
from jaxsmc.source import Source

_FEWEST_FITTED = 64
_MOST_FITTED = 2**18
_ROTATION_WINDOW = 2**15


@on_device
def achievable_rate(
    key: Array,
    source: Source,
    auxiliary: Model | type[Model],
    x: Any,
    y: Any,
    *,
    fit: bool = True,
    num_fitted: int | None = None,
    bitwise: bool = True,
    method: MethodChoice = None,
    tol: float | None = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> Achieved:
    """A lower bound on the information rate of the channel that turned x into y.

    The first part of the capture fits the gain, the rotation, the frequency offset and the
    auxiliary channel. The rest is scored by a receiver built for that channel, so the bound holds
    whatever the true channel is, and for any number of particles. If x explains nothing of y, the
    rate is 0 and an `AccuracyWarning` names the likely cause.

    Args:
        auxiliary: `WienerPhaseNoise`, `ARMAPhaseNoise` or `AWGN`. An instance serves as well as
            the class, and its `sigma_w` and `snr_db` are fitted anew. An ARMA instance keeps its
            coefficients, which the class has fitted too.
        x: the points that were sent, at any scale, or their numbers in the source.
        y: one sample for each symbol, of shape (n,), or (n, 2) for two polarisations.
        fit: if false, `auxiliary` is an instance of any `Model`, and is scored as given.
        num_fitted: how many symbols the fit takes; by default a quarter, and at most 262,144.
        bitwise: whether to find the bit-wise rate too, which takes most of the time.
        method: by default `Grid` or `Exact` where they apply, and otherwise particles.
        tol: the half-width that the interval must have for `converged`. By default it may have
            any, as the capture's length sets it, and the filters are made good to 0.005 bit.

    >>> import jax, jaxsmc as smc
    >>> key, x = jax.random.key(0), smc.psk(4).sample(jax.random.key(1), 20_000)
    >>> _, y = smc.simulate(key, smc.WienerPhaseNoise(0.2, snr_db=10), inputs=x)
    >>> found = smc.achievable_rate(key, smc.psk(4), smc.WienerPhaseNoise, x, 3j * y, bitwise=False)
    >>> round(found.parameters["sigma_w"], 1), round(found.parameters["gain"]), found.bits > 1.8
    (0.2, 3, True)
    """
    refuse_tracing("achievable_rate", key, source, auxiliary, x, y)
    key, method = check_key(key), None if method is None else check_method(method)
    tol = None if tol is None else check_number("tol", tol)
    if method and method.reach:
        raise ValueError(f"method={method} gives no true bound; leave its lookahead out")
    if fit:
        family(auxiliary)
    else:
        check_model(auxiliary, "with fit=False, auxiliary")
    recording = check_recording(source, x, y)
    ModelChecker().check(source, auxiliary)
    num_fitted = _check_fit(recording, auxiliary, num_fitted) if fit else 0
    recording = without_outliers(recording, num_fitted) if fit else recording

    if fit and (cause := mismatch(recording)):
        received = Trace(recording.y[:4096].copy())
        found = nothing_achieved(recording.source.entropy, cause, trace=received)
    else:
        fitted = Fit(auxiliary, Correction(recording.factor))  # type: ignore[arg-type]
        fitted = fit_channel(recording, auxiliary, num_fitted) if fit else fitted
        found = _measure(key, recording, fitted, num_fitted, bitwise, method, tol, progress)
    if found.message:
        warnings.warn(found.message, AccuracyWarning, stacklevel=3)
    link = {"source": source, "auxiliary": auxiliary, "length": len(recording)}
    options = {"fit": fit, "num_fitted": num_fitted, "method": method, "tol": tol}
    return dataclasses.replace(
        found, settings=settings_of("achievable_rate", key, **link, **options)
    )


def _check_fit(recording: Recording, auxiliary: Any, num_fitted: int | None) -> int:
    if not recording.is_signal:
        raise ValueError(
            f"each symbol of y has shape {recording.y.shape[1:]}, and a fit needs a scaled copy of "
            "one of the source's points. Two polarisations need dual_polarization(source), and a "
            "discrete channel needs fit=False"
        )
    if recording.y.dtype.kind != "c" and family(auxiliary) is not AWGN:
        raise ValueError("y is real, so it has no phase to track; give I + jQ, or auxiliary=AWGN")
    if num_fitted is None:
        return min(len(recording) // 4, _MOST_FITTED)
    return check_count("num_fitted", num_fitted, _FEWEST_FITTED, 7 * len(recording) // 8 - 64)


def _check_outputs(request: Request, y: np.ndarray) -> None:
    like, name = request.shapes[1], type(request.channel).__name__
    if not isinstance(like, jax.ShapeDtypeStruct):
        raise ValueError(f"{name} must give one array at each step to score a capture; got {like}")
    fits = like.shape == y.shape[1:] and (like.dtype.kind == "c") == (y.dtype.kind == "c")
    if not fits or (like.dtype.kind in "biu" and y.dtype.kind == "f" and (y % 1).any()):
        raise ValueError(
            f"with this source {name} gives {like.dtype} of shape {like.shape} at each step, and y "
            f"has {y.dtype} of shape {y.shape[1:]}; they must be of one kind"
        )


def _parameters(recording: Recording, fitted: Fit) -> dict[str, Any]:
    gain = fitted.correction.gain / recording.factor
    values = {"gain": np.abs(gain), "rotation": np.angle(gain)}
    values["frequency_offset"] = fitted.correction.frequency
    names = [name for name in ("snr_db", "sigma_w", "ar", "ma") if hasattr(fitted.model, name)]
    values |= {name: getattr(fitted.model, name) for name in names}
    return {name: np.asarray(value, float).tolist() for name, value in values.items()}


def _measure(
    key: Array,
    whole: Recording,
    fitted: Fit,
    num_fitted: int,
    bitwise: bool,
    method: Method | None,
    tol: float | None,
    progress: bool,
) -> Achieved:
    layout = lay_out(
        len(whole), num_fitted, 0 if whole.source.pilot is None else int(whole.source.period)
    )
    # A preamble must not set the probabilities of the symbols that are scored.
    recording = with_recorded_law(whole, int(layout.starts[0]))
    (model, correction), source = fitted, recording.source
    request = Request(source, model)
    _check_outputs(request, recording.y)
    sums, rotations = Sums(recording, correction) if recording.is_signal else None, None
    if sums and correction.frequency and not model.rotation_invariant:
        # No frequency is known well enough to hold a phase for long. Earlier symbols may set it.
        rotations = sums.rotations_before(layout.starts, min(num_fitted, _ROTATION_WINDOW))
    chains = Chains(key, recording, correction, layout, rotations, request.shapes)
    scorer, loss = choose_scorer(request, chains, method, tol or DEFAULT_TOL, progress)

    notes = [recording.note, *(output_flaws(recording, num_fitted) if num_fitted else [])]
    detector = None
    if bitwise and source.num_points:
        try:
            asked = method if isinstance(scorer.unknown, Exact) else scorer.unknown
            detector = choose_detector(request, asked, layout.tail)
        except ValueError:  # such as a symmetry that nothing resolves
            detector = None
    outcome = chains.run(scorer, detector, progress)
    limits = recording.excess, source.entropy, tol or math.inf
    rate = batch_rate(outcome.joint, *limits, repr(scorer.unknown))
    approximate = isinstance(scorer.unknown, ParticleMethod) and not scorer.conditional
    lower, upper = max(rate.lower - approximate * loss, 0), min(rate.upper + loss, source.entropy)
    failures = [
        _why_nothing(recording, num_fitted) if rate.lower <= 0 else _lapse(outcome.joint.parts)
    ]
    failures += input_flaw(recording), rate.message
    if loss > (tol or DEFAULT_TOL):
        failures.append(
            f"a filter larger than {rate.method} could move the bound by about {loss:.2g} bit; "
            "give method a larger size"
        )
    if tol and max(upper - rate.bits, rate.bits - lower) > tol:
        failures.append(f"tol={tol:g} was not met; that takes a longer capture")

    extras: dict[str, Any] = {"auxiliary": model, "num_fitted": num_fitted, "trace": outcome.trace}
    if num_fitted:
        extras["parameters"] = _parameters(recording, fitted)
    if detector and outcome.bitwise is not None and np.isfinite(outcome.bitwise.parts).all():
        extras["bitwise"] = batch_rate(outcome.bitwise, *limits, repr(detector.terms[0].method))
    if sums:
        both = memoryless_rates(whole, sums, limits[2], progress)
        extras["memoryless_mi"], extras["memoryless_gmi"] = both
    message = "; ".join(filter(None, failures + notes))
    extras |= {"lower": lower, "upper": upper, "converged": not any(failures)}
    extras |= {"message": message, "approximate": approximate}
    return Achieved(**dataclasses.asdict(rate) | extras)


def _why_nothing(recording: Recording, num_fitted: int) -> str:
    if not recording.is_signal:
        return nothing_explained()
    remedy = "try another auxiliary model, and look for lost symbols part of the way through"
    if not num_fitted:
        remedy = "with fit=False, y must have the model's own scale and rotation"
    return mismatch(recording, is_suspected=True) or (
        f"through this auxiliary model x explains nothing of y that can be measured; {remedy}"
    )


def _lapse(parts: np.ndarray) -> str:
    """A note if the rate falls below 0 for a stretch, far beyond chance."""
    rates = np.divide(*batches(parts))
    typical = np.median(rates)
    spread = np.median(np.abs(rates - typical))
    if not (failed := (rates < 0) & (rates < typical - 12 * spread)).any():
        return ""
    return (
        f"x explains nothing of y for a stretch {failed.argmax() / len(rates):.0%} of the way "
        "through the scored part; look there for lost symbols or a burst of noise"
    )
