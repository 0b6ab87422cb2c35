"""Checks each log density of a model against the function that draws from it."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.filters.contract import nan_error
from jaxsmc.model import State
from jaxsmc.rates.consistency.contrasts import (
    FeaturePair,
    ScoredPair,
    has_different_distributions,
    has_outliers,
    has_wrong_ratio,
    is_frequent,
)
from jaxsmc.rates.consistency.features import select_features
from jaxsmc.rates.consistency.normalization import (
    LOG_DENSITY_TOLERANCE,
    Conditional,
    find_density_mismatch,
)
from jaxsmc.rates.consistency.sampler import BatchSampler, Step, take_lanes
from jaxsmc.rates.consistency.sequential import ScoreSums, find_violation

_MAX_RATIO = 20
_REMEDY = "Correct one of them; a log density is in nats, with every constant"


class UndefinedDensityError(ModelError):
    """A density is NaN at the model's own draws. A rate reports that itself, for each point."""


def _check_support(sampler: BatchSampler, conditional: Conditional, arguments: Any) -> None:
    def score_draws() -> np.ndarray:
        return conditional.score(arguments, conditional.draw(arguments))

    if np.isfinite(score_draws()).all():
        return
    if is_frequent(lambda: ~(score_draws() < np.inf)):
        raise UndefinedDensityError(
            f"{nan_error(sampler.model)} ({conditional.density_name} at the draws of "
            f"{conditional.sampler_name})"
        )
    if is_frequent(lambda: score_draws() == -np.inf):
        raise sampler.make_error(
            f"{conditional.density_name} gives zero probability to "
            f"{np.mean(score_draws() == -np.inf):.1%} of the draws of {conditional.sampler_name}; "
            "it must be finite wherever they can fall"
        )


def _make_mismatch_error(sampler: BatchSampler, conditional: Conditional, how: str) -> ModelError:
    names = f"{conditional.density_name} does not describe {conditional.sampler_name}"
    return sampler.make_error(f"{names}: {how}. {_REMEDY}")


def _check_density(sampler: BatchSampler, conditional: Conditional, arguments: Any) -> None:
    _check_support(sampler, conditional, arguments)
    if how := find_density_mismatch(sampler, conditional, arguments):
        raise _make_mismatch_error(sampler, conditional, how)


def _check_output_density(sampler: BatchSampler, conditional: Conditional, arguments: Any) -> None:
    """Also compare its values at different arguments, as the filters do."""
    _check_density(sampler, conditional, arguments)
    lanes = np.arange(sampler.num_lanes)

    def draw_pair() -> ScoredPair:
        # Half of the lanes meet their sibling, whose state is near enough for a sensitive test.
        partners = np.where(lanes % 2, lanes - 1, sampler.rng.permutation(lanes))
        pair = arguments, take_lanes(arguments, partners)
        draws = [conditional.draw(each) for each in pair]
        log_densities = [[conditional.score(each, y) for each in pair] for y in draws]
        first, second = features, features[:, partners]
        order = np.sign(np.vstack([first - second, np.abs(first) - np.abs(second)]))
        return ScoredPair(np.array(log_densities), np.stack([order, order]))

    features = select_features(arguments, len(lanes))
    if len(features) and has_wrong_ratio(draw_pair):
        how = (
            "the ratio of its values at two states or inputs differs from the ratio of the "
            "frequencies with which they produce that y. Check the mean, the variance, and "
            "constants that depend on the state or on x"
        )
        raise _make_mismatch_error(sampler, conditional, how)
    if len(features) and has_outliers(draw_pair):
        how = (
            "too many draws are outliers, to which it gives a far higher density at another state "
            "or input than at their own. Check the tails, and any rare component of the noise"
        )
        raise _make_mismatch_error(sampler, conditional, how)


def check_likelihood(sampler: BatchSampler, step: Step) -> None:
    conditional = Conditional(
        "emit",
        "log_likelihood",
        lambda arguments: sampler.draw("emit", *arguments),
        lambda arguments, y: sampler.score("log_likelihood", *arguments, y),
    )
    _check_output_density(sampler, conditional, (step.state, step.x))


def check_gaussian_likelihood(sampler: BatchSampler, step: Step) -> None:
    if not (sampler.source and sampler.source.marginal.is_gaussian):
        return
    symbols = sampler.with_independent_symbols()
    cursor = symbols.start().cursor
    conditional = Conditional(
        "emit under a CN(0, 1) input",
        "log_likelihood_gaussian",
        lambda state: sampler.draw("emit", state, symbols.draw_input(cursor)[1]),
        lambda state, y: sampler.score("log_likelihood_gaussian", state, y),
    )
    _check_output_density(sampler, conditional, step.state)


