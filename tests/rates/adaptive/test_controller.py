"""The whole controller, fed with synthetic block means in place of filters."""

import numpy as np
import pytest
from scipy.stats import binom

import jaxsmc as smc
from jaxsmc.rates.adaptive.controller import AdaptiveController, Limits
from jaxsmc.rates.adaptive.jobs import SCORED_BLOCKS
from jaxsmc.rates.adaptive.programs import CHAINS_PER_JOB
from jaxsmc.rates.adaptive.tasks import TaskFactory

QPSK, TRUE_RATE = smc.psk(4), 1.0
CHANNELS = {
    "grid": smc.WienerPhaseNoise(0.5, 10),
    "particles": smc.ARMAPhaseNoise((), (1,), 0.5, 10),
}


def draw_means(jobs, symbol_std, bias):
    """The second term has the bias `bias` / size. Its sign is that of a particle bracket."""
    scale, means = symbol_std / np.sqrt(jobs.plan.options.block_length), []
    for number in range(jobs.start, jobs.stop):
        rng = np.random.default_rng([int(jobs.task.name), number])
        own, control = scale * rng.normal(size=(2, CHAINS_PER_JOB, SCORED_BLOCKS))
        error = bias / jobs.config.sizes[1] * (1 if jobs.config.conditional else -1)
        means.append(np.stack([TRUE_RATE + own + control, 0 * own + error, 0 * own, control], -1))
    return np.array(means)


def run_controller(channel, seeds, tol, symbol_std, bias=0.0, budget=1e12):
    """Return the rates, and the work spent on each."""
    factory, limits = TaskFactory(None), Limits(tol, budget)
    tasks = [factory.make_rate_task(QPSK, CHANNELS[channel], "joint", False) for _ in seeds]
    for task, seed in zip(tasks, seeds, strict=True):
        task.set_name(str(seed))
    controller = AdaptiveController(tasks, limits, limits)
    while requests := controller.advance()[0]:
        for jobs in reversed(requests):
            controller.record(jobs, draw_means(jobs, symbol_std, bias))
    assert controller.num_open == 0
    return [task.rate for task in tasks], controller.spent_work


@pytest.mark.parametrize("symbol_std", [0.3, 0.5, 0.8])
def test_intervals_cover_despite_sequential_stopping(symbol_std):
    """The points stop after about 16 to 70 chains, where stopping early does most harm."""
    rates, _ = run_controller("grid", range(1500), 0.02, symbol_std)
    num_misses = sum(not rate.lower <= TRUE_RATE <= rate.upper for rate in rates)
    assert all(rate.converged for rate in rates)
    assert num_misses <= binom.isf(1e-6, len(rates), 0.05)  # 119; 90% coverage would give 150


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_point_is_decided_as_it_would_be_alone(channel):
    together, _ = run_controller(channel, range(40), 0.005, 0.5, bias=0.1)
    for seed in 0, 17, 39:
        assert run_controller(channel, [seed], 0.005, 0.5, bias=0.1)[0] == [together[seed]]


def test_work_grows_as_the_inverse_square_of_the_tolerance():
    for tol in 0.02, 0.005, 0.001:
        rates, _ = run_controller("grid", range(30), tol, 1.0)
        required_symbols = (1.96 / tol) ** 2
        assert 1 < np.mean([rate.num_symbols for rate in rates]) / required_symbols < 1.5


def test_particles_grow_until_the_bias_fits_and_most_chains_use_few():
    (rate,), (work,) = run_controller("particles", [0], 0.005, 1.0, bias=0.5)
    assert rate.converged and rate.method == "Guided(64) and Guided(256)"
    assert rate.bits == pytest.approx(TRUE_RATE, abs=0.01)
    assert work < rate.num_symbols * 256  # each symbol would cost over twice that at full size


def test_an_exhausted_budget_names_the_budget_that_suffices():
    (rate,), (work,) = run_controller("grid", [0], 0.002, 1.0, budget=1e7)
    assert not rate.converged and work <= 1e7
    advised = float(rate.message.split("to about ")[1].split(",")[0])
    (_,), (required,) = run_controller("grid", [0], 0.002, 1.0)
    assert 0.5 < advised / required < 2
