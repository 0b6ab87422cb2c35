"""Symbol-wise and bit-wise rates against a backward recursion written out in NumPy."""

import functools

import jax
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.adaptive.controller import AdaptiveController, Limits
from jaxsmc.rates.adaptive.tasks import TaskFactory
from tests import enumeration
from tests.models import DirectDetection
from tests.reference import assert_meets

QPSK, TAPS = smc.psk(4), (0.9, -0.5)
SHAPED = smc.maxwell_boltzmann(smc.pam(4), 0.5)
PILOTED, WALK = smc.with_pilots(QPSK, 4), smc.WienerPhaseNoise(0.25, 5)


@functools.cache
def isi_rate(receiver):
    points, priors = np.asarray(SHAPED.points, float), np.asarray(SHAPED.probabilities, float)
    labels = np.asarray(SHAPED.labels) if receiver == "bit" else None
    return enumeration.isi_smoothed_rate(points, priors / priors.sum(), TAPS, 5, labels)


@functools.cache
def walk_rate():
    return enumeration.phase_smoothed_rate(
        np.asarray(QPSK.points), 0.25, 5, 4, np.asarray(QPSK.labels)
    )


@pytest.mark.parametrize(
    ("receiver", "method", "tol"),
    [
        ("symbol", None, 0.005),
        ("bit", None, 0.005),
        pytest.param("bit", smc.Guided(512), 0.03, marks=pytest.mark.long),
    ],
)
def test_shaped_points_on_a_trellis(key, receiver, method, tol):
    bits, stderr = isi_rate(receiver)
    options = {"receiver": receiver, "method": method, "tol": tol}
    assert_meets(
        smc.information_rate(key, SHAPED, smc.ISI(TAPS, 5), **options), bits, 4 * stderr, tol
    )


@pytest.mark.parametrize(
    ("method", "tol"),
    [
        pytest.param(None, 0.005, marks=pytest.mark.quick),
        pytest.param(smc.Guided(256), 0.03, marks=pytest.mark.long),
    ],
)
def test_pilots_under_phase_noise(key, method, tol):
    bits, stderr = walk_rate()
    rate = smc.information_rate(key, PILOTED, WALK, receiver="bit", method=method, tol=tol)
    assert_meets(rate, bits, 4 * stderr, tol)


def test_the_lag_outlasts_a_late_echo():
    channel, limits = smc.ISI((1, *[0] * 16, 0.4), 0), Limits(tol=0.1, budget=1e10)
    task = TaskFactory(None).make_rate_task(QPSK, channel, "symbol", False)
    requests, _ = AdaptiveController([task], limits, limits).advance()
    assert min(jobs.plan.options.lag for jobs in requests) >= 2 * 17


@pytest.mark.long
def test_a_fixed_budget_gives_the_same_at_any_chain_length(key):
    bits, stderr = walk_rate()
    for num_chains in (512, 4):
        options = {"num_symbols": 102_400, "num_chains": num_chains, "warmup": 40}
        options |= {"source": PILOTED, "channel": WALK, "method": smc.Grid(32), "receiver": "bit"}
        found = jax.jit(functools.partial(smc.estimate_rate, **options))(key)
        assert found.bits == pytest.approx(bits, abs=4 * stderr + 0.015)


@pytest.mark.parametrize(
    ("source", "channel"),
    [
        (QPSK, smc.WienerPhaseNoise(0.1, 10)),
        (smc.psk(3), smc.WienerPhaseNoise(0, 10)),
        (smc.qam(16), smc.GaussMarkovFading(0.99, 10)),
        (smc.rll(1, 3, nrzi=True), smc.with_isi(smc.WienerPhaseNoise(0.1, 10), TAPS)),
        (smc.pam(2), DirectDetection(TAPS, 0.3)),
    ],
)
def test_an_unresolved_symmetry_names_both_remedies(key, source, channel):
    with pytest.raises(ValueError, match=r"with_pilots.*sector_known=True"):
        smc.information_rate(key, source, channel, receiver="symbol")


@pytest.mark.long
def test_a_known_sector_of_an_independent_phase(key):
    """With a uniform phase at each step, the receiver's sectors follow y. At a high SNR, a phase
    that the genie puts in one of them gives the symbol away."""
    options = {"receiver": "symbol", "sector_known": True}
    rounded = smc.Constellation(np.round(smc.psk(8).points, 3))
    with pytest.warns(smc.AccuracyWarning, match="exceeds the joint rate"):
        rate = smc.information_rate(key, rounded, smc.WienerPhaseNoise(5, 20), **options)
    assert_meets(rate, 3, 1e-6)


@pytest.mark.filterwarnings("ignore:with sector_known")
@pytest.mark.long
def test_a_known_sector_by_grid_and_by_particles(key):
    options = {"receiver": "symbol", "sector_known": True}
    grid = smc.information_rate(key, QPSK, WALK, tol=0.002, **options)
    assert grid.upper < smc.information_rate(key, QPSK, smc.AWGN(5)).bits - 0.1
    particles = smc.information_rate(key, QPSK, WALK, method=smc.Guided(256), tol=0.03, **options)
    assert_meets(particles, grid.bits, 0.004, 0.03)


@pytest.mark.long
def test_a_weak_asymmetry_is_waited_for(key):
    """It takes hundreds of symbols to tell the two signs apart, after which nothing is lost."""
    source = smc.Constellation([-1, 1], [0.47, 0.53])
    rate = smc.information_rate(
        key, source, smc.WienerPhaseNoise(0.02, 15), receiver="symbol", tol=0.02
    )
    assert_meets(rate, source.entropy, tol=0.02)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (QPSK, {"receiver": "soft"}, "receiver must be"),
        (smc.gaussian(), {"receiver": "bit"}, "finitely many points"),
        (smc.Constellation([1, 1, -1]), {"receiver": "symbol"}, "repeats a point"),
    ],
)
def test_bad_input(key, source, options, message):
    with pytest.raises(ValueError, match=message):
        smc.information_rate(key, source, smc.AWGN(0), **options)
