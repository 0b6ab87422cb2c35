"""Every function that computes a rate checks user models, and reports impossible estimates."""

import math

import jax
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.consistency import api
from jaxsmc.rates.consistency.api import ModelChecker
from jaxsmc.rates.rate import describe_range_violation, projected
from tests import oracles
from tests.models import binary_symmetric, log_complex_normal
from tests.rates.consistency.cases import (
    BITS,
    BPSK,
    QPSK,
    Attenuated,
    Gaussian,
    Memoryless,
    VarianceAsStd,
)

WRONG = Gaussian(1, 0.5)
SYMBOLS = np.resize(np.asarray(QPSK.points), 4096)
ENTRY_POINTS = {
    "information_rate": lambda key: smc.information_rate(key, QPSK, WRONG),
    "receiver": lambda key: smc.information_rate(key, QPSK, WRONG, receiver="bit"),
    "subclass": lambda key: smc.information_rate(key, QPSK, Attenuated(5)),
    "wrapper": lambda key: smc.information_rate(key, QPSK, smc.with_isi(WRONG, [1, 0.5])),
    "entropy_rate": lambda key: smc.entropy_rate(key, Gaussian(1, 1, 1), QPSK),
    "bounds, channel": lambda key: smc.auxiliary_bounds(key, QPSK, WRONG, smc.AWGN(0)),
    "bounds, auxiliary": lambda key: smc.auxiliary_bounds(key, QPSK, smc.AWGN(0), WRONG),
    "sweep": lambda key: smc.sweep(key, QPSK, Gaussian, {"variance_ratio": [1, 2]}),
    "required_snr": lambda key: smc.required_snr(key, QPSK, Attenuated, 1.0),
    "optimize_input": lambda key: smc.optimize_input(key, QPSK, WRONG),
    "achievable_rate": lambda key: smc.achievable_rate(
        key, QPSK, WRONG, SYMBOLS, SYMBOLS, fit=False
    ),
    "estimate_rate": lambda key: smc.estimate_rate(
        key, QPSK, WRONG, method=smc.Exact(), num_symbols=100
    ),
    "estimate_rate under jit": jax.jit(
        lambda key: smc.estimate_rate(key, QPSK, WRONG, method=smc.Exact(), num_symbols=100)
    ),
}


@pytest.fixture
def checked_models(monkeypatch):
    """The models on which the statistical tests would run, which are then skipped."""
    models = []
    monkeypatch.setattr(api, "_accepted", api.BoundedCache(4096))
    monkeypatch.setattr(api, "_run_checks", lambda seed, model, *rest: models.append(model))
    return models


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_point_rejects_an_inconsistent_model(key, name):
    with pytest.raises(smc.ModelError, match="log_likelihood does not describe emit"):
        ENTRY_POINTS[name](key)


def test_auxiliary_model_with_no_sampler_must_be_normalized():
    class Metric(Memoryless):
        log_offset: float

        def log_likelihood(self, state, x, y):
            return log_complex_normal(y - x, 2.0) + self.log_offset

    ModelChecker().check(QPSK, Gaussian(), Metric(0))
    with pytest.raises(smc.ModelError, match="total probability"):
        ModelChecker().check(QPSK, Gaussian(), Metric(1))


def test_built_in_models_are_not_checked(checked_models):
    class Renamed(smc.WienerPhaseNoise):
        def describe(self):
            return "a laser"

    channels = smc.with_isi(smc.GaussMarkovFading(0.9, 10), "pr4"), Renamed(0.1, 10)
    ModelChecker().check(QPSK, *channels)
    assert checked_models == []


def test_model_is_checked_again_only_when_its_values_or_its_code_change(checked_models):
    settings = {"offset": 0.0, "memory": 1.0}

    class Configured(Gaussian):
        def log_likelihood(self, state, x, y):
            return super().log_likelihood(state, x, y) + settings["offset"]

        def memory(self):
            return settings["memory"]

    def count_checks(n0, **edits):
        settings.update(edits)
        ModelChecker().check(QPSK, Configured(n0))
        return len(checked_models)

    assert [count_checks(1), count_checks(1), count_checks(2)] == [1, 1, 2]
    assert [count_checks(2, memory=0.0), count_checks(2, offset=1.0)] == [3, 4]


def test_large_grid_is_checked_at_few_points_that_span_its_values(checked_models):
    checker, variances = ModelChecker(), np.linspace(1, 10, 2000)
    for variance in variances:
        checker.check(BPSK, VarianceAsStd(variance))
    checked = np.array([model.variance for model in checked_models])
    assert len(checked) < 40
    assert np.diff(np.log([*checked, 10])).max() < math.log(2.01)


def test_fault_at_the_last_values_of_a_large_grid_is_found():
    checker = ModelChecker()
    for _ in range(100):
        checker.check(BPSK, VarianceAsStd(1))
    with pytest.raises(smc.ModelError, match="does not describe"):
        checker.check(BPSK, VarianceAsStd(2))


@pytest.mark.long
def test_check_does_not_change_the_rate(key, monkeypatch):
    checked = smc.information_rate(key, QPSK, Gaussian(0.7), tol=0.03)
    monkeypatch.setattr(ModelChecker, "check", lambda *arguments: None)
    assert smc.information_rate(key, QPSK, Gaussian(0.7), tol=0.03) == checked
    expected = oracles.awgn_rate(QPSK.points, QPSK.probabilities, -10 * math.log10(0.7))
    assert checked.bits == pytest.approx(expected, abs=0.09)


def test_interval_just_outside_the_range_is_centered_on_the_limit():
    assert describe_range_violation(-0.003, 0.002, (0, 2)) == ""
    low, high = (projected(bits, 0.002, 0.001, (0, 2), 0.005) for bits in (-0.003, 2.003))
    assert (low.bits, low.lower, low.upper) == (0, 0, 0.002)
    assert (high.bits, high.lower, high.upper) == (2, 1.998, 2)


@pytest.mark.long
def test_impossible_estimate_is_an_error_and_fails_one_point_of_a_sweep(key, monkeypatch):
    monkeypatch.setattr(ModelChecker, "check", lambda *arguments: None)
    with pytest.raises(smc.ModelError, match=r"estimate is -\d.* cannot be below 0"):
        smc.information_rate(key, QPSK, Gaussian(1, 0.05), tol=0.1)
    with pytest.warns(smc.AccuracyWarning, match="1 failed"):
        table = smc.sweep(key, QPSK, Gaussian, {"variance_ratio": [0.05, 1]}, tol=0.1)
    assert table.converged.values.tolist() == [False, True]
    assert np.isnan(table.bits[0]) and "cannot be below 0" in table.message.values[0]


def test_exact_rate_above_the_input_entropy_is_an_error(key, checked_models):
    class Optimistic(smc.AWGN):
        def coherent_rate(self, source):
            return 3.0

    with pytest.raises(smc.ModelError, match=r"cannot exceed H\(X\) = 2"):
        smc.information_rate(key, QPSK, Optimistic(10))


@pytest.mark.long
def test_mismatched_bounds_may_lie_outside_the_range(key):
    """The unclipped bounds are -2.0 and 1.7 bits."""
    ones = smc.FiniteStateChannel([[[[0.001, 0.999]], [[0.1, 0.9]]]])
    lower = smc.auxiliary_bounds(key, BITS, binary_symmetric(0.1), binary_symmetric(0.9), tol=0.05)
    upper = smc.auxiliary_bounds(key, BITS, binary_symmetric(0.1), ones, tol=0.05)
    assert (lower.lower_bound.bits, upper.upper_bound.bits) == (0, 1)
