import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import jaxsmc as smc
from jaxsmc.rates.adaptive.checkpoints import SavedSamples
from jaxsmc.shaping.climb import Climb
from jaxsmc.storage import checkpoint as storage
from tests.models import Drift

AXES = {"sigma_w": [0.5, 1], "snr_db": [0, 5, 10]}
FORMATS = Path(__file__).parent / "formats"


def sweep(folder=None, seed=0, channel=smc.WienerPhaseNoise, axes=AXES, source=None, **options):
    key, source = jax.random.key(seed), source or smc.psk(4)
    return smc.sweep(key, source, channel, axes, checkpoint=folder, **options)


@pytest.fixture
def jobs(monkeypatch):
    """An entry for each step of a block of each job. Ctrl-C comes once there are `limit`."""

    class Jobs(list):
        limit = None

    seen, save = Jobs(), SavedSamples.save

    def count_and_save(self, ranges, results, seconds):
        save(self, ranges, results, seconds=1e9)
        for each in ranges:
            seen.extend([each.point] * (each.stop - each.start) * each.plan.options.block_length)
        if seen.limit and len(seen) >= seen.limit:
            seen.limit = None
            raise KeyboardInterrupt

    monkeypatch.setattr(SavedSamples, "save", count_and_save)
    return seen


def count(jobs, run):
    jobs.clear()
    return run(), len(jobs)


@pytest.mark.quick
def test_a_resumed_sweep_ends_as_an_unbroken_one(tmp_path, jobs):
    whole, total = count(jobs, sweep)
    for _ in range(2):
        jobs.clear()
        jobs.limit = total // 4
        with pytest.raises(smc.SweepInterrupted):
            sweep(tmp_path)
    resumed, rest = count(jobs, lambda: sweep(tmp_path))
    xr.testing.assert_identical(resumed, whole)
    assert 0 < rest < 0.6 * total
    again, rest = count(jobs, lambda: sweep(tmp_path))
    xr.testing.assert_identical(again, whole)
    assert rest == 0


def test_a_tighter_tolerance_builds_on_the_work_done(tmp_path, jobs):
    axes = {"sigma_w": [0.5], "snr_db": [10]}
    _, fresh = count(jobs, lambda: sweep(axes=axes, tol=0.0015))
    _, first = count(jobs, lambda: sweep(tmp_path, axes=axes, tol=0.002))
    tight, more = count(jobs, lambda: sweep(tmp_path, axes=axes, tol=0.0015))
    assert 0 < more < fresh - first / 2
    assert tight.converged.all() and (tight.upper - tight.lower <= 0.003).all()
    assert tight.bits.item() == pytest.approx(1.36298, abs=0.004)
    loose, more = count(jobs, lambda: sweep(tmp_path, axes=axes, tol=0.01))
    assert more == 0 and loose.bits.item() == tight.bits.item()


def test_a_full_checkpoint_still_keeps_finished_points(tmp_path, jobs, monkeypatch):
    monkeypatch.setattr(storage, "MOST_BYTES", 0)
    first = sweep(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 50_000
    again, rest = count(jobs, lambda: sweep(tmp_path))
    assert rest == 0 and again.identical(first)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 1}, "key differs"),
        ({"axes": {"snr_db": [0, 2]}}, r"axis snr_db differs \(\[0, 1\] there, \[0, 2\] here"),
        ({"source": smc.psk(8)}, "source differs"),
        ({"channel": lambda snr_db: smc.AWGN(snr_db + 1)}, "channel differs"),
        ({"channel": lambda snr_db: smc.AWGN(2 * snr_db)}, "all points differs"),
        ({"receiver": "bit"}, "receiver differs"),
        ({"method": smc.Bootstrap(8)}, "method differs"),
    ],
)
def test_other_settings_are_refused(tmp_path, other, message):
    options = {"channel": smc.AWGN, "axes": {"snr_db": [0, 1]}}
    sweep(tmp_path, **options)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(ValueError, match=f"other settings: .*{message}"):
        sweep(tmp_path, **options | other)
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.filterwarnings("ignore::jaxsmc.AccuracyWarning")
def test_an_edited_model_is_refused(tmp_path):
    def edition(factor):
        class Mine(Drift):
            def transition(self, key, state, x):
                return state + factor * self.step * jax.random.normal(key)

        channel = functools.partial(Mine, n0=1)
        return sweep(tmp_path, channel=channel, axes={"step": [0.5]}, time_limit=1e-9)

    edition(1.0)
    edition(1.0)
    with pytest.raises(ValueError, match="the code of your model differs"):
        edition(2.0)


