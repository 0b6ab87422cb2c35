import functools
import shutil

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsmc as smc
from jaxsmc.storage import checkpoint as storage
from tests.models import Drift

pytestmark = pytest.mark.filterwarnings("ignore::jaxsmc.AccuracyWarning")


def sweep(directory, source=None, channel=smc.AWGN, axes=None, **options):
    key, axes = jax.random.key(0), axes or {"snr_db": [0, 1]}
    return smc.sweep(key, source or smc.psk(4), channel, axes, checkpoint=directory, **options)


def claim(directory, source=None, model=Drift, **options):
    """It opens the checkpoint, and computes nothing."""
    channel = functools.partial(model, n0=1)
    return sweep(directory, source, channel, {"step": [0.5]}, time_limit=1e-9, **options)


def with_memory(steps):
    class Mine(Drift):
        def memory(self):
            return steps

    return {"model": Mine}


def with_flag(flag):
    class Mine(Drift):
        stationary = flag == 1

    return {"model": Mine}


def with_source(factor):
    class Mine(type(smc.psk(4))):
        def draw(self, key):
            return factor * super().draw(key)

    return {"source": Mine(smc.psk(4).points)}


def with_rule(period):
    resampling = smc.Resampling(rule=lambda log_weights, step, age: age >= period)
    return {"method": smc.Bootstrap(8, resampling=resampling)}


@pytest.mark.parametrize("edition", [with_memory, with_flag, with_source, with_rule])
def test_an_edit_to_any_code_of_the_users_is_refused(tmp_path, edition):
    claim(tmp_path, **edition(1))
    claim(tmp_path, **edition(1))
    with pytest.raises(ValueError, match="the code of your model differs"):
        claim(tmp_path, **edition(2))


MODEL_SOURCE = """
CONFIG = {"gains": np.float32([1, 2])}
@jax.jit
def get_gain(x):
    return jnp.asarray(CONFIG["gains"])[(x.real > 0).astype(int)]
class Mine(Drift):
    def emit(self, key, state, x):
        return super().emit(key, state, get_gain(x) * x)
    def log_likelihood(self, state, x, y):
        return super().log_likelihood(state, get_gain(x) * x, y)
"""


def define_model(text):
    exec(text, namespace := {"jax": jax, "jnp": jax.numpy, "np": np, "Drift": Drift})
    return namespace["Mine"]


def test_checkpoint_accepts_reformatted_code_and_rejects_a_nested_constant(tmp_path):
    claim(tmp_path, model=define_model(MODEL_SOURCE))
    reformatted = MODEL_SOURCE.replace("get_gain", "look_up").replace(", y)\n", ",\n y)  # why\n")
    claim(tmp_path, model=define_model("\n\n" + reformatted))
    for edit in ("[1, 2]", "[1, 3]"), ("> 0", "< 0"):
        with pytest.raises(ValueError, match="the code of your model differs"):
            claim(tmp_path, model=define_model(MODEL_SOURCE.replace(*edit)))


def test_checkpoint_rejects_a_parameter_that_differs_beyond_seven_digits(tmp_path):
    def run_sweep(rho):
        channel = functools.partial(smc.GaussMarkovFading, rho)
        sweep(tmp_path, channel=channel, time_limit=1e-9)

    run_sweep(1 - 2**-23)
    with pytest.raises(ValueError, match="beyond its seventh digit"):
        run_sweep(1 - 2**-24)


def test_code_that_changes_places_is_refused(tmp_path):
    def run(first, second):
        models = {"a": with_memory(first)["model"], "b": with_memory(second)["model"]}
        sweep(tmp_path, None, lambda model: model(0.5, 1), {"model": models}, time_limit=1e-9)

    run(1, 2)
    with pytest.raises(ValueError, match="the code of your model differs"):
        run(2, 1)


def test_an_edit_is_still_noticed_after_an_upgrade(tmp_path, monkeypatch):
    def record(code):
        with storage.Checkpoint(tmp_path, {"key": 0}, {"code": code}) as saved:
            saved.add("owner", code)

    record("old")
    monkeypatch.setattr(smc, "__version__", "99")
    with pytest.warns(UserWarning, match="cannot be seen"):
        record("new")
        with pytest.raises(ValueError, match="code differs"):
            record("edited")


def test_the_work_of_another_run_in_the_directory_is_refused(tmp_path):
    sweep(tmp_path / "ours")
    sweep(tmp_path / "theirs", smc.psk(2))
    shutil.copy(stray := max(tmp_path.glob("theirs/work-*")), tmp_path / "ours")
    with pytest.raises(ValueError, match=f"{stray.name} was made with other settings"):
        sweep(tmp_path / "ours")


def test_damaged_settings_cost_no_work(tmp_path, monkeypatch):
    first, file = sweep(tmp_path), tmp_path / "settings.npz"
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"settings\.npz is truncated"):
        sweep(tmp_path)
    file.unlink()
    with pytest.raises(ValueError, match="other settings"):
        sweep(tmp_path, smc.psk(2))
    monkeypatch.setattr("jaxsmc.sweeps.api.TaskFactory.make_rate_task", None)
    assert sweep(tmp_path).identical(first)


def test_a_heat_map_with_an_infinite_label():
    table = sweep(None, smc.psk, axes={"M": [2, 4], "snr_db": [0, 1, 2]})
    table = table.assign_coords(snr_db=[0, 1, np.inf])
    ax = smc.plot_heatmap(table, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.0", "1.0", "inf"]


def test_a_short_logarithmic_axis_shows_its_labels():
    table = sweep(None, smc.psk, axes={"M": [2, 4], "snr_db": [0, 1, 2]})
    ax = smc.plot_heatmap(table.assign_coords(snr_db=[2, 8, 64]), ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["2", "8", "64"]
