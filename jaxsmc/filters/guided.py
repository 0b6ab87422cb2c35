"""The move of one particle that looks at the output before it draws."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmc.filters import branches
from jaxsmc.filters.choices import Moved, choose, unless_missing
from jaxsmc.filters.gaussian_input import log_marginal
from jaxsmc.filters.inputs import can_sum_inputs, log_output
from jaxsmc.filters.kernel import Observation, select
from jaxsmc.filters.laplace import guide_of
from jaxsmc.filters.moves import Move, kept, log_drawn, scored, stored, sums_inputs
from jaxsmc.filters.primitives import once, tangent_only
from jaxsmc.filters.scores import hold_state, holds_still, log_moved
from jaxsmc.filters.streams import two_keys
from jaxsmc.model import State, optional
from jaxsmc.source import Source

Keys = tuple[Array, Array]  # for the input, and for the state


class GuidedMove(Move):
    """Use all that the model offers: its proposal or its branches, and a sum over the symbols."""

    by_prior: bool = eqx.field(static=True, default=False)  # though the model has a proposal

    @property
    def guide(self) -> Any:
        source = self.source
        is_integrated = source and not source.num_points and optional(self.model, "equalize")
        return None if self.by_prior or is_integrated else guide_of(self.model)

    @property
    def stratified(self) -> bool:
        # Children that are all drawn before one is chosen must be drawn independently.
        source, guide = self.source, self.guide
        moves_once = source is None or (source.num_points and optional(guide, "log_predictive"))
        return bool(moves_once and optional(guide, "proposal_level"))

    def _move(
        self, key: Array, state: State, law: Source | None, observation: Observation
    ) -> Moved:
        model, guide = self.model, self.guide
        source: Any = self.source
        keys = input_key, state_key = two_keys(key)
        x = self._input(input_key, law, observation)
        finite = law is not None and law.num_points is not None
        lists = not guide and optional(model, "branches") and (finite or law is None)
        if law and finite and optional(guide, "log_predictive"):
            return self._choose_then_move(keys, state, law, observation)
        if law and not (lists or self.draws_inputs or (finite and guide)):
            summable = can_sum_inputs(model, source) or source.is_gaussian
            if summable and sums_inputs(model, source, x, observation.y):
                return self._move_then_sum(keys, state, source, x, observation)
        if finite or lists:
            return choose(input_key, self._choices(state_key, state, law, observation), observation)
        return scored(self._under(state_key, state, x, observation, guide), log_drawn(law, x))

    def _move_then_sum(
        self, keys: Keys, state: State, source: Source, unread_x: Array, observation: Observation
    ) -> Moved:
        """Move once, as the state does not depend on the input, and sum the input out."""
        model, y = self.model, observation.y
        moved, is_held = model.transition(keys[1], state, unread_x), holds_still(model)
        moved = stored(kept(observation, "state", hold_state(model, moved) if is_held else moved))
        if can_sum_inputs(model, source):
            log_weight = log_output(model, source, moved, observation)
        else:
            log_weight = log_marginal(
                keys[0], lambda x: model.log_likelihood(moved, x, y), observation.truth
            )
        result = self._settle(keys[1], moved, unread_x, log_weight, observation)
        return scored(result, log_moved(model, state, unread_x, moved, is_held))

    def _choose_then_move(
        self, keys: Keys, state: State, law: Source, observation: Observation
    ) -> Moved:
        """Draw a symbol by the model's forecast of y, then move once."""

        def forecast(x: Array) -> Array:
            value = self.guide.log_predictive(state, x, observation.y)
            return stop_gradient(unless_missing(observation, value, 0.0))

        points, log_priors = map(branches.spread, law.alphabet())
        scores = branches.each(
            lambda x, prior: stop_gradient(prior) + forecast(x), points, log_priors
        )
        children = branches.each(lambda x, prior: (x.real, x.imag, prior), points, log_priors)
        (real, imag, log_prior), log_total = branches.draw(keys[0], scores, children)
        if (truth := observation.truth) is not None:
            real, imag = select(truth.keep, (truth.x.real, truth.x.imag), (real, imag))
        real, imag = once((real, imag))
        x = jax.lax.complex(real, imag) if jnp.iscomplexobj(points[0]) else real
        moved = self._under(keys[1], state, x, observation, self.guide)
        log_weight = moved.log_weight + log_total - forecast(x) + tangent_only(log_prior)
        return moved._replace(log_weight=log_weight)
