"""The main workloads, timed on each kind of device."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxsmc.channels.isi import ISI
from jaxsmc.channels.phase import WienerPhaseNoise
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.devices import across, devices, on_cpu, put_lanes, using
from jaxsmc.filters.particle_methods import Bootstrap
from jaxsmc.filters.run import run_filter
from jaxsmc.filters.simulation import simulate
from jaxsmc.paper import figure_4_channel
from jaxsmc.shaping.optimize import optimize_input
from jaxsmc.sources.standard import pam, psk, qam
from jaxsmc.sweeps.api import sweep
from jaxsmc.workers import num_cores, num_workers, run_all

NUM_PARTICLES, NUM_STEPS = 10_000, 500


class Workload(NamedTuple):
    unit: str
    prepare: Callable[[int], tuple[float, Callable[[], Any]]]
    """From a scale to the number of units, and a function that gives each point's value in bits."""


def _snrs(count: int, low: float = -10, high: float = 30) -> np.ndarray:
    return np.linspace(low, high, count)


def _particle_filter(scale: int) -> tuple[float, Callable[[], Any]]:
    """The paper's filter for p(y). The points share a key, as those of a sweep do."""
    source, chosen, (input_key, key, filter_key) = psk(4), devices(), jax.random.split(_key(), 3)
    x = source.sample(input_key, NUM_STEPS)

    def entropy(snr_db: Any) -> Any:
        channel = WienerPhaseNoise(0.5, snr_db)
        _, y = simulate(key, channel, inputs=x)
        result = run_filter(filter_key, channel, y, source=source, method=Bootstrap(NUM_PARTICLES))
        return -result.log_likelihood / NUM_STEPS / np.log(2)

    run = jax.jit(across(chosen, jax.vmap(entropy), [True]), compiler_options=COMPILER_OPTIONS)
    snrs, num_parts = _snrs(32 * scale, high=21), num_workers() if on_cpu() else 1
    size = len(chosen) * -(-len(snrs) // num_parts // len(chosen))
    parts = np.resize(snrs, (-(-len(snrs) // size), size))
    tasks = [lambda part=part: np.asarray(run(put_lanes(part))) for part in parts]
    count = len(snrs)
    return count * NUM_PARTICLES * NUM_STEPS, lambda: np.ravel(run_all("", tasks, False))[:count]


def _sweep(source: Any, channel: Any, axes: dict, **options: Any) -> tuple[float, Any]:
    run = partial(sweep, _key(), source, channel, axes, progress=False, **options)
    return math.prod(map(len, axes.values())), lambda: run()["bits"]


def _walk(scale: int) -> tuple[float, Any]:
    axes = {"sigma_w": np.linspace(0.2, 1, 5 * scale), "snr_db": _snrs(21, high=15)}
    return _sweep(psk(4), WienerPhaseNoise, axes)


def _arma(scale: int) -> tuple[float, Any]:
    return _sweep(psk(4), partial(figure_4_channel, 0.5), {"snr_db": _snrs(8 * scale, 0, 20)})


def _bounds(scale: int) -> tuple[float, Any]:
    channel, shorter = partial(ISI, [0.7, 0.55, 0.4, 0.2]), partial(ISI, [0.7, 0.55, 0.4])
    return _sweep(pam(4), channel, {"snr_db": _snrs(16 * scale, -5, 10)}, auxiliary=shorter)


def _shaping(scale: int) -> tuple[float, Any]:
    channel, axes = partial(WienerPhaseNoise, 0.3), {"snr_db": _snrs(scale, 8, 10)}
    run = partial(optimize_input, _key(), qam(16), channel, axes, over="probabilities", tol=0.02)
    return scale, lambda: run(progress=False).rate["bits"]


def _key() -> Any:
    return jax.random.key(0)


WORKLOADS = {
    "filter": Workload("particle-steps", _particle_filter),
    "walk": Workload("rates", _walk),
    "arma": Workload("rates", _arma),
    "bounds": Workload("pairs of bounds", _bounds),
    "shaping": Workload("inputs", _shaping),
}


def time_workloads(names: Sequence[str], choices: Sequence[Any], scale: int) -> Iterator[dict]:
    """A row for each workload and choice of devices. `compile_s` is a first run less a second."""
    for name in names:
        for choice in choices:
            with using(choice):
                (count, run), seconds = WORKLOADS[name].prepare(scale), []
                for _ in range(2):
                    start = time.perf_counter()
                    bits = np.asarray(run())
                    seconds.append(time.perf_counter() - start)
                chosen = devices()
            yield {
                "workload": name,
                "device": choice,
                "hardware": f"{num_cores()} cores"
                if chosen[0].platform == "cpu"
                else f"{len(chosen)} x {chosen[0].device_kind}",
                "compile_s": max(seconds[0] - seconds[1], 0),
                "warm_s": seconds[1],
                "per_second": count / seconds[1],
                "unit": WORKLOADS[name].unit,
                "mean_bits": float(bits.mean()),
            }


def compared(rows: Sequence[dict]) -> pd.DataFrame:
    """With the column `speedup`: over the first device, which by default is the CPU."""
    frame = pd.DataFrame(rows)
    return frame.assign(
        speedup=frame.groupby("workload")["warm_s"].transform("first") / frame["warm_s"]
    )


def plot_times(frame: pd.DataFrame, axes: Sequence[Axes]) -> None:
    groups, names = frame.groupby("device", sort=False), frame["workload"].unique()
    height = 0.8 / len(groups)
    for ax, column, title in zip(axes, ("warm_s", "compile_s"), ("warm", "compiling"), strict=True):
        for index, (device, rows) in enumerate(groups):
            places = np.arange(len(rows)) + height * (index - (len(groups) - 1) / 2)
            label = f"{device}: {rows['hardware'].iloc[0]}"
            bars = ax.barh(places, rows[column], height, label=label, log=column == "warm_s")
            if index and column == "warm_s":
                ax.bar_label(bars, [f" {ratio:.3g} times as fast" for ratio in rows["speedup"]])
        ax.set(yticks=range(len(names)), yticklabels=names, xlabel=f"seconds, {title}")
        ax.margins(x=0.3)
        ax.invert_yaxis()
    axes[1].legend(fontsize="small")
