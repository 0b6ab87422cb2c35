"""The objects and calls behind the files in `formats/`, built with the public API only.

Add cases freely. Never change or remove one: the files of earlier releases depend on it.
"""

from functools import partial

import jax
import numpy as np

import jaxsmc as smc
from jaxsmc import models

TOL = 0.05
TRANSITIONS = [[0.9, 0.1], [0.3, 0.7]]
Z_CHANNEL_LAW = [[[[1, 0]], [[0.5, 0.5]]]]

SOURCES = {
    "constellation": lambda: smc.Constellation([1, 2j, -3, -1j], [0.4, 0.3, 0.2, 0.1]),
    "unnormalized": lambda: smc.Constellation([-1.0, 3.0], labels=[[1], [0]], normalize=False),
    "lattice": lambda: smc.maxwell_boltzmann(smc.qam(16), 0.7).tuned(),
    "factors": lambda: smc.dual_polarization(smc.psk(4)).tuned(),
    "symbols": lambda: smc.symbols(4, [0.5, 0.25, 0.125, 0.125]),
    "rings": lambda: smc.rings([1, 2], [0.75, 0.25]),
    "rll": lambda: smc.rll(1, 3),
    "markov": lambda: smc.MarkovSource(TRANSITIONS, smc.pam(2)),
    "pilots": lambda: smc.with_pilots(smc.psk(4), 8),
}
AUXILIARIES = {
    "awgn": lambda: smc.AWGN,
    "wiener": lambda: smc.WienerPhaseNoise,
    "arma": lambda: smc.ARMAPhaseNoise([0.5], [1, 0.25], 0.1, 10),
}


class UserChannel(smc.WienerPhaseNoise):
    gain: float = 2.0


class UserMethod(smc.Guided):
    pass


def make_linear_gaussian():
    return models.LinearGaussian(0.5, 1.0, 1.0, 0.25)


def make_described_objects():
    """Return, by name, objects of every class that a checkpoint can identify."""
    fading = smc.GaussMarkovFading(0.5, 10)
    resampling = smc.Resampling(scheme="stratified", threshold=0.25)
    return {name: make_source() for name, make_source in SOURCES.items()} | {
        "gaussian": smc.gaussian(),
        "awgn": smc.AWGN(3.25),
        "mixture_noise": smc.MixtureNoise([0.75, 0.25], [1, 5], 10),
        "wiener": smc.WienerPhaseNoise(0.1, 10),
        "arma_phase": smc.ARMAPhaseNoise([0.5], [1, 0.25], 0.1, 10),
        "arma_fading": smc.ARMAFading([0.5], [1], 10),
        "arma_noise": smc.ColoredNoise([0.5], [1], 10),
        "fading": smc.GaussMarkovFading(0.5, 10, k_factor=2, noise=smc.Mixture([0.5, 0.5], [1, 3])),
        "finite_state": smc.FiniteStateChannel(Z_CHANNEL_LAW),
        "gilbert_elliott": smc.GilbertElliott(0.25, 0.25, 0.0, 0.5),
        "isi": smc.ISI("dicode", 3),
        "with_isi": smc.with_isi(smc.WienerPhaseNoise(0.1, 10), [1, 0.5j]),
        "clutter": models.ClutterTracking(),
        "equalizer": models.BlindEqualizer(2, 0.5),
        "linear_gaussian": make_linear_gaussian(),
        "conditional_linear": models.ConditionalLinear([make_linear_gaussian()] * 2, TRANSITIONS),
        "differential": models.DifferentialPSK(fading, 4),
        "convolutional": models.ConvolutionalBPSK(fading, (7, 5)),
        "switching": models.SwitchingAR([[0.5], [-0.5]], [1, 2], transitions=TRANSITIONS),
        "volatility": models.StochasticVolatility(0.5, 0.25, 1.0),
        "walk": models.SelfAvoidingWalk(5),
        "exact": smc.Exact(),
        "grid": smc.Grid(32, symmetry=4),
        "bootstrap": smc.Bootstrap(8, resampling=resampling),
        "guided": smc.Guided(16, lookahead=smc.Lookahead(1)),
        "auxiliary": smc.Auxiliary(),
        "independent": smc.Independent(8),
        "mixture_kalman": smc.MixtureKalman(8),
        "method_class": smc.Grid,
        "user_channel": UserChannel(0.1, 10),
        "user_method": UserMethod(8),
        "user_class": UserMethod,
        "key": jax.random.key(7),
        "partial": partial(smc.WienerPhaseNoise, 0.1, snr_db=[1, 2.5]),
        "scalars": [None, True, 3, 1e-9, -0.0, np.nan, 1 / 3 + 2j, "text", b"bytes", np.int8(2)],
        "arrays": [np.eye(2) / 3, np.zeros((2, 0)), np.array([True]), np.arange(4097, dtype="<i2")],
    }


def _make_isi_channel(snr_db):
    return smc.with_isi(smc.AWGN(snr_db), [1, 0.5])


def _make_sweep_arguments(name):
    walk = partial(smc.WienerPhaseNoise, 0.5)
    return {
        "grid": lambda: (smc.psk(4), walk, smc.Grid(32)),
        "particles": lambda: (smc.psk(2), walk, smc.Guided(32)),
        "exact_markov_isi": lambda: (SOURCES["markov"](), _make_isi_channel, smc.Exact()),
        "pilots": lambda: (SOURCES["pilots"](), walk, smc.Grid),
    }[name]()


SWEEPS = ["grid", "particles", "exact_markov_isi", "pilots"]


def run_sweep(name, checkpoint, **options):
    source, channel, method = _make_sweep_arguments(name)
    options = {"tol": TOL, "method": method, "progress": False} | options
    axes = {"snr_db": [0, 5]}
    return smc.sweep(jax.random.key(1), source, channel, axes, checkpoint=checkpoint, **options)


def run_interruptible_sweep(checkpoint, **options):
    """At -20 dB the first samples meet the tolerance; at 5 dB many more are needed."""
    source, channel, _ = _make_sweep_arguments("grid")
    options = {"tol": 0.003, "progress": False} | options
    axes = {"snr_db": [-20, 5]}
    return smc.sweep(jax.random.key(2), source, channel, axes, checkpoint=checkpoint, **options)


def run_optimization(checkpoint, **options):
    source, channel = smc.symbols(2, [0.25, 0.75]), smc.FiniteStateChannel(Z_CHANNEL_LAW)
    options = {"tol": TOL, "progress": False} | options
    return smc.optimize_input(jax.random.key(3), source, channel, checkpoint=checkpoint, **options)
