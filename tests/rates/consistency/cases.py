"""Correct and faulty models for `check_model`, shared with benchmarks/model_check.py."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.scipy import stats
from jax.scipy.special import i0e, log_ndtr
from jax.scipy.stats import norm

import jaxsmc as smc
from tests import toolbox
from tests.models import Drift, GuidedLevel, complex_normal, log_complex_normal

BPSK, QPSK, BITS = smc.pam(2), smc.psk(4), smc.symbols(2)
ON_OFF = smc.Constellation([0, 1], normalize=False)


class Case(NamedTuple):
    model: smc.Model
    source: Any = None
    message: str = ""
    """A pattern of the expected error; empty for a correct model."""


class Memoryless(smc.Model):
    def initial(self, key):
        return ()

    def transition(self, key, state, x):
        return ()


def make_channel(emit, log_likelihood):
    """Return a memoryless channel with `emit(key, x)` and `log_likelihood(x, y)`."""
    methods = {
        "emit": lambda self, key, state, x: emit(key, x),
        "log_likelihood": lambda self, state, x, y: log_likelihood(x, y),
    }
    return type("Channel", (Memoryless,), methods)()


class Gaussian(Memoryless):
    """Correct if `variance_ratio` is 1 and `log_offset` is 0."""

    n0: float = 1.0
    variance_ratio: float = 1.0
    log_offset: float = 0.0

    def emit(self, key, state, x):
        return x + complex_normal(key, self.n0)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - x, self.n0 * self.variance_ratio) + self.log_offset


class VarianceAsStd(Memoryless):
    variance: float

    def emit(self, key, state, x):
        return x + jnp.sqrt(self.variance) * random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, x, self.variance)


class Clipped(Memoryless):
    """Its output has two atoms. Their probabilities are correct if `atom_scale` is 1."""

    atom_scale: float = 1.0

    def emit(self, key, state, x):
        return jnp.clip(x + random.normal(key), -1.5, 1.5)

    def log_likelihood(self, state, x, y):
        atom = log_ndtr(jnp.sign(y) * x - 1.5) + jnp.log(self.atom_scale)
        return jnp.where(jnp.abs(y) >= 1.5, atom, norm.logpdf(y, x))


class Flip(Memoryless):
    drawn: float
    scored: float

    def emit(self, key, state, x):
        return jnp.where(random.bernoulli(key, self.drawn), -x, x)

    def log_likelihood(self, state, x, y):
        return jnp.log(jnp.where(x == y, 1 - self.scored, self.scored))


class NoisyTrailer(smc.Model):
    """The likelihood is wrong only in the second half of each frame."""

    def initial(self, key):
        return 0

    def transition(self, key, state, x):
        return (state + 1) % 200

    def emit(self, key, state, x):
        return x + jnp.where(state < 100, 1, 1.5) * random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, x)


class Attenuated(smc.AWGN):
    def emit(self, key, state, x):
        return super().emit(key, state, 0.5 * x)


class Interference(smc.Model):
    """y = x + an AR(1) state + noise. It is correct with the default fields."""

    rho: float = 0.8
    initial_std: float = 1.0
    declared_memory: float = 5.0
    transition_ratio: float = 1.0
    proposal_ratio: float = 1.0
    control_offset: float = 0.0
    rate_offset: float = 0.0
    stationary = True
    homogeneous = True

    def _get_step_std(self):
        return jnp.sqrt(1 - self.rho**2)

    def _get_posterior(self, state, x, y):
        gain = self._get_step_std() ** 2 / (self._get_step_std() ** 2 + 0.5)
        return self.rho * state + gain * (y - x - self.rho * state), jnp.sqrt(gain * 0.5)

    def initial(self, key):
        return self.initial_std * random.normal(key)

    def transition(self, key, state, x):
        return self.rho * state + self._get_step_std() * random.normal(key)

    def emit(self, key, state, x):
        return x + state + 0.5**0.5 * random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, x + state, 0.5**0.5)

    def propose(self, key, state, x, y):
        mean, std = self._get_posterior(state, x, y)
        return mean + std * random.normal(key)

    def log_proposal(self, state, x, y, next_state):
        mean, std = self._get_posterior(state, x, y)
        return norm.logpdf(next_state, mean, std * self.proposal_ratio)

    def log_transition(self, state, x, next_state):
        std = self._get_step_std() * self.transition_ratio
        return norm.logpdf(next_state, self.rho * state, std)

    def memory(self):
        return float(self.declared_memory)

    def controls(self, previous, state, x, y):
        return jnp.stack([state, state**2 - 1 + self.control_offset])

    def coherent_rate(self, source):
        return smc.AWGN(0).coherent_rate(source) + float(self.rate_offset)


class ExactInterference(Interference):
    predictive_ratio: float = 1.0
    mean_shift: float = 0.0
    exact_proposal = True

    def propose(self, key, state, x, y):
        return super().propose(key, state, x, y) + self.mean_shift

    def log_predictive(self, state, x, y):
        std = jnp.sqrt(self._get_step_std() ** 2 + 0.5) * self.predictive_ratio
        return norm.logpdf(y, x + self.rho * state, std)


class TransientInterference(Interference):
    stationary = False


class CoherentInterference(Interference):
    def is_coherent(self):
        return True


class Switching(smc.Model):
    """A binary symmetric channel with a good state and a bad one, which starts in the good one."""

    drawn: jax.Array
    listed: jax.Array
    scored_error: float = 0.3

    def initial(self, key):
        return jnp.int32(0)

    def transition(self, key, state, x):
        return random.bernoulli(key, self.drawn[state, 1]).astype(jnp.int32)

    def branches(self, state, x):
        return jnp.arange(2), jnp.log(self.listed[state])

    def emit(self, key, state, x):
        return x ^ random.bernoulli(key, jnp.where(state, 0.3, 0.01))

    def log_likelihood(self, state, x, y):
        error = jnp.where(state, self.scored_error, 0.01)
        return jnp.log(jnp.where(x == y, 1 - error, error))


class Outage(Flip):
    homogeneous = True

    def initial(self, key):
        return random.bernoulli(key, 0.02)

    def transition(self, key, state, x):
        return state

    def emit(self, key, state, x):
        return jnp.where(random.bernoulli(key, jnp.where(state, 0.5, self.drawn)), -x, x)

    def log_likelihood(self, state, x, y):
        return jnp.where(state, math.log(0.5), super().log_likelihood(state, x, y))


class UnwrappedDrift(Drift):
    stationary = True
    homogeneous = True

    def memory(self):
        return 1 / float(self.step) ** 2


class Imbalanced(smc.AngleWalk):
    """The receiver's two branches have unequal gains, so only a half turn is a symmetry."""

    rotation_invariant = True

    def _get_mean(self, state, x):
        return (x.real + 0.7j * x.imag) * jnp.exp(1j * state)

    def emit(self, key, state, x):
        return self._get_mean(state, x) + complex_normal(key, 0.1)

    def log_likelihood(self, state, x, y):
        return log_complex_normal(y - self._get_mean(state, x), 0.1)


