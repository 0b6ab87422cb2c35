"""A particle that carries a Gaussian law in place of a drawn state.

The model's state has a part z that is linear and Gaussian once the input and the rest of the state,
the regime, are given. One such particle is the Kalman filter. Many, each of which draws its symbol,
its regime and its noise component in the light of y, are the mixture Kalman filter.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.filters import branches, covariance_form, square_root, systems
from jaxsmc.filters.choices import Choices, Moved, Options, choose, listed, unless_missing
from jaxsmc.filters.covariance_form import Gaussian
from jaxsmc.filters.kernel import Observation, Posterior, select
from jaxsmc.filters.moves import Move, Particle
from jaxsmc.filters.primitives import rows_of
from jaxsmc.filters.square_root import FactoredGaussian
from jaxsmc.filters.streams import two_keys
from jaxsmc.filters.systems import Explanation, LinearState, LinearSystem
from jaxsmc.filters.tracing import by_shapes, join_arrays, reads, split_arrays, touched
from jaxsmc.model import State, draw_initial, optional
from jaxsmc.source import Source


class Belief(NamedTuple):
    regime: Any
    law: Any  # a `FactoredGaussian`, or in covariance form a `Gaussian`


def explain(model: Any, system: LinearSystem, y: Any) -> Explanation:
    return systems.explanations(system, y, optional(model, "associations"))


def _is_normalized(model: Any) -> bool:
    """Return whether z is a built-in channel's, whose stationary covariance is the identity."""
    module = type(model).__module__
    if module.startswith("jaxsmc.") and hasattr(model, "channel"):
        return _is_normalized(model.channel)
    return module.startswith("jaxsmc.channels.")


