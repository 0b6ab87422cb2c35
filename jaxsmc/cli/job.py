"""Joining and leaving a multi-process job."""

import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from jaxsmc.signals import override_handler

_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")  # in JAX's order
_EXPLICIT_OPTIONS = "--coordinator, --num-processes and --process-index"
_SHUTDOWN_TIMEOUT_SECONDS = 20


def parse_job_options(
    coordinator: str | None, process_count: int | None, process_index: int | None
) -> dict[str, Any]:
    """Return the arguments of `jax.distributed.initialize`, or {} if no option is given."""
    if coordinator is None and process_count is None and process_index is None:
        return {}
    if coordinator is None or process_count is None or process_index is None:
        raise ValueError(f"{_EXPLICIT_OPTIONS} must be given together")
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", coordinator)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError(
            f"--coordinator must be HOST:PORT, such as node1:6000; got {coordinator!r}"
        )
    if process_index >= process_count:
        raise ValueError(
            f"--process-index must be less than --num-processes {process_count}; "
            f"got {process_index}"
        )
    # Any other name may resolve differently on its own host, so JAX binds all interfaces.
    is_loopback = re.fullmatch(r"localhost|127(\.\d+){3}|\[::1\]", match[1])
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if is_loopback else None,
        "num_processes": process_count,
        "process_id": process_index,
        "cluster_detection_method": "deactivate",
    }


def _count_visible_gpus() -> int:
    """JAX cannot count them before it has joined the job."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(list(filter(str.strip, visible.split(","))))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _select_gpus() -> list[int] | None:
    """JAX's own choice, the local rank, is out of range if a task sees only some of the GPUs."""
    ranks = [os.environ[name] for name in _LOCAL_RANK_VARIABLES if name in os.environ]
    if not ranks or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    return [int(ranks[0]) % count] if (count := _count_visible_gpus()) else None


def join_job(arguments: dict[str, Any], device: str | None) -> None:
    """Initialize `jax.distributed` with `arguments`, or by cluster detection if they are empty."""
    import jax

    from jaxsmc.sweeps.coordinator import register_exit_barrier

    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would open a port
    if device and device.strip().lower().startswith("cpu"):
        jax.config.update("jax_platforms", "cpu")
    # By default the first process on a GPU reserves 75% of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        # No Python handler runs while JAX waits for the other processes, and no work exists yet.
        with (
            override_handler(signal.SIGTERM, signal.SIG_DFL),
            override_handler(signal.SIGINT, signal.SIG_DFL),
        ):
            jax.distributed.initialize(**arguments or {"local_device_ids": _select_gpus()})
            register_exit_barrier()
    except ValueError as error:
        raise ValueError(
            f"--distributed finds no job to join ({error}); start it with srun or mpirun, or give "
            f"{_EXPLICIT_OPTIONS}"
        ) from None
    except (RuntimeError, ImportError) as error:
        if re.search(r"mpi4py|MPI library|libmpi", str(error)):
            raise ValueError(
                f"--distributed needs a working mpi4py under Open MPI 5 ({error}); "
                f"run pip install mpi4py, or give {_EXPLICIT_OPTIONS}"
            ) from None
        raise ConnectionError(f"this process could not join the job: {error}") from None


def is_in_job() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def leave_job(status: int) -> None:
    """After a failure, disconnect together with the other processes, or exit at the timeout.

    Process 0 hosts the coordinator, whose exit aborts any process that is still saving its work.
    """
    import jax

    from jaxsmc.sweeps.coordinator import announce_exit

    watchdog = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, os._exit, [status])
    watchdog.start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        announce_exit()
        jax.distributed.shutdown()
    except RuntimeError:
        os._exit(status)
    watchdog.cancel()
