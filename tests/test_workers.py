import threading

import jax
import pytest

from jaxsmc.workers import run_all


@pytest.mark.quick
@pytest.mark.parametrize("progress", [False, True])
def test_tasks_end_whether_or_not_the_bar_is_shown(progress):
    results = []
    thread = threading.Thread(
        target=lambda: results.extend(run_all("tasks", [int, float], progress)), daemon=True
    )
    thread.start()
    thread.join(30)
    assert results == [0, 0.0]


@pytest.mark.parametrize("name", ["debug_nans", "disable_jit", "enable_x64"])
def test_workers_inherit_the_callers_jax_settings(name):
    def read_setting():
        return getattr(jax.config, f"jax_{name}")

    with getattr(jax, name)(True):
        assert run_all("tasks", [read_setting], False) == [True]
    assert run_all("tasks", [read_setting], False) == [False]
