import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from scipy.optimize import minimize_scalar
from statsmodels.datasets import nile

import jaxsmc as smc
from jaxsmc.shaping.climb import Climb
from jaxsmc.shaping.polish import polish
from tests import oracles
from tests.models import Drift, Level

FLOW = nile.load().data["volume"].to_numpy()
BEST = -641.5856  # at the variances 1469.1 and 15099, as KFAS has them


def local_level(step, noise):
    """The first level is N(0, 10^7)."""
    return smc.models.LinearGaussian(1, step**0.5, 1, noise**0.5, covariance=1e7 - step)


def nile_log_likelihood(step, noise):
    mean, variance, total = 0.0, 1e7, 0.0
    for value in FLOW:
        spread = variance + noise
        total -= 0.5 * ((value - mean) ** 2 / spread + np.log(2 * np.pi * spread))
        mean, variance = mean + variance / spread * (value - mean), variance * noise / spread + step
    return total


def fit_nile(key, first=(100, 100), **options):
    over = dict(zip(("step", "noise"), first, strict=True))
    return smc.fit(key, local_level, FLOW, over, progress=False, **options)


@pytest.mark.parametrize(
    "first",
    [(100, 100), (1, 1e6), (1e5, 1), (1e5, 1e-12), (1e-12, 1e5), (1e-6, 1e-6), (1e6, 1e15)],
    ids=str,
)
def test_the_nile(key, first):
    found = fit_nile(key, first)
    assert found.converged and nile_log_likelihood(**found.parameters) > BEST - 0.05
    assert found.log_likelihood == pytest.approx(nile_log_likelihood(**found.parameters), abs=1e-3)


@pytest.mark.long
def test_fit_leaves_a_plateau_with_any_optimizer(key):
    found = fit_nile(key, (1e5, 1e-6), optimizer=optax.adam(0.05))
    assert found.converged and nile_log_likelihood(**found.parameters) > BEST - 0.1


def test_fit_of_an_unbounded_likelihood_is_not_converged(key):
    with pytest.warns(smc.AccuracyWarning, match="no maximum"):
        found = smc.fit(key, local_level, 0 * FLOW, {"step": 1.0, "noise": 1.0}, progress=False)
    assert not found.converged


def test_fit_refuses_data_that_float32_cannot_resolve(key):
    with pytest.raises(ValueError, match="float32 rounds"):
        smc.fit(key, local_level, 4000 + 1e-6 * FLOW, {"step": 1.0, "noise": 1.0}, progress=False)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"method": smc.Guided()}, {"optimizer": optax.rmsprop(0.1)}],
    ids=["particles", "rmsprop"],
)
def test_the_nile_by_steps(key, options):
    found = fit_nile(key, (10_000, 10_000), **options)
    assert found.converged and nile_log_likelihood(**found.parameters) > BEST - 0.05


class River(Level):
    """The same as a user would write it: nothing says that a variance is positive."""

    def initial(self, key):
        return 1000 + 300 * jax.random.normal(key)

    def transition(self, key, state, x):
        return state + jnp.sqrt(self.step) * jax.random.normal(key)

    def emit(self, key, state, x):
        return state + jnp.sqrt(self.noise) * jax.random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, state, jnp.sqrt(self.noise))


@pytest.mark.long
def test_the_nile_with_a_model_that_is_only_sampled(key):
    found = smc.fit(key, River(step=50_000, noise=50_000), FLOW, ["step", "noise"], progress=False)
    assert found.converged and nile_log_likelihood(**found.parameters) > BEST - 0.05


def test_a_bound_holds_and_a_fit_cut_short_says_so(key):
    found = fit_nile(key, bounds={"step": (0, 500)})
    assert 450 < found.parameters["step"] <= 500
    with pytest.warns(smc.AccuracyWarning, match="before it had converged"):
        assert not fit_nile(key, max_steps=2).converged


def test_an_interrupted_fit_keeps_its_best(key, monkeypatch):
    note = Climb.note

    def interrupting(climb, *arguments):
        note(climb, *arguments)
        if len(climb.scores) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Climb, "note", interrupting)
    with pytest.raises(smc.OptimizationInterrupted) as caught:
        fit_nile(key)
    found = caught.value.result
    assert not found.converged and found.history.max() > found.history[0]
    assert nile_log_likelihood(**found.parameters) == pytest.approx(found.history.max(), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "name", "method"),
    [
        (smc.WienerPhaseNoise(0.6, 10), "sigma_w", None),
        pytest.param(
            smc.WienerPhaseNoise(0.6, 10), "sigma_w", smc.Guided(64), marks=pytest.mark.long
        ),
        pytest.param(Drift(0.6, 0.1), "step", None, marks=pytest.mark.long),
    ],
    ids=["grid", "particles", "sampled"],
)
def test_sigma_w_from_simulated_data(key, model, name, method):
    x = smc.psk(4).sample(jax.random.key(1), 300)
    y = smc.simulate(key, smc.WienerPhaseNoise(0.2, 10), inputs=x)[1]
    scores = oracles.phase_scores(y, oracles.circle(256), 10, x)

    def loss(sigma_w):
        return -oracles.wiener_increments(scores, sigma_w).sum()

    found = smc.fit(key, model, y, name, inputs=x, method=method, progress=False)
    assert found.converged and found.parameters[name] == pytest.approx(0.2, abs=0.08)
    assert loss(found.parameters[name]) < minimize_scalar(loss, bounds=(0.05, 1)).fun + 0.1


def test_values_alone_move_a_result_to_the_top():
    def values(place):
        noise = np.random.default_rng(place.view(np.uint32)).standard_normal(16)
        offset = place - [1, -0.5]
        return noise - offset @ [[40, 10], [10, 20]] @ offset

    def polished(deadline):
        climb = Climb(None, None, 0.01)
        climb.note(np.zeros(2, np.float32), 0.0)
        climb.finish()
        polish(climb, values, deadline)
        return climb

    assert polished(np.inf).converged and not polished(0).converged
    np.testing.assert_allclose(polished(np.inf).best, [1, -0.5], atol=0.15)


class Rounded(Level):
    def transition(self, key, state, x):
        return jnp.round(super().transition(key, state, x))


@pytest.mark.parametrize(
    ("model", "over", "options", "message"),
    [
        (Level(), "sigma", {}, r"'sigma'.*\['rho', 'step', 'noise'\]"),
        (Level(), [], {}, "over is empty"),
        (Level, ["rho"], {}, "first value"),
        (Level(), {"rho": np.nan}, {}, "rho must start at real, finite"),
        (Level(), "rho", {"bounds": {"step": (0, 1)}}, "'step', which is not in over"),
        (Level(), "rho", {"bounds": {"rho": (0, 0.5)}}, "strictly between"),
        (Level(), "rho", {"optimizer": "adam"}, "optax"),
        (Rounded(), "step", {}, "Rounded cannot be differentiated.*`transition` jumps"),
    ],
)
def test_bad_input_is_named(key, model, over, options, message):
    with pytest.raises(ValueError, match=message):
        smc.fit(key, model, np.linspace(-1, 1, 5), over, progress=False, **options)
