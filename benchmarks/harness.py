"""Timing, and running the peers, in this environment or each in one of its own."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxsmc as smc
from jaxsmc.paper import figure_4_channel

CHANNELS = {"wiener": smc.WienerPhaseNoise, "arma": figure_4_channel}
QPSK = smc.Constellation(np.exp(1j * np.pi / 4 * np.arange(1, 8, 2)))  # as the peers have it
_ENVIRONMENTS = Path(os.environ.get("PEER_ENVIRONMENTS", Path(__file__).parent / ".environments"))
# These peers need libraries that have no build for our Python.
_PYTHONS = dict.fromkeys(
    ["particles", "smcx", "dynamax"], os.environ.get("PEER_PYTHON", "python3.12")
)


class Peer(NamedTuple):
    name: str
    patched: bool = False

    def __str__(self) -> str:
        return self.name + " (patched)" * self.patched


TOOLBOX_PEERS = [Peer("particles"), Peer("smcx"), Peer("cuthbert")]
SHIPPED = [*TOOLBOX_PEERS, Peer("pypomp")]  # whose only particle filter is the bootstrap filter
PATCHED = [Peer("smcx", True), Peer("cuthbert", True), Peer("pypomp", True)]


def timed(function: Callable[[], Any], repeats: int = 3) -> tuple[Any, float, float]:
    """The result, the compile time (first call less a warm one), and the best warm time."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return result, seconds[0] - min(seconds[1:]), min(seconds[1:])


def simulate(channel: str, sigma_w: float, snr_db: np.ndarray, length: int) -> tuple[Any, Any]:
    """Inputs and outputs of shape [SNR point, step]."""
    x = QPSK.sample(jax.random.key(1), length)

    def outputs(snr_db: Any) -> Any:
        return smc.simulate(jax.random.key(2), CHANNELS[channel](sigma_w, snr_db), inputs=x)[1]

    y = jax.vmap(outputs)(np.asarray(snr_db, float))
    return np.broadcast_to(x, y.shape), y


def find_interpreter(peer: Peer) -> Path:
    """Return this interpreter if it can import the peer; else install the peer for another."""
    if importlib.util.find_spec(peer.name):
        return Path(sys.executable)
    python = _ENVIRONMENTS / peer.name / "bin" / "python"
    if not python.exists():
        base = _PYTHONS.get(peer.name, sys.executable)
        subprocess.run([base, "-m", "venv", python.parents[1]], check=True)
        packages = [peer.name, "scipy"]  # dynamax imports SciPy without asking for it
        packages += ["jax[cuda13]"] * (jax.default_backend() == "gpu")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def run_peer(peer: Peer, worker: str = "run", **task: Any) -> Any:
    """Give a task to one of the workers in peers/."""
    python = find_interpreter(peer)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "task.npz"), patched=peer.patched, **task)
        script = Path(__file__).parent / "peers" / f"{worker}_{peer.name}.py"
        output = subprocess.run([python, script, path], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])
