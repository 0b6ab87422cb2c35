"""Time limits, progress, and the sharing of chains between points."""

import functools
import itertools
import types

import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc.rates.adaptive import dispatcher, progress, scheduler
from jaxsmc.rates.adaptive.tasks import TaskFactory
from jaxsmc.sweeps import cells

QPSK = smc.psk(4)
WALK = functools.partial(smc.WienerPhaseNoise, 0.5)


@pytest.fixture
def clock(monkeypatch):
    """A clock that only jobs advance, by one second for each 10^6 of work."""
    clock, run_jobs = types.SimpleNamespace(seconds=0.0), dispatcher.run_jobs
    clock.monotonic = lambda: clock.seconds

    def run_and_advance(key, kind, jobs, *rest):
        means = run_jobs(key, kind, jobs, *rest)
        clock.seconds += len(means) * kind.work / 1e6
        return means

    monkeypatch.setattr(dispatcher, "run_jobs", run_and_advance)
    monkeypatch.setattr(dispatcher, "_SUBMISSION_WORK", 0)
    monkeypatch.setattr("jaxsmc.workers.num_cores", lambda: 1)
    for module in scheduler, progress:
        monkeypatch.setattr(module, "time", clock)
    return clock


def set_window_size(monkeypatch, size):
    for module in scheduler, cells:
        monkeypatch.setattr(module, "get_window_size", lambda: size)


def run_sweep(key, **options):
    axes = {"snr_db": np.linspace(-10, 10, 24)}
    return smc.sweep(key, QPSK, WALK, axes, tol=0.003, **options)


@pytest.mark.parametrize("window_size", [6, 512])
def test_a_time_limit_gives_every_point_an_interval_and_names_the_time_needed(
    key, clock, monkeypatch, window_size
):
    set_window_size(monkeypatch, window_size)
    whole, total_seconds = run_sweep(key), clock.seconds
    with pytest.warns(smc.AccuracyWarning, match="allow more time") as caught:
        table = run_sweep(key, time_limit=0.3 * total_seconds)
    assert not table.converged.all() and (table.upper - table.lower < 0.08).all()
    assert (abs(table.bits - whole.bits) < 1.5 * (table.upper - table.lower)).all()
    missing_seconds = float(str(caught[0].message).split("needs about ")[1].split(" s ")[0])
    assert 0.5 < missing_seconds / (0.7 * total_seconds) < 2
    assert run_sweep(key, time_limit=10 * total_seconds).equals(whole)


def test_progress_follows_the_fraction_of_the_time(key, clock, monkeypatch):
    set_window_size(monkeypatch, 8)
    show, history = progress.Progress.show, []

    def show_and_record(self, bar, controllers):
        show(self, bar, controllers)
        history.append((clock.seconds, bar.n, bar.postfix))

    monkeypatch.setattr(progress.Progress, "show", show_and_record)
    run_sweep(key)
    seconds, fractions, texts = zip(*history, strict=True)
    assert np.abs(np.array(fractions) - np.array(seconds) / clock.seconds).max() < 0.25
    assert fractions[-1] == 1 and "left" in texts[len(texts) // 2]


def test_windows_partition_the_grid_and_each_spans_it(monkeypatch):
    set_window_size(monkeypatch, 100)
    windows = scheduler.split_into_windows(range(1000))
    assert sorted(itertools.chain(*windows)) == list(range(1000))
    for window in map(np.array, windows):
        assert set(window // 100) == set(range(10)) and len(set(window % 10)) > 5


def test_points_share_a_template_only_if_they_lead_to_the_same_filters():
    def count_templates(source, channels):
        factory = TaskFactory(None)
        tasks = [factory.make_rate_task(source, each, "joint", False) for each in channels]
        for task, channel in zip(tasks, channels, strict=True):
            alone = TaskFactory(None).make_rate_task(source, channel, "joint", False)
            programs = [t.template.get_program(t.sizes, 0) for t in (task, alone)]
            assert programs[0].signature is programs[1].signature
            assert (task.memory, task.link.lead) == (alone.memory, alone.link.lead)
        return len({task.template for task in tasks})

    steps, snrs = [0, 1e-7, 0.01, 0.05, 0.5, 0.6], [0, 1, 30]
    walks = list(itertools.starmap(smc.WienerPhaseNoise, itertools.product(steps, snrs)))
    assert count_templates(QPSK, walks) < len(walks)
    assert count_templates(QPSK, [WALK(0), smc.WienerPhaseNoise(0.45, 1)]) == 1
    count_templates(smc.qam(64), [smc.GaussMarkovFading(0.99, snr_db) for snr_db in (0, 30)])
    count_templates(smc.qam(64), [smc.ARMAPhaseNoise((), (1,), std, 20) for std in (0.01, 2)])
    switching = [smc.GilbertElliott(probability, 0.1) for probability in (0, 0.1, 1)]
    assert count_templates(smc.symbols(2), switching) == 3


@pytest.mark.parametrize("options", [{}, {"auxiliary": functools.partial(smc.ISI, [0.9])}])
def test_a_point_of_a_shared_template_has_its_own_values(key, options):
    def make_channel(echo, snr_db):
        return smc.ISI([1, echo], snr_db)

    axes, source = {"echo": [0.2, 0.9], "snr_db": [0, 5]}, smc.pam(2)
    point = smc.sweep(key, source, make_channel, axes, tol=0.02, **options).sel(echo=0.9, snr_db=5)
    if options:
        bounds = smc.auxiliary_bounds(
            key, source, make_channel(0.9, 5), smc.ISI([0.9], 5), tol=0.02
        )
        expected = [bounds.lower_bound.bits, bounds.upper_bound.bits]
    else:
        expected = smc.information_rate(key, source, make_channel(0.9, 5), tol=0.02).bits
    assert point.bits.values.tolist() == expected
