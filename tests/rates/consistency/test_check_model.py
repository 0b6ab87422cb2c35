"""`check_model` accepts correct models, and names the members of a faulty one that disagree."""

import itertools

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxsmc as smc
from jaxsmc.rates.consistency import sequential
from jaxsmc.rates.consistency.sequential import ScoreSums, find_violation
from tests.rates.consistency.built_ins import BUILT_IN
from tests.rates.consistency.cases import CORRECT, FAULTY, QPSK, Gaussian

# benchmarks/model_check.py runs every case.
LONG_CASES = {
    *("Poisson as floats", "correlated vector", "sorted vector", "vector with its peak"),
    *("gaussian_rate", "is_coherent", "linear_system", "behind a filter", "slow transient"),
    *("controls", "coherent_rate", "half-turn symmetry", "rotation_invariant"),
}
BENCHMARK_ONLY_CASES = {"limited amplitude", "long vector", "pilots", "mean for sum", "no input"}
TESTED_BUILT_INS = "Wiener, constant", "ColoredNoise"


def list_cases(cases):
    return [
        pytest.param(case, id=name, marks=[pytest.mark.long] * (name in LONG_CASES))
        for name, case in cases.items()
        if name not in BENCHMARK_ONLY_CASES
    ]


@pytest.mark.parametrize("case", list_cases(CORRECT))
def test_correct_model_is_accepted(key, case):
    assert smc.check_model(key, case.model, case.source) is None


@pytest.mark.parametrize("case", list_cases(FAULTY))
def test_faulty_model_is_rejected_with_the_members_that_disagree(key, case):
    with pytest.raises(smc.ModelError, match=case.message):
        smc.check_model(key, case.model, case.source)


@pytest.mark.long
@pytest.mark.parametrize("name", TESTED_BUILT_INS)
def test_built_in_model_is_accepted(key, name):
    assert smc.check_model(key, *BUILT_IN[name][:2]) is None


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("log_likelyhood", lambda self, state, x, y: 0.0, "log_likelihood"),
        ("obsrve", lambda self, state, x, y: state, "observe"),
        ("proposal", lambda self, key, state, x, y: state, "propose"),
        ("stationnary", True, "stationary"),
        ("is_stationary", True, "stationary"),
    ],
)
def test_misspelled_member_is_named(key, name, value, expected):
    model = type("Misspelled", (smc.AWGN,), {name: value})(10)
    with pytest.raises(smc.ModelError, match=rf"Misspelled\.{name} .* did you mean {expected}\?"):
        smc.check_model(key, smc.with_isi(model, [1.0]), QPSK)


def test_helpers_and_fields_may_resemble_members(key):
    class WithHelpers(Gaussian):
        transitions: float = 0.0

        def phases(self, state):
            return state

        def control(self):
            return 0.0

        def transition(self, key, state, x):
            return self.phases(state)

    assert smc.check_model(key, WithHelpers(), QPSK) is None


def test_flag_written_as_a_method_is_rejected(key):
    class Transient(Gaussian):
        def stationary(self):
            return False

    with pytest.raises(smc.ModelError, match="stationary is a method"):
        smc.check_model(key, Transient(), QPSK)


def test_nan_likelihood_is_rejected(key):
    with pytest.raises(smc.ModelError, match="gave NaN"):
        smc.check_model(key, Gaussian(1, -1), QPSK)


def test_growth_with_a_wrong_extension_density_is_rejected(key):
    class Walk(smc.Growth):
        std: float

        def initial(self, key):
            return 0.0

        def log_target(self, state):
            return norm.logpdf(state)

        def extend(self, key, state):
            return state + jax.random.normal(key)

        def log_extend(self, state, next_state):
            return norm.logpdf(next_state, state, self.std)

    smc.check_model(key, Walk(1))
    with pytest.raises(smc.ModelError, match="log_extend does not describe extend"):
        smc.check_model(key, Walk(2))


def test_check_model_rejects_invalid_arguments(key):
    with pytest.raises(ValueError, match="call it with its parameters"):
        smc.check_model(key, Gaussian, QPSK)
    with pytest.raises(ValueError, match="source must be"):
        smc.check_model(key, Gaussian(), 4)
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda n0: smc.check_model(key, Gaussian(n0), QPSK))(1.0)


def test_sequential_test_keeps_its_error_bound_on_skewed_scores(monkeypatch):
    """A t-test rejects in most runs here, since most see no score of -1 in their first rounds."""
    monkeypatch.setattr(sequential, "LOG_THRESHOLD", 9.0)  # an error rate of at most 20 exp(-9)
    rng = np.random.default_rng(0)

    def is_rejected(probability):
        scores = (np.where(rng.random(64) < probability, -1, 1 / 255) for _ in itertools.count())
        return find_violation({"score": ScoreSums.from_scores(each)} for each in scores) is not None

    assert sum(is_rejected(1 / 256) for _ in range(300)) <= 9
    assert is_rejected(0)
