import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import norm
from matplotlib.image import imread
from scipy.optimize import minimize_scalar

import jaxsmc as smc
from jaxsmc import cli
from jaxsmc.rates.adaptive.scheduler import Scheduler
from jaxsmc.shaping.climb import Climb
from jaxsmc.shaping.family import Family
from jaxsmc.shaping.objective import make_source
from tests.models import binary_symmetric
from tests.oracles import awgn_rate
from tests.shaping.exact import emissions_of, markov_rate

LEVELS = smc.Constellation(np.linspace(-1, 1, 8), normalize=False)
CAPACITIES = {10: 1.3161, 15: 1.8749}  # Chimmalgi, Schmalen and Aref, by 1 / sigma^2 in dB
NEEDS_METRIC = optax.GradientTransformationExtraArgs(
    lambda parameters: (), lambda gradient, state, parameters, *, metric, **_: (gradient, state)
)


def noisy(decibels):
    return smc.AWGN(decibels - 10 * np.log10(2))


def optimize(source, channel, *axes, **options):
    return smc.optimize_input(jax.random.key(0), source, channel, *axes, progress=False, **options)


def shape_levels(**options):
    return optimize(LEVELS, noisy(10), over="probabilities", **options)


def exact_rate(source, channel):
    return awgn_rate(source.points, np.asarray(source.probabilities), float(channel.snr_db))


def mean_energy(source):
    return float(source.marginal.probabilities @ np.abs(source.marginal.points) ** 2)


@pytest.mark.quick
def test_probabilities_reach_the_capacity():
    best = shape_levels()
    assert best.converged and exact_rate(best.source, noisy(10)) > CAPACITIES[10] - 0.003
    for rate, source in (best.start, LEVELS), (best.rate, best.source):
        assert rate.bits == pytest.approx(exact_rate(source, noisy(10)), abs=1e-4)
    np.testing.assert_array_equal(best.source.points, LEVELS.points)
    np.testing.assert_array_equal(best.source.labels, LEVELS.labels)


@pytest.mark.long
def test_a_grid_is_shaped_point_by_point_and_compiles_nothing_new(compilations):
    shape_levels()
    compilations.clear()
    grid = optimize(LEVELS, noisy, {"decibels": list(CAPACITIES)}, over="probabilities")
    assert not compilations and grid.converged.all()
    for decibels, capacity in CAPACITIES.items():
        assert exact_rate(grid.sel(decibels=decibels).source, noisy(decibels)) > capacity - 0.003
    assert (grid.rate["bits"] > grid.start["bits"]).all()
    assert grid.history.dims == ("decibels", "step")


@pytest.mark.long
def test_a_batch_of_points_reaches_the_same(monkeypatch):
    monkeypatch.setattr("jaxsmc.shaping.ascent.lanes", lambda: 2)
    grid = optimize(LEVELS, noisy, {"decibels": [10, 12, 15]}, over="probabilities")
    assert (grid.rate["bits"][::2] > np.array(list(CAPACITIES.values())) - 0.003).all()


def test_optimizer_that_reads_the_loss_reaches_the_capacity():
    best = shape_levels(optimizer=optax.contrib.momo(20.0))
    assert best.converged and exact_rate(best.source, noisy(10)) > CAPACITIES[10] - 0.003


def test_stalled_optimizer_is_not_converged():
    with pytest.warns(smc.AccuracyWarning, match="stalled 0.1.* bit below"):
        best = shape_levels(optimizer=optax.sgd(1e-6))
    assert not best.converged


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [(optax.scale(100.0), "the rate fell"), (optax.sgd(np.inf), "not finite")],
    ids=["downhill", "infinite"],
)
def test_divergence_is_named(optimizer, cause):
    with pytest.raises(ValueError, match=f"diverged: .*{cause}.*learning rate"):
        shape_levels(optimizer=optimizer)


def test_a_run_cut_short_says_so():
    with pytest.warns(smc.AccuracyWarning, match="stopped after 25 steps"):
        best = shape_levels(max_steps=25)
    assert not best.converged and best.rate.lower > best.start.upper


@pytest.fixture
def interrupted_in_round_3(monkeypatch):
    note = Climb.note

    def interrupting(climb, *arguments):
        if len(climb.scores) == 3:
            raise KeyboardInterrupt
        note(climb, *arguments)

    monkeypatch.setattr(Climb, "note", interrupting)


def test_an_interrupted_run_keeps_its_best(interrupted_in_round_3):
    with pytest.raises(smc.OptimizationInterrupted) as caught:
        shape_levels()
    best = caught.value.result
    assert not best.converged and len(best.history) == 3 and np.isnan(best.rate.bits)
    assert exact_rate(best.source, noisy(10)) > best.start.upper + 0.05


