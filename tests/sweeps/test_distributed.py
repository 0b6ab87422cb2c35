import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxsmc as smc
from tests.processes import ROOT, find_loopback_address, start_process, wait_for_processes
from tests.sweeps import programs

pytestmark = pytest.mark.long


def run_job(name, directory, statuses=None):
    address = find_loopback_address()
    processes = [start_process(programs.__name__, name, directory, i, address) for i in range(2)]
    return wait_for_processes(*processes, statuses=statuses)


def load_checkpoint(directory):
    with pytest.warns(smc.AccuracyWarning):
        return programs.run_sweep(checkpoint=directory, time_limit=1e-9)


def test_two_processes_share_grids_without_collectives_or_deadlines(tmp_path):
    run_job("share_grids", tmp_path)
    first, second = (smc.load(tmp_path / f"table{index}.npz") for index in range(2))
    assert first.identical(second) and first.attrs["devices"] == "2 x cpu"
    assert first.converged.all()
    np.testing.assert_allclose(first.bits, programs.run_sweep().bits, atol=1e-6)
    computed = [load_checkpoint(tmp_path / f"work{index}").converged for index in range(2)]
    assert (computed[0] ^ computed[1]).all() and computed[0].sum() == 1

    flips = programs.FLIPS
    capacities = np.log2(1 + (1 - flips) * flips ** (flips / (1 - flips)))
    for index in range(2):
        shaped = smc.load(tmp_path / f"shaped{index}.npz")
        np.testing.assert_allclose(shaped.rate.bits, capacities, atol=0.011)
    assert (tmp_path / "late.txt").exists()


def test_sigterm_saves_and_stops_every_process(tmp_path):
    outputs = run_job("terminate_calls", tmp_path, statuses=[143, 0])
    assert "process 0 of this job stopped" in outputs[1] and "Traceback" not in outputs[0]
    first, second = (smc.load(tmp_path / f"partial{index}.npz") for index in range(2))
    assert first.equals(second) and np.isfinite(first.bits).all()


def test_killed_process_raises_peer_lost_with_partial_results(tmp_path):
    run_job("kill_process", tmp_path, statuses=[0, -signal.SIGKILL])
    assert np.isfinite(smc.load(tmp_path / "partial.npz").bits).values.tolist() == [[True, False]]


def test_sweep_imports_no_multihost_utils():
    program = "import sys, jaxsmc; jaxsmc.sweep, jaxsmc.information_rate; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "jaxsmc.sweeps.distributed" in modules
    assert "jax.experimental.multihost_utils" not in modules
