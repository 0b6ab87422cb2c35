"""Subprocesses for the tests that need their own JAX runtime."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start_process(module, *arguments, **environment):
    """Run `python -m module` on the CPU, with stderr merged into stdout."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    variables = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen(command, cwd=ROOT, env=variables, **pipes)


def wait_for_processes(*processes, statuses=None):
    """Check the exit statuses, 0 by default, and return the outputs."""
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [p.returncode for p in processes] == (statuses or [0] * len(processes)), outputs
    return outputs


def find_loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def wait_for_checkpoints(*directories, processes=()):
    """Wait until each directory holds three work files, or one of the `processes` has exited."""
    while any(len(list(directory.rglob("work-*.npz"))) < 3 for directory in directories):
        if any(process.poll() is not None for process in processes):
            return
        time.sleep(0.05)
