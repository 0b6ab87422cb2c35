"""One optimizer for each calling convention. benchmarks/optimizers.py runs them all."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from jaxsmc.shaping.ascent import ascend
from jaxsmc.shaping.climb import Climb
from jaxsmc.shaping.optimizers import check_optimizer, get_evaluation_parameters

OPTIMUM = np.float32([1.5, -1])
ADAM = optax.adam(0.05)
OPTIMIZERS = {
    "polyak_sgd": optax.polyak_sgd(),
    "sophia": contrib.sophia(0.05),
    "sam": contrib.sam(ADAM, optax.sgd(1e-4), opaque_mode=True),
    "lookahead": optax.lookahead(ADAM, 5, 0.5),
    "MultiSteps": optax.MultiSteps(ADAM, 3),
    "dpsgd": contrib.dpsgd(0.01, 100, 0.001, key=0),
}


class LogLikelihood(eqx.Module):
    """Far below 0 and sharply curved, like that of a long series."""

    curvatures: jax.Array

    def value(self, parameters, key):
        return -500 - self.curvatures @ jnp.sqrt(1 + (parameters - OPTIMUM) ** 2)

    def tidy(self, parameters):
        return parameters


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_reaches_the_maximum(key, name):
    climb = Climb(LogLikelihood(jnp.array([20.0, 100])), np.float32([0.1, 0.2]), 0.01)
    ascend(key, [climb], check_optimizer(OPTIMIZERS[name]), 2000, None, False, "nats")
    assert climb.converged
    np.testing.assert_allclose(climb.best, OPTIMUM, atol=0.03)


def test_schedule_free_average_is_found_inside_a_chain():
    optimizer = optax.chain(optax.clip(1), contrib.schedule_free_sgd(b1=0.5))
    state = optimizer.init(jnp.array([1.0]))  # the parameters are b1 x + (1 - b1) z, with z = 1
    assert get_evaluation_parameters(state, jnp.array([2.0])) == 3
