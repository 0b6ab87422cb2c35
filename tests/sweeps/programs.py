"""What the two processes of a job run: `python -m tests.sweeps.programs NAME ...`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.errors import Terminated
from jaxsmc.sweeps import coordinator, distributed
from tests.processes import wait_for_checkpoints

SHUTDOWN_TIMEOUT_SECONDS = 4
AXES = {"good_to_bad": [0.1], "bad_to_good": [0.1, 0.3]}  # one point for each process
FLIPS = np.array([0.5, 0.2, 0.8])
UNREACHABLE = {"tol": 1e-6, "budget": 1e14, "progress": False}


def run_sweep(seed=0, **options):
    return smc.sweep(jax.random.key(seed), smc.symbols(2), smc.GilbertElliott, AXES, **options)


def make_z_channel(flip):
    return smc.FiniteStateChannel([[[[1, 0]], [[flip, 1 - flip]]]])


def run_optimization():
    key, axes = jax.random.key(0), {"flip": FLIPS.tolist()}
    return smc.optimize_input(key, smc.symbols(2), make_z_channel, axes)


def signal_after_work(number, *directories):
    def send_signal():
        wait_for_checkpoints(*directories)
        os.kill(os.getpid(), number)

    threading.Thread(target=send_signal, daemon=True).start()


def share_grids(directory, index):
    with pytest.raises(ValueError, match="has other settings: key differs"):
        run_sweep(seed=index)
    smc.save(run_sweep(checkpoint=directory / f"work{index}"), directory / f"table{index}.npz")
    smc.save(run_optimization(), directory / f"shaped{index}.npz")

    distributed._MAX_MISSED_HEARTBEATS = 4
    time.sleep(3 * index)  # a late process is not a lost one
    with distributed.monitor_processes() as monitor:
        arrays = monitor.gather("large", np.full(2**20, float(index)))  # above gRPC's 4 MB default
    assert [array.mean() for array in arrays] == [0, 1]
    assert coordinator.Directory("calls/1").read("results/0") is None

    signal.raise_signal(signal.SIGTERM)  # JAX's handler is back, so the process survives
    if index == 0:
        time.sleep(2 * SHUTDOWN_TIMEOUT_SECONDS)
        (directory / "late.txt").touch()


def terminate_calls(directory, index):
    checkpoints = [directory / f"work{i}" for i in range(2)]
    if index == 1:
        signal_after_work(signal.SIGTERM, *checkpoints)
    with pytest.raises([smc.PeerLost, Terminated][index]) as stop:
        run_sweep(checkpoint=checkpoints[index], **UNREACHABLE)
    smc.save(stop.value.result, directory / f"partial{index}.npz")

    checkpoints = [directory / f"optimization{i}" for i in range(2)]
    if index == 0:
        signal_after_work(signal.SIGTERM, *checkpoints)
    arguments = jax.random.key(0), smc.symbols(2), smc.GilbertElliott, AXES
    try:
        smc.optimize_input(*arguments, checkpoint=checkpoints[index], **UNREACHABLE)
    except smc.PeerLost as lost:
        print(lost)
    with pytest.raises(smc.PeerLost, match="process 0 of this job exited before this call"):
        run_sweep()


def kill_process(directory, index):
    distributed._MAX_MISSED_HEARTBEATS, distributed._STOP_TIMEOUT_SECONDS = 6, 1
    if index == 1:
        signal_after_work(signal.SIGKILL, directory / "work0", directory / "work1")
    with pytest.raises(smc.PeerLost, match="another process of this job was lost") as lost:
        run_sweep(checkpoint=directory / f"work{index}", **UNREACHABLE)
    smc.save(lost.value.result, directory / "partial.npz")
    os._exit(0)  # JAX's exit barrier would wait for the killed process


if __name__ == "__main__":
    name, output_directory, process_index, address = sys.argv[1:]
    jax.config.update("jax_cpu_collectives_implementation", None)  # any collective would fail
    jax.distributed.initialize(
        address,
        2,
        int(process_index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS,
    )
    globals()[name](Path(output_directory), int(process_index))
