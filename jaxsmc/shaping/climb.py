"""The course of one noisy climb, and when it stops.

Steps come in rounds. A round's result is the mean of its parameters, scored on one fixed sample so
that rounds compare closely. When the scores stop rising the steps shrink, and after the smallest
steps it has converged.
"""

import dataclasses
import math
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jaxsmc.storage.checkpoint import Checkpoint

ROUND = 25  # steps

SCALES = (1, 0.3, 0.1)  # of the steps, stage by stage
_PATIENCE = 3  # rounds with no gain, or half of the stage so far if that is more
SCORED_SHARDS = 8
_RECENT = 12  # rounds
_MEDIAN_BEND = 1.65  # of the second differences of white noise, in its deviations
_MOST_FAILURES = ROUND // 2
_FIRST_MARGIN = 100  # resolutions
# The attribute for each key of a checkpoint record. Files contain the keys, so they never change.
_STORED_ATTRIBUTES = {
    "resolution": "resolution",
    "stage": "stage",
    "_stage_start": "_stage_start",
    "_last_gain": "_last_gain",
    "_level": "_level",
    "_noise": "_noise",
}


class Problem(Protocol):
    """A pytree. Its parameters are real arrays, for which a step of 0.05 is modest."""

    def value(self, parameters: Any, key: Array) -> Array: ...

    def tidy(self, parameters: Any) -> Any:
        """Other parameters with the same value, from which every direction has a gradient."""


@dataclasses.dataclass(eq=False)
class Climb:
    """One problem, and all that is known of it so far."""

    problem: Problem
    start: Any
    resolution: float  # the least gain that counts
    name: str = ""  # in a checkpoint
    scores: list[float] = dataclasses.field(default_factory=list)  # the start, and each round
    latest: Any = None
    highest: Any = None
    error: str = ""
    stage: int = 0
    _stage_start: int = 0
    _last_gain: int = 0
    _level: float = -math.inf
    _highest_shards: Any = 0.0
    _noise: float = 0.0  # of the latest score less the highest

    @property
    def converged(self) -> bool:
        return self.stage == len(SCALES)

    @property
    def is_over(self) -> bool:
        return self.converged or bool(self.error)

    @property
    def num_steps(self) -> int:
        return ROUND * max(len(self.scores) - 1, 0)

    @property
    def best(self) -> Any:
        """The latest round, unless another scored higher by more than noise explains."""
        if not self.scores:
            return self.start
        return self.latest if self._is_latest_best() else self.highest

    @property
    def best_score(self) -> float:
        return self.scores[-1] if self._is_latest_best() else max(self.scores)

    def _is_latest_best(self) -> bool:
        slack = max(10 * self.resolution, 4 * self._noise)
        return self.converged and self.scores[-1] > max(self.scores) - slack

    def estimate_optimum(self) -> tuple[float, float]:
        """Return a guess at the highest value, and the least gap to it that a step should assume.

        Optimizers of Polyak's type take their step size from the gap. As in a target-level method,
        the guess lies above the best score by a multiple of the last round's gain.
        """
        if len(self.scores) < 2:
            margin = _FIRST_MARGIN * self.resolution
        else:
            margin = max(2 * (self.scores[-1] - max(self.scores[:-1])), 4 * self.resolution)
        return max(self.scores, default=0.0) + margin, margin / 4

    def note(self, parameters: Any, score: float) -> None:
        if score > max(self.scores, default=-math.inf):
            self.highest = parameters
        self.latest = parameters
        self.scores.append(score)

    def save(self, checkpoint: Checkpoint, parameters: Any, state: Any) -> None:
        """With the optimiser's present parameters and state."""
        note = {name: getattr(self, attribute) for name, attribute in _STORED_ATTRIBUTES.items()}
        note["scores"] = list(self.scores)
        shards = np.broadcast_to(self._highest_shards, SCORED_SHARDS)
        leaves = jax.tree.leaves((shards, self.latest, self.highest, parameters, state))
        checkpoint.add(f"climb {self.name}", note, *map(np.asarray, leaves))

    def resume(self, checkpoint: Checkpoint, state: Any) -> tuple[Any, Any]:
        """The optimiser's last saved parameters and state; or else the start and `state`."""
        if not (records := list(checkpoint.take(f"climb {self.name}"))):
            return self.start, state
        (note, values), resolution = records[-1], self.resolution
        for name, attribute in _STORED_ATTRIBUTES.items():
            setattr(self, attribute, note[name])
        self.scores, self.resolution = note["scores"], resolution
        like = np.zeros(SCORED_SHARDS), self.start, self.start, self.start
        (self._highest_shards, self.latest, self.highest, parameters), rest = _filled(like, values)
        if self.converged and resolution < note["resolution"]:  # smaller gains now count
            self.stage -= 1
        fits = len(rest) == sum(leaf.size for leaf in jax.tree.leaves(state))  # in this optax
        return parameters, _filled(state, rest)[0] if fits else state

    def finish(self) -> None:
        """End at the highest score, for one that has no noise."""
        self.stage, self.latest = len(SCALES), self.highest

    def _scatter(self) -> float:
        """About the deviation of the stage's latest scores from their trend.

        A gain within it is luck, and counting those would make some climbs ten times as long.
        """
        bends = np.diff(self.scores[self._stage_start :][-_RECENT:], 2)
        return float(np.median(np.abs(bends))) / _MEDIAN_BEND if len(bends) >= 4 else 0.0

    def record(self, parameters: Any, shards: np.ndarray, num_failures: int) -> None:
        """`shards` are the values on each part of the fixed sample."""
        number, score = len(self.scores), float(shards.mean())
        if num_failures > _MOST_FAILURES or not math.isfinite(score):
            what = "gradient" if math.isfinite(score) else "value"
            self.error = f"the {what} is not finite " + (
                f"by step {ROUND * number}" if number else "at the start"
            )
            return
        if score > max(self.scores, default=-math.inf):
            self._highest_shards = shards
        self._noise = float(np.std(shards - self._highest_shards, ddof=1) / math.sqrt(len(shards)))
        self.note(parameters, score)
        if score > self._level + max(self.resolution, self._scatter()):
            self._level, self._last_gain = score, number
        elif number - self._last_gain >= max(_PATIENCE, (number - self._stage_start) / 2):
            self.stage, self._stage_start, self._last_gain = self.stage + 1, number, number
            self._level = score


def _filled(like: Any, values: np.ndarray) -> tuple[Any, np.ndarray]:
    """A tree like that one from the first of `values`, and the rest of them."""
    leaves, structure = jax.tree.flatten(like)
    *parts, rest = np.split(values, np.cumsum([leaf.size for leaf in leaves], dtype=int))
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [a.reshape(b.shape).astype(b.dtype) for a, b in pairs]
    ), rest