def _make_transition(sampler: BatchSampler) -> Conditional:
    """Its arguments are (state, x, y), like those of a proposal."""
    return Conditional(
        "transition",
        "log_transition",
        lambda arguments: sampler.move(*arguments[:2]),
        lambda arguments, moved: sampler.score("log_transition", *arguments[:2], moved),
        draws_state=True,
    )


def check_transition(sampler: BatchSampler, step: Step) -> None:
    """With a proposal, the weights depend only on a ratio, which `check_proposal` tests.

    Those of an exact proposal do not read `log_transition`, so a singular one is allowed.
    """
    if not (sampler.has("exact_proposal") or sampler.has("propose", "log_proposal")):
        _check_density(sampler, _make_transition(sampler), (step.previous, step.x, None))


def check_dense_transition(sampler: BatchSampler, step: Step) -> None:
    transition, arguments = _make_transition(sampler), (step.previous, step.x, None)

    def draw_pair() -> ScoredPair:
        others = take_lanes(step.previous, sampler.rng.permutation(sampler.num_lanes))
        pair = arguments, (others, step.x, None)
        draws = map(transition.draw, pair)
        log_densities = [[transition.score(each, moved) for each in pair] for moved in draws]
        return ScoredPair(np.array(log_densities), np.zeros((2, 0, sampler.num_lanes)))

    if has_wrong_ratio(draw_pair):
        raise sampler.make_error(
            "dense_transition is set, but log_transition is not the density of the whole next "
            "state from every previous state. Correct log_transition, or remove dense_transition"
        )


def compute_state_features(sampler: BatchSampler, step: Step, states: list[State]) -> np.ndarray:
    """Return how each of `states` changes this output's likelihood and the next output.

    Two states with equal effects, such as angles a turn apart, have equal features. The axes are
    [state, feature, lane].
    """
    seeds = sampler.draw_seed(), sampler.draw_seed()

    def compute_effects(state: State) -> np.ndarray:
        moved = sampler.move(sampler.observe(state, step.x, step.y), step.x, seeds[0])
        next_y = sampler.draw("emit", moved, step.x, seed=seeds[1])
        log_likelihood = sampler.score("log_likelihood", state, step.x, step.y)
        return np.vstack([select_features(next_y, sampler.num_lanes), log_likelihood.clip(-1e6)])

    baseline = compute_effects(sampler.move(step.previous, step.x))
    changes = np.stack(list(map(compute_effects, states))) - baseline
    return np.round(changes, 4)  # so that equivalent states do not differ by rounding


def _check_importance_weights(sampler: BatchSampler, step: Step, proposal: Conditional) -> None:
    transition, arguments = _make_transition(sampler), (step.previous, step.x, step.y)
    for conditional in transition, proposal:
        _check_support(sampler, conditional, arguments)

    def misses_true_state() -> np.ndarray:
        moved = sampler.move(step.previous, step.x)
        y = sampler.draw("emit", moved, step.x)
        return proposal.score((step.previous, step.x, y), moved) == -np.inf

    if is_frequent(misses_true_state):
        raise sampler.make_error(
            f"{proposal.density_name} gives zero probability to states that can produce y; widen "
            f"{proposal.sampler_name} until it covers them"
        )

    def draw_pair() -> ScoredPair:
        draws = [transition.draw(arguments), proposal.draw(arguments)]
        log_densities = [[each.score(arguments, moved) for each in pair] for moved in draws]
        return ScoredPair(np.array(log_densities), compute_state_features(sampler, step, draws))

    pair = transition, proposal
    if not has_wrong_ratio(draw_pair):
        return
    for conditional in proposal, transition:
        if how := find_density_mismatch(sampler, conditional, arguments):
            raise _make_mismatch_error(sampler, conditional, how)
    raise sampler.make_error(
        f"log_transition - {proposal.density_name} is not the log ratio of the densities of "
        f"transition and {proposal.sampler_name}. Check both densities, and that "
        f"{proposal.sampler_name} updates every part of the state as transition does"
    )


def _make_proposal(sampler: BatchSampler, name: str, draw: Any) -> Conditional:
    def score(arguments: Any, moved: State) -> np.ndarray:
        return sampler.score("log_proposal", *arguments, moved)

    return Conditional(name, "log_proposal", draw, score, draws_state=True)


