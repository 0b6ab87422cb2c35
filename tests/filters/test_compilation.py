import jax
import jaxlib.version
import pytest

from jaxsmc.compilation import REQUESTED_OPTIONS, select_options


@pytest.mark.quick
def test_installed_jaxlib_accepts_all_requested_options():
    assert select_options(REQUESTED_OPTIONS, "unverified", "") == REQUESTED_OPTIONS
    assert jax.jit(lambda x: x + 1, compiler_options=REQUESTED_OPTIONS)(1) == 2


def test_unverified_jaxlib_drops_unknown_names_and_values():
    unsupported = {"xla_no_such_option": True, "xla_gpu_enable_command_buffer": "NO_SUCH_COMMAND"}
    supported = {"xla_backend_optimization_level": 2}
    assert select_options(unsupported | supported, "unverified", "") == supported


def test_xla_flags_take_precedence_over_requested_options():
    flags = "--xla_gpu_autotune_level=4 --xla_gpu_enable_command_buffer="
    selected = select_options(REQUESTED_OPTIONS, jaxlib.version.__version__, flags)
    assert REQUESTED_OPTIONS.keys() - selected.keys() == {
        "xla_gpu_autotune_level",
        "xla_gpu_enable_command_buffer",
    }
