"""The exact posterior of a linear Gaussian model, by one float64 QR decomposition."""

from typing import NamedTuple

import numpy as np
from scipy import linalg


class LinearProblem(NamedTuple):
    """The matrices of `LinearGaussian`, real or complex, with a root of the prior covariance."""

    dynamics: np.ndarray
    noise: np.ndarray
    readout: np.ndarray
    output_noise: np.ndarray
    prior_root: np.ndarray

    def build_maps(self, num_steps):
        """Return the states and the outputs, as matrices that multiply one white vector."""
        readout = np.atleast_2d(self.readout)
        roots = [self.prior_root, *[self.noise] * num_steps, *[self.output_noise] * num_steps]
        ends = np.cumsum([len(root) for root in roots])
        state, *noises = np.split(linalg.block_diag(*roots), ends[:-1])
        states = [state := self.dynamics @ state + noise for noise in noises[:num_steps]]
        return np.array(states), readout @ np.array(states) + np.array(noises[num_steps:])

    def compute_posterior(self, y):
        """Return log p(y), and each state's mean and covariance root given all of y but NaNs."""
        states, outputs = self.build_maps(len(y))
        is_observed = ~np.isnan(y).reshape(outputs.shape[:2])
        values = y.reshape(is_observed.shape)[is_observed]
        basis, triangle = linalg.qr(outputs[is_observed].conj().T)
        count, num_parts = len(values), 1 + np.iscomplexobj(y)
        white = linalg.solve_triangular(triangle[:count], values, trans="C")
        log_scales = np.log(np.sqrt(2 * np.pi) * abs(triangle.diagonal()))
        log_likelihood = -(abs(white) ** 2).sum() / 2 - num_parts * log_scales.sum()
        states = states @ basis
        return log_likelihood, states[..., :count] @ white, np.sqrt(num_parts) * states[..., count:]

    def sample_outputs(self, rng, num_steps):
        """Return real outputs, from a first state of moderate size even if the prior is wide."""
        moderate = self._replace(prior_root=self.prior_root / max(abs(self.prior_root).max(), 1))
        outputs = moderate.build_maps(num_steps)[1]
        y = outputs @ rng.normal(size=outputs.shape[-1])
        return y.reshape(num_steps, *self.readout.shape[:-1])