class WrongStep(Drift):
    def angle_step(self):
        return self.step**2


class WrongEqualizer(Gaussian):
    def equalize(self, state, y):
        return y.real, y.imag, 2 * self.n0, 0.0


class KnownRate(Gaussian):
    rate_offset: float = 0.0

    def gaussian_rate(self):
        return math.log2(1 + 1 / float(self.n0)) + float(self.rate_offset)


class LouderRegimes(toolbox.Regimes):
    def emit(self, key, state, x):
        return state.z[0] + random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, state.z[0])

    def linear_system(self, regime, x):
        return super().linear_system(regime, x)


class LeakyOutputs(smc.Model):
    def initial(self, key):
        return smc.Remembering(jnp.int32(0), 0.0)

    def transition(self, key, state, x):
        return state._replace(hidden=(state.outputs > 0).astype(jnp.int32))

    def emit(self, key, state, x):
        return state.hidden + random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, state.hidden)

    def observe(self, state, x, y):
        return state._replace(outputs=y)


def _emit_phase(key, x):
    return jnp.angle(x * jnp.exp(1j * random.normal(key)))


def _score_phase(x, y):
    turns = 2 * jnp.pi * jnp.arange(-2, 3)
    return jax.nn.logsumexp(norm.logpdf(y - jnp.angle(x) + turns))


