"""The block means of completed jobs, for each point and filter configuration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsmc.rates.adaptive.samples import Samples
from jaxsmc.rates.adaptive.tasks import Sizes


class FilterConfig(NamedTuple):
    """One way to run the filters over the chains of a point."""

    sizes: Sizes
    conditional: bool = True
    restart: bool = False
    long_burn_in: bool = False


class _Series:
    """The jobs of one configuration. They can complete in any order."""

    __slots__ = "num_jobs", "parts", "pending"

    def __init__(self) -> None:
        self.num_jobs = 0  # in `parts`, which has no gap
        self.parts: list[np.ndarray] = []
        self.pending: dict[int, np.ndarray] = {}


class SampleStore:
    """All samples of a point are for chains of the same block length, burn-in and lag."""

    def __init__(self, num_points: int):
        self._series: list[dict[FilterConfig, _Series]] = [{} for _ in range(num_points)]

    def add(self, index: int, config: FilterConfig, first_job: int, values: np.ndarray) -> None:
        if (series := self._series[index].get(config)) is None:
            series = self._series[index][config] = _Series()
        series.pending[first_job] = values
        while (part := series.pending.pop(series.num_jobs, None)) is not None:
            series.parts.append(part)
            series.num_jobs += len(part)

    def clear(self, index: int) -> None:
        self._series[index] = {}

    def count_jobs(self, index: int, config: FilterConfig) -> int:
        """Return how many jobs have completed, from the first one on."""
        series = self._series[index].get(config)
        return series.num_jobs if series else 0

    def list_configs(self, index: int) -> list[FilterConfig]:
        return sorted(self._series[index])

    def count_columns(self, index: int, config: FilterConfig) -> int:
        return self._series[index][config].parts[0].shape[-1]

    def gather(
        self, indices: Sequence[int], configs: Sequence[FilterConfig], num_jobs: Sequence[int]
    ) -> Samples:
        """Return a copy of the first `num_jobs` jobs of one configuration for each point."""
        parts = []
        for index, config, num_left in zip(indices, configs, num_jobs, strict=True):
            for part in self._series[index][config].parts:
                parts.append(part[:num_left])
                if (num_left := num_left - len(part)) <= 0:
                    break
        return Samples(np.concatenate(parts), np.array(num_jobs))
