import numpy as np
import pytest

import jaxsmc as smc


@pytest.mark.parametrize(("target", "ebn0_db"), [(1 / 2, 0.187), (1 / 3, -0.495)])
def test_bpsk_on_awgn(key, target, ebn0_db):
    found = smc.required_snr(key, smc.psk(2), smc.AWGN, target)
    assert found.converged and found.ebn0_lower < found.ebn0_db < found.ebn0_upper
    assert found.ebn0_db == pytest.approx(ebn0_db, abs=0.001)


@pytest.mark.parametrize(
    ("size", "receiver", "snr_db"),
    [(16, "joint", 10.156), (64, "joint", 15.425), (16, "bit", 10.161), (64, "bit", 15.430)],
)
def test_qam_on_awgn(key, size, receiver, snr_db):
    """From Chen, Liang and Alvarado, TUe-ICTLab."""
    source = smc.qam(size)
    found = smc.required_snr(key, source, smc.AWGN(0), 0.8 * source.entropy, receiver=receiver)
    assert found.snr_db == pytest.approx(snr_db, abs=0.015)


@pytest.mark.parametrize("target", [1e-5, 1e-6, 1e-8])
@pytest.mark.parametrize("source", [smc.psk(2), smc.qam(16), smc.rings(2), smc.gaussian()])
def test_a_tiny_target_needs_the_shannon_limit(key, source, target):
    found = smc.required_snr(key, source, smc.AWGN, target)
    assert found.converged and found.ebn0_db == pytest.approx(10 * np.log10(np.log(2)), abs=0.005)


def test_an_unresolved_target_is_not_called_unreachable(key):
    with pytest.warns(smc.AccuracyWarning, match="too wide an interval"):
        found = smc.required_snr(key, smc.psk(2), smc.AWGN, 1e-7, receiver="bit")
    assert not found.converged and found.ebn0_lower < -1.6 < found.ebn0_upper


def test_a_plateau_of_the_rate_is_passed(key):
    """The second bit is a BPSK signal 80 dB below the first."""
    source = smc.Constellation([-1.0001, -0.9999, 0.9999, 1.0001])
    found = smc.required_snr(key, source, smc.AWGN, 1.5)
    assert found.snr_db == pytest.approx(80 + 0.187 - 10 * np.log10(2), abs=0.02)


def test_a_simulated_rate(key):
    found = smc.required_snr(key, smc.psk(4), smc.WienerPhaseNoise(0.5, 0), 1.02392)
    assert found.converged and 0.01 < found.upper - found.lower <= 0.1
    assert found.snr_db == pytest.approx(5, abs=0.1 + 0.015)  # the reference has its own error


@pytest.mark.parametrize(
    ("channel", "target", "message"),
    [
        (smc.AWGN, 2.5, "below the source's entropy, 2 bits"),
        (smc.AWGN, -1, "target must be"),
        (smc.WienerPhaseNoise(1, 0), 1, "does not reach target=1"),
        (smc.GilbertElliott(0.1, 0.1), 0.5, "field snr_db"),
    ],
)
@pytest.mark.long
def test_a_target_out_of_reach(key, channel, target, message):
    with pytest.raises(ValueError, match=message):
        smc.required_snr(key, smc.psk(4), channel, target)