def _emit_mixed(key, x):
    first, second = random.split(key)
    is_erased = random.bernoulli(first, 0.3)
    return {"erased": is_erased, "value": jnp.where(is_erased, 0.0, x + random.normal(second))}


def _score_mixed(x, y):
    return jnp.where(y["erased"], math.log(0.3), math.log(0.7) + norm.logpdf(y["value"], x))


def _emit_limited(key, x):
    y = x + complex_normal(key, 1.0)
    return y / jnp.maximum(jnp.abs(y) / 1.5, 1)


def _score_limited(x, y):
    """On the circle of radius 1.5, the density is relative to the angle."""
    radii = 1.5 + (jnp.arange(100) + 0.5) * 0.05
    beyond = log_complex_normal(radii * y / 1.5 - x, 1.0) + jnp.log(0.05 * radii)
    return jnp.where(jnp.abs(y) > 1.49999, jax.nn.logsumexp(beyond), log_complex_normal(y - x, 1.0))


def _score_rice(x, y):
    return jnp.log(2 * y * i0e(2 * x * y)) - (y - x) ** 2


_MIXING = np.linalg.cholesky(0.9 ** np.abs(np.subtract.outer(*[np.arange(6)] * 2)))
_LEVELS = np.array([-np.inf, -1, 0, 1, np.inf])
SLOW = np.array([[1 - 1e-4, 1e-4], [1e-4, 1 - 1e-4]])
MOVES = np.array([[0.95, 0.05], [0.2, 0.8]])

