"""Resampling: draw by priority alpha, give each copy the weight w / (N alpha), do not renormalise.

That one rule keeps the likelihood unbiased for any alpha that is positive wherever w is. Power
weights, rejection control, and auxiliary, targeted, pilot-guided and delayed resampling differ
only in their alpha.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.lax import stop_gradient

from jaxsmc.checks import check_count, check_function, check_range
from jaxsmc.filters.kernel import DRAWN
from jaxsmc.filters.lookahead import Lookahead, check_lookahead
from jaxsmc.filters.primitives import cheap_cond, frozen, once, take
from jaxsmc.filters.schemes import SCHEMES, Kept, as_shares
from jaxsmc.filters.weights import Weights, log_floored, normalise

MAX_PARTICLES = 2**24
"""Slots are counted in float32, which holds whole numbers up to here."""

_MAX_CANDIDATES = 2**16


class Resampled(NamedTuple):
    """If no resampling was `due`, each particle is its own ancestor."""

    ancestors: Array
    log_weights: Array
    kept: Array | None
    due: Array


class Resampling(eqx.Module):
    """When and how a particle filter resamples.

    It resamples when every one of `threshold`, `period` and `rule` that is given says so.

    Args:
        scheme: "systematic", "stratified", "residual" or "multinomial", in rising order of noise.
        threshold: when the effective sample size is below this fraction of N. 0 is never, and 1 is
            whenever the weights are unequal. It is 0.3 if there is no `period` and no `rule`.
        period: after every so many steps.
        rule: when `rule(log_weights, step, age)` is true. The weights are normalised, `step` steps
            have been taken, and `age` of them since the last resampling.
        power: draw by priority w^power. Below 1, unlikely particles survive longer.
        rejection: rejection control, at this multiple of the mean weight. A particle above it is
            sure to survive, one below it survives by chance, and the vacancies go by weight.
        priority: targeted resampling. `priority(state, step)` is added to the log priority.
        lookahead: add the log probability of the coming outputs to the log priority. That is
            delayed resampling with a `Lookahead(depth=...)`, and pilot-guided with pilots.
        floor: the share of draws that ignore any `priority`, look-ahead or forecast. It bounds the
            weights, and keeps alive what a poor score would lose. By default 0.05, or 0.3 with
            pilots, whose scores are noisy.
        candidates: local Monte Carlo. Each copy tries so many moves, and keeps one by weight.
        differentiable: pass the gradient straight through the weights, which changes no value.
            Without it the gradient ignores resampling, and is biased however large N is.

    >>> import jaxsmc as smc
    >>> method = smc.Guided(1000, resampling=smc.Resampling(scheme="residual", period=5))
    """

    scheme: str = eqx.field(static=True)
    threshold: Array | None
    period: Array | None
    rule: Callable[[Array, Array, Array], Array] | None
    power: float = eqx.field(static=True)
    rejection: Array | None
    priority: Callable[[Any, Array], Array] | None
    lookahead: Lookahead | None
    floor: Array | None
    candidates: int = eqx.field(static=True)
    differentiable: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        scheme: str = "systematic",
        threshold: float | None = None,
        period: int | None = None,
        rule: Callable[[Array, Array, Array], Array] | None = None,
        power: float = 1.0,
        rejection: float | None = None,
        priority: Callable[[Any, Array], Array] | None = None,
        lookahead: Lookahead | None = None,
        floor: float | None = None,
        candidates: int = 1,
        differentiable: bool = True,
    ):
        if scheme not in SCHEMES:
            raise ValueError(
                f"scheme must be one of {', '.join(SCHEMES)}; got {scheme!r}. For local Monte "
                "Carlo pass candidates=, and for rejection control rejection="
            )
        if threshold is None and period is None and rule is None:
            threshold = 0.3
        check_range("power", power, 0.01, 1)
        self.scheme, self.power, self.differentiable = scheme, float(power), bool(differentiable)
        self.threshold = _in_range("threshold, a fraction of N,", threshold, 0, 1)
        self.rejection = _in_range("rejection", rejection, 1e-6, 1e6)
        self.floor = _in_range("floor", floor, 1e-4, 1)
        if isinstance(period, jax.core.Tracer | None):
            self.period = period
        else:
            self.period = jnp.int32(check_count("period", period, most=2**31 - 1))
        self.rule = check_function("rule", rule, "(log_weights, step, age)")
        self.priority = check_function("priority", priority, "(state, step)")
        self.candidates = check_count("candidates", candidates, most=_MAX_CANDIDATES)
        self.lookahead = check_lookahead(lookahead)
        if self.lookahead and (self.lookahead.groups or self.lookahead.confidence is not None):
            raise ValueError(
                "groups and confidence choose among a particle's children: give that lookahead to "
                "the method, as in Guided(n, lookahead=...), not to Resampling"
            )

    @property
    def equalises(self) -> bool:
        """Whether it leaves equal weights, unless the filter brings scores of its own."""
        return self.power == 1 and self.rejection is None

    def floor_for(self, *lookaheads: Lookahead | None) -> Array:
        has_pilots = any(each and each.pilot_depth for each in lookaheads)
        return jnp.asarray(0.3 if has_pilots else 0.05) if self.floor is None else self.floor

    def __call__(
        self,
        key: Array,
        weights: Weights,
        kept: Kept | None = None,
        *,
        log_scores: Array | None = None,
        step: Any = 1,
        age: Any = 1,
    ) -> Resampled:
        """`log_scores` raise or lower each particle's priority."""
        target, log_ratios, floor = frozen(weights), None, self.floor_for(self.lookahead)
        if log_scores is not None:
            target, log_ratios = _tilted(target, *stop_gradient((log_scores, floor)))
        # The weights of a failed step are no guide.
        due = self._due(target, step, age) & weights.is_valid
        operands = key, target, kept, log_ratios, frozen((floor, self.rejection))
        draw = cheap_cond(
            partial(_draw, SCHEMES[self.scheme], self.power), partial(_stay, self.power)
        )
        drawn = jax.tree.map(partial(checkpoint_name, name=DRAWN), (draw(due, *operands), due))
        (ancestors, slot, log_corrections), due = drawn
        log_weights = _equalise(weights.log, ancestors, due)
        if log_corrections is not None:
            log_weights += log_corrections
        if not self.differentiable:
            log_weights = jnp.where(due, stop_gradient(log_weights), log_weights)
        return Resampled(ancestors, log_weights, slot, due)

    def _due(self, weights: Weights, step: Any, age: Any) -> Array:
        due = jnp.asarray(step > 0)
        if self.threshold is not None:
            due &= weights.ess < self.threshold * weights.size
        if self.period is not None:
            due &= step % self.period == 0
        if self.rule is not None:
            verdict = jnp.asarray(self.rule(weights.log, step, age))
            if verdict.shape or verdict.dtype != bool:
                raise ValueError(
                    f"rule must return one bool; got {verdict.dtype} of shape {verdict.shape}"
                )
            due &= verdict
        return due


