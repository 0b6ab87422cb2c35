"""Block means of many points in one array, and their moments. All in float64, on the host.

Each point's sums run over its own jobs in order, so they do not depend on the other points.
"""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """Of the columns of `Samples`, with the points along the first axis."""

    mean: np.ndarray
    block_covariance: np.ndarray
    """Between the means of single blocks."""
    chain_covariance: np.ndarray
    """Between the means of whole chains, which are independent."""
    num_chains: np.ndarray


class Samples(NamedTuple):
    values: np.ndarray
    """With axes [job, chain, block, column]. The jobs of one point are consecutive."""
    num_jobs: np.ndarray
    """Of each point; at least 1."""

    @property
    def num_chains(self) -> np.ndarray:
        return self.num_jobs * self.values.shape[1]

    def with_values(self, values: np.ndarray) -> "Samples":
        return Samples(values, self.num_jobs)

    def sum_jobs(self, per_job: np.ndarray) -> np.ndarray:
        """Sum an array over the jobs of each point."""
        return np.add.reduceat(per_job, self.num_jobs.cumsum() - self.num_jobs)

    def repeat_for_jobs(self, per_point: np.ndarray) -> np.ndarray:
        """Return [point, column] as [job, 1, 1, column], which broadcasts against `values`."""
        return np.repeat(per_point, self.num_jobs, 0)[:, None, None]

    def take_first_jobs(self, num_jobs: np.ndarray) -> "Samples":
        starts = self.num_jobs.cumsum() - self.num_jobs
        offsets = np.repeat(starts - (num_jobs.cumsum() - num_jobs), num_jobs)
        return Samples(self.values[offsets + np.arange(len(offsets))], num_jobs)

    def compute_mean(self) -> np.ndarray:
        """Return the mean of each column, with axes [point, column]."""
        num_blocks = self.num_chains[:, None] * self.values.shape[2]
        return self.sum_jobs(self._as_rows(self.values).sum(1)) / num_blocks

    def compute_moments(self) -> Moments:
        """A column that is not finite has a NaN mean, and NaN covariances."""
        num_chains, num_blocks = self.num_chains, self.values.shape[2]
        with np.errstate(invalid="ignore"):
            chain_means = np.full(num_blocks, 1 / num_blocks) @ self.values
            mean = self.sum_jobs(chain_means.sum(1)) / num_chains[:, None]
            offsets = self.repeat_for_jobs(mean)
            covariances = [
                # One small product for each job: BLAS would start threads for a large one.
                self.sum_jobs(rows.mT @ rows) / (count[:, None, None] - 1)
                for rows, count in (
                    (self._as_rows(self.values - offsets), num_chains * num_blocks),
                    (chain_means - offsets[:, 0], num_chains),
                )
            ]
        return Moments(mean, covariances[0], covariances[1], num_chains)

    @staticmethod
    def _as_rows(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), -1, values.shape[-1])
