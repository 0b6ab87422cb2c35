from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmc.filters.loop_invariants import hoist_stateless_work

INITIAL_STATE = np.linspace(0, 1, 5, dtype=np.float32)


def advance_state(scale, state, inputs):
    key, y = inputs
    uniform, noise = jax.random.uniform(key), jax.random.normal(key, state.shape)
    state = jnp.tanh(state * jnp.sin(scale) + jnp.cos(scale * y.real) * uniform + noise)
    return state, {"sum": state.sum(), "is_positive": y.imag > 0, "scale": scale, "one": 1}


def make_inputs(key):
    return jax.random.split(key, 7), jax.random.normal(key, (7,), jnp.complex64)


def scan_hoisted(body, state, inputs):
    body, inputs = hoist_stateless_work(body, state, inputs)
    return jax.lax.scan(body, state, inputs)


def test_hoisting_preserves_results_and_gradients_under_vmap(key):
    def run(scan, scale):
        state, outputs = scan(partial(advance_state, scale), INITIAL_STATE, make_inputs(key))
        return state.sum(), outputs

    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(partial(run, scan), has_aux=True)))(jnp.arange(3.0))
        for scan in (scan_hoisted, jax.lax.scan)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_scalar_work_leaves_the_loop_and_array_work_stays(key):
    body, inputs = hoist_stateless_work(
        partial(advance_state, jnp.float32(2)), INITIAL_STATE, make_inputs(key)
    )
    program = str(jax.make_jaxpr(body)(INITIAL_STATE, jax.tree.map(lambda a: a[0], inputs)))
    assert " sin " not in program and " cos " not in program
    assert " tanh " in program and " erf_inv " in program


def test_state_type_is_promoted_as_in_scan():
    state, _ = scan_hoisted(lambda total, x: (total + x, None), 0, jnp.array([0.5, 0.25]))
    assert state == 0.75


def test_body_that_ignores_its_inputs_runs_every_step():
    assert scan_hoisted(lambda count, _: (count + 1, None), jnp.int32(0), jnp.zeros(6))[0] == 6


def test_effects_stay_in_the_loop():
    calls = []

    def body(state, _):
        jax.debug.callback(lambda: calls.append(None))
        return state, None

    scan_hoisted(body, jnp.zeros(()), jnp.zeros(3))
    jax.effects_barrier()
    assert len(calls) == 3
