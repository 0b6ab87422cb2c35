"""Time sweeps and cold starts: `python benchmarks/grids.py [CASE ...] [--baseline DIRECTORY]`.

Each case runs in a new process with an empty cache. With `--baseline`, it first runs on the
checkout in that directory, such as a `git worktree` of a release, and the ratios are printed too.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

START_TIME = time.perf_counter()


def time_sweep(name: str, tol: float = 0.005, shape: tuple[int, int] = (20, 20)) -> dict:
    """Return the figures of a warm run. A large grid is warmed by a small one."""
    import jax
    import numpy as np

    import jaxsmc as smc
    from jaxsmc.paper import figure_4_channel

    def make_grid(num_rows: int, num_snrs: int) -> tuple:
        snr_db = np.linspace(-10, 30, num_snrs)
        steps = {"sigma_w": np.geomspace(0.05, 1, num_rows), "snr_db": snr_db}
        rhos = {"rho": 1 - np.geomspace(0.001, 0.1, num_rows), "snr_db": snr_db}
        echoes = {"echo": np.linspace(0.1, 1, num_rows), "snr_db": snr_db}
        return {
            "walk": (smc.psk(4), smc.WienerPhaseNoise, steps),
            "qam": (smc.qam(16), smc.WienerPhaseNoise, steps),
            "arma": (smc.psk(4), figure_4_channel, steps),
            "fading": (smc.psk(4), smc.GaussMarkovFading, rhos),
            "isi": (smc.pam(4), lambda echo, snr_db: smc.ISI([1, echo, 0.3], snr_db), echoes),
        }[name]

    run = partial(smc.sweep, jax.random.key(0), tol=tol, progress=False)
    run(*make_grid(*np.minimum(shape, 20 if np.prod(shape) <= 400 else 8)))
    start, thread_start = time.perf_counter(), time.thread_time()
    assert run(*make_grid(*shape)).converged.all()
    return {
        "seconds": time.perf_counter() - start,
        "main thread ms a point": (time.thread_time() - thread_start) * 1e3 / np.prod(shape),
    }


def time_paper() -> dict:
    from jaxsmc import cli

    sys.argv[1:] = ["paper", "--quiet"]
    try:
        cli.main()
    except SystemExit as stop:
        assert not stop.code
    return {"seconds": time.perf_counter() - START_TIME}


def time_first_rate() -> dict:
    import jax

    import jaxsmc as smc

    smc.information_rate(jax.random.key(0), smc.psk(4), smc.WienerPhaseNoise(0.5, 10))
    return {"seconds": time.perf_counter() - START_TIME}


CASES = {
    "first": time_first_rate,
    "paper": time_paper,
    "walk": partial(time_sweep, "walk"),
    "walk-0.02": partial(time_sweep, "walk", 0.02),
    "qam": partial(time_sweep, "qam", shape=(4, 9)),
    "arma": partial(time_sweep, "arma", shape=(4, 9)),
    "fading": partial(time_sweep, "fading", shape=(5, 18)),
    "isi": partial(time_sweep, "isi", shape=(10, 20)),
    "1000": partial(time_sweep, "walk", shape=(40, 25)),
    "10000": partial(time_sweep, "walk", shape=(100, 100)),
}


def run_case(name: str, checkout: Path) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": directory}
        command = [sys.executable, Path(__file__).resolve(), name, "--in-process"]
        output = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    if output.returncode:
        sys.exit(output.stderr.decode())
    return json.loads(output.stdout.splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_process:
        figures = CASES[arguments.cases[0]]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps(figures | {"peak MB": peak / (1e6 if sys.platform == "darwin" else 1e3)}))
        sys.exit()
    for name in arguments.cases or CASES:
        before = arguments.baseline and run_case(name, arguments.baseline.resolve())
        for label, value in run_case(name, Path(__file__).resolve().parent.parent).items():
            ratio = (
                f"   baseline {before[label]:.3g}, {before[label] / value:.1f} x" if before else ""
            )
            print(f"{name:10}{label:24}{value:8.3g}{ratio}", flush=True)
