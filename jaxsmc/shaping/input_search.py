"""The sequence of climbs that shapes one input, and whether its result is an optimum."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxsmc.shaping.climb import Climb
from jaxsmc.shaping.optimizers import DEFAULT_OPTIMIZER
from jaxsmc.shaping.slow_states import GradientPlanner

_MAX_SHORTFALL = 5  # resolutions below the default optimizer's score
_REFERENCE_ROUNDS = 4  # the last ones, over which that score is averaged

Request = tuple[Climb, Any]
"""A climb to run, and its optimizer."""


@dataclasses.dataclass(eq=False)
class InputSearch:
    """Each climb starts from the result of the one before."""

    planner: GradientPlanner
    optimizer: Any
    resolution: float
    name: str
    climbs: list[Climb] = dataclasses.field(default_factory=list)
    _is_finished: bool = False
    _shortfall: float = 0.0

    @property
    def history(self) -> list[float]:
        earlier = [score for climb in self.climbs[:-1] for score in climb.scores[:-1]]
        return earlier + [score for climb in self.climbs[-1:] for score in climb.scores]

    @property
    def num_steps(self) -> int:
        return sum(climb.num_steps for climb in self.climbs)

    @property
    def message(self) -> str:
        """Why it has not converged; empty if it has."""
        if not self._is_finished:
            return f"it was stopped after {self.num_steps} steps, before it had converged"
        if self._shortfall:
            return (
                f"the optimizer stalled {self._shortfall:.2g} bit below what the default optimizer "
                "reaches from its result; change its learning rate, or leave optimizer out"
            )
        return self.planner.message

    def generate_requests(self, parameters: Any) -> Iterator[Request]:
        """Yield the climbs. The caller goes on only after the last one has converged."""
        # The channel's memory depends on the input, so each result is planned for again.
        while (problem := self.planner.plan_problem(parameters)) is not None:
            yield self._add_climb(problem, parameters, self.planner.suffix)
            if self.optimizer is not DEFAULT_OPTIMIZER:
                yield from self._verify_optimizer()
            parameters = self.climbs[-1].best
        self._is_finished = True

    def _add_climb(self, problem: Any, parameters: Any, suffix: str) -> Request:
        self.climbs.append(Climb(problem, parameters, self.resolution, self.name + suffix))
        return self.climbs[-1], self.optimizer

    def _verify_optimizer(self) -> Iterator[Request]:
        """Restart the optimizer until it matches the default one, or gains no more.

        Scores also stop rising where the steps are too small or too noisy.
        """
        climb, suffix = self.climbs[-1], self.planner.suffix
        name = f"{climb.name} reference"
        reference = Climb(climb.problem, climb.best, self.resolution, name, stage=1)
        yield reference, DEFAULT_OPTIMIZER
        scores = np.array(reference.scores[-_REFERENCE_ROUNDS:])
        slack, gain = max(_MAX_SHORTFALL * self.resolution, 3 * scores.std()), math.inf
        while (shortfall := scores.mean() - climb.best_score) > slack and gain > self.resolution:
            yield self._add_climb(climb.problem, climb.best, f"{suffix} restart {len(self.climbs)}")
            gain, climb = self.climbs[-1].best_score - climb.best_score, self.climbs[-1]
        self._shortfall = shortfall if shortfall > slack else 0.0


def run_searches(
    starts: Sequence[tuple[InputSearch, Any]],
    ascend: Callable[[list[Climb], Any, int, float], None],
    max_steps: int,
    time_limit: float | None,
) -> None:
    """Run each search from its parameters, with `ascend(climbs, optimizer, steps, seconds)`."""
    generators = {search: search.generate_requests(parameters) for search, parameters in starts}
    requests = {search: next(generator) for search, generator in generators.items()}
    deadline = time.monotonic() + (time_limit or math.inf)
    while requests:
        optimizer = next(iter(requests.values()))[1]
        batch = {search: climb for search, (climb, own) in requests.items() if own is optimizer}
        # A reference climb is not one of its search's, and has the whole of `max_steps`.
        used = min(search.num_steps * (climb in search.climbs) for search, climb in batch.items())
        ascend(list(batch.values()), optimizer, max_steps - used, deadline - time.monotonic())
        for search, climb in batch.items():
            del requests[search]
            if climb.converged and (request := next(generators[search], None)):
                requests[search] = request