def test_a_rough_measurement_does_not_lose_the_result(monkeypatch):
    def interrupt_after_few_symbols(self, tasks, show_progress):
        tasks[0].rate = smc.Rate(0.5, 0.0, 3.0, 1.0, False)
        raise KeyboardInterrupt

    runs = iter([Scheduler.run_tasks, interrupt_after_few_symbols])
    monkeypatch.setattr(Scheduler, "run_tasks", lambda *arguments: next(runs)(*arguments))
    with pytest.raises(smc.OptimizationInterrupted) as caught:
        shape_levels()
    assert exact_rate(caught.value.result.source, noisy(10)) > CAPACITIES[10] - 0.003


FREE_QAM = smc.Constellation(2 * smc.qam(16).points, normalize=False)


@pytest.mark.parametrize(
    ("source", "over", "power", "peak", "symmetry"),
    [
        (smc.qam(16), None, None, 1.1, 4),
        (smc.qam(16), "probabilities", None, 1.3, 1),
        (FREE_QAM, None, 0.7, 1.0, 2),
        (FREE_QAM, "probabilities", 2.0, None, 1),
        (
            smc.MarkovSource(np.tile([[0.5, 0.5], [1, 0]], (2, 1)), smc.Constellation([0, 1])),
            None,
            None,
            1.7,
            1,
        ),
    ],
)
def test_all_parameters_meet_the_constraints(source, over, power, peak, symmetry):
    family, rng = Family(source, over, power, peak, symmetry), np.random.default_rng(0)
    for size in 0, 0.3, 2:
        moved = jax.tree.map(
            lambda a, size=size: np.float32(a + size * rng.standard_normal(np.shape(a))),
            family.first(),
        )
        made = make_source(family, moved)
        points, shares = np.asarray(made.points), np.asarray(made.marginal.probabilities)
        assert np.abs(points).max() < (peak or np.inf) + 1e-4
        assert mean_energy(made) < power + 1e-4 if power else abs(mean_energy(made) - 1) < 1e-4
        np.testing.assert_array_equal(made.probabilities == 0, source.probabilities == 0)
        distances = np.abs(points[:, None] * np.exp(2j * np.pi / symmetry) - points)
        assert distances.min(1).max() < 1e-5
        if symmetry > 1:
            np.testing.assert_allclose(shares[distances.argmin(1)], shares, rtol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("power", "peak"), [(0.25, None), (None, 0.5), (0.25, 3)])
def test_two_points_go_to_the_tighter_limit(power, peak):
    start = smc.Constellation([-0.1, 0.3], [0.3, 0.7], normalize=False)
    best = optimize(start, smc.AWGN(3), average_power=power, peak_amplitude=peak)
    assert exact_rate(best.source, smc.AWGN(3)) == pytest.approx(
        awgn_rate([-0.5, 0.5], [0.5, 0.5], 3), abs=0.003
    )
    assert mean_energy(best.source) < 0.2501


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (smc.qam(16), {"over": ["points", "labels"]}, "'probabilities', 'points'.*got 'labels'"),
        (smc.qam(16), {"over": "transitions"}, "got 'transitions'"),
        (smc.qam(16), {"over": []}, "over must name"),
        (smc.qam(16), {"over": 3}, "over must name.*got 3"),
        (smc.qam(16), {"average_power": 2}, "average_power=2 cannot be met.*normalize=False"),
        (smc.qam(16), {"peak_amplitude": 0.9}, "peak_amplitude=0.9 cannot be met"),
        (smc.qam(16), {"peak_amplitude": -1}, "peak_amplitude"),
        (smc.Constellation([0, 1]), {"peak_amplitude": 1.2, "over": "points"}, "origin"),
        (FREE_QAM, {"peak_amplitude": 2, "over": "probabilities"}, "has the amplitude 2.68"),
        (FREE_QAM, {"average_power": 0.5, "over": "probabilities"}, "average_power.*cannot be met"),
        (smc.qam(16), {"symmetry": 3}, "symmetry=3 cannot be met"),
        (smc.qam(16), {"optimizer": optax.adam}, "optimizer must be"),
        (smc.qam(16), {"optimizer": NEEDS_METRIC}, "optimizer cannot be used.*metric"),
        (smc.qam(16), {"receiver": "soft"}, "receiver"),
        (smc.gaussian(), {}, "nothing to shape"),
    ],
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(ValueError, match=message):
        optimize(source, smc.AWGN(10), **options)


@pytest.mark.long
def test_a_constrained_markov_source_reaches_the_capacity():
    start, channel = smc.MarkovSource(np.tile([[0.5, 0.5], [1, 0]], (4, 1))), binary_symmetric(0.05)
    best = optimize(start, channel)
    assert markov_rate(best.source.transitions, emissions_of(channel)) > 0.519684 - 0.0005
    assert not best.source.transitions[..., 1, 1].any()


class Saturating(smc.Model):
    """An amplifier that compresses its input, and then noise."""

    def initial(self, key):
        return ()

    def transition(self, key, state, x):
        return ()

    def emit(self, key, state, x):
        return jnp.tanh(x) + 0.2 * jax.random.normal(key)

    def log_likelihood(self, state, x, y):
        return norm.logpdf(y, jnp.tanh(x), 0.2)