class KalmanMove(Move):
    smooths: bool = eqx.field(static=True, default=False)  # whether `look_back` can be called

    @property
    def is_factored(self) -> bool:
        """Whether it uses `square_root`, or else the faster `covariance_form`."""
        return self.smooths or not _is_normalized(self.model)

    def _make_belief(self, regime: Any, mean: Array, covariance: Array) -> Belief:
        if self.is_factored:
            return Belief(regime, FactoredGaussian.from_moments(mean, covariance, self.smooths))
        return Belief(regime, Gaussian(mean, covariance))

    def _initial(self, key: Array) -> Belief:
        regime, z = self.model.linear_parts(draw_initial(self.model, key))
        mean, covariance = self.model.linear_prior()
        return self._make_belief(regime, jnp.asarray(mean, z.dtype), jnp.asarray(covariance) + 0.0)

    def start(self, state: State, memory: Array | None) -> Particle:
        regime, z = self.model.linear_parts(state)
        covariance = jnp.zeros_like(self.model.linear_prior()[1] + 0.0)
        return super().start(self._make_belief(regime, z, covariance), memory)

    def posterior(self, particles: Particle, weights: Array) -> Posterior:
        def get_moments(law: Any) -> tuple[Array, Array]:
            law = law.get_rows(slice(len(law.mean) // 2)) if self.smooths else law
            return law.mean, law.covariance

        regime, (mean, covariance) = (
            particles.state.regime,
            jax.vmap(get_moments)(particles.state.law),
        )
        scale = 2 if jnp.iscomplexobj(mean) else 1
        return Posterior(LinearState(regime, mean), weights, scale * covariance)

    def look_back(self, state: Belief, later: Belief, x: Any) -> Belief:
        return state._replace(law=square_root.smooth(state.law, later.law))

    def _move(
        self, key: Array, state: Belief, law: Source | None, observation: Observation
    ) -> Moved:
        choice_key, key = two_keys(key)
        return choose(choice_key, self._choices(key, state, law, observation), observation)

    def _choices(
        self, key: Array, state: Belief, law: Source | None, observation: Observation
    ) -> Choices:
        model, y, truth = self.model, observation.y, observation.truth
        input_key, regime_key, truth_key = (jax.random.fold_in(key, i) for i in range(3))
        symbols = self._symbols(input_key, law, observation)
        true_parts: Any = model.linear_parts(truth.state) if truth else (None, None)
        true_regime, true_z = true_parts

        def regimes(symbol: Any) -> Options:
            x = symbols.value(symbol)
            if regime_branches := optional(model, "regime_branches"):
                return listed(regime_branches(state.regime, x), true_regime, truth_key)
            regime = model.next_regime(jax.random.fold_in(regime_key, symbol), state.regime, x)
            if truth is not None:
                regime = select(truth.keep & (symbol == symbols.true), true_regime, regime)
            return Options(1, lambda _: regime, lambda _: 0.0, 0)

        x, first = symbols.value(0), regimes(0)
        system = model.linear_system(first.value(0), x)
        form: Any = square_root if self.is_factored else covariance_form
        shared = linear_shape(model, x).same_dynamics and form.predict(state.law, system)
        variants = len(explain(model, system, y).log_weight)

        def unfold(index: Any) -> tuple[Any, Any, Any, Explanation, Array]:
            decision, variant = divmod(index, variants)
            symbol, branch = divmod(decision, first.size)
            x, options = symbols.value(symbol), regimes(symbol)
            system = model.linear_system(regime := options.value(branch), x)
            own = jax.tree.map(lambda leaf: leaf[variant], explain(model, system, y))
            step = shared or form.predict(state.law, system), system, own.y, own.noise
            return x, regime, step, own, symbols.log_prior(symbol) + options.log_prior(branch)

        def score(index: Any) -> Array:
            _, _, step, own, log_prior = unfold(index)
            value = form.log_forecast(*step)
            value = own.log_weight + (value if own.seen is None else jnp.where(own.seen, value, 0))
            unseen = jnp.where(index % variants == 0, 0.0, -jnp.inf)
            return log_prior + unless_missing(observation, value, unseen)

        def child(index: Any) -> Moved:
            x, regime, step, own, _ = unfold(index)
            predicted = step[0] if self.is_factored else step[0].law
            law_of_z = unless_missing(observation, form.update(*step), predicted)
            if own.seen is not None:
                law_of_z = select(own.seen, law_of_z, predicted)
            if self.is_factored:
                law_of_z = square_root.compress(law_of_z, len(system.dynamics))
            return Moved(Belief(regime, law_of_z), score(index), x)

        true = 0
        if truth is not None:
            true = (symbols.true * first.size + regimes(symbols.true).true) * variants
        if truth is not None and variants > 1:
            # The simulation does not record its noise component, so draw it from its posterior.
            system = model.linear_system(true_regime, truth.x)
            scores = systems.log_components(system, true_z, explain(model, system, y))
            true += branches.sample(two_keys(truth_key)[1], jnp.arange(variants), scores)
        decisions = symbols.size * first.size
        return Choices(decisions * variants, decisions, child, score, true)


@by_shapes
def regime_keeps_outputs(model: Any, x: Any, y: Any) -> bool:
    """Whether `observe` writes y into the regime. A Kalman filter never calls it."""

    def over_outputs(model: Any, key: Array, x: Any, y: Any) -> Any:
        def regime(y: Any) -> Any:
            return model.linear_parts(model.observe(draw_initial(model, key), x, y)).regime

        return jax.vmap(regime, out_axes=None, axis_size=1)(rows_of(y, None))

    if not reads(model, x, y).y:
        return False
    try:
        eqx.filter_eval_shape(over_outputs, model, jax.eval_shape(jax.random.key, 0), x, y)
    except ValueError:  # vmap found that it varies
        return True
    return False


class LinearShape(NamedTuple):
    is_gaussian: bool  # with one noise component and no regime to draw, it is one Kalman filter
    draws_regime: bool
    has_regime: bool
    random_start: bool  # of the regime
    circular: bool  # false for a real z seen in a complex y, whose error the filter cannot hold
    same_dynamics: bool  # for every input and regime, so that all children share one prediction
    work: float  # of one Kalman step, in steps of one bootstrap particle


@by_shapes
def linear_shape(model: Any, x: Any) -> LinearShape:
    def first(model: Any, key: Array, x: Any) -> tuple[Any, ...]:
        regime, z = model.linear_parts(draw_initial(model, key))
        system = model.linear_system(regime, x)
        matrices, covariance = [*system[:3], system.components[0]], model.linear_prior()[1]
        if jnp.ndim(system.gain):
            matrices.append(system.gain)
        if any(map(jnp.iscomplexobj, matrices)) and not jnp.iscomplexobj(covariance):
            raise ModelError(
                f"{type(model).__name__}.linear_system has a complex matrix, so linear_prior must "
                "return its covariance as a complex array"
            )
        return regime, z, system.components[0], system.signal(z)

    key = jax.eval_shape(jax.random.key, 0)
    regime, z, variances, signal = eqx.filter_eval_shape(first, model, key, x)
    circular = z.dtype.kind == "c" or signal.dtype.kind != "c"
    arrays, static = split_arrays(model)

    def draws(name: str, *rest: Any) -> bool:
        def call(arrays: Any, *arguments: Any) -> Any:
            return getattr(join_arrays(arrays, static), name)(*arguments)

        return touched(call, arrays, key, *rest)[1]

    def over_children(model: Any, regime: Any, x: Any) -> Any:
        regime, x = jax.tree.map(lambda leaf: leaf[None], (regime, x))

        def of_child(regime: Any, x: Any) -> Any:
            system = model.linear_system(regime, x)
            return system[:3], system.drift

        return jax.vmap(of_child, out_axes=None, axis_size=1)(regime, x)

    try:
        same = bool(eqx.filter_eval_shape(over_children, model, regime, x))
    except ValueError:  # vmap found that they vary
        same = False
    is_mixed = len(variances) > 1 or optional(model, "associations")
    draws_regime, has_regime = draws("next_regime", regime, x), bool(jax.tree.leaves(regime))
    is_gaussian = not (is_mixed or draws_regime)
    work = (1 + len(z) ** 2 / 2) * signal.size + len(z) ** 3 / 32
    return LinearShape(
        is_gaussian, draws_regime, has_regime, draws("initial_regime"), circular, same, work
    )
