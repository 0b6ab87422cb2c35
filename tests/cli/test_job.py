"""Cluster detection is tested on a mock of `initialize`; real processes use loopback only."""

import os
import signal

import jax
import pandas as pd
import pytest

from jaxsmc import cli
from jaxsmc.cli import job
from jaxsmc.sweeps import coordinator
from tests.processes import (
    find_loopback_address,
    start_process,
    wait_for_checkpoints,
    wait_for_processes,
)

SHORT_COMMAND = "rate awgn --snr-db 0:3:1 --quiet"
ENDLESS_COMMAND = (
    "rate gilbert-elliott --set good_to_bad=0.1 --set bad_to_good=0.1,0.3 --tol 1e-6 --budget 1e14"
)


@pytest.fixture
def recorded(monkeypatch):
    """The arguments of `jax.distributed.initialize`, and the JAX settings that were changed."""
    values = {}
    prefixes = ("SLURM", "OMPI", "CUDA", "XLA_PYTHON", "JAX_LOCAL")
    variables = {name: text for name, text in os.environ.items() if not name.startswith(prefixes)}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        patch.setattr(jax.distributed, "initialize", values.update)
        patch.setattr(jax.config, "update", values.__setitem__)
        patch.setattr(coordinator, "register_exit_barrier", lambda: None)
        yield values


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "0"}, [0]),  # --gpus-per-task=1
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, [1]),  # shared GPUs
        (
            {
                "SLURM_LOCALID": "0",
                "OMPI_COMM_WORLD_LOCAL_RANK": "1",
                "CUDA_VISIBLE_DEVICES": "4,5",
            },
            [1],
        ),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": ""}, None),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0,1", "JAX_LOCAL_DEVICE_IDS": "0"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_join_job_selects_a_visible_gpu(recorded, variables, expected):
    os.environ.update(variables)
    job.join_job({}, None)
    assert recorded["local_device_ids"] == expected and "jax_platforms" not in recorded
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_device_cpu_initializes_no_gpu(recorded):
    job.join_job({}, "cpu")
    assert recorded["jax_platforms"] == "cpu"


@pytest.mark.parametrize(
    ("address", "bind_address"), [("127.0.0.1:6000", "127.0.0.1:6000"), ("node1:6000", None)]
)
def test_explicit_coordinator_disables_cluster_detection(address, bind_address):
    arguments = job.parse_job_options(address, 2, 1)
    assert arguments["cluster_detection_method"] == "deactivate"
    assert arguments["coordinator_bind_address"] == bind_address


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--process-index 0", "must be given together"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-index 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:70000 --num-processes 2 --process-index 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:6000 --num-processes 2 --process-index 2", "less than --num"),
    ],
)
def test_rate_rejects_invalid_job_options(recorded, capsys, options, message):
    assert cli.run(f"{SHORT_COMMAND} {options}".split()) == 2
    assert message in capsys.readouterr().err and not recorded


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (RuntimeError("Open MPI 5 or newer requires mpi4py"), 2, "run pip install mpi4py"),
        (RuntimeError("cannot load MPI library"), 2, "needs a working mpi4py"),
        (ValueError("coordinator_address should be defined."), 2, "finds no job to join"),
        (RuntimeError("Unable to initialize backend 'cuda'"), 1, "could not join the job"),
    ],
)
def test_initialization_error_is_one_line(recorded, monkeypatch, capsys, error, status, message):
    def raise_error(**_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "initialize", raise_error)
        assert cli.run(f"{SHORT_COMMAND} --distributed".split()) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def start_job(command):
    """In `command`, {0} stands for the process index."""
    options = f"--coordinator {find_loopback_address()} --num-processes 2 --process-index {{0}}"
    return [start_process("jaxsmc", *f"{command} {options}".format(i).split()) for i in range(2)]


@pytest.mark.long
def test_two_commands_write_the_table_of_one(tmp_path):
    outputs = wait_for_processes(
        *start_job(f"{SHORT_COMMAND} --distributed --device cpu --out {tmp_path}/rates{{0}}.csv")
    )
    assert "snr_db" in outputs[0] and "snr_db" not in outputs[1]
    assert cli.run(f"{SHORT_COMMAND} --out {tmp_path}/single.csv".split()) == 0
    assert (tmp_path / "rates0.csv").read_text() == (tmp_path / "single.csv").read_text()
    assert not (tmp_path / "rates1.csv").exists()


@pytest.mark.long
def test_sigterm_saves_the_partial_table_of_both_processes(tmp_path):
    files = f"--checkpoint {tmp_path}/work{{0}} --out {tmp_path}/rates.csv"
    processes = start_job(f"{ENDLESS_COMMAND} {files}")
    wait_for_checkpoints(tmp_path / "work0", tmp_path / "work1", processes=processes)
    for process in processes:
        process.send_signal(signal.SIGTERM)
    wait_for_processes(*processes, statuses=[143, 143])
    assert pd.read_csv(tmp_path / "rates.partial.csv").bits.notna().tolist() == [True, True]
    assert not (tmp_path / "rates.csv").exists()


@pytest.mark.long
def test_sigterm_saves_and_stops_a_single_command(tmp_path, own_cache):
    process = start_process("jaxsmc", *f"{ENDLESS_COMMAND} --out {tmp_path}/rates.csv".split())
    wait_for_checkpoints(own_cache / "checkpoints", processes=[process])
    process.send_signal(signal.SIGTERM)
    (output,) = wait_for_processes(process, statuses=[143])
    assert output.endswith("stopped by SIGTERM\n") and any(own_cache.glob("checkpoints/*/work-*"))
    assert pd.read_csv(tmp_path / "rates.partial.csv").bits.notna().any()
