"""Markov sources, pilots, shaping, rings and vector symbols."""

import itertools

import numpy as np
import pytest
from scipy import stats

import jaxsmc as smc
from tests import enumeration


def test_a_markov_source_draws_its_law(key):
    transitions = np.random.default_rng(0).dirichlet(np.ones(3), (3, 3))
    source = smc.MarkovSource(transitions.reshape(9, 3))
    rows, weights = enumeration.sequences(np.arange(3), 3, transitions)
    expected = np.bincount(rows @ [9, 3, 1], weights)
    triples = np.asarray(source.sample(key, 600_000)).reshape(-1, 30)[:, :3]
    counts = np.bincount(triples @ [9, 3, 1], minlength=27)
    assert stats.chisquare(counts, expected * counts.sum()).pvalue > 1e-5
    assert source.entropy == pytest.approx(-expected @ np.log2(transitions.ravel()), abs=1e-6)


def test_a_markov_constellation_has_unit_energy_under_its_own_law():
    source = smc.MarkovSource([[0.9, 0.1], [0.3, 0.7]], smc.Constellation([0, 1]))
    np.testing.assert_allclose(source.points, [0, 2], 1e-6)


def test_histories_that_cannot_occur_need_no_row():
    transitions = [[[0.5, 0.5], [1, 0]], [[0.5, 0.5], [0, 0]]]
    assert smc.MarkovSource(transitions).entropy == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("d", "k", "bits"), [(1, 7, 0.679286), (2, 7, 0.517370), (1, np.inf, 0.694242), (0, np.inf, 1)]
)
@pytest.mark.parametrize("nrzi", [False, True])
def test_run_lengths(key, d, k, bits, nrzi):
    source = smc.rll(d, k, nrzi=nrzi)
    x = np.asarray(source.sample(key, 5000))
    runs = np.diff(np.flatnonzero(np.diff(x) if nrzi else x)) - 1
    assert source.entropy == pytest.approx(bits, abs=1e-6)
    assert runs.min() == d and (runs.max() == k or k == np.inf)


def test_a_source_with_memory_waits_for_the_pilot(key):
    alternating = smc.MarkovSource([[0, 1], [1, 0]], smc.pam(2))
    x = np.asarray(smc.with_pilots(alternating, 3, pilot=0).sample(key, 9)).reshape(3, 3)
    assert (x[:, 0] == 0).all() and (np.abs(np.diff(x[:, 1:].ravel())) == 2).all()


def test_maxwell_boltzmann():
    source = smc.maxwell_boltzmann(smc.pam(4), 1.25)
    np.testing.assert_allclose(source.probabilities[0] / source.probabilities[1], np.exp(-2), 1e-5)
    assert source.probabilities @ source.points**2 == pytest.approx(1)
    assert (source.labels == smc.pam(4).labels).all()


@pytest.mark.parametrize("standard", [smc.qam(16), smc.psk(8), smc.pam(8)])
def test_bare_points_get_gray_labels(standard):
    points = np.random.default_rng(0).permutation(np.asarray(standard.points))
    labels = np.asarray(smc.Constellation(points).labels)
    gaps = np.abs(points - points[:, None]) + 9 * np.eye(len(points))
    for a, b in np.argwhere(gaps < 1.01 * gaps.min()):
        assert (labels[a] != labels[b]).sum() == 1


def test_apsk():
    source = smc.apsk(32)
    radii, counts = np.unique(np.abs(source.points).round(4), return_counts=True)
    np.testing.assert_allclose(radii / radii[0], [1, 2.84, 5.27], 1e-3)
    assert counts.tolist() == [4, 12, 16] and source.rotational_symmetry() == 4


def test_two_polarisations():
    pair = smc.dual_polarization(smc.maxwell_boltzmann(smc.pam(4), 1))
    assert pair.probabilities @ (np.abs(pair.points) ** 2).sum(1) == pytest.approx(1)
    assert pair.labels.tolist() == [
        a + b for a, b in itertools.product(smc.pam(4).labels.tolist(), repeat=2)
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: smc.MarkovSource([[0.5, 0.6], [0.5, 0.5]]), r"transitions\[0\] sums to 1.1"),
        (lambda: smc.MarkovSource([[1.5, -0.5], [0.5, 0.5]]), r"transitions\[0, 1\] is -0.5"),
        (lambda: smc.MarkovSource([[0.5, 0.5], [0, 0]]), r"transitions\[1\] sums to 0"),
        (lambda: smc.MarkovSource(np.eye(2)), "reducible"),
        (lambda: smc.MarkovSource(np.ones((3, 2)) / 2), "shape"),
        (lambda: smc.MarkovSource(np.ones((2, 2)) / 2, smc.psk(4)), "4 points"),
        (lambda: smc.rll(3, 2), "k must be"),
        (lambda: smc.with_pilots(smc.psk(4), 1), "period must be"),
        (lambda: smc.with_pilots(smc.pam(2), 4, pilot=1j), "pilot must be"),
        (
            lambda: smc.Constellation([1, 2, 3], labels=[[0, 1], [1, 1], [0, 1]]),
            "rows 0 and 2 repeat",
        ),
        (lambda: smc.apsk((4, 12), (1,)), "radii has 1"),
        (lambda: smc.maxwell_boltzmann(smc.gaussian(), 1), "must be a constellation"),
        (lambda: smc.dual_polarization(smc.qam(1024)), "at most 65,536"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
