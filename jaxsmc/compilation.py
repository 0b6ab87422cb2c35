"""The XLA options of the programs that jaxsmc compiles. No global setting is changed."""

import os
from collections.abc import Mapping
from typing import Any

import jaxlib.version
from jaxlib import xla_client

Options = dict[str, bool | int | str]

REQUESTED_OPTIONS: Options = {
    # On a CPU, level 3 takes up to three times as long to compile, and runs no faster.
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
    # With WHILE, a whole loop is one CUDA graph launch. This option does not accept "+WHILE".
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    # This GPU pass turns the slices of a scan into copies whose offsets the host computes at each
    # step, which keeps the loop out of the command buffer.
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
    # Float scatter-adds are sorted and summed in a fixed order; integer ones stay atomic.
    # xla_gpu_deterministic_ops would also disable the Triton matrix products.
    "xla_gpu_enable_scatter_determinism_expander": True,
    # Autotuning selects kernels by timing them, so two compilations can round differently.
    "xla_gpu_autotune_level": 0,
}

VERIFIED_JAXLIB_VERSIONS = ("0.11.2", "0.12.2")
"""These accept all of `REQUESTED_OPTIONS`, on every platform."""


def is_option_supported(name: str, value: bool | int | str) -> bool:
    """Return whether XLA compiles an empty program with this option.

    It uses a client of its own, because JAX's backends must not be initialized at import.
    """
    try:
        client: Any = xla_client.make_cpu_client()
        options = xla_client.CompileOptions()
        options.env_option_overrides = [(name, value)]
        client.compile_and_load("func.func @main() { return }", client.devices()[:1], options)
    except Exception:  # XLA rejected the option, or this jaxlib has another client interface
        return False
    return True


def select_options(
    requested: Mapping[str, bool | int | str], jaxlib_version: str, xla_flags: str
) -> Options:
    """Return the `requested` options that XLA accepts and that `xla_flags` does not set."""
    user_flags = {flag.removeprefix("--").partition("=")[0] for flag in xla_flags.split()}
    is_verified = jaxlib_version in VERIFIED_JAXLIB_VERSIONS
    return {
        name: value
        for name, value in requested.items()
        if name not in user_flags and (is_verified or is_option_supported(name, value))
    }


COMPILER_OPTIONS = select_options(
    REQUESTED_OPTIONS, jaxlib.version.__version__, os.environ.get("XLA_FLAGS", "")
)

QUICK_COMPILER_OPTIONS = COMPILER_OPTIONS | select_options(
    {"xla_backend_optimization_level": 0},
    jaxlib.version.__version__,
    os.environ.get("XLA_FLAGS", ""),
)
"""For programs that run for less time than they take to compile."""
