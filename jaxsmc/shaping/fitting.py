"""Maximum-likelihood values of a model's parameters."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from jaxsmc.checks import check_count, check_key, check_number
from jaxsmc.defaults import DEFAULT_MAX_STEPS
from jaxsmc.devices import DeviceChoice, on_device
from jaxsmc.errors import AccuracyWarning, OptimizationInterrupted
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.edits import track_filter, track_function
from jaxsmc.filters.methods import Grid, Method, check_method
from jaxsmc.filters.particle_methods import ParticleMethod
from jaxsmc.filters.plan import Data, check_data, setting_for
from jaxsmc.filters.run import run_filter
from jaxsmc.model import Model
from jaxsmc.rates.choice import first_method
from jaxsmc.rates.information import MethodChoice, refuse_tracing
from jaxsmc.shaping.ascent import ascend, value_and_slope
from jaxsmc.shaping.climb import Climb
from jaxsmc.shaping.optimality import Candidate, fit_quadratic_model, search_directions
from jaxsmc.shaping.optimizers import check_optimizer
from jaxsmc.shaping.polish import polish
from jaxsmc.shaping.smoothness import check_smooth_moves
from jaxsmc.shaping.space import Space
from jaxsmc.source import Source

_PARTICLES = 512
_RESOLUTION = 0.01  # nats
_REPEATS = 16  # of a particle filter whose value counts
_MOST_REPEATS = 96
_SEARCH_REPEATS = 8
_POLISH_STEPS = 10_000  # over all repeats: a short series has a flat top, which needs more of them
_MOST_RESTARTS = 12
_MAX_MISSED_GAIN = 0.1  # nats that a converged fit may leave, by the test of `optimality`
_LBFGS = {"maxls": 10}


@dataclasses.dataclass(frozen=True)
class Fitted:
    model: Model
    parameters: dict[str, Any]
    log_likelihood: float
    """In nats. With particles, from fresh keys."""
    stderr: float
    """Of `log_likelihood`, from the particles' noise; 0 without particles."""
    history: np.ndarray
    """The log-likelihood as the fit went on."""
    converged: bool
    method: str

    def __str__(self) -> str:
        values = ", ".join(f"{name}={np.round(v, 6)}" for name, v in self.parameters.items())
        return f"{values}; log-likelihood {self.log_likelihood:.3f}" + " (not converged)" * (
            not self.converged
        )


class _Likelihood(eqx.Module):
    space: Space
    data: Data
    source: Source | None
    method: Method

    def value(self, parameters: Any, key: Array) -> Array:
        return self.compute_increments(parameters, key).sum()

    def compute_increments(self, parameters: Any, key: Array) -> Array:
        model, data = self.space.model(parameters), self.data
        known = {"inputs": data.x, "source": self.source}
        return run_filter(key, model, data.y, method=self.method, **known).increments

    def tidy(self, parameters: Any) -> Any:
        return parameters

    def draw(self, key: Array) -> Any:
        if self.source:
            return self.source.draw(key)
        index = jax.random.randint(key, (), 0, self.data.length)
        return jax.tree.map(lambda leaf: leaf[index], self.data.x)

    def at(self, place: Array, x: Any) -> tuple[Model, Any]:
        return self.space.model(self.space.start + place), x


