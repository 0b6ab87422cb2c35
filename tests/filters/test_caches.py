"""A result does not depend on earlier calls, and what those leave behind is bounded."""

import gc
import sys
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import signal, stats
from scipy.special import entr

import jaxsmc as smc
from jaxsmc import caches
from jaxsmc.filters import compiled, discovery, edits
from jaxsmc.filters.tracing import split_arrays
from jaxsmc.rates.adaptive.tasks import TaskFactory
from tests.models import Drift, Level


def make_square_law(config):
    """Return a new class, which reads `config.sigma` and, in a nested jit, `config.offsets`."""

    @jax.jit
    def get_offset(x):
        return jnp.asarray(config.offsets)[x.astype(int)]

    class SquareLaw(smc.Model):
        taps: jax.Array

        def initial(self, key):
            return jnp.zeros(len(self.taps))

        def transition(self, key, state, x):
            return jnp.roll(state, 1).at[0].set(x)

        def log_likelihood(self, state, x, y):
            return norm.logpdf(y, (self.taps @ state) ** 2 + get_offset(x), config.sigma)

    return SquareLaw


def assert_square_law_likelihood(model_class, config, taps, length):
    """Compare `Exact` with the sum over all input sequences."""
    y = np.random.default_rng(length).uniform(0, 2.5, length)
    inputs = np.arange(2**length)[:, None] >> np.arange(length) & 1
    means = signal.lfilter(taps, 1, inputs) ** 2 + config.offsets[inputs]
    expected = np.log(stats.norm.pdf(y, means, config.sigma).prod(1).mean())
    source = smc.Constellation([0, 1], normalize=False)
    result = smc.run_filter(
        jax.random.key(0), model_class(taps), y, source=source, method=smc.Exact()
    )
    tolerance = 1e-9 if jax.config.jax_enable_x64 else 1e-3
    assert float(result.log_likelihood) == pytest.approx(expected, abs=tolerance)


def test_trellis_depends_on_the_shape_of_an_unread_array():
    config = SimpleNamespace(sigma=0.7, offsets=np.zeros(2))
    model_class = make_square_law(config)
    for taps in [1.0], [1.0, 0.4, 0.2]:
        assert_square_law_likelihood(model_class, config, taps, 10)


CALLS = st.tuples(
    st.sampled_from([[1.0], [0.5, 0.4], [1.0, 0.4, 0.2]]),
    st.integers(4, 10),
    st.sampled_from(["none", "closure", "nested array", "class", "x64"]),
)


@pytest.mark.long
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=3,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(CALLS, min_size=4, max_size=4, unique_by=lambda call: call[2]))
def test_result_does_not_depend_on_earlier_calls(calls):
    config = SimpleNamespace(sigma=0.7, offsets=np.zeros(2))
    model_class = make_square_law(config)
    for taps, length, change in calls:
        config.sigma += 0.3 * (change == "closure")
        config.offsets[1] += change == "nested array"
        model_class = make_square_law(config) if change == "class" else model_class
        with jax.enable_x64(change == "x64"):
            assert_square_law_likelihood(model_class, config, taps, length)


class BinarySymmetric(smc.Model):
    stationary = True
    crossover = 0.1

    def initial(self, key):
        return ()

    def transition(self, key, state, x):
        return ()

    def emit(self, key, state, x):
        return x ^ jax.random.bernoulli(key, self.crossover).astype(x.dtype)

    def log_likelihood(self, state, x, y):
        return jnp.log(jnp.where(x == y, 1 - self.crossover, self.crossover))


def test_rate_follows_an_edited_class_attribute(key, monkeypatch):
    for crossover in 0.1, 0.4:
        monkeypatch.setattr(BinarySymmetric, "crossover", crossover)
        options = {"method": smc.Exact(), "num_symbols": 20_000}
        bits = smc.estimate_rate(key, smc.symbols(2), BinarySymmetric(), **options).bits
        assert bits == pytest.approx(
            1 - entr([crossover, 1 - crossover]).sum() / np.log(2), abs=0.05
        )


def test_sweep_rejects_a_factory_that_edits_shared_state(key, clear_calls, monkeypatch):
    def make_channel(crossover):
        monkeypatch.setattr(BinarySymmetric, "crossover", crossover)
        return BinarySymmetric()

    with pytest.raises(ValueError, match="Pass each axis value to the model as a field"):
        smc.sweep(key, smc.symbols(2), make_channel, {"crossover": [0.1, 0.4]})


@pytest.fixture
def clear_calls(monkeypatch):
    """Records each request to clear the caches, which would slow the other tests."""
    calls = []
    monkeypatch.setattr(edits, "clear_caches", lambda: calls.append(None))
    monkeypatch.setattr(edits, "_digests", {})
    monkeypatch.setattr(edits, "_latest_calls", {})
    return calls


def scale_on_host(value, array):
    shape = jax.ShapeDtypeStruct((), value.dtype)
    return jax.pure_callback(lambda v: np.asarray(v * array[-1], v.dtype), shape, value)


