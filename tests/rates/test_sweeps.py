import functools
import itertools

import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.adaptive.controller import AdaptiveController
from tests.models import Faulty

QPSK = smc.psk(4)


@pytest.mark.quick
def test_each_point_is_its_information_rate(key):
    axes = {"sigma_w": [0, 0.5, 1], "snr_db": np.arange(0, 11, 5)}
    table = smc.sweep(key, QPSK, smc.WienerPhaseNoise, axes)
    assert table.bits.dims == ("sigma_w", "snr_db") and table.converged.all()
    for sigma_w, snr_db in (0, 10), (0.5, 0), (1, 5):
        rate = smc.information_rate(key, QPSK, smc.WienerPhaseNoise(sigma_w, snr_db))
        point = table.sel(sigma_w=sigma_w, snr_db=snr_db)
        assert smc.Rate(**{name: point[name].item() for name in point}) == rate


def test_axes_go_to_the_functions_that_name_them(key):
    def source(M, scale):
        return smc.Constellation(smc.psk(M).points * scale, normalize=False)

    def channel(snr_db, scale):
        return smc.AWGN(snr_db - 20 * np.log10(scale))

    axes = {"scale": {"small": 0.1, "large": 10}, "M": (2, 4), "snr_db": range(1)}
    table = smc.sweep(key, source, channel, axes)
    assert table.scale.values.tolist() == ["small", "large"]
    np.testing.assert_allclose(table.bits.sel(M=4), 0.97189, atol=1e-5)


def test_a_failed_point_costs_only_itself(key):
    channel = functools.partial(Faulty, step=0.5, n0=1)
    with pytest.warns(smc.AccuracyWarning, match="1 failed.*limit=2.*NaN"):
        table = smc.sweep(key, QPSK, channel, {"limit": [99, 2, 98]}, tol=0.05)
    assert table.converged.values.tolist() == [True, False, True]
    assert np.isnan(table.bits[1]) and "NaN" in table.message[1].item()
    np.testing.assert_allclose(table.bits[::2], 0.50525, atol=0.1)
    with pytest.raises(smc.ModelError):
        smc.sweep(key, QPSK, channel, {"limit": [1, 2]}, tol=0.05)


def test_ctrl_c_keeps_what_was_computed(key, monkeypatch):
    advance = AdaptiveController.advance

    def interrupt_second_round(self):
        if self.ready_points:
            raise KeyboardInterrupt
        return advance(self)

    monkeypatch.setattr(AdaptiveController, "advance", interrupt_second_round)
    with pytest.raises(KeyboardInterrupt) as caught:
        smc.sweep(key, QPSK, smc.WienerPhaseNoise, {"sigma_w": [0, 0.5], "snr_db": [10]}, tol=1e-4)
    table = caught.value.table
    assert table.converged.values.ravel().tolist() == [True, False]
    np.testing.assert_allclose(table.bits.values.ravel(), [1.99351, 1.36298], atol=0.03)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({}, "axes must be a dict"),
        ({"sigma_w": [], "snr_db": [0]}, "'sigma_w' is empty"),
        ({"sigma_w": 0.1, "snr_db": [0]}, "'sigma_w' must be a sequence"),
        ({"sigma_w": [0.1, -1], "snr_db": [0]}, "sigma_w must be"),
        ({"sigma_w": [0.1], "snr_db": [0, np.nan]}, "snr_db must be"),
        ({"sigma_w": [0.1], "snr_db": [0, 0]}, "repeats"),
        ({"sigma_w": [[0.1, 0.2]], "snr_db": [0]}, "dict from labels"),
        ({"sigma_w": [0.1], "snr": [0]}, "parameter 'snr'"),
        ({"snr_db": [0]}, "sigma_w"),
        ({"sigma_w": range(2000), "snr_db": range(2000)}, "limit"),
        ({"sigma_w": [0.1], "snr_db": np.zeros(10**7)}, "'snr_db' has more than 1,000,000"),
        ({"sigma_w": range(10**12), "snr_db": [0]}, "'sigma_w' has more than"),
        ({"sigma_w": range(10**30), "snr_db": [0]}, "'sigma_w' has more than"),
        ({"sigma_w": itertools.count(), "snr_db": [0]}, "'sigma_w' has more than"),
    ],
)
def test_bad_axes(key, axes, message):
    with pytest.raises(ValueError, match=message):
        smc.sweep(key, QPSK, smc.WienerPhaseNoise, axes)
