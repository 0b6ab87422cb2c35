"""Check and time everything that needs a GPU: `python benchmarks/gpu.py [PART ...]`.

Figures are printed as they come, the most important first. Each part runs in a process of its own,
and the whole ends within `--minutes`. `--device cpu --small` tries the script with no GPU.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]  # it runs from a checkout, with no install
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need memory too

import jax  # noqa: E402
import numpy as np  # noqa: E402
from harness import SHIPPED, run_peer, simulate, timed  # noqa: E402

import jaxsmc as smc  # noqa: E402
from jaxsmc import bench, paper  # noqa: E402
from jaxsmc.devices import devices, using  # noqa: E402
from jaxsmc.rates.adaptive import programs  # noqa: E402
from tests.reference import ROWS  # noqa: E402


def report(description: str, figure: float, target: str = "") -> None:
    print(f"  {description:62}{figure:10.3g}   {target}", flush=True)


def compute_figures(small: bool) -> list:
    options = {"snr_db": [0] if small else range(-10, 31), "tol": 0.02 if small else 0.002}
    figures = paper.figure_3, paper.figure_4
    return [figure(jax.random.key(0), progress=False, **options) for figure in figures]


def time_figures(small: bool) -> None:
    """Figures 3 and 4 on a 1 dB grid, to 0.002 bit."""
    runs = []
    for name, target in ("cold", "at most 30"), ("warm", "at most 3"):
        start = time.perf_counter()
        runs.append(compute_figures(small))
        report(f"seconds, {name}", time.perf_counter() - start, target)
    first, tables = runs
    report("points that did not converge", sum(int((~t.converged).sum()) for t in tables), "0")
    changes = [float(abs(a.bits - b.bits).max()) for a, b in zip(first, tables, strict=True)]
    report("largest difference between two runs, bits", max(changes), "0")
    by_channel, errors = dict(zip(("wiener", "arma"), tables, strict=True)), []
    for row in ROWS:
        if row.input == "qpsk" and row.snr_db in (table := by_channel[row.channel]).snr_db:
            point = table.sel(sigma_w=row.sigma_w, snr_db=row.snr_db)
            allowed = 2 * table.attrs["tol"] + row.uncertainty
            errors.append(abs(float(point.bits) - row.bits) / allowed)
    report(
        f"largest error on {len(errors)} reference rates, over that allowed", max(errors), "below 1"
    )
    channel, tol = paper.figure_4_channel(1, 0), tables[1].attrs["tol"]
    alone = smc.information_rate(jax.random.key(0), smc.psk(4), channel, tol=tol, progress=False)
    difference = alone.bits - float(tables[1].bits.sel(sigma_w=1, snr_db=0))
    report("difference of a point from information_rate, bits", abs(difference), "0")


def measure_particle_rate(small: bool) -> float:
    count, run = bench.WORKLOADS["filter"].prepare(1 if small else 32)
    return count / timed(run)[2]


def time_particles(small: bool) -> None:
    """The paper's algorithm at N = 10,000 over an SNR grid."""
    report("particle-steps a second", measure_particle_rate(small), "at least 3e10")


def time_grid(small: bool) -> None:
    """A 10,000-point random-walk grid, to the default tolerance."""
    side = 3 if small else 100
    axes = {"sigma_w": np.geomspace(0.05, 1, side), "snr_db": np.linspace(-10, 30, side)}
    for name, target in ("cold", ""), ("warm", "at most 10"):
        start, start_of_thread = time.perf_counter(), time.thread_time()
        table = smc.sweep(jax.random.key(0), smc.psk(4), smc.WienerPhaseNoise, axes, progress=False)
        report(f"seconds, {name}", time.perf_counter() - start, target)
    report("of which on the main thread", time.thread_time() - start_of_thread)
    report("points that did not converge", int((~table.converged).sum()), "0")


def time_cpu(small: bool) -> None:
    """The same figures on this machine's CPU."""
    with using("cpu"):
        seconds = timed(partial(compute_figures, small), 1)[2]
    report("seconds, warm", seconds, "at least 30 times the GPU's")


def time_peers(small: bool) -> None:
    """The same particle filter in the JAX peers, vmapped on the same device."""
    snr_db, length = np.linspace(-10, 21, 2 if small else 256), 50 if small else 500
    x, y = simulate("wiener", 0.5, snr_db, length)
    task = {"channel": "wiener", "sigma_w": 0.5, "snr_db": snr_db, "x": x, "y": y, "repeats": 3}
    our_rate = measure_particle_rate(small)
    for peer in (peer for peer in SHIPPED if peer.name in ("pypomp", "cuthbert")):
        result = run_peer(peer, num_particles=bench.NUM_PARTICLES, known=False, **task)
        peer_rate = bench.NUM_PARTICLES * y.size / result["seconds"]
        report(f"times as fast as {peer} (JAX {result['jax']})", our_rate / peer_rate, "at least 2")


def run_reference_tests(small: bool) -> None:
    """The reference tables of the other channels and inputs, on JAX's default device."""
    files = [f"tests/rates/test_{name}.py" for name in ("accuracy", "channels_with_memory")]
    options = ["-m", "quick"] if small else ["-n", "8", "--dist", "load"]
    command = [sys.executable, "-m", "pytest", "-q", *options, *files]
    report("exit status", subprocess.run(command, cwd=ROOT).returncode, "0")


PARTS = {
    "figures": time_figures,
    "particles": time_particles,
    "grid": time_grid,
    "cpu": time_cpu,
    "peers": time_peers,
    "tests": run_reference_tests,
}


def run_parts(names: list[str], options: list[str], deadline: float) -> None:
    for name in names:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        command = [sys.executable, __file__, name, "--in-process", *options]
        with subprocess.Popen(command, process_group=0) as process:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                sys.exit(f"out of time; not finished: {', '.join(names[names.index(name) :])}")
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, 9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="gpu:0")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--minutes", type=float, default=7.8)
    parser.add_argument(
        "--batch-work", type=int, default=0, help="log2 of the work in one step of a batch"
    )
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.in_process:
        options = ["--device", arguments.device, "--batch-work", str(arguments.batch_work)]
        options += ["--small"] * arguments.small
        run_parts(
            arguments.parts or list(PARTS), options, time.monotonic() + 60 * arguments.minutes
        )
        sys.exit()
    if arguments.batch_work:
        programs.ACCELERATOR_BATCH_WORK = 2**arguments.batch_work
    with using(arguments.device):
        print(f"  JAX {jax.__version__} on {devices()[0].device_kind}", flush=True)
        PARTS[arguments.parts[0]](arguments.small)
