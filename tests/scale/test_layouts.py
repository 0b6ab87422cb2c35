from functools import partial

import jax
import numpy as np
import pytest

import jaxsmc as smc
from tests.models import Level
from tests.processes import start_process, wait_for_processes

TRUE_RATES = [[0.50525, 1.36298], [0.18164, 0.54497]]
FLIPS = np.array([0.5, 0.2, 0.8])
Z_CAPACITIES = np.log2(1 + (1 - FLIPS) * FLIPS ** (FLIPS / (1 - FLIPS)))


def check_table(path):
    table = smc.load(path)
    assert table.converged.all()
    np.testing.assert_allclose(table.bits, TRUE_RATES, atol=0.011)
    return table


def check_shaped(path):
    np.testing.assert_allclose(smc.load(path).rate.bits, Z_CAPACITIES, atol=0.011)


@pytest.mark.long
def test_three_devices_or_one_of_them(tmp_path):
    wait_for_processes(start_process("tests.scale.programs", "three_devices", tmp_path))
    assert check_table(tmp_path / "all.npz").attrs["devices"] == "3 x cpu"
    assert smc.load(tmp_path / "last.npz").bits == pytest.approx(1.36298, abs=0.011)
    check_shaped(tmp_path / "shaped.npz")


@pytest.mark.long
def test_the_code_for_accelerators(tmp_path):
    wait_for_processes(start_process("tests.scale.programs", "as_an_accelerator", tmp_path))
    check_table(tmp_path / "all.npz")
    assert smc.load(tmp_path / "arma.npz").bits == pytest.approx(0.74965, abs=0.013)
    check_shaped(tmp_path / "shaped.npz")


def test_no_matrix_product_is_left_to_tf32(key):
    class Turning(Level):
        def initial(self, key):
            return np.eye(3)[::-1] @ jax.random.normal(key, (3,))

        def emit(self, key, state, x):
            return np.eye(3)[::-1] @ state + jax.random.normal(key, (3,))

        def transition(self, key, state, x):
            return np.eye(3)[::-1] @ state + jax.random.normal(key, (3,))

        def log_likelihood(self, state, x, y):
            error = y - np.eye(3)[::-1] @ state
            return -0.5 * (error @ error + 3 * np.log(2 * np.pi))

    cases = [
        (smc.qam(64).tuned(), smc.WienerPhaseNoise(0.1, 10), smc.Grid(64)),
        (smc.psk(4), smc.ARMAFading.butterworth(0.1, 10), smc.MixtureKalman(16)),
        (smc.psk(4), Turning(), smc.Bootstrap(64)),
    ]
    for source, channel, method in cases:
        run = partial(smc.estimate_rate, source=source, channel=channel, method=method)
        traced = jax.jit(partial(run, num_symbols=256)).trace(key)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        products = [line for line in program.splitlines() if "dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)
