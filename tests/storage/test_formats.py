"""Files that each release wrote open whole. `write_formats.py` adds those of a new release."""

import json
import shutil
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsmc as smc
from jaxsmc.storage.settings import describe
from tests.storage import cases
from tests.storage.public_values import get_public_values

FORMATS = Path(__file__).parent / "formats"
EXPECTED = {
    path.parent.name: json.loads(path.read_text()) for path in FORMATS.glob("*/expected.json")
}
NO_TIME = 1e-9  # a time_limit within which nothing can be computed
ESTIMATE_FIELDS = ["bits", "lower", "upper", "stderr", "converged", "method", "num_symbols"]

pytestmark = pytest.mark.filterwarnings("ignore:checkpoint .* is from other versions")
each_release = pytest.mark.parametrize("release", sorted(EXPECTED))


def parametrize_files(pattern):
    paths = sorted(FORMATS.glob(f"*/{pattern}"))
    assert paths, f"no file matches {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parts[-3]}-{path.name}")


@pytest.fixture(params=["installed_version", "later_version"])
def copy_checkpoint(request, tmp_path, monkeypatch):
    """A function that returns a copy of a stored checkpoint, and the result that its run gave."""
    if request.param == "later_version":
        monkeypatch.setattr(smc, "__version__", "99.0.0")

    def copy(release, name):
        directory = shutil.copytree(FORMATS / release / "checkpoints" / name, tmp_path / name)
        return directory, EXPECTED[release]["checkpoints"][name]

    return copy


@pytest.mark.quick
@each_release
def test_descriptions_are_those_of_the_release(release):
    objects = cases.make_described_objects()
    expected = EXPECTED[release]["descriptions"]
    assert {name: describe(objects[name]) for name in expected} == expected


@pytest.mark.quick
@parametrize_files("results/*.npz")
def test_result_loads_with_its_original_values(path):
    expected = EXPECTED[path.parts[-3]]["results"][path.stem]
    np.testing.assert_equal(get_public_values(smc.load(path)), expected)


@parametrize_files("results/*.npz")
def test_saving_a_loaded_result_reproduces_every_stored_name_and_array(path, tmp_path):
    smc.save(smc.load(path), tmp_path / "copy.npz")
    with np.load(path) as original, np.load(tmp_path / "copy.npz") as copy:
        assert copy["jaxsmc"].tobytes().decode() == original["jaxsmc"].tobytes().decode()
        for name in original:
            np.testing.assert_array_equal(copy[name], original[name], strict=True)


@parametrize_files("results/optimized_source_*.npz")
def test_loaded_source_equals_and_samples_like_a_new_one(path, key):
    source = smc.load(path).source
    expected = cases.SOURCES[path.stem.removeprefix("optimized_source_")]()
    assert eqx.tree_equal(source, expected, typematch=True, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(source.sample(key, 32), expected.sample(key, 32), atol=1e-6)


@each_release
def test_loaded_grid_selects_a_source_that_achieves_its_stored_rate(release, key):
    point = smc.load(FORMATS / release / "results/optimized_grid.npz").sel(snr_db=5)
    rate = smc.information_rate(key, point.source, smc.AWGN(5))
    assert rate.bits == pytest.approx(point.rate.bits, abs=1e-3)
    assert point.rate.bits > point.start.bits


@parametrize_files("results/achieved_*.npz")
def test_loaded_capture_result_has_its_fitted_channel_and_trace(path, key):
    result = smc.load(path)
    assert float(result.auxiliary.snr_db) == pytest.approx(result.parameters["snr_db"])
    _, y = smc.simulate(key, result.auxiliary, inputs=np.ones(4000, np.complex64))
    noise_variance = 10 ** (-result.parameters["snr_db"] / 10)
    assert np.mean(np.abs(y) ** 2) == pytest.approx(1 + noise_variance, abs=0.03)
    axes = Figure().subplots(1, 3)
    smc.plot_capture(result, axes)
    assert axes[0].has_data()
    assert np.mean(np.abs(result.trace.received) ** 2) == pytest.approx(1.1, abs=0.15)


@parametrize_files("sources/*")
def test_constellation_file_loads_as_its_source(path, key):
    expected = cases.SOURCES[path.stem]()
    if path.stem == "pilots":  # the file omits the pilots
        expected = smc.psk(4)
    source = smc.load_constellation(path)
    np.testing.assert_allclose(source.sample(key, 64), expected.sample(key, 64), atol=1e-5)
    for name in "points", "probabilities", "labels", "normalize":
        if hasattr(expected, name):
            np.testing.assert_allclose(getattr(source, name), getattr(expected, name), atol=1e-6)


@each_release
@pytest.mark.parametrize("name", cases.SWEEPS)
def test_finished_points_resume_without_computing(release, name, copy_checkpoint):
    checkpoint, expected = copy_checkpoint(release, name)
    table = cases.run_sweep(name, checkpoint, time_limit=NO_TIME)
    assert table.attrs["digest of all points"] == expected["attrs"]["digest of all points"]
    for field in ESTIMATE_FIELDS:
        assert table[field].values.tolist() == expected[field]["values"]


@each_release
def test_checkpoint_rejects_another_method(release, copy_checkpoint):
    checkpoint, _ = copy_checkpoint(release, "grid")
    with pytest.raises(ValueError, match="method differs"):
        cases.run_sweep("grid", checkpoint, method=smc.Grid(64))


@each_release
def test_interrupted_sweep_keeps_its_finished_point_and_completes(release, copy_checkpoint):
    checkpoint, expected = copy_checkpoint(release, "interrupted")
    assert expected["converged"]["values"] == [True, False]
    table = cases.run_interruptible_sweep(checkpoint)
    for field in ESTIMATE_FIELDS:
        assert table[field].values[0] == expected[field]["values"][0]
    assert table.converged.all()
    half_width = expected["upper"]["values"][1] - expected["bits"]["values"][1]
    assert table.bits.values[1] == pytest.approx(expected["bits"]["values"][1], abs=3 * half_width)


@each_release
@pytest.mark.filterwarnings("ignore::jaxsmc.AccuracyWarning")
@pytest.mark.parametrize("name", ["optimization", "optimization_stopped"])
def test_optimization_state_is_restored(release, name, copy_checkpoint):
    checkpoint, expected = copy_checkpoint(release, name)
    result = cases.run_optimization(checkpoint, max_steps=25)  # fewer than are stored
    assert len(expected["history"]) > 2
    assert result.history.tolist() == expected["history"]
    assert result.converged == expected["converged"] == (name == "optimization")
    np.testing.assert_allclose(result.source.probabilities, expected["source"], rtol=1e-6)
    assert result.rate.bits == pytest.approx(expected["rate"]["bits"], abs=2 * cases.TOL)


@each_release
def test_stopped_optimization_continues_to_the_capacity(release, copy_checkpoint):
    checkpoint, expected = copy_checkpoint(release, "optimization_stopped")
    result = cases.run_optimization(checkpoint)
    assert result.converged and result.history[:3].tolist() == expected["history"]
    np.testing.assert_allclose(result.source.probabilities, [0.6, 0.4], atol=0.03)