@pytest.mark.long
def test_a_channel_of_ones_own():
    def rate(points):
        return awgn_rate(np.tanh(points), np.full(4, 0.25), -10 * np.log10(0.08))

    def loss(inner):
        return -rate(np.array([inner, -inner, (2 - inner**2) ** 0.5, -((2 - inner**2) ** 0.5)]))

    best = optimize(smc.pam(4), Saturating(), over="points")
    reached = rate(np.asarray(best.source.points))
    assert reached > -minimize_scalar(loss, bounds=(0, 1)).fun - 0.003 > best.start.upper
    assert best.rate.bits == pytest.approx(reached, abs=0.011)


class Quantising(Saturating):
    def emit(self, key, state, x):
        return jnp.round(super().emit(key, state, x))

    def log_likelihood(self, state, x, y):
        return jnp.log(norm.cdf(y + 0.5, jnp.tanh(x), 0.2) - norm.cdf(y - 0.5, jnp.tanh(x), 0.2))


class Looping(Saturating):
    def emit(self, key, state, x):
        halved = jax.lax.while_loop(lambda x: abs(x) > 9, lambda x: x / 2, x)
        return super().emit(key, state, halved)


@pytest.mark.parametrize(
    ("channel", "cause"), [(Quantising(), "`emit` jumps as x changes"), (Looping(), "while_loop")]
)
def test_sampling_with_no_gradient_is_refused(channel, cause):
    with pytest.raises(smc.ModelError, match=f"cannot be differentiated.*{cause}"):
        optimize(smc.pam(4), channel, over="points")


@pytest.mark.long
def test_the_bit_wise_rate_has_its_own_optimum():
    """With natural labels, the points must change places to get near the Gray mapping's rate."""
    key, channel = jax.random.key(1), smc.AWGN(3)
    start = smc.Constellation([-3, -1, 1, 3], labels=[[0, 0], [0, 1], [1, 0], [1, 1]])
    bit, joint = (optimize(start, channel, over="points", receiver=r) for r in ("bit", "joint"))
    other = smc.information_rate(key, joint.source, channel, receiver="bit", progress=False)
    assert bit.converged and bit.rate.lower > other.upper + 0.02


@pytest.mark.long
def test_pilots_and_symmetry_on_phase_noise():
    start, channel = smc.with_pilots(smc.pam(4), 4), smc.WienerPhaseNoise(0.3, 0)
    best = optimize(start, channel, over="probabilities", symmetry=2, tol=0.003)
    assert best.converged and best.rate.lower > best.start.upper
    assert best.source.data_share == 0.75 and mean_energy(best.source) == pytest.approx(1)
    shares = best.source.marginal.probabilities
    np.testing.assert_allclose(shares, shares[::-1], rtol=1e-5)


COMMAND = "optimize awgn --input 8pam --free-power --over probabilities --quiet"


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_command_writes_the_input_and_a_plot(in_empty_folder, capsys):
    assert cli.run(f"{COMMAND} --snr-db 3".split()) == 0
    assert list(pd.read_csv("constellation.csv"))[:3] == ["real", "probability", "bit_1"]
    frame = pd.read_csv("constellation.csv")
    rate = awgn_rate(frame.real, frame.probability.to_numpy(), 3)
    assert rate > exact_rate(smc.pam(8), smc.AWGN(3)) + 0.1
    assert f"{rate:.5f}"[:-2] in capsys.readouterr().out
    assert imread("constellation.png").std() > 0


def test_the_command_writes_each_point_of_a_grid(in_empty_folder):
    assert cli.run(f"{COMMAND} --snr-db 3,9.5 --out c.mat --plot p.svg".split()) == 0
    names = [f"{a}_snr_db={snr}.{b}" for a, b in (("c", "mat"), ("p", "svg")) for snr in (3, 9.5)]
    assert sorted(path.name for path in in_empty_folder.iterdir()) == names
    np.testing.assert_array_equal(smc.load_constellation(names[0]).labels, smc.pam(8).labels)


def test_the_interrupted_command_saves_its_best(in_empty_folder, interrupted_in_round_3):
    assert cli.run(f"{COMMAND} --snr-db 3".split()) == 130
    assert [path.name for path in in_empty_folder.iterdir()] == ["constellation.partial.csv"]
    assert pd.read_csv("constellation.partial.csv").probability[0] > 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--over phases", "--over must name some of"),
        ("--peak-amplitude 0.5", "--peak-amplitude 0.5 cannot be met"),
        ("--out c.txt", "--out must end in"),
        ("--plot missing/p.png", "--plot"),
    ],
)
def test_the_command_names_bad_options(in_empty_folder, capsys, options, message):
    assert cli.run(f"optimize awgn --snr-db 3 {options}".split()) == 2
    assert message in capsys.readouterr().err and not list(in_empty_folder.iterdir())