CORRECT = {
    "complex": Case(Gaussian(), QPSK),
    "high SNR": Case(Gaussian(1e-6), smc.gaussian()),
    "Cauchy": Case(
        make_channel(lambda k, x: x + random.cauchy(k), lambda x, y: stats.cauchy.logpdf(y, x)),
        BPSK,
    ),
    "lognormal": Case(
        make_channel(
            lambda k, x: jnp.exp(x + 3 * random.normal(k)),
            lambda x, y: norm.logpdf(jnp.log(y), x, 3) - jnp.log(y),
        ),
        BPSK,
    ),
    "uniform": Case(
        make_channel(
            lambda k, x: x + 3 * random.uniform(k), lambda x, y: stats.uniform.logpdf(y, x, 3)
        ),
        BPSK,
    ),
    "exponential, finite outside its support": Case(
        make_channel(
            lambda k, x: (1 + x) * random.exponential(k), lambda x, y: -y / (1 + x) - jnp.log1p(x)
        ),
        ON_OFF,
    ),
    "Rice": Case(
        make_channel(lambda k, x: jnp.abs(x + complex_normal(k, 1.0)), _score_rice), ON_OFF
    ),
    "two intervals, finite between them": Case(
        make_channel(
            lambda k, x: (lambda u: u + jnp.sign(u))(random.uniform(k, minval=-1)),
            lambda x, y: math.log(0.5),
        ),
        BPSK,
    ),
    "narrow mixture": Case(
        make_channel(
            lambda k, x: x + random.normal(k) * jnp.where(random.bits(k) % 4, 1e-3, 10),
            lambda x, y: jnp.log(0.75 * norm.pdf(y, x, 1e-3) + 0.25 * norm.pdf(y, x, 10)),
        ),
        BPSK,
    ),
    "Poisson as floats": Case(
        make_channel(
            lambda k, x: 0.5 * random.poisson(k, 20 + 10 * x),
            lambda x, y: stats.poisson.logpmf(2 * y, 20 + 10 * x),
        ),
        ON_OFF,
    ),
    "signs": Case(Flip(0.1, 0.1), BPSK),
    "coarse quantizer": Case(
        make_channel(
            lambda k, x: jnp.searchsorted(_LEVELS[1:-1], x + random.normal(k)),
            lambda x, y: jnp.log(jnp.diff(norm.cdf(_LEVELS - x))[y]),
        ),
        BPSK,
    ),
    "fine quantizer": Case(
        make_channel(
            lambda k, x: jnp.round(1000 * (x + random.normal(k))) / 1000,
            lambda x, y: norm.logpdf(y, x) - math.log(1000),
        ),
        BPSK,
    ),
    "clipped": Case(Clipped(), BPSK),
    "limited amplitude": Case(make_channel(_emit_limited, _score_limited), QPSK),
    "pytree with erasures": Case(make_channel(_emit_mixed, _score_mixed), BPSK),
    "rare atom": Case(
        make_channel(
            lambda k, x: jnp.where(
                random.bits(random.fold_in(k, 1)) % 200, x + random.normal(k), 0
            ),
            lambda x, y: jnp.where(y == 0, math.log(0.005), math.log(0.995) + norm.logpdf(y, x)),
        ),
        BPSK,
    ),
    "sorted vector": Case(
        make_channel(
            lambda k, x: jnp.sort(x + random.normal(k, (6,))),
            lambda x, y: norm.logpdf(y, x).sum() + math.log(720),
        ),
        BPSK,
    ),
    "vector with its peak": Case(
        make_channel(
            lambda k, x: (lambda y: jnp.append(y, jnp.abs(y).max()))(x + random.normal(k, (5,))),
            lambda x, y: norm.logpdf(y[:5], x).sum(),
        ),
        BPSK,
    ),
    "deterministic": Case(
        make_channel(lambda k, x: x * x, lambda x, y: jnp.where(y == x * x, 0.0, -jnp.inf)),
        smc.Constellation([-1, 0, 1], normalize=False),
    ),
    "angle": Case(make_channel(_emit_phase, _score_phase), QPSK),
    "unit circle": Case(
        make_channel(
            lambda k, x: jnp.exp(1j * _emit_phase(k, x)), lambda x, y: _score_phase(x, jnp.angle(y))
        ),
        QPSK,
    ),
    "repeated element": Case(
        make_channel(
            lambda k, x: (x + random.normal(k)) * jnp.array([1, 2]),
            lambda x, y: norm.logpdf(y[0], x),
        ),
        BPSK,
    ),
    "correlated vector": Case(
        make_channel(
            lambda k, x: x + _MIXING @ random.normal(k, (6,)),
            lambda x, y: stats.multivariate_normal.logpdf(y - x, np.zeros(6), _MIXING @ _MIXING.T),
        ),
        BPSK,
    ),
    "long vector": Case(
        make_channel(
            lambda k, x: x + 8 * random.laplace(k, (64,)),
            lambda x, y: stats.laplace.logpdf(y, x, 8).sum(),
        ),
        BPSK,
    ),
    "optional members": Case(Interference(), BPSK),
    "slow transient": Case(TransientInterference(0.9999, 0, 1e4), BPSK),
    "pilots": Case(Interference(), smc.with_pilots(BPSK, 4)),
    "exact proposal": Case(ExactInterference(), BPSK),
    "branches": Case(Switching(MOVES, MOVES), BITS),
    "gaussian_rate": Case(KnownRate(0.1), smc.gaussian()),
    "unwrapped phase": Case(UnwrappedDrift(0.3, 0.1), QPSK),
    "no input": Case(GuidedLevel()),
    "half-turn symmetry": Case(Imbalanced(0.1), smc.Constellation([1 + 1j, -1 - 1j])),
    "behind a filter": Case(smc.with_isi(Drift(0.1, 0.1), "dicode"), QPSK),
}