def test_a_truncated_file_is_named_and_the_rest_still_serves(tmp_path):
    first = sweep(tmp_path)
    file = min(tmp_path.glob("work-*"))
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{file.name} is truncated.*only its work is done again"):
        sweep(tmp_path)
    file.unlink()
    assert sweep(tmp_path).identical(first)


def test_bad_places_are_refused_before_any_work(tmp_path, jobs):
    (notes := tmp_path / "notes.txt").write_text("mine")
    cases = {notes: "is a file", tmp_path: "holds other files", tmp_path / "a/b": "no folder"}
    for place, message in (cases | {True: "must be the path", "": "must be the path"}).items():
        with pytest.raises(ValueError, match=message):
            sweep(place)
    assert not jobs and list(tmp_path.iterdir()) == [notes]


def test_a_call_refused_before_any_work_leaves_the_folder_free(tmp_path):
    options = {"channel": smc.AWGN, "axes": {"snr_db": [0]}}
    with pytest.raises(ValueError, match="receiver must be"):
        sweep(tmp_path, receiver="bits", **options)
    assert sweep(tmp_path, receiver="bit", **options).converged.all()


def test_a_full_disk_does_not_cost_the_results(tmp_path, monkeypatch):
    write = storage._write

    def failing(file, tree):
        if file.name.startswith("work"):
            raise OSError(28, "No space left on device")
        write(file, tree)

    monkeypatch.setattr(storage, "_write", failing)
    with pytest.warns(UserWarning, match="No space left"):
        assert sweep(tmp_path).converged.all()


def shape(folder=None, **options):
    channel = smc.FiniteStateChannel([[[[1, 0]], [[0.5, 0.5]]]])
    key = jax.random.key(0)
    return smc.optimize_input(key, smc.symbols(2), channel, checkpoint=folder, **options)


@pytest.mark.long
def test_a_resumed_optimisation_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    whole, noted, note = shape(), [], Climb.note

    def interrupting(self, *arguments):
        noted.append(note(self, *arguments))
        if len(noted) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Climb, "note", interrupting)
    with pytest.raises(smc.OptimizationInterrupted):
        shape(tmp_path)
    for _ in range(2):
        resumed = shape(tmp_path)
        assert len(noted) == len(whole.history) + 1
        assert resumed.history.tolist() == whole.history.tolist() and resumed.rate == whole.rate
        np.testing.assert_array_equal(resumed.source.probabilities, whole.source.probabilities)
    further = shape(tmp_path, tol=0.002)
    assert further.converged and len(further.history) > len(whole.history)
    with pytest.raises(ValueError, match="optimizer differs"):
        shape(tmp_path, optimizer=optax.adam(0.04, b2=0.99))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jaxsmc.AccuracyWarning")
def test_an_optimiser_that_holds_a_key_resumes(tmp_path):
    noisy = optax.noisy_sgd(0.5, key=jax.random.key(1))
    shape(tmp_path, optimizer=noisy, max_steps=25)
    resumed, whole = (shape(place, optimizer=noisy, max_steps=50) for place in (tmp_path, None))
    assert resumed.history.tolist() == whole.history.tolist() and len(whole.history) == 3


@pytest.mark.quick
def test_a_checkpoint_of_format_1_resumes(tmp_path, jobs):
    shutil.copytree(FORMATS / "checkpoint-1", folder := tmp_path / "old")
    table = sweep(folder, axes={"sigma_w": [0.5], "snr_db": [0, 10]}, tol=0.02)
    assert not jobs
    np.testing.assert_array_equal(table.bits, smc.load(FORMATS / "sweep-1.npz").bits)