def check_proposal(sampler: BatchSampler, step: Step) -> None:
    proposal = _make_proposal(sampler, "propose", lambda each: sampler.draw("propose", *each))
    _check_importance_weights(sampler, step, proposal)


def check_independent_proposal(sampler: BatchSampler, step: Step) -> None:
    proposal = Conditional(
        "propose_independent",
        "log_independent",
        lambda arguments: sampler.draw("propose_independent", *arguments[1:]),
        lambda arguments, moved: sampler.score("log_independent", *arguments[1:], moved),
        draws_state=True,
    )
    _check_importance_weights(sampler, step, proposal)


def _propose_at_level(model: Any, key: Array, state: State, x: Any, y: Any) -> tuple[State, Array]:
    level_key, key = jax.random.split(key)
    level = jax.random.uniform(level_key)
    return model.propose(key, state, x, y, level=level), level


def check_proposal_level(sampler: BatchSampler, step: Step) -> None:
    arguments = step.previous, step.x, step.y

    def draw_pair(_: int) -> FeaturePair:
        moved = sampler.draw(_propose_at_level, *arguments)[0]
        plain = sampler.draw("propose", *arguments)
        first, second = compute_state_features(sampler, step, [moved, plain])
        return FeaturePair(first, second, select_features(arguments[1:], sampler.num_lanes))

    def draw_levels(_: int) -> FeaturePair:
        moved, level = sampler.draw(_propose_at_level, *arguments)
        other = sampler.draw(_propose_at_level, *arguments)[0]
        redrawn = sampler.draw("proposal_level", *arguments, moved)
        change = select_features(moved, len(level)) - select_features(other, len(level))
        # A proposal that is constant, to within rounding, may return any level.
        redrawn = np.where((np.abs(change) > 1e-4).any(0), redrawn, level)
        return FeaturePair(level[None], redrawn[None], np.sign(change))

    if has_different_distributions(draw_levels):
        raise sampler.make_error(
            "proposal_level does not draw the level at which propose returned next_state; correct "
            "it, or remove it"
        )
    if has_different_distributions(draw_pair):
        raise sampler.make_error(
            "propose draws from another distribution when it is given a uniform `level`; correct "
            "it, or remove proposal_level"
        )


def check_exact_proposal(sampler: BatchSampler, step: Step) -> None:
    def draw_output(arguments: Any) -> Any:
        return sampler.draw("emit", sampler.move(*arguments), arguments[1])

    def draw_pair(_: int) -> FeaturePair:
        moved = sampler.move(step.previous, step.x)
        latest = step._replace(state=moved, y=sampler.draw("emit", moved, step.x))
        proposed = sampler.draw("propose", step.previous, step.x, latest.y)
        first, second = compute_state_features(sampler, latest, [moved, proposed])
        return FeaturePair(first, second, select_features((step.x, latest.y), sampler.num_lanes))

    predictive = Conditional(
        "emit after transition",
        "log_predictive",
        draw_output,
        lambda arguments, y: sampler.score("log_predictive", *arguments, y),
    )
    _check_output_density(sampler, predictive, (step.previous, step.x))
    if has_different_distributions(draw_pair):
        raise sampler.make_error(
            "exact_proposal is set, but propose does not draw from the posterior of the next "
            "state. Correct propose, or remove exact_proposal and define log_proposal"
        )


def check_extension(sampler: BatchSampler, step: Step) -> None:
    conditional = Conditional(
        "extend",
        "log_extend",
        lambda state: sampler.draw("extend", state),
        lambda state, moved: sampler.score("log_extend", state, moved),
        draws_state=True,
    )
    _check_density(sampler, conditional, step.previous)


def check_total_probability(scorer: BatchSampler, sampler: BatchSampler) -> None:
    """Test E_p[q / p] <= 1, for the likelihoods q of `scorer` and p of `sampler`."""

    def draw_ratios() -> np.ndarray:
        step = sampler.step(sampler.start())[1]
        state = scorer.move(scorer.start().state, step.x)
        log_ratios = scorer.score("log_likelihood", state, step.x, step.y)
        log_ratios -= sampler.score("log_likelihood", step.state, step.x, step.y)
        return np.minimum(np.nan_to_num(np.exp(log_ratios)), _MAX_RATIO)

    rounds = (
        {"mass": ScoreSums.from_scores(draw_ratios() - 1, LOG_DENSITY_TOLERANCE)}
        for _ in itertools.count()
    )
    if find_violation(rounds):
        raise scorer.make_error(
            f"log_likelihood has a total probability of at least {draw_ratios().mean():.2f}, so "
            "it gives no upper bound; include every constant"
        )
