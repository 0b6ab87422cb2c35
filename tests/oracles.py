"""Exact answers in float64 NumPy, sharing no code with the package."""

import numpy as np
from scipy.special import logsumexp


def log_gaussian_noise(y, signal, snr_db):
    n0 = 10 ** (-snr_db / 10)
    return -(np.abs(y - signal) ** 2) / n0 - np.log(np.pi * n0)


def phase_scores(y, angles, snr_db, x=None, points=None, probabilities=None):
    """log p(y | angle) along a new last axis: given x, or summed over the points."""
    y = np.asarray(y, complex)[..., None]
    if x is not None:
        return log_gaussian_noise(y, np.asarray(x)[..., None] * np.exp(1j * angles), snr_db)
    signals = np.exp(1j * angles)[:, None] * np.asarray(points, complex)
    return logsumexp(log_gaussian_noise(y[..., None], signals, snr_db), -1, b=probabilities)


def wiener_increments(scores, sigma_w, start=None):
    """The forward recursion for scores [..., step, bin], by the Fourier series of the kernel."""
    size = scores.shape[-1]
    spectrum = np.exp(-0.5 * (sigma_w * np.arange(size // 2 + 1)) ** 2)
    belief = np.full(size, 1 / size) if start is None else start
    increments = []
    for score in np.moveaxis(scores, -2, 0):
        peak = score.max(-1, keepdims=True)
        belief = np.fft.irfft(np.fft.rfft(belief) * spectrum).clip(0) * np.exp(score - peak)
        total = belief.sum(-1, keepdims=True)
        belief = belief / total
        increments.append((peak + np.log(total))[..., 0])
    return np.stack(increments, -1)


def circle(size):
    return 2 * np.pi * np.arange(size) / size


def wiener_rate(points, probabilities, sigma_w, snr_db, bins, num_chains=64, length=1000):
    """The rate in bits and its standard error, from a uniform phase and a warm-up of 100."""
    rng = np.random.default_rng(0)
    points, probabilities = np.asarray(points, complex), np.asarray(probabilities, float)
    probabilities, rates, shape = probabilities / probabilities.sum(), [], (8, length + 100)
    for _ in range(num_chains // 8):
        x = rng.choice(points, shape, p=probabilities)
        phases = rng.uniform(0, 7, (8, 1)) + sigma_w * rng.standard_normal(shape).cumsum(1)
        noise = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        y = x * np.exp(1j * phases) + noise * np.sqrt(10 ** (-snr_db / 10) / 2)
        given = phase_scores(y, circle(bins), snr_db, x)
        without = np.stack(
            [phase_scores(v, circle(bins), snr_db, None, points, probabilities) for v in y]
        )
        density = wiener_increments(given, sigma_w) - wiener_increments(without, sigma_w)
        rates += list(density[:, 100:].mean(1) / np.log(2))
    return np.mean(rates), np.std(rates, ddof=1) / np.sqrt(len(rates))


def arma_autocovariance(ar, ma, lags):
    """For Var W = 1, from the impulse response."""
    from scipy.signal import lfilter

    response = lfilter(ma, np.r_[1, -np.asarray(ar, float)], np.eye(1, 20_000)[0])
    return np.array([response[: len(response) - lag] @ response[lag:] for lag in range(lags)])


def arma_log_likelihood(scores, angles, ar, ma, sigma_w):
    """log p(y_1, y_2, y_3) by quadrature over (Z_1, Z_2, Z_3), for scores [3, angle]."""
    from scipy.linalg import toeplitz
    from scipy.stats import multivariate_normal

    law = multivariate_normal(cov=sigma_w**2 * toeplitz(arma_autocovariance(ar, ma, 3)))
    prior = law.logpdf(np.stack(np.meshgrid(angles, angles, angles, indexing="ij"), -1))
    joint = prior + scores[0][:, None, None] + scores[1][:, None] + scores[2]
    return logsumexp(joint) + 3 * np.log(angles[1] - angles[0])


def kalman(y, rho, step, noise):
    """Increments, means and variances for a stationary AR(1) state in noise. NaN is missing."""
    mean, variance, rows = 0.0, step**2 / (1 - rho**2), []
    for value in np.asarray(y, float):
        mean, variance, increment = rho * mean, rho**2 * variance + step**2, 0.0
        if not np.isnan(value):
            total = variance + noise**2
            increment = -0.5 * ((value - mean) ** 2 / total + np.log(2 * np.pi * total))
            mean, variance = mean + variance / total * (value - mean), variance * noise**2 / total
        rows.append((increment, mean, variance))
    return np.array(rows).T


def echo_log_likelihood(y, points, probabilities, echo, noise):
    """log p(y) for y_k = x_k + echo x_{k-1} + noise, with x_0 = 0."""
    belief, previous, total = np.ones(1), np.zeros(1), 0.0
    for value in np.asarray(y, float):
        residual = value - points - echo * previous[:, None]
        belief = belief @ np.exp(-0.5 * (residual / noise) ** 2) * probabilities
        total += np.log(belief.sum() / np.sqrt(2 * np.pi) / noise)
        belief, previous = belief / belief.sum(), points
    return total


def awgn_rate(points, probabilities, snr_db):
    """By Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    noise = (nodes[:, None] + 1j * nodes).ravel() * 10 ** (-snr_db / 20)
    weights = np.outer(weights, weights).ravel() / np.pi
    points, rate = np.asarray(points, complex), 0.0
    for point, probability in zip(points, probabilities, strict=True):
        mixture = logsumexp(
            log_gaussian_noise(point + noise[:, None], points, snr_db), 1, probabilities
        )
        rate += probability * weights @ (log_gaussian_noise(noise, 0, snr_db) - mixture)
    return float(rate / np.log(2))


def coloured_noise_rate(rho, step, n0):
    """A Gaussian input in white plus complex AR(1) noise: the integral of log2(1 + SNR)."""
    noise = n0 + step**2 / np.abs(1 - rho * np.exp(1j * circle(4096))) ** 2
    return np.log2(1 + 1 / noise).mean()
