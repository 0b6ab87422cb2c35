import jax
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates import goals
from jaxsmc.rates.grid_bias import compute_grid_bias_bounds

WIDTH = 2 * np.pi / 32


def compute_bound(source, channel, receiver="joint"):
    chain = goals.rate_goal(source, channel, smc.Grid(32), receiver, False).chain
    return compute_grid_bias_bounds(chain, [channel]).item()


@pytest.mark.long
@pytest.mark.parametrize(("sigma_w", "snr_db"), [(0.71 * WIDTH, 15), (1.3 * WIDTH, 17), (1, 18)])
def test_the_bound_exceeds_the_bias_of_each_term(key, sigma_w, snr_db):
    """The bins are coarse enough for the bias to stand out from the noise."""
    source, channel = smc.psk(2), smc.WienerPhaseNoise(sigma_w, snr_db)
    coarse, fine = (
        smc.estimate_rate(key, source, channel, method=smc.Grid(size), num_symbols=100_000)
        for size in (32, 64)
    )
    terms = "output_entropy", "conditional_entropy"
    bias = sum(abs(getattr(coarse, name) - getattr(fine, name)) for name in terms)
    assert bias < compute_bound(source, channel) < 30 * bias


def test_there_is_no_bound_outside_its_assumptions():
    class Subclass(smc.WienerPhaseNoise):
        pass

    channel = smc.WienerPhaseNoise(0.5, 5)
    assert compute_bound(smc.psk(4), channel) < 1e-6
    assert compute_bound(smc.psk(4), smc.WienerPhaseNoise(0.7 * WIDTH, 5)) == np.inf
    assert compute_bound(smc.psk(4), Subclass(0.5, 5)) == np.inf
    assert compute_bound(smc.gaussian(), channel) == np.inf
    assert compute_bound(smc.with_pilots(smc.psk(4), 8), channel, "symbol") == np.inf


def test_the_finer_grid_runs_only_where_the_bound_is_too_large():
    axes = {"snr_db": [5, 16]}
    table = smc.sweep(
        jax.random.key(0),
        smc.psk(4),
        lambda snr_db: smc.WienerPhaseNoise(0.2, snr_db),
        axes,
        method=smc.Grid(32),
        tol=0.03,
        progress=False,
    )
    assert table.method.values.tolist() == ["Grid(32)", "Grid(64)"]
