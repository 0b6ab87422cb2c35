"""Channels whose state remembers the input for hundreds of steps, with their exact rates."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import entr

import jaxsmc as smc

ERASURE = 2


def compute_binary_entropy(probability):
    return (entr(probability) + entr(1 - probability)) / np.log(2)


def make_outage_channel(failure, recovery):
    """Each 1 starts an outage with probability `failure`, during which outputs are erased."""
    law = jnp.zeros((2, 2, 2, 3))
    for x in range(2):
        law = law.at[0, x, :, x].set(jnp.array([1 - failure * x, failure * x]))
        law = law.at[1, x, :, ERASURE].set(jnp.array([recovery, 1 - recovery]))
    return smc.FiniteStateChannel(law)


def compute_outage_rate(probability, failure, recovery):
    return compute_binary_entropy(probability) * recovery / (recovery + failure * probability)


class Outage(smc.Model):
    """A user's version, with no optional member but `branches`. The state is (before, after)."""

    failure: float
    recovery: float

    def initial(self, key):
        return jnp.zeros(2, int)

    def branches(self, state, x):
        is_down = jnp.where(state[1], 1 - self.recovery, self.failure * x)
        states = jnp.stack([jnp.full(2, state[1]), jnp.arange(2)], 1)
        return states, jnp.log(jnp.array([1 - is_down, is_down]) + 1e-30)

    def transition(self, key, state, x):
        states, log_probabilities = self.branches(state, x)
        return states[jax.random.bernoulli(key, jnp.exp(log_probabilities[1])).astype(int)]

    def emit(self, key, state, x):
        return jnp.where(state[0], ERASURE, x)

    def log_likelihood(self, state, x, y):
        return jnp.where(y == self.emit(None, state, x), 0.0, -jnp.inf)


class Heating(smc.Model):
    """Each 1 heats the channel, whose temperature is the probability of an erasure."""

    time_constant: float

    def initial(self, key):
        return 0.0

    def transition(self, key, state, x):
        return state + (x - state) / self.time_constant

    def emit(self, key, state, x):
        return jnp.where(jax.random.bernoulli(key, state), ERASURE, x)

    def log_likelihood(self, state, x, y):
        return jnp.log(jnp.where(y == ERASURE, state, (y == x) * (1 - state)) + 1e-30)
