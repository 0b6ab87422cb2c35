"""Write `formats/<version>/` with a released jaxsmc. From the repository root:

    PYTHONPATH=<the unpacked release>:. python -P -m tests.storage.write_formats

An existing directory is never overwritten. `expected.json` holds the values that were in memory.
"""

import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxsmc as smc
from jaxsmc.storage.settings import describe
from tests.storage import cases
from tests.storage.public_values import get_public_values

FORMATS = Path(__file__).parent / "formats"


def compute_results():
    key, source = jax.random.key(0), smc.psk(4)
    channel, options = smc.WienerPhaseNoise(0.2, 10), {"tol": cases.TOL, "progress": False}
    rate = smc.information_rate(key, source, channel, **options)
    yield "rate", rate
    yield "bounds", smc.auxiliary_bounds(key, source, smc.AWGN(3), smc.AWGN(2), **options)
    yield "required_snr", smc.required_snr(key, smc.psk(2), smc.AWGN, 0.5, progress=False)
    axes = {"M": {"two": 2, "four": 4}, "snr_db": [0.5, 3]}
    yield "sweep", smc.sweep(key, smc.psk, smc.AWGN, axes, receiver=["joint", "bit"], **options)
    shaping = options | {"over": "probabilities", "max_steps": 25}
    grid = smc.optimize_input(key, smc.pam(4), smc.AWGN, {"snr_db": [0, 5]}, **shaping)
    yield "optimized_grid", grid
    for name, make_source in cases.SOURCES.items():
        result = smc.Optimized(make_source(), rate, rate, np.array([1.25, 1.5]), True, name)
        yield f"optimized_source_{name}", result
    x = source.sample(jax.random.key(1), 600)
    _, y = smc.simulate(key, smc.WienerPhaseNoise(0.01, 10), inputs=x)
    for name, auxiliary in cases.AUXILIARIES.items():
        options = {"bitwise": name == "wiener", "progress": False}
        yield (
            f"achieved_{name}",
            smc.achievable_rate(key, source, auxiliary(), x, 2j * y, **options),
        )


def write_interrupted_sweep(checkpoint):
    """Search for a time limit within which exactly one of the two points finishes."""
    finished_point = cases.run_interruptible_sweep(None).isel(snr_db=0)
    for time_limit in np.geomspace(0.02, 20, 60):
        table = cases.run_interruptible_sweep(checkpoint, time_limit=float(time_limit))
        is_second_unfinished = table.bits[1].notnull() and not table.converged[1]
        if table.isel(snr_db=0).equals(finished_point) and is_second_unfinished:
            return table
        shutil.rmtree(checkpoint)
    raise RuntimeError("no time_limit left exactly one point unfinished")


def write_checkpoints(directory):
    directory.mkdir()
    # Samples are large, so the checkpoints of finished runs keep only their first.
    with mock.patch("jaxsmc.storage.checkpoint.MOST_BYTES", 0):
        results = {name: cases.run_sweep(name, directory / name) for name in cases.SWEEPS}
        results["optimization"] = cases.run_optimization(directory / "optimization")
    return results | {
        "interrupted": write_interrupted_sweep(directory / "interrupted"),
        "optimization_stopped": cases.run_optimization(
            directory / "optimization_stopped", max_steps=50
        ),
    }


def write_formats(directory):
    directory.mkdir(parents=True)
    (directory / "sources").mkdir()
    (directory / "results").mkdir()
    objects = cases.make_described_objects()
    descriptions = {name: describe(value) for name, value in objects.items()}
    for name, make_source in cases.SOURCES.items():
        for suffix in "csv", "mat":
            smc.save_constellation(make_source(), directory / "sources" / f"{name}.{suffix}")
    results = dict(compute_results())
    for name, result in results.items():
        smc.save(result, directory / "results" / f"{name}.npz")
    checkpoints = write_checkpoints(directory / "checkpoints")
    expected = {"descriptions": descriptions, "results": results, "checkpoints": checkpoints}
    (directory / "expected.json").write_text(json.dumps(get_public_values(expected)) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", smc.AccuracyWarning)
    write_formats(FORMATS / smc.__version__)
