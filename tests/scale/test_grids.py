import functools
import gc

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.adaptive import dispatcher, scheduler
from jaxsmc.rates.adaptive.tasks import EstimationTask
from jaxsmc.sweeps import cells

WALK = functools.partial(smc.WienerPhaseNoise, 0.5)


@pytest.fixture
def small_window(monkeypatch):
    for module in scheduler, cells:
        monkeypatch.setattr(module, "get_window_size", lambda: 3)


def sweep(key, count, channel=WALK):
    return smc.sweep(key, smc.psk(4), channel, {"snr_db": np.linspace(0, 5, count)}, tol=0.02)


@pytest.mark.long
def test_a_larger_grid_compiles_nothing_and_holds_no_more(
    key, compilations, small_window, monkeypatch
):
    sweep(key, 2)
    compilations.clear()
    alive, make_window = [], cells.GridCells._make_window

    def count_tasks():
        gc.collect()
        return sum(isinstance(each, EstimationTask) for each in gc.get_objects())

    def count_and_make_window(self, indices):
        alive.append(count_tasks())
        return make_window(self, indices)

    before = count_tasks()
    monkeypatch.setattr(cells.GridCells, "_make_window", count_and_make_window)
    assert sweep(key, 30).converged.all()
    assert not compilations and len(alive) == 10 and max(alive) <= before + 9


@pytest.mark.long
def test_a_finished_sweep_leaves_no_methods_behind(key):
    def after(count):
        sweep(key, count)
        gc.collect()
        return sum(type(each) in (smc.Grid, smc.Exact) for each in gc.get_objects())

    assert after(10) == after(10)


def test_bad_parameters_beyond_the_window_stop_the_sweep_at_once(key, small_window, monkeypatch):
    monkeypatch.setattr(dispatcher, "run_jobs", lambda *_: pytest.fail("work began"))
    with pytest.raises(ValueError, match="sigma_w must be"):
        sweep(key, 10, lambda snr_db: smc.WienerPhaseNoise(4.9 - snr_db, 0))


def test_a_late_point_that_cannot_be_planned_costs_only_itself(key, small_window):
    with pytest.warns(smc.AccuracyWarning, match="1 failed.*snr_db=4"):
        table = sweep(
            key, 6, lambda snr_db: smc.AWGN(0) if snr_db != 4 else smc.GilbertElliott(1, 1)
        )
    assert table.converged.values.tolist() == [True] * 4 + [False, True]


def test_a_checkpoint_makes_no_point_more_often(key, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsmc.sweeps.axes._MAX_RECENT", 1)  # as on a grid too large to be kept
    monkeypatch.setattr("jaxsmc.sweeps.axes._MAX_KEPT_BYTES", 0)
    made = []

    def channel(snr_db):
        made.append(snr_db)
        return smc.AWGN(snr_db)

    smc.sweep(key, smc.psk(4), channel, {"snr_db": [0, 1, 2]}, checkpoint=tmp_path)
    assert made == [0, 1, 2] * 2  # to check them all, and to plan each


def test_a_heat_map_puts_each_rate_at_its_point(key):
    axes = {"scale": [100, 1, 10], "snr_db": [0, 5], "one": [1]}
    table = smc.sweep(
        key, smc.gaussian(), lambda scale, snr_db, one: smc.AWGN(snr_db - scale), axes
    )
    ax = smc.plot_heatmap(table)
    mesh = ax.collections[0]
    np.testing.assert_allclose(mesh.get_array(), table.bits.sel(scale=[1, 10, 100], one=1))
    np.testing.assert_allclose(mesh.get_coordinates()[:, 0, 1], np.logspace(-0.5, 2.5, 4))
    assert ax.get_yscale() == "log" and "SNR" in ax.get_xlabel()
    ax = smc.plot_heatmap(table.assign_coords(scale=["$a^$", "b", "c"]), x="scale")
    ax.figure.canvas.draw()
    assert ax.get_xticklabels()[0].get_text() == "$a^$"
    with pytest.raises(ValueError, match="needs two axes"):
        smc.plot_heatmap(table.sel(scale=1))
    plt.close("all")
