import jax
import numpy as np
import pytest
from scipy import stats

import jaxsmc as smc

pytestmark = pytest.mark.quick


def nearest_pairs(source):
    points = np.asarray(source.points, complex)
    distances = np.abs(points - points[:, None]) + 9 * np.eye(len(points))
    return np.argwhere(distances < 1.001 * distances.min()), distances.min()


@pytest.mark.parametrize(
    ("source", "distance", "symmetry"),
    [
        (smc.psk(2), 2, 2),
        (smc.psk(6), 1, 6),
        (smc.psk(22), 2 * np.sin(np.pi / 22), 22),
        (smc.pam(6), 2 * (3 / 35) ** 0.5, 2),
        (smc.psk(8), 2 * np.sin(np.pi / 8), 8),
        (smc.pam(4), 2 / 5**0.5, 2),
        (smc.qam(8), 2 / 6**0.5, 2),
        (smc.qam(64), 2 / 42**0.5, 4),
    ],
)
def test_standard_constellations_have_unit_energy_and_gray_labels(source, distance, symmetry):
    pairs, least = nearest_pairs(source)
    labels = np.asarray(source.labels)
    assert least == pytest.approx(distance, rel=1e-5)
    assert ((labels[pairs[:, 0]] != labels[pairs[:, 1]]).sum(1) == 1).all()
    assert source.rotational_symmetry() == symmetry
    assert source.entropy == pytest.approx(np.log2(len(labels)))


@pytest.mark.parametrize("size", [6, 10, 12, 16])
def test_printed_points_on_a_circle_get_cyclic_gray_labels(size):
    points = np.exp(2j * np.pi * (np.arange(size) + 0.3) / size).round(3)
    labels = np.asarray(smc.Constellation(points).labels)
    assert ((labels != np.roll(labels, 1, 0)).sum(1) == 1).all()


# The radius and the angle in degrees of each label, from 0, at code rate 3/4.
DVB_S2 = {
    16: (
        [2.85] * 12 + [1] * 4,
        "45 -45 135 -135 15 -15 165 -165 75 -75 105 -105 45 -45 135 -135",
    ),
    32: (
        [2.84] * 8 + [5.27] * 8 + [2.84, 1] * 4 + [5.27] * 8,
        "45 75 -45 -75 135 105 -135 -105 22.5 67.5 -45 -90 135 90 -157.5 -112.5 "
        "15 45 -15 -45 165 135 -165 -135 0 45 -22.5 -67.5 157.5 112.5 180 -135",
    ),
}


@pytest.mark.parametrize("size", DVB_S2)
def test_apsk_has_the_points_and_labels_of_dvb_s2(size):
    source, (radii, degrees) = smc.apsk(size), DVB_S2[size]
    expected = radii * np.exp(1j * np.radians(np.array(degrees.split(), float)))
    labels = np.asarray(source.labels, int)
    indices = labels @ 2 ** np.arange(labels.shape[1])[::-1]
    np.testing.assert_allclose(source.points, expected[indices] / expected.std(), atol=1e-6)


@pytest.mark.parametrize(("size", "energy"), [(32, 20), (128, 82), (512, 330)])
def test_cross_constellations(size, energy):
    assert nearest_pairs(smc.qam(size))[1] == pytest.approx(2 / energy**0.5, rel=1e-4)
    assert smc.qam(size).rotational_symmetry() == 4


@pytest.mark.parametrize("size", [5, 40])
def test_sampling_follows_the_probabilities(key, size):
    weights = np.r_[0, np.arange(1, size - 1), 0]
    source = smc.Constellation(np.arange(size), weights / weights.sum(), normalize=False)
    counts = np.bincount(np.asarray(source.sample(key, 100_000), int), minlength=size)
    assert counts[0] == counts[-1] == 0
    assert stats.chisquare(counts[1:-1], 1e5 * weights[1:-1] / weights.sum()).pvalue > 1e-6


def test_energy_and_symmetry_count_the_probabilities():
    source = smc.Constellation([1, 2j, -1, -2j], [0.4, 0.1, 0.4, 0.1])
    assert source.probabilities @ np.abs(source.points) ** 2 == pytest.approx(1)
    assert smc.Constellation([1, 1j, -1, -1j], [0.4, 0.1, 0.4, 0.1]).rotational_symmetry() == 2
    assert smc.Constellation([1, 1, -1]).rotational_symmetry() == 1


def test_gaussian_is_circular_with_unit_energy(key):
    x = np.asarray(smc.gaussian().sample(key, 100_000))
    assert abs(np.mean(np.abs(x) ** 2) - 1) < 0.016 and abs(np.mean(x**2)) < 0.02


def test_a_constellation_can_be_built_from_tracers():
    assert jax.jit(lambda a: smc.Constellation([a, -a]).points)(3.0).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: smc.Constellation([1, -1], [0.5, 0.6]), "sum to 1; got 1.1"),
        (lambda: smc.Constellation([1, -1], [1.5, -0.5]), "probabilities must be"),
        (lambda: smc.Constellation([1, -1], [1.0]), "one for each"),
        (lambda: smc.Constellation([1, np.nan]), "points must be finite"),
        (lambda: smc.Constellation([]), "points must be"),
        (lambda: smc.Constellation(np.ones((4, 2, 2))), "points must be"),
        (lambda: smc.Constellation([0, 0]), "no energy"),
        (lambda: smc.Constellation([1, -1], labels=[[0], [0]]), "repeat"),
        (lambda: smc.Constellation([1, -1], labels=[0, 1]), "rows of bits"),
        (lambda: smc.qam(12), "power of two"),
        (lambda: smc.psk(1), "at least 2"),
        (lambda: smc.pam(10**9), "at most 65,536"),
        (lambda: smc.psk(4).sample(jax.random.key(0), -1), "n must be"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_tiny_turn_is_no_symmetry():
    for source in smc.qam(4096), smc.dual_polarization(smc.qam(64)):
        assert source.rotational_symmetry(roughly=True) == 4
