"""Exact smoothing on a trellis or a grid.

The backward recursion is the gradient of the forward one: the derivative of log p(y) in the log
weight of a symbol or a bin at step k is its posterior probability.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.filters.grid import GridFilter
from jaxsmc.filters.kernel import drive, select
from jaxsmc.rates.link import Keys, Path, Place
from jaxsmc.rates.receivers.detector import Detector


class ForwardBackward(Detector):
    looks_back: ClassVar[bool] = True

    def work(self) -> float:
        filtering = self.terms[0].method.work(self.source)
        return super().work() + 3 * filtering + self.source.num_points / 2

    def start(self, keys: Keys, place: Place, conditional: Any = None, told: Any = False) -> Any:
        blind = [self.terms[0].build(self.link).init(keys.filters)]
        return select(told, super().start(keys, place), blind)

    def look_back(
        self, keys: Keys, filters: Any, path: Path, steps: Array, message: Any
    ) -> tuple[Any, Array]:
        kernel: Any = self.terms[0].build(self.link)
        observations = self.terms[0].observations(path, steps, None)
        over_bins = isinstance(kernel, GridFilter) and self.source.automaton() is None

        def forward(state: Any, tilts: Array) -> tuple[Any, Array]:
            tilted = observations._replace(tilt=tilts)
            state, nats, _ = drive(kernel, keys.filters, state, tilted, steps)
            return state, nats.sum()

        tilts = jnp.zeros((len(steps), kernel.size if over_bins else self.source.num_points))
        earlier, laws = jax.vjp(forward, filters[0], tilts)[1]((message[0], jnp.ones(())))
        if over_bins:  # a step at a time, which fits the cache
            angles = kernel.posterior(filters[0]).states
            rows = jnp.maximum(laws, 0), path
            laws = jax.lax.map(lambda row: self._from_bins(angles, kernel.repeats, *row), rows)
        return [earlier], jax.vmap(self.density)(laws, path)[None]

    def _from_bins(self, angles: Array, repeats: int, weights: Array, step: Path) -> Array:
        """If the data's likelihood `repeats` round the circle, one sector's serves for all."""
        first = angles[: len(angles) // repeats]
        laws = jax.vmap(lambda part: self.law_from_states(first, part, step))(
            weights.reshape(repeats, -1)
        )
        if repeats == 1:
            return laws[0]
        return jnp.take_along_axis(laws, self.turned[:: len(self.turned) // repeats], 1).sum(0)