LIKELIHOOD = "log_likelihood does not describe emit"
FAULTY = {
    "variance halved": Case(Gaussian(1, 0.5), QPSK, rf"{LIKELIHOOD}.*variance \[0\.2"),
    "variance doubled": Case(Gaussian(1, 2), QPSK, LIKELIHOOD),
    "variance 25% high": Case(Gaussian(1, 1.25), QPSK, LIKELIHOOD),
    "variance doubled at high SNR": Case(Gaussian(1e-4, 2), smc.gaussian(), LIKELIHOOD),
    "missing constant": Case(Gaussian(1, 1, math.log(math.pi)), QPSK, r"probability (3\.|2\.[89])"),
    "excess constant": Case(Gaussian(1, 1, -0.3), QPSK, "too low"),
    "real noise": Case(
        make_channel(lambda k, x: x + random.normal(k), lambda x, y: log_complex_normal(y - x, 1)),
        QPSK,
        LIKELIHOOD,
    ),
    "missing log scale": Case(
        make_channel(
            lambda k, x: x + (1 + x) * random.normal(k), lambda x, y: norm.logpdf((y - x) / (1 + x))
        ),
        ON_OFF,
        LIKELIHOOD,
    ),
    "Laplace scored as Gaussian": Case(
        make_channel(lambda k, x: x + random.laplace(k), lambda x, y: norm.logpdf(y, x, 2**0.5)),
        BPSK,
        LIKELIHOOD,
    ),
    "mean for sum": Case(
        make_channel(
            lambda k, x: x + random.normal(k, (8,)), lambda x, y: norm.logpdf(y, x).mean()
        ),
        BPSK,
        LIKELIHOOD,
    ),
    "wrong width on a circle": Case(
        make_channel(
            lambda k, x: x * jnp.exp(0.7j * random.normal(k)),
            lambda x, y: _score_phase(x, jnp.angle(y)),
        ),
        QPSK,
        f"{LIKELIHOOD}: the ratio",
    ),
    "narrow support": Case(
        make_channel(
            lambda k, x: x + 3 * random.uniform(k), lambda x, y: stats.uniform.logpdf(y, x, 2.9)
        ),
        BPSK,
        r"zero probability to [2-4]\.",
    ),
    "one key for both parts": Case(
        make_channel(
            lambda k, x: x + 0.1 * (random.normal(k) + 1j * random.normal(k)),
            lambda x, y: log_complex_normal(y - x, 0.02),
        ),
        smc.qam(64),
        f"{LIKELIHOOD}: the draws lie on a line.*random.split",
    ),
    "rare impulses": Case(
        make_channel(
            lambda k, x: x + random.normal(k) * jnp.where(random.bits(k) % 255, 0.4, 4),
            lambda x, y: norm.logpdf(y, x, 0.4),
        ),
        BPSK,
        LIKELIHOOD,
    ),
    "late state": Case(NoisyTrailer(), BPSK, LIKELIHOOD),
    "wrong atoms": Case(Clipped(0.7), BPSK, LIKELIHOOD),
    "wrong crossover": Case(Flip(0.1, 0.15), BPSK, LIKELIHOOD),
    "only emit replaced": Case(Attenuated(5), QPSK, f"Attenuated.{LIKELIHOOD}"),
    "behind a filter": Case(smc.with_isi(Gaussian(1, 2), "pr4"), QPSK, f"Gaussian.{LIKELIHOOD}"),
    "rare state": Case(Switching(SLOW, SLOW, 0.1), BITS, LIKELIHOOD),
    "log_transition": Case(
        Interference(transition_ratio=0.8), BPSK, "log_transition does not describe transition"
    ),
    "log_proposal": Case(
        Interference(proposal_ratio=1.3), BPSK, "log_proposal does not describe propose"
    ),
    "log_predictive": Case(ExactInterference(predictive_ratio=1.3), BPSK, "log_predictive"),
    "exact_proposal": Case(ExactInterference(mean_shift=0.2), BPSK, "exact_proposal is set"),
    "stationary": Case(Interference(initial_std=0), BPSK, "stationary is set"),
    "memory": Case(Interference(rho=0.99, declared_memory=1), BPSK, r"memory\(\) returns 1 steps"),
    "controls": Case(Interference(control_offset=0.05), BPSK, r"element 1 has the mean 0\.0[45]"),
    "coherent_rate": Case(Interference(rate_offset=0.03), BPSK, r"I\(X; Y \| S\) = 0\.7[12]"),
    "gaussian_rate": Case(KnownRate(rate_offset=0.1), smc.gaussian(), r"at most (1\.0|0\.9)"),
    "is_coherent": Case(CoherentInterference(), BPSK, "is_coherent"),
    "homogeneous": Case(Outage(0.01, 0.01), BPSK, "homogeneous is set"),
    "branches": Case(
        Switching(MOVES, np.array([[0.9, 0.1], [0.2, 0.8]])), BITS, "branches does not describe"
    ),
    "transposed branches": Case(Switching(MOVES, MOVES.T), BITS, "sum to"),
    "equalize": Case(WrongEqualizer(), QPSK, "equalize does not describe"),
    "angle_step": Case(WrongStep(0.5, 0.1), QPSK, "angle_step"),
    "rotation_invariant": Case(Imbalanced(0.1), QPSK, "rotation_invariant is set"),
    "linear_system": Case(LouderRegimes(), None, "linear_system does not describe"),
    "Remembering": Case(LeakyOutputs(), None, "`hidden` depend on `outputs`"),
}
