"""Compares a log density with its sampler, constants included, at a few fixed arguments.

For the sampler's density p, any other density q and any weight w >= 0,
E_p[w q / (p + q)] = E_q[w p / (p + q)]. Both terms are bounded. q is a fitted `Reference`.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit

from jaxsmc.rates.consistency.features import find_distinct_lanes, flatten, unflatten
from jaxsmc.rates.consistency.reference import Reference
from jaxsmc.rates.consistency.sampler import BatchSampler, take_lanes
from jaxsmc.rates.consistency.sequential import ScoreSums, Violation, find_violation

LOG_DENSITY_TOLERANCE = 0.02
"""In nats. It allows for rounding, and for series that are cut short."""
_GROUP_SIZE = 256
_NUM_CONFIRMED_GROUPS = 3
_NUM_REGULARITY_DRAWS = 8192
_MAX_HIDDEN_ATOM_PROBABILITY = 0.003  # a likelier atom shows in that many draws
_MAX_INTEGRATED_DIMENSION = 4
_MASS_INFLATIONS = 1.5, 3
_MASS_TOLERANCE = 0.1


class Conditional(NamedTuple):
    """A sampler and the log density that should describe it, as functions of a batch."""

    sampler_name: str
    density_name: str
    draw: Callable[[Any], Any]
    """Takes the arguments."""
    score: Callable[[Any, Any], np.ndarray]
    """Takes the arguments and the value."""
    draws_state: bool = False
    """If so, a constant result is not compared: its density may be a limit, or may be left out."""


def find_density_mismatch(sampler: BatchSampler, conditional: Conditional, arguments: Any) -> str:
    """Return how the density disagrees with the sampler at some of `arguments`, or else ""."""
    groups = _Groups(sampler, conditional, arguments)
    while groups.references and (violation := find_violation(groups.generate_rounds())):
        suspects = groups.list_suspects(violation)
        if all(map(groups.is_comparable, suspects)):
            return groups.describe_mismatch(suspects[0], violation.name)
        if not conditional.draws_state and groups.has_missing_dimension(suspects[0]):
            return (
                f"the draws lie on a line or a plane, but exp({conditional.density_name}) is a "
                "density in all their coordinates. If two draws share a key, split it with "
                "jax.random.split"
            )
        groups.references = {g: each for g, each in groups.references.items() if not each.dimension}
    return ""


class _Groups:
    """The lanes of a group share their arguments."""

    def __init__(self, sampler: BatchSampler, conditional: Conditional, arguments: Any):
        self._rng, self._num_lanes, self._conditional = sampler.rng, sampler.num_lanes, conditional
        self._num_groups = sampler.num_lanes // _GROUP_SIZE
        distinct = self._rng.permutation(find_distinct_lanes(arguments, sampler.num_lanes))
        self._arguments = take_lanes(
            arguments, np.resize(distinct, self._num_groups).repeat(_GROUP_SIZE)
        )
        self._example = conditional.draw(self._arguments)
        references = (Reference(pilot, pilot[:, 0]) for pilot in self._split(self._example))
        self.references = {
            group: reference
            for group, reference in enumerate(references)
            if reference.is_valid and not (conditional.draws_state and reference.is_constant)
        }

    def _split(self, values: Any) -> list[np.ndarray]:
        return np.split(flatten(values, self._num_lanes), self._num_groups, axis=1)

    def _score(self, arguments: Any, points: np.ndarray) -> np.ndarray:
        return self._conditional.score(arguments, unflatten(points, self._example))

    def generate_rounds(self) -> Iterator[dict[str, ScoreSums]]:
        slack = np.exp(-LOG_DENSITY_TOLERANCE)
        for _ in itertools.count():
            values = self._conditional.draw(self._arguments)
            draws = self._split(values)
            probes = [
                self.references[g].draw(self._rng, _GROUP_SIZE) if g in self.references else each
                for g, each in enumerate(draws)
            ]
            log_densities = np.reshape(
                [
                    self._conditional.score(self._arguments, values),
                    self._score(self._arguments, np.hstack(probes)),
                ],
                (2, self._num_groups, -1),
            )
            terms = [
                _compute_bridge_terms(reference, draws[g], probes[g], *log_densities[:, g])
                for g, reference in self.references.items()
            ]
            sampled, probed = np.stack(terms, 2)  # axes [region, group, draw]
            # Outside the sampler's support the density may have any value. That cannot make it
            # look too low anywhere, nor too high in region 0, which lies inside the support.
            yield {
                "low": _append_total(
                    ScoreSums.from_scores(slack * sampled - probed, _MAX_HIDDEN_ATOM_PROBABILITY)
                ),
                "high": _append_total(ScoreSums.from_scores(slack * probed[:1] - sampled[:1])),
            }

    def list_suspects(self, violation: Violation) -> list[int]:
        """Return the groups that contribute most to `violation`."""
        groups, (region, column) = list(self.references), violation.position
        if column < len(groups):
            return [groups[column]]
        excess = violation.sums[violation.name].excess[region, :-1]
        return [groups[index] for index in np.argsort(-excess)[:_NUM_CONFIRMED_GROUPS]]

    def _draw_in_all_lanes(self, group: int) -> tuple[Any, np.ndarray]:
        arguments = take_lanes(self._arguments, np.full(self._num_lanes, group * _GROUP_SIZE))
        return arguments, flatten(self._conditional.draw(arguments), self._num_lanes)

    def is_comparable(self, group: int) -> bool:
        if not (reference := self.references[group]).dimension:
            return True
        num_batches = _NUM_REGULARITY_DRAWS // self._num_lanes
        draws = np.hstack([self._draw_in_all_lanes(group)[1] for _ in range(num_batches)])
        return reference.is_regular(draws, self._rng)

    def has_missing_dimension(self, group: int) -> bool:
        """Return whether the draws are singular, though the density integrates to 1 around them.

        A density relative to their own subspace has an integral that is 0, or grows with the range.
        """
        reference, (arguments, draws) = self.references[group], self._draw_in_all_lanes(group)
        is_testable = reference.is_free.all() and len(draws) <= _MAX_INTEGRATED_DIMENSION
        if not (is_testable and reference.lies_on_hyperplane(draws)):
            return False
        ambient = Reference(self._rng.permuted(draws, axis=1), reference.anchor)

        def is_normalized(inflation: float) -> bool:
            batches = [self._draw_weighted(ambient, arguments, inflation)[1] for _ in range(8)]
            return bool(abs(np.mean(batches) - 1) < _MASS_TOLERANCE)

        return ambient.is_valid and all(map(is_normalized, _MASS_INFLATIONS))

    def _draw_weighted(
        self, reference: Reference, arguments: Any, inflation: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return draws of a widened `reference`, and their importance weights for the density."""
        probes = reference.draw(self._rng, self._num_lanes, inflation)
        log_reference = reference.compute_log_density(
            (reference.whiten(probes) ** 2).sum(0) / inflation**2
        ) - np.log(reference.probability * inflation**reference.dimension)
        return probes, np.nan_to_num(np.exp(self._score(arguments, probes) - log_reference))

    def describe_mismatch(self, group: int, direction: str) -> str:
        reference, (arguments, draws) = self.references[group], self._draw_in_all_lanes(group)
        sampler_name, density_name = self._conditional[:2]
        is_inside = reference.contains(draws)
        if reference.dimension > _MAX_INTEGRATED_DIMENSION:
            return f"the density is too {direction} for the draws of {sampler_name}"
        probes, weights = self._draw_weighted(reference, arguments, 2.5)
        if not reference.dimension:
            value = jax.tree.map(lambda leaf: leaf[0].tolist(), unflatten(probes, self._example))
            return (
                f"{sampler_name} draws {value} with probability {is_inside.mean():.3g}, and "
                f"exp({density_name}) is {weights.mean():.3g} there"
            )
        sampled = _describe_moments(draws[reference.is_free], 1.0 * is_inside)
        claimed = _describe_moments(probes[reference.is_free], weights)
        return (
            f"the density is too {direction} at some draws. In each continuous real coordinate, "
            f"{sampler_name} has {sampled}, and exp({density_name}) has about {claimed}"
        )


