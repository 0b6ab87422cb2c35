"""Exact answers for short blocks, by listing every path in float64 NumPy."""

import itertools

import numpy as np
from scipy.linalg import toeplitz
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from tests.oracles import arma_autocovariance


def sequences(points, length, transitions=None, probabilities=None, period=None):
    """Every sequence of inputs and its probability, with a pilot of 1 first in each `period`.

    `transitions[history..., next]` is a Markov chain, started from its stationary law.
    """
    points = np.asarray(points)
    is_data = np.arange(length) % period > 0 if period else np.ones(length, bool)
    transitions = np.asarray(probabilities if transitions is None else transitions, float)
    order, law = transitions.ndim - 1, np.ones(transitions.shape[:-1])
    for _ in range(2000 * (order > 0)):
        law = (law + (law[..., None] * transitions).sum(0)) / 2
    rows = np.array(list(itertools.product(range(len(points)), repeat=order + is_data.sum())))
    weights = (law / law.sum())[tuple(rows[:, :order].T)] * np.ones(len(rows))
    for k in range(is_data.sum()):
        weights *= transitions[tuple(rows[:, k : k + order + 1].T)]
    x = np.ones((len(rows), length), points.dtype)
    x[:, is_data] = points[rows[:, order:]]
    return x[weights > 0], weights[weights > 0]


def marginal(log_likelihood, x, weights):
    return logsumexp([log_likelihood(row) for row in x], b=weights)


def log_gaussian(y, mean, covariance):
    """For a `covariance` in each real dimension."""
    error = np.asarray(y) - mean
    if not np.iscomplexobj(y):
        return multivariate_normal(cov=covariance).logpdf(error)
    quadratic = (error.conj() @ np.linalg.solve(2 * covariance, error)).real
    return -quadratic - np.linalg.slogdet(2 * np.pi * covariance)[1]


def filtered(x, taps):
    return np.convolve(x, taps)[: len(x)]


def white(snr_db, length):
    return 10 ** (-snr_db / 10) / 2 * np.eye(length)


def correlation(ar, ma, length):
    covariance = arma_autocovariance(ar, ma, length)
    return toeplitz(covariance / covariance[0])


def fading(y, x, correlations, snr_db, k_factor=0, weights=(1,), variances=(1,)):
    """log p(y | x), summed over the components of the noise."""
    variances = np.divide(variances, np.dot(weights, variances))
    signal = np.outer(x, np.conj(x)) * correlations / (k_factor + 1) / 2
    mean = x * np.sqrt(k_factor / (k_factor + 1))
    choices = np.array(list(itertools.product(range(len(weights)), repeat=len(x))))
    terms = [log_gaussian(y, mean, signal + white(snr_db, len(x)) * variances[c]) for c in choices]
    return logsumexp(terms, b=np.array(weights)[choices].prod(1))


def finite_state(y, x, law, first):
    """log p(y | x), summed over the paths of the state."""
    paths = np.array(list(itertools.product(range(len(law)), repeat=len(x) + 1)))
    total = first[paths[:, 0]] @ law[paths[:, :-1], x, paths[:, 1:], y].prod(1)
    return np.log(total) if total else -np.inf


def smoothed_rate(priors, moves, log_likelihoods, symbols, labels=None):
    """H(X) + E log r in bits and its standard error, by the backward recursion written out.

    The state after symbol m is `moves[state, m]`. `log_likelihoods` has axes [chain, step, state,
    symbol], and `symbols` [chain, step]. Fifty steps at each end are not scored.
    """
    edges = np.exp(log_likelihoods - log_likelihoods.max((2, 3), keepdims=True)) * priors
    into = np.eye(len(moves))[moves]
    alpha = [np.ones(edges[:, 0, :, 0].shape)]
    for edge in edges.transpose(1, 0, 2, 3):
        ahead = np.einsum("csm,smt->ct", alpha[-1][..., None] * edge, into)
        alpha.append(ahead / ahead.sum(1, keepdims=True))
    beta, bits = alpha[0], []
    for step in reversed(range(symbols.shape[1])):
        onward = edges[:, step] * beta[:, moves]
        law = (alpha[step][..., None] * onward).sum(1)
        law, beta = law / law.sum(1, keepdims=True), onward.sum(2) / onward.sum((1, 2))[:, None]
        marks = np.arange(len(priors))[:, None] if labels is None else labels
        right = (law[..., None] * (marks == marks[symbols[:, step]][:, None])).sum(1)
        bits.append(np.log2(right).sum(1))
    means = np.mean(bits[50:-50], 0) - priors @ np.log2(priors)
    return means.mean(), means.std(ddof=1) / np.sqrt(len(means))


def isi_smoothed_rate(points, priors, taps, snr_db, labels=None, num_chains=200, length=1100):
    """For real points and taps."""
    rng, size, memory = np.random.default_rng(0), len(points), len(taps) - 1
    windows = np.array(list(itertools.product(points, repeat=memory + 1)))  # the oldest first
    means = (windows @ np.array(taps)[::-1]).reshape(-1, size)
    symbols = rng.choice(size, (num_chains, length), p=priors)
    variance = 10 ** (-snr_db / 10) / 2
    y = np.array([filtered(row, taps) for row in points[symbols]])
    y += np.sqrt(variance) * rng.standard_normal(y.shape)
    moves = np.arange(means.size).reshape(means.shape) % len(means)
    scores = -0.5 * (y[..., None, None] - means) ** 2 / variance
    return smoothed_rate(priors, moves, scores, symbols, labels)


def phase_smoothed_rate(points, sigma_w, snr_db, period, labels, num_chains=100, length=1088):
    """The bit-wise rate of equally likely points with pilots, on a random walk of 64 bins."""
    rng, angles = np.random.default_rng(0), 2 * np.pi * np.arange(64) / 64
    symbols, is_pilot = (
        rng.integers(len(points), size=(num_chains, length)),
        np.arange(length) % period == 0,
    )
    phases = rng.uniform(0, 7, (num_chains, 1)) + sigma_w * rng.standard_normal(
        symbols.shape
    ).cumsum(1)
    n0, noise = 10 ** (-snr_db / 10), rng.standard_normal((*symbols.shape, 2)) @ [1, 1j]
    y = np.where(is_pilot, 1, points[symbols]) * np.exp(1j * phases) + np.sqrt(n0 / 2) * noise
    signals = np.where(is_pilot[:, None], 1, points)[:, None] * np.exp(1j * angles)[:, None]
    likelihoods = np.exp(-(np.abs(y[..., None, None] - signals) ** 2) / n0)
    kernel = np.exp(-0.5 * (np.angle(np.exp(1j * (angles - angles[:, None]))) / sigma_w) ** 2)

    def predictions(steps):
        belief = np.ones((num_chains, 64))
        for step in steps:
            yield belief
            belief = (belief * likelihoods[:, step].sum(-1)) @ kernel
            belief /= belief.sum(1, keepdims=True)

    around = np.stack(list(predictions(range(length))), 1)
    around *= np.stack(list(predictions(reversed(range(length))))[::-1], 1)
    law = np.einsum("ckb,ckbm->ckm", around, likelihoods)
    law /= law.sum(-1, keepdims=True)
    right = (law[..., None] * (labels == labels[symbols][:, :, None])).sum(2)
    means = np.where(is_pilot, 0, np.log2(2 * right).sum(-1))[:, 64:-64].mean(1)
    return means.mean(), means.std(ddof=1) / np.sqrt(num_chains)