@on_device
def fit(
    key: Array,
    model: Model | Callable[..., Model],
    y: Any,
    over: str | Sequence[str] | Mapping[str, Any],
    *,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    inputs: Any = None,
    source: Source | None = None,
    method: MethodChoice = None,
    optimizer: Any = None,
    max_steps: int = DEFAULT_MAX_STEPS,
    time_limit: float | None = None,
    device: DeviceChoice = None,
    progress: bool = True,
) -> Fitted:
    """Climb log p(y) to a local maximum in the parameters `over`.

    An exact filter or a grid is climbed by L-BFGS, and particles by Adam on their straight-through
    gradient and then by their values. Wherever it stops, each parameter is searched over many
    orders of magnitude, and the fit goes on from any higher point. Ctrl-C raises
    `OptimizationInterrupted`, whose `result` is the best so far.

    Args:
        model: a model, with `over` the names of fields to fit from their present values. Or a class
            or function, with `over` a dict from its arguments to their first values.
        bounds: open limits (low, high) for some of them, with None for no limit. A parameter that
            gives an error or NaN below 0, or beyond 1 or -1, gets that limit by itself.
        inputs, source: as for `run_filter`.
        method: by default the first that suits of `Exact`, `Grid`, and 512 particles.
        optimizer: any of optax's, in place of the above.

    >>> import jax, jaxsmc as smc
    >>> key, x = jax.random.key(0), smc.psk(4).sample(jax.random.key(1), 5000)
    >>> _, y = smc.simulate(key, smc.WienerPhaseNoise(0.3, 10), inputs=x)
    >>> found = smc.fit(key, smc.WienerPhaseNoise(0.1, 10), y, "sigma_w", inputs=x)
    >>> round(found.parameters["sigma_w"], 1)
    0.3
    """
    refuse_tracing("fit", key, model, y, inputs, source)
    climb_key, polish_key, measure_key = jax.random.split(check_key(key), 3)
    search_key = jax.random.fold_in(polish_key, _MOST_REPEATS)
    max_steps, data = check_count("max_steps", max_steps), check_data(y, inputs, None)
    time_limit = None if time_limit is None else check_number("time_limit", time_limit)
    deadline = time.monotonic() + (time_limit or math.inf)
    space, steps = Space(model, over, bounds or {}), check_optimizer(optimizer)
    asked = None if method is None else check_method(method)

    def method_for(model: Model) -> Method:
        chosen = first_method(setting_for(key, model, source, data, True), source, asked)
        size = chosen.required_size()
        if not (asked and asked.size):
            size = _PARTICLES if isinstance(chosen, ParticleMethod) else 2 * size
        unprepared: Any = asked or type(chosen)()  # type: ignore[call-arg]
        return unprepared.resized(size)

    first_model = space.concrete(space.start)
    data = data.with_promoted_outputs(first_model, source)
    track_filter(first_model, source, data.x, data.y, None)
    trial = partial(
        run_filter, key, y=data.y, method=method_for(first_model), inputs=data.x, source=source
    )
    if (first := trial(first_model)).failed_step >= 0:
        raise ValueError(f"the fit cannot start from these values, as {first.status}")
    space = Space(model, over, bounds or {}, trial)
    track_function(Space.model, space, space.start)  # `model` may be a function that reads globals
    problem = _Likelihood(space, data, source, trial.keywords["method"])
    is_noisy = isinstance(problem.method, ParticleMethod)
    if is_noisy:
        check_smooth_moves(problem.at, problem.draw)

    climb = Climb(problem, np.asarray(space.start), _RESOLUTION)
    history: list[float] = []

    def result(values: np.ndarray) -> Fitted:
        stderr = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else 0.0
        best, scores = climb.best, np.array(history + climb.scores)
        found = space.concrete(best), space.values(best)
        return Fitted(
            *found,
            float(values.mean()),
            float(stderr),
            scores,
            climb.converged,
            repr(problem.method),
        )

    try:
        for _ in range(_MOST_RESTARTS):
            restart = None
            if is_noisy or optimizer is not None:
                left = deadline - time.monotonic()
                ascend(climb_key, [climb], steps, max_steps, left, progress, "nats")
                keys = jax.random.split(search_key, _SEARCH_REPEATS if is_noisy else 1)
                restart = _find_higher_point(climb, keys, deadline) if climb.converged else None
            else:
                _run_quasi_newton(climb, key, max_steps, deadline)
            if restart is None and climb.converged and isinstance(problem.method, Grid):
                # The values found may need a finer grid than the first ones did.
                finer = method_for(space.concrete(climb.best))
                if finer.required_size() > problem.method.required_size():
                    problem, restart = _Likelihood(space, data, source, finer), climb.best
            if restart is None:
                break
            history, climb = history + climb.scores, Climb(problem, restart, _RESOLUTION)
        # With the caller's own arrays, it tests whether float32 resolves them for the fitted noise.
        trial(space.concrete(climb.best), y=y, inputs=inputs)
        if climb.error:
            raise ValueError(
                f"the fit diverged: {climb.error}. Give bounds within which the model is defined, "
                "lower the learning rate, or use more particles"
            )
        if is_noisy and climb.converged:
            keys = jax.random.split(
                polish_key, max(_REPEATS, min(_POLISH_STEPS // data.length, _MOST_REPEATS))
            )
            polish(climb, partial(_values, problem, keys), deadline)
        keys = jax.random.split(measure_key, _REPEATS if is_noisy else 1)
        fitted = result(_values(problem, keys, climb.best))
    except KeyboardInterrupt:
        raise OptimizationInterrupted(result(np.array([math.nan]))) from None
    if not fitted.converged:
        warnings.warn(
            "the fit stopped before it had converged. Raise max_steps or time_limit. If neither "
            "was reached, centre or bound the parameters: the likelihood may have no maximum",
            AccuracyWarning,
            stacklevel=3,
        )
    return fitted


_value = jit_bounded(_Likelihood.value)


def _values(problem: _Likelihood, keys: Array, parameters: Any) -> np.ndarray:
    parameters = jnp.asarray(parameters, problem.space.start.dtype)
    return np.array([_value(problem, parameters, key) for key in keys], float)


@jit_bounded
def _differentiate(problem: _Likelihood, parameters: Array, key: Array) -> tuple[Array, Array]:
    """Return the log-likelihood increments, and the gradient of their sum."""
    try:
        increments, pull_back = jax.vjp(partial(problem.compute_increments, key=key), parameters)
        return increments, pull_back(jnp.ones_like(increments))[0]
    except (ValueError, NotImplementedError):
        value_and_slope(problem, parameters, key)  # it raises the error that names the cause
        raise


def _evaluate(problem: Any, key: Array, parameters: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the log-likelihood and its gradient; or -inf and NaN, unless both are finite."""
    result = _differentiate(problem, jnp.asarray(parameters, problem.space.start.dtype), key)
    increments, gradient = (np.asarray(part, float) for part in result)
    if not (np.isfinite(increments).all() and np.isfinite(gradient).all()):
        return -math.inf, np.full(len(parameters), math.nan)
    # A float32 sum over a long sequence would round away the last gains.
    return float(increments.sum()), gradient


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


def _find_higher_point(climb: Climb, keys: Array, deadline: float) -> np.ndarray | None:
    """Return parameters that beat a converged ascent's, along one axis, or else None.

    At the `deadline` it returns the ascent's own, since they are not shown to be a maximum.
    """

    def compute_value(parameters: np.ndarray) -> float:
        _check_deadline(deadline)
        values = _values(problem, keys, parameters)
        return float(values.mean()) if np.isfinite(values).all() else -math.inf

    problem: Any = climb.problem
    values = _values(problem, keys, climb.best)
    start = Candidate(float(values.mean()), np.asarray(climb.best))
    tolerance = max(_MAX_MISSED_GAIN, 6 * values.std() / math.sqrt(len(values)))
    try:
        best = search_directions(compute_value, start, np.eye(len(start.parameters)), tolerance)
    except TimeoutError:
        return start.parameters
    return None if best is start else best.parameters.astype(start.parameters.dtype)


def _run_quasi_newton(climb: Climb, key: Array, max_steps: int, deadline: float) -> None:
    """Run L-BFGS, and again from any higher point that `optimality` finds where it stops."""

    def evaluate(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        _check_deadline(deadline)
        return _evaluate(climb.problem, key, parameters)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        if len(climb.scores) >= max_steps:
            raise TimeoutError
        value, gradient = evaluate(parameters)
        if value == -math.inf:
            if not climb.scores:
                climb.error = "the gradient is not finite at the start"
                raise TimeoutError
            return abs(climb.scores[0]) - climb.scores[0] + 1, 0 * parameters  # so it steps back
        climb.note(parameters.copy(), value)
        return -value, -gradient

    def compute_value(parameters: np.ndarray) -> float:
        return evaluate(parameters)[0]

    tolerance = _RESOLUTION / 10
    best = Candidate(-math.inf, climb.best)
    with contextlib.suppress(TimeoutError):
        while True:
            minimize(compute_loss, best.parameters, jac=True, method="L-BFGS-B", options=_LBFGS)
            stop = Candidate(max(climb.scores), climb.best)
            if stop.value > best.value + tolerance:  # rounding in float32 can end a run early
                best = stop
                continue
            quadratic = fit_quadratic_model(lambda point: evaluate(point)[1], stop.parameters)
            points = stop.parameters + quadratic.newton_steps
            trials = (Candidate(compute_value(point), point) for point in points)
            best = next((trial for trial in trials if trial.value > stop.value + tolerance), stop)
            if best is stop:
                directions = np.vstack([np.eye(len(stop.parameters)), quadratic.flat_directions])
                best = search_directions(compute_value, stop, directions, tolerance)
            if best is stop:
                break
        if quadratic.predicted_gain < _MAX_MISSED_GAIN:
            climb.finish()
