"""Figures 3, 4 and 5 of Dauwels and Loeliger's paper on information rates by particles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax import Array
from matplotlib.axes import Axes

from jaxsmc.channels.phase import ARMAPhaseNoise, WienerPhaseNoise
from jaxsmc.checks import check_count, check_number
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.defaults import DEFAULT_TOL
from jaxsmc.filters.methods import Grid
from jaxsmc.filters.particle_methods import Guided
from jaxsmc.plots import RATE_LABEL, plot_rates
from jaxsmc.rates.estimate import estimate_rate
from jaxsmc.rates.information import information_rate
from jaxsmc.sources.standard import psk
from jaxsmc.sweeps.api import sweep
from jaxsmc.workers import run_all

SIGMA_W = (0.0, 0.01, 0.1, 0.5, 1.0)
SNR_DB = tuple(range(-10, 31, 2))
figure_4_channel = partial(ARMAPhaseNoise, (0.4,), (0.3, 0.2, 0.1))
"""The ARMA channel of Figure 4, as a function of `sigma_w` and `snr_db`."""

_TITLES = {
    3: "Figure 3: QPSK with random-walk phase noise",
    4: "Figure 4: QPSK with ARMA phase noise",
    5: "Figure 5: ten runs, random walk, \N{GREEK SMALL LETTER SIGMA} = 0.5, 10 dB",
}
_NUM_RUNS = 10
_BLOCK_LENGTH, _MIN_BLOCKS = 256, 128  # symbols, and blocks of a run, that measure the spread


def figure_3(key: Array, *, snr_db: Sequence[float] = SNR_DB, **options: Any) -> xr.Dataset:
    """The rates on the random walk. `options` go to `sweep`."""
    return sweep(key, psk(4), WienerPhaseNoise, {"sigma_w": SIGMA_W, "snr_db": snr_db}, **options)


def figure_4(key: Array, *, snr_db: Sequence[float] = SNR_DB, **options: Any) -> xr.Dataset:
    """The rates on the ARMA channel. `options` go to `sweep`."""
    return sweep(key, psk(4), figure_4_channel, {"sigma_w": SIGMA_W, "snr_db": snr_db}, **options)


def figure_5(
    key: Array, *, num_symbols: int = 100_000, tol: float = DEFAULT_TOL, progress: bool = True
) -> xr.Dataset:
    """The running estimates of ten sequences, each scored by particles and on a grid.

    An interval is the estimate's 95% spread at that length, plus its start-up error and the
    method's mean distance from the grid. `attrs` holds the rate itself, with its interval.
    """
    tol, num_symbols = check_number("tol", tol), check_count("num_symbols", num_symbols)
    source, channel = psk(4), WienerPhaseNoise(sigma_w=0.5, snr_db=10)
    methods = {"particles": Guided(64), "grid": Grid(32, symmetry=4)}
    lengths = np.unique(np.geomspace(min(100, num_symbols), num_symbols, 61).round().astype(int))

    run_key, other_key = jax.random.split(key)
    keys = jax.random.split(run_key, _NUM_RUNS)

    def estimate_runs(method: Any, length: int) -> np.ndarray:
        options: Any = {"method": method, "num_chains": 1, "warmup": 0, "running": True}

        def estimate_run(key: Array) -> Any:
            return estimate_rate(key, source, channel, num_symbols=length, **options).running

        run = jax.jit(jax.vmap(estimate_run), compiler_options=COMPILER_OPTIONS)
        return np.asarray(run(keys), float)

    tasks: list[Callable[[], Any]] = [
        partial(estimate_runs, methods["particles"], num_symbols),
        partial(estimate_runs, methods["grid"], max(num_symbols, _BLOCK_LENGTH * _MIN_BLOCKS)),
        partial(information_rate, other_key, source, channel, tol=0.002, progress=False),
    ]
    particles, grid, rate = run_all("runs", tasks, progress)
    bits = np.array([particles[:, lengths - 1], grid[:, lengths - 1]])
    sums = (grid * np.arange(1, grid.shape[1] + 1))[:, _BLOCK_LENGTH - 1 :: _BLOCK_LENGTH]
    stderr = np.broadcast_to(
        np.diff(sums).std(ddof=1) / np.sqrt(_BLOCK_LENGTH * lengths), bits.shape
    )
    bias = np.abs((bits - bits[1])[..., -1].mean(1))[:, None, None]
    half_width = 1.96 * stderr + 1 / lengths + bias
    columns = {
        "bits": bits,
        "lower": bits - half_width,
        "upper": bits + half_width,
        "stderr": stderr,
        "converged": half_width <= tol,
    }
    axes = {"filter": list(methods), "run": np.arange(1, _NUM_RUNS + 1), "num_symbols": lengths}
    variables = {name: (list(axes), column) for name, column in columns.items()}
    return xr.Dataset(
        variables, axes, {"bits": rate.bits, "lower": rate.lower, "upper": rate.upper}
    )


def plot_figure(number: int, table: xr.Dataset, ax: Axes) -> None:
    """Draw the table that `figure_3`, `figure_4` or `figure_5` returned."""
    ax.set_title(_TITLES[number])
    if number != 5:
        plot_rates(table, x="snr_db", coherent=psk(4), ax=ax)
        return
    lengths, spread = table["num_symbols"], 1.96 * table["stderr"][0, 0]
    lower, upper = table.attrs["lower"], table.attrs["upper"]
    ax.fill_between(
        lengths, lower - spread, upper + spread, color="0.9", label="95% spread of a run"
    )
    for name, style in (("grid", "C0-"), ("particles", "C1--")):
        lines = ax.semilogx(lengths, table["bits"].sel(filter=name).T, style, linewidth=0.9)
        lines[0].set_label(name)
    label = f"rate: {table.attrs['bits']:.3f} [{lower:.3f}, {upper:.3f}]"
    ax.axhline(table.attrs["bits"], color="black", linewidth=1, label=label)
    ax.set(xlabel="sequence length n", ylabel=f"estimated {RATE_LABEL}")
    ax.margins(x=0)
    ax.legend(fontsize="small")
    ax.grid(alpha=0.3)
