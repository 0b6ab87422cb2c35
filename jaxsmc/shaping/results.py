"""What `optimize_input` returns."""

import dataclasses
from typing import Any

import numpy as np
import xarray as xr

from jaxsmc.rates.rate import Rate
from jaxsmc.shaping.climb import ROUND
from jaxsmc.source import Source
from jaxsmc.sources.constellation import Constellation, Symbols
from jaxsmc.sources.continuous import Rings
from jaxsmc.sources.markov import FiniteStateSource, MarkovSource
from jaxsmc.sources.pilots import Piloted
from jaxsmc.sources.shortcuts import Factors, Lattice
from jaxsmc.sweeps.axes import rate_table


@dataclasses.dataclass(frozen=True)
class Optimized:
    """An input, with its rate and the start's, both measured on keys that the climb never saw."""

    source: Source
    rate: Rate
    start: Rate
    """Of the source that was given, or of its nearest kin that meets the constraints."""
    history: np.ndarray
    """The rate on one small fixed sample, at the start and after each round. It has no interval."""
    converged: bool
    message: str = ""
    """Why it did not converge, or why the start was kept."""
    settings: dict = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """The key, source, channel, options, versions and devices that gave it."""

    @property
    def steps(self) -> np.ndarray:
        """The number of gradient steps before each entry of `history`."""
        return ROUND * np.arange(len(self.history))

    def __str__(self) -> str:
        return "\n".join(
            filter(None, [f"start:  {self.start}", f"result: {self.rate}", self.message])
        )


_SOURCES = Constellation, Symbols, Rings, FiniteStateSource, MarkovSource, Piloted, Factors, Lattice
PARTS = (Optimized, Rate, *_SOURCES)
"""The classes that an `Optimized` is made of."""


@dataclasses.dataclass(frozen=True)
class OptimizedGrid:
    """The same over axes. `sel(snr_db=10)` gives one point's `Optimized`."""

    points: xr.DataArray
    rate: xr.Dataset
    """As `sweep` gives it."""
    start: xr.Dataset

    @classmethod
    def of(cls, results: list[Optimized], axes: dict[str, list], settings: dict) -> "OptimizedGrid":
        rate, start = (
            rate_table([getattr(r, n) for r in results], axes, settings) for n in ("rate", "start")
        )
        cells = np.empty(len(results), object)
        cells[:] = results
        return cls(rate["bits"].copy(data=cells.reshape(rate["bits"].shape)), rate, start)

    def sel(self, **labels: Any) -> Optimized:
        if (found := self.points.sel(labels)).size > 1:
            raise ValueError(f"sel needs one label for each of the axes {self.points.dims}")
        return found.item()

    def _each(self, name: str, dtype: type) -> xr.DataArray:
        values: Any = np.empty(self.points.size, dtype)
        for index, point in enumerate(self.points.values.flat):
            values[index] = getattr(point, name)
        return self.points.copy(data=values.reshape(self.points.shape)).rename(name)

    @property
    def source(self) -> xr.DataArray:
        return self._each("source", object)

    @property
    def converged(self) -> xr.DataArray:
        return self._each("converged", bool)

    @property
    def history(self) -> xr.DataArray:
        """With a last axis `step`, and NaN after a point has stopped."""
        rows = [point.history for point in self.points.values.flat]
        length = max(map(len, rows))
        padded = [np.pad(row, (0, length - len(row)), constant_values=np.nan) for row in rows]
        grid = self.points.expand_dims(step=ROUND * np.arange(length), axis=-1)
        return grid.copy(data=np.reshape(padded, grid.shape)).rename("history")