def _tilted(weights: Weights, log_scores: Array, floor: Array) -> tuple[Weights, Array]:
    """`weights` times `log_tilt`'s factor, and the logs of the scores over their weighted mean."""
    log_scores = once(jnp.where(jnp.isnan(log_scores), -jnp.inf, log_scores))
    scored, log_mean = normalise(weights.log + log_scores)
    has_scores = jnp.isfinite(log_mean)
    shares = jnp.where(has_scores, (1 - floor) / scored.total, 0), floor / weights.total
    relative = jnp.where(has_scores, shares[0] * scored.relative, 0) + shares[1] * weights.relative
    relative = once(relative / sum(shares))
    total = jnp.where(has_scores, 1, floor) / sum(shares)
    log_ratios = jnp.where(has_scores, log_scores - log_mean, 0)
    log = weights.log + log_floored(log_ratios, floor)
    return Weights(log, -jnp.log(total), total, (relative**2).sum(), relative), log_ratios


def _draw(
    scheme: Any, power: float, key: Array, target: Weights, kept: Any, log_ratios: Any, limits: Any
) -> tuple[Array, Any, Array | None]:
    """The ancestors, the kept slot, and each copy's log(w / alpha) unless that is 0."""
    (floor, rejection), priorities = limits, target
    corrections = [] if log_ratios is None else [-log_floored(log_ratios, floor)]
    if power != 1 or rejection is not None:
        priorities = normalise(_controlled(power * target.log, rejection))[0]
        corrections.append(jnp.where(target.log > -jnp.inf, target.log - priorities.log, 0))
    ancestors, slot = scheme(key, as_shares(priorities.relative, priorities.total), kept)
    return ancestors, slot, take(once(sum(corrections)), ancestors) if corrections else None


def _stay(
    power: float, key: Array, target: Weights, kept: Any, log_ratios: Any, limits: Any
) -> tuple[Array, Any, Array | None]:
    is_plain = power == 1 and log_ratios is None and limits[1] is None
    log_corrections = None if is_plain else jnp.zeros_like(target.unnormalised_log)
    return jnp.arange(target.size, dtype=jnp.int32), kept and kept.slot, log_corrections


def _controlled(log_weights: Array, rejection: Array | None) -> Array:
    """Under rejection control: the chance to survive, plus a share of the vacancies."""
    if rejection is None:
        return log_weights
    log_weights, size = jax.nn.log_softmax(log_weights), log_weights.size
    log_survival = jnp.minimum(log_weights + jnp.log(size / rejection), 0)
    vacancies = jnp.maximum(size - jnp.exp(log_survival).sum(), 0)
    return jnp.logaddexp(log_survival, jnp.log(vacancies) + log_weights)


def _in_range(name: str, value: Any, low: float, high: float) -> Any:
    if value is None:
        return None
    check_range(name, value, low, high)
    return jnp.asarray(value, float)


@jax.custom_jvp
def _equalise(log_weights: Array, ancestors: Array, due: Array) -> Array:
    """Weights of 1 / N if `due`. The gradient passes straight through from each ancestor."""
    return jnp.where(due, -math.log(log_weights.size), log_weights)


_equalise.defjvps(
    lambda tangent, _, log_weights, ancestors, due: jnp.where(
        jnp.isfinite(log_weights), tangent, 0
    )[ancestors],
    None,
    None,
)