READERS = {
    "scalar": lambda array: lambda value: value * float(array[-1]),
    "large array": lambda array: lambda value: (value * array).sum(),
    "jit": lambda array: jax.jit(lambda value: value * float(array[-1])),
    "filter_jit": lambda array: eqx.filter_jit(lambda value: (value * array).sum()),
    "checkpoint": lambda array: jax.checkpoint(lambda value: value * float(array[-1])),
    "callback": lambda array: lambda value: scale_on_host(value, array),
}


@pytest.mark.parametrize("reader", READERS)
def test_edit_to_a_numpy_array_is_detected(reader, clear_calls):
    read = READERS[reader](array := np.ones(5000))

    class Edited(Level):
        def controls(self, previous, state, x, y):
            return read(state)

    model = Edited(0.5, 1, 1)
    digest = edits.track_model(model)
    assert edits.track_model(Edited(0.25, 2, 2)) == digest and not clear_calls
    held_trace = jax.make_jaxpr(read)(1.0)  # as a compiled filter would hold one
    array[-1] = 1 + 2**-23
    edits.track_model(model)
    assert clear_calls, held_trace


def test_static_fields_that_compare_equal_are_distinguished(clear_calls):
    class Filled(Level):
        fill: int = 1

        def controls(self, previous, state, x, y):
            return jnp.full(2, self.fill)

    digests = {edits.track_model(Filled(0.5, 1, 1, fill=fill)) for fill in (1, 1.0, True)}
    assert len(digests) == 3 and len(clear_calls) == 2


def test_edit_is_detected_when_the_model_is_next_used_inside_another(clear_calls):
    class Edited(Drift):
        pass

    edits.track_model(Edited(0.1, 1), smc.psk(4))
    Edited.transition = lambda self, key, state, x: state
    edits.track_model(smc.with_isi(Edited(0.1, 1), [1, 0.5]), smc.psk(4))
    assert clear_calls


def test_edit_to_a_statistic_or_a_priority_is_detected(clear_calls):
    model, factors = Level(0.5, 1, 1), [1, 1]
    resampling = smc.Resampling(priority=lambda state, step: factors[1] * state)

    def statistic(state):
        return factors[0] * state

    for call_count, index in enumerate([0, 0, 1]):
        factors[index] += 1
        edits.track_filter(model, None, None, np.zeros(3), statistic)
        edits.track_method(smc.Bootstrap(8, resampling=resampling), model)
        assert len(clear_calls) == call_count


def test_built_in_objects_are_not_traced():
    channel = smc.with_isi(smc.ARMAPhaseNoise([0.5], [1], 0.1, 10), [1, 0.5])
    assert edits.track_model(channel, smc.with_pilots(smc.qam(16).tuned(), 8)) == ""
    assert edits.track_method(smc.Guided(8, lookahead=smc.Lookahead(1)), channel) == ""


def test_states_that_differ_only_in_signs_have_distinct_hashes():
    bits = np.arange(2**20, dtype=np.int32)[:, None] >> np.arange(20, dtype=np.int32) & 1
    states = 1 - 2 * bits.astype(np.float32)
    assert len(np.unique(discovery._fingerprints(states, len(states)))) == len(states)


@pytest.mark.parametrize(
    ("source", "make_channel"),
    [
        (smc.psk(4), lambda value, snr_db: smc.WienerPhaseNoise(value, snr_db)),
        (smc.qam(64), lambda value, snr_db: smc.GaussMarkovFading(1 - value, snr_db)),
        (smc.pam(2), lambda value, snr_db: smc.ISI([1, 0.5, 0.5 - value], snr_db)),
        (smc.symbols(2), lambda value, _: smc.GilbertElliott(2 * value, 0.1)),
    ],
    ids=["wiener", "fading", "isi", "gilbert_elliott"],
)
def test_sweep_point_gets_the_filters_of_a_single_call(source, make_channel):
    def describe_task(factory, channel):
        task = factory.make_rate_task(source, channel, "joint", False)
        program = task.template.get_program(task.sizes, task.template.min_lag)
        return split_arrays(program.chain)[1], program.get_arrays(task.model_arrays)

    shared_factory = TaskFactory(None)
    for point in (0.5, 0), (0.01, 0), (0.01, 35), (0.02, 35), (0.25, 0):
        channel = make_channel(*point)
        structure, arrays = describe_task(shared_factory, channel)
        expected_structure, expected_arrays = describe_task(TaskFactory(None), channel)
        assert structure == expected_structure
        np.testing.assert_equal(arrays, expected_arrays)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_evicted_programs_release_their_memory_maps(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_PROGRAMS", 2)
    function = compiled.jit_bounded(lambda x: jnp.sin(x).sum())

    def count_maps_after(lengths):
        for length in lengths:
            function(np.ones(length)).block_until_ready()
        gc.collect()
        return caches.count_memory_maps()

    before = count_maps_after(range(1, 5))
    assert count_maps_after(range(5, 25)) - before < 20  # a program has at least three


def test_caches_are_cleared_once_when_memory_maps_run_short(monkeypatch):
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(None))
    monkeypatch.setattr(caches, "_map_count_after_clear", 0)
    for map_count, call_count in (10_000, 0), (20_000, 1), (21_000, 1):
        monkeypatch.setattr(caches, "count_memory_maps", lambda count=map_count: count)
        monkeypatch.setattr(caches, "_next_map_check_time", 0)
        caches.limit_memory_maps()
        assert len(calls) == call_count