def _describe_moments(points: np.ndarray, weights: np.ndarray) -> str:
    def format_vector(values: np.ndarray) -> str:
        return ", ".join(f"{value:.3g}" for value in values)

    mean = np.nansum(points * weights, 1) / weights.sum()
    variance = np.nansum((points - mean[:, None]) ** 2 * weights, 1) / weights.sum()
    return (
        f"mean [{format_vector(mean)}], variance [{format_vector(variance)}] and total "
        f"probability {weights.mean():.2f}"
    )


def _append_total(sums: ScoreSums) -> ScoreSums:
    return ScoreSums(*(np.hstack([part, part.sum(1, keepdims=True)]) for part in sums))


def _compute_bridge_terms(
    reference: Reference,
    draws: np.ndarray,
    probes: np.ndarray,
    log_density_of_draws: np.ndarray,
    log_density_of_probes: np.ndarray,
) -> np.ndarray:
    """Return w q / (p + q) at `draws` and w p / (p + q) at `probes`, for each region's w."""
    points, count = np.hstack([draws, probes]), draws.shape[1]
    whitened = reference.whiten(points)
    squared_radii = (whitened**2).sum(0)
    log_densities = np.append(log_density_of_draws, log_density_of_probes)
    # A probe outside the support may give NaN. Region 0 holds no such probe.
    log_densities[np.isnan(log_densities)] = np.inf
    shares = expit(reference.compute_log_density(squared_radii) - log_densities)  # q / (p + q)
    is_inner = squared_radii < reference.shell_radii[:, None]
    first_and_last = whitened[[0, -1]] if reference.dimension else np.zeros((2, 2 * count))
    regions = np.vstack(
        [
            is_inner[0] & reference.is_in_range(points) & (log_densities < np.inf),
            is_inner[1],
            ~is_inner[1:],
            first_and_last > 0.5,
            first_and_last < -0.5,
            np.abs(first_and_last) < 0.5,
            np.abs(first_and_last) > 1.5,
            shares > 0.55,
            shares > 0.8,
        ]
    )
    sampled = np.where(reference.contains(draws), np.nan_to_num(shares[:count]), 0)
    probed = reference.probability * (1 - shares[count:])
    return np.stack([regions[:, :count] * sampled, regions[:, count:] * probed])
