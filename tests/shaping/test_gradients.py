"""Gradients against finite differences of exact answers in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import jaxsmc as smc
from jaxsmc.filters import kernel
from jaxsmc.sources import alphabet
from tests import oracles
from tests.models import Level, erased_dicode
from tests.shaping.exact import emissions_of, markov_rate, stationary

LIMIT = 5  # standard errors


def differences(function, values, step=1e-5):
    moves = step * np.eye(len(values))
    return np.array([function(values + d) - function(values - d) for d in moves]) / (2 * step)


def slopes(function, values, num_keys):
    """The value and the gradient of `function(values, key)`, for each key."""
    keys = jax.random.split(jax.random.key(0), num_keys)
    each = jax.jit(lambda values: jax.lax.map(lambda key: slope(values, key), keys))
    slope = jax.value_and_grad(function)
    return [np.asarray(part, float) for part in each(jnp.asarray(values))]


def z_scores(samples, expected):
    stderr = samples.std(0, ddof=1) / len(samples) ** 0.5
    assert (stderr < 0.05 * np.abs(expected)).all(), (stderr, expected)
    return np.abs(samples.mean(0) - expected) / stderr


def check_filter(run, exact, values, method, num_keys=1000):
    """The gradient of the estimate of Z is unbiased for any number of particles."""
    expected = differences(exact, values)
    is_exact = isinstance(method, smc.Exact | smc.Grid)
    logs, gradients = slopes(lambda *at: run(*at, method), values, 1 if is_exact else num_keys)
    if is_exact:
        np.testing.assert_allclose(gradients[0], expected, rtol=2e-3)
    else:
        weights = np.exp(logs - exact(values))
        assert z_scores(weights[:, None] * gradients, expected).max() < LIMIT


LEVELS = np.array([0.3, 1.4, 2.6, np.nan, 1.1, -0.9, -2.2, -1.5, 0.8, 2.0, 2.9, 1.2])


def linear(rho, step, noise):
    return smc.models.LinearGaussian(rho, step, 1, noise, covariance=step**2 / (1 - rho**2))


@pytest.mark.parametrize(
    ("make", "method"),
    [
        pytest.param(Level, smc.Bootstrap(512), marks=pytest.mark.quick),
        (linear, smc.Exact()),
        pytest.param(linear, smc.Guided(512), marks=pytest.mark.long),
        pytest.param(linear, smc.Auxiliary(512), marks=pytest.mark.long),
    ],
    ids=["Bootstrap", "Exact", "Guided", "Auxiliary"],
)
def test_a_linear_gaussian_model(make, method):
    def run(values, key, method):
        return smc.run_filter(key, make(*values), LEVELS, method=method).log_likelihood

    def exact(values):
        return oracles.kalman(LEVELS, *values)[0].sum()

    check_filter(run, exact, np.array([0.3, 0.9, 0.7]), method)


@pytest.mark.long
def test_a_mixture_kalman_filter():
    y = np.array([0.2, 2.9, 3.1, -0.8, -1.0, -0.7, 2.4])

    def run(values, key, method):
        wild, noise, share = values
        regimes = [smc.models.LinearGaussian(1, step, 1, noise) for step in (0.2, wild)]
        model = smc.models.ConditionalLinear(regimes, jnp.array([1 - share, share]))
        return smc.run_filter(key, model, y, method=method).log_likelihood

    def exact(values):
        (wild, noise, share), terms = values, []
        for path in map(np.array, itertools.product([0, 1], repeat=len(y))):
            variances = 1 + np.where(path, wild**2, 0.04).cumsum()
            covariance = np.minimum.outer(variances, variances) + noise**2 * np.eye(len(y))
            prior = np.log(np.where(path, share, 1 - share)).sum()
            terms.append(prior + multivariate_normal(cov=covariance).logpdf(y))
        return logsumexp(terms)

    check_filter(run, exact, np.array([1.5, 0.8, 0.2]), smc.MixtureKalman(64))


# The phase channel, in sigma_w, a point's two coordinates and its probability.
PHASE = np.array([0.25, -0.5, 0.6, 0.15])
SNR_DB = 8


def lopsided(values, xp):
    """No symmetry hides a sign, and the last point is never sent."""
    _, real, imag, share = values
    points = xp.array([real + 1j * imag, 1.2, -0.3 - 1.1j, 2j])
    return points, xp.array([share, 0.6 - share, 0.4, 0])


def phase_link(values, snr_db=SNR_DB):
    source = smc.Constellation(*lopsided(values, jnp), normalize=False)
    return source, smc.WienerPhaseNoise(values[0], snr_db)


def turning_outputs():
    rng = np.random.default_rng(0)
    x = np.array([-0.8 + 1j, 1.2, -0.3 - 1.1j])[np.arange(24) % 3]
    noise = 0.25 * rng.standard_normal((24, 2)) @ [1, 1j]
    return x * np.exp(0.2j * np.arange(24) + 0.4j * np.sin(np.arange(24))) + noise


def run_phase(values, key, method):
    source, channel = phase_link(values)
    found = smc.run_filter(key, channel, turning_outputs(), source=source, method=method)
    return found.log_likelihood


def exact_phase(values):
    law = lopsided(values, np)
    scores = oracles.phase_scores(turning_outputs(), oracles.circle(256), SNR_DB, None, *law)
    return oracles.wiener_increments(scores, values[0]).sum()


@pytest.mark.parametrize(
    "method",
    [
        smc.Grid(64),
        smc.Guided(256),
        pytest.param(smc.Bootstrap(2048), marks=pytest.mark.long),
        pytest.param(smc.Independent(256), marks=pytest.mark.long),
    ],
    ids=lambda method: type(method).__name__,
)
def test_the_phase_channel(method):
    check_filter(run_phase, exact_phase, PHASE, method)


def test_ignoring_resampling_changes_no_value_and_is_biased():
    def run(differentiable):
        resampling = smc.Resampling(threshold=1, differentiable=differentiable)
        method = smc.Bootstrap(512, resampling=resampling)
        return slopes(
            lambda v, key: smc.run_filter(key, Level(*v), LEVELS, method=method).log_likelihood,
            values,
            600,
        )

    values = np.array([0.7, 0.6, 0.9])
    (logs, right), (same, wrong) = run(True), run(False)
    expected = differences(lambda values: oracles.kalman(LEVELS, *values)[0].sum(), values)
    np.testing.assert_array_equal(logs, same)
    assert z_scores(right, expected).max() < LIMIT < z_scores(wrong, expected).max() / 3


def flipping(values, xp):
    return xp.array([[1 - values[0], values[0]], [values[1], 1 - values[1]]])


@pytest.mark.parametrize(
    "method", [smc.Exact(), pytest.param(smc.Bootstrap(512), marks=pytest.mark.long)], ids=repr
)
def test_the_likelihood_under_a_markov_source(method):
    y = np.array([1.1, 0.7, -0.9, 1.3, -0.2, -1.2, 0.9, -1.4, 0.4, -0.8])

    def run(values, key, method):
        source = smc.MarkovSource(flipping(values, jnp), smc.Constellation([-1.0, 1.0]))
        return smc.run_filter(key, smc.AWGN(0), y, source=source, method=method).log_likelihood

    def exact(values):
        belief = stationary(matrix := flipping(values, np))
        for value in y:
            belief = belief @ matrix * norm.pdf(value, [-1, 1], 0.5**0.5)
        return np.log(belief.sum())

    check_filter(run, exact, np.array([0.2, 0.35]), method)


@pytest.mark.long
def test_the_rate_of_a_markov_source():
    channel, values = erased_dicode(0.5), np.array([0.2, 0.3])

    def rate(values, key):
        source = smc.MarkovSource(flipping(values, jnp))
        options = {"method": smc.Exact(), "num_symbols": 20_000, "warmup": 32}
        return smc.estimate_rate(key, source, channel, **options).bits

    def exact(values):
        return markov_rate(flipping(values, np), emissions_of(channel))

    assert z_scores(slopes(rate, values, 100)[1], differences(exact, values, 1e-3)).max() < LIMIT


@pytest.mark.long
def test_the_rate_of_the_phase_channel():
    """Particles against the grid, and the grid against differences of its own values."""

    def rate(method):
        options = {"method": method, "num_symbols": 8192, "warmup": 16}
        return lambda values, key: smc.estimate_rate(key, *phase_link(values, 2), **options).bits

    start = np.array([0.45, -0.3, 0.2, 0.15])

    def mean_and_variance(samples):
        return samples.mean(0), samples.var(0, ddof=1) / len(samples)

    keys = jax.random.split(jax.random.key(1), 200)
    values = jax.jit(lambda at: jax.lax.map(lambda key: rate(smc.Grid(32))(at, key), keys))
    finite, variance = mean_and_variance(differences(values, start, 0.02).T)
    for method, num_keys in (smc.Grid(32), 200), (smc.Guided(64), 120):
        mean, own = mean_and_variance(slopes(rate(method), start, num_keys)[1])
        stderr = np.sqrt(variance + own)
        assert (stderr < 0.05 * np.abs(finite)).all(), (stderr, finite)
        assert (np.abs(mean - finite) < LIMIT * stderr).all(), (mean, finite, stderr)


@pytest.mark.parametrize(
    "method", [smc.Exact(), pytest.param(smc.Guided(8), marks=pytest.mark.long)], ids=repr
)
@pytest.mark.long
def test_forbidden_transitions_have_a_finite_gradient(key, method):
    source = smc.MarkovSource(np.tile([[0.5, 0.5], [1, 0]], (2, 1)), smc.pam(2))

    def rate(transitions):
        moved, channel = smc.MarkovSource(transitions, smc.pam(2)), smc.ISI([0.8, 0.6], 3)
        return smc.estimate_rate(key, moved, channel, method=method, num_symbols=200).bits

    gradient = jax.jit(jax.grad(rate))(source.transitions)
    assert np.isfinite(gradient).all() and gradient[0, 0].all()


@pytest.mark.long
def test_running_chunks_again_changes_no_gradient(key, monkeypatch):
    def run():
        def rate(values):
            options = {"method": smc.Grid(16), "num_symbols": 1000, "num_chains": 2}
            return smc.estimate_rate(key, *phase_link(values), **options).bits

        jax.clear_caches()
        traced = jax.jit(jax.grad(rate)).trace(PHASE)
        return traced.lower().compile()(PHASE), str(traced.jaxpr).count("scan[")

    plain, num_loops = run()
    monkeypatch.setattr("jaxsmc.rates.estimate._KEPT_BYTES", 0)
    again, more_loops = run()
    assert more_loops > num_loops
    np.testing.assert_allclose(again, plain, rtol=1e-3, atol=1e-4)


def test_with_isi_keeps_the_gradient_in_the_initial_regime():
    y, gains = np.array([2.2, 2.4, 2.0]), np.array([1.0, 3.0])
    transitions = np.array([[0.99, 0.01], [0.01, 0.99]])
    regimes = [smc.models.LinearGaussian(0.0, 0.1, 1, 1.0, control=gain) for gain in gains]

    def run(values, key, method):
        initial = jnp.append(values, 1 - values)
        model = smc.with_isi(
            smc.models.ConditionalLinear(regimes, transitions, initial=initial), [1]
        )
        return smc.run_filter(key, model, y, inputs=jnp.ones(3), method=method).log_likelihood

    def exact(values):
        belief = np.append(values, 1 - values)
        for value in y:
            belief = belief @ transitions * norm.pdf(value, gains, 1.01**0.5)
        return np.log(belief.sum())

    check_filter(run, exact, np.array([0.5]), smc.MixtureKalman(64), 100)


class Switch(smc.Model):
    """A gain of 1 or 2, independent from step to step, whose state is an integer."""

    probability: float

    def initial(self, key):
        return 0

    def transition(self, key, state, x):
        return jax.random.bernoulli(key, self.probability).astype(jnp.result_type(state))

    def log_transition(self, state, x, moved):
        return jnp.log(jnp.where(moved == 1, self.probability, 1 - self.probability))

    def log_likelihood(self, state, x, y):
        return jax.scipy.stats.norm.logpdf(y, (1 + state) * x)


class FloatSwitch(Switch):
    dense_transition = True

    def initial(self, key):
        return 0.0


class ProposingSwitch(Switch):
    def propose(self, key, state, x, y):
        return self.transition(key, state, x)

    def log_proposal(self, state, x, y, moved):
        return self.log_transition(state, x, moved)


class RedundantSwitch(Switch):
    log_transition = None

    def branches(self, state, x):
        shares = jnp.array([1 - self.probability, self.probability**2, 0])
        return jnp.array([0, 1, 1]), jnp.log(shares.at[2].set(1 - shares.sum()))


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (Switch, smc.Bootstrap(64)),
        (FloatSwitch, smc.Guided(64)),
        (ProposingSwitch, smc.Guided(64)),
        (RedundantSwitch, smc.Bootstrap(64)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_with_isi_keeps_the_gradient_of_discrete_transitions(model, method):
    x, y = np.array([1.0, 1, -1]), np.array([2.2, 3.4, -1.5])

    def run(values, key, method):
        channel = smc.with_isi(model(values[0]), jnp.array([1, values[1]]))
        return smc.run_filter(key, channel, y, inputs=x, method=method).log_likelihood

    def exact(values):
        signal = np.convolve(x, [1, values[1]])[:3, None] * [1, 2]
        return np.log(norm.pdf(y[:, None], signal) @ [1 - values[0], values[0]]).sum()

    check_filter(run, exact, np.array([0.3, 0.4]), method, 200)


def test_a_drawn_whole_number_with_no_probability_is_refused(key):
    class Coin(Level):
        def initial(self, key):
            return 0

        def transition(self, key, state, x):
            return jax.random.bernoulli(key, self.rho).astype(int)

    def run(rho):
        return smc.run_filter(key, Coin(rho), LEVELS, method=smc.Bootstrap(8)).log_likelihood

    with pytest.raises(smc.ModelError, match=r"whole numbers.*branches"):
        jax.grad(run)(0.5)


@pytest.mark.parametrize("length", [36, 37])
def test_blocks_change_neither_value_nor_gradient(length, monkeypatch):
    def total(gain, inputs):
        last, outputs = kernel.long_scan(
            lambda s, x: (jnp.sin(gain * s + x), s), 0.3 * gain, inputs
        )
        return last + outputs @ jnp.arange(length)

    def run():
        slope, arguments = jax.value_and_grad(total, (0, 1)), (0.9, jnp.linspace(-1, 2, length))
        program = jax.make_jaxpr(lambda *a: total(*a))(*arguments)
        return np.hstack(jax.tree.leaves(jax.jit(slope)(*arguments))), str(program).count("scan[")

    plain, num_loops = run()
    monkeypatch.setattr(kernel, "_KEPT_BYTES", 0)
    blocked, more_loops = run()
    assert more_loops > num_loops
    np.testing.assert_allclose(blocked, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("moving", [range(6), (2,), (0, 3)], ids=str)
def test_the_gradient_by_matrix_products_is_the_plain_one(moving):
    rng = np.random.default_rng(0)
    log_priors = np.append(np.log(rng.dirichlet(np.ones(39))), -np.inf)
    arguments = [jnp.asarray(a) for a in (0.4, -0.7, 0.05, log_priors, *rng.normal(size=(2, 40)))]
    wide, plain = (
        np.hstack(jax.tree.leaves(jax.jit(jax.value_and_grad(f, tuple(moving)))(*arguments)))
        for f in (alphabet._log_wide_density, alphabet._log_density)
    )
    np.testing.assert_allclose(wide, plain, rtol=1e-3, atol=1e-4, equal_nan=False)
