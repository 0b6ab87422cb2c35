"""Every built-in model, with a source that suits it."""

import numpy as np

import jaxsmc as smc
from jaxsmc import models
from tests.models import erased_dicode
from tests.rates.consistency.cases import BITS, BPSK, QPSK, Case

_FADING = smc.ARMAFading.butterworth(0.1, 20)
_MIXTURE = smc.Mixture((0.999, 0.001), (1, 1000))
_REGIMES = [models.LinearGaussian(0.5, 1, 1, 0.5), models.LinearGaussian(0.9, 0.1, 1, 2)]
_SWITCHES = [[0.8, 0.2], [0.1, 0.9]]

BUILT_IN = {
    "AWGN": Case(smc.AWGN(5), smc.qam(16)),
    "AWGN, 80 dB": Case(smc.AWGN(80), smc.gaussian()),
    "AWGN, two polarizations": Case(smc.AWGN(5), smc.dual_polarization(QPSK)),
    "MixtureNoise": Case(smc.MixtureNoise((0.9, 0.1), (1, 100), 10), smc.gaussian()),
    "Wiener": Case(smc.WienerPhaseNoise(0.5, 10), QPSK),
    "Wiener, constant": Case(smc.WienerPhaseNoise(0, 10), QPSK),
    "Wiener, slow": Case(smc.WienerPhaseNoise(1e-4, 40), QPSK),
    "Wiener, fast": Case(smc.WienerPhaseNoise(3, 30), QPSK),
    "ARMAPhaseNoise": Case(smc.ARMAPhaseNoise((0.4,), (0.3, 0.2, 0.1), 1, 10), QPSK),
    "GaussMarkovFading": Case(smc.GaussMarkovFading(0.99, 10), QPSK),
    "Rician, impulsive": Case(smc.GaussMarkovFading(0.9, 10, k_factor=5, noise=_MIXTURE), QPSK),
    "ARMAFading": Case(_FADING, smc.with_pilots(QPSK, 8)),
    "Doppler": Case(smc.ARMAFading.from_doppler(0.05, 10), QPSK),
    "ColoredNoise": Case(smc.ColoredNoise((0.8,), (1, 0.5), 0), BPSK),
    "ISI": Case(smc.ISI("epr4", 5), BPSK),
    "with_isi": Case(smc.with_isi(smc.WienerPhaseNoise(0.1, 10), "dicode"), QPSK),
    "GilbertElliott": Case(smc.GilbertElliott(0.01, 0.1), smc.rll(1, 3)),
    "GilbertElliott, rare": Case(smc.GilbertElliott(1e-7, 1e-3), BITS),
    "FiniteStateChannel": Case(erased_dicode(0.2), BITS),
    "LinearGaussian": Case(models.LinearGaussian(np.eye(2), np.diag([1, 0.0]), np.eye(2), 0.5)),
    "ConditionalLinear": Case(models.ConditionalLinear(_REGIMES, _SWITCHES)),
    "StochasticVolatility": Case(models.StochasticVolatility(0.95, 0.25, 0.5)),
    "SwitchingAR": Case(models.SwitchingAR([0.3, 0.1], 0.5, _SWITCHES, means=[-1, 1])),
    "ClutterTracking": Case(models.ClutterTracking(clutter_density=0.01, capacity=20)),
    "DifferentialPSK": Case(models.DifferentialPSK(_FADING), smc.psk(2)),
    "ConvolutionalBPSK": Case(models.ConvolutionalBPSK(_FADING)),
    "BlindEqualizer": Case(models.BlindEqualizer(3, 0.1), BPSK),
    "SelfAvoidingWalk": Case(models.SelfAvoidingWalk(10)),
}
