"""Operations that have one implementation for the CPU and another for accelerators.

Each is a JAX primitive that selects its implementation when the program is lowered. So a trace is
valid on every platform, and holds one equation where `lax.platform_dependent` would trace and
batch both implementations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Implementation = Callable[[Array], Array]


def select_cpu_implementation(cpu: Implementation, accelerator: Implementation) -> Implementation:
    """Return what the CPU runs. Tests replace this function, to run `accelerator` there."""
    return cpu


def define_operation(
    name: str, *, cpu: Implementation, accelerator: Implementation, dtype: Any = None
) -> Implementation:
    """Return a function of one array, whose result has the same shape.

    `cpu` and `accelerator` must return equal values, and treat all axes but the last as batch axes.
    With a `dtype` the result has that type and no gradient. Without one both must be the identity.
    """
    primitive = Primitive(f"jaxsmc_{name}")
    compiled = jax.jit(primitive.bind)

    def evaluate(value: Array) -> Array:
        with jax.disable_jit(False):
            return compiled(value)

    def run_on_cpu(value: Array) -> Array:
        return select_cpu_implementation(cpu, accelerator)(value)

    def batch(values: tuple[Array], axes: tuple[int]) -> tuple[Array, int]:
        if dtype is None:
            return primitive.bind(*values), axes[0]
        return primitive.bind(jnp.moveaxis(values[0], axes[0], 0)), 0

    lower = partial(mlir.lower_fun, multiple_results=False)
    mlir.register_lowering(primitive, lower(accelerator))
    mlir.register_lowering(primitive, lower(run_on_cpu), platform="cpu")
    batching.primitive_batchers[primitive] = batch
    if dtype is None:
        primitive.def_impl(lambda value: value)
        primitive.def_abstract_eval(lambda aval: aval)
        ad.deflinear2(primitive, lambda cotangent, _: [primitive.bind(cotangent)])
    else:
        primitive.def_impl(evaluate)
        primitive.def_abstract_eval(lambda aval: aval.update(dtype=dtype, weak_type=False))
        ad.defjvp(primitive, None)
    return primitive.bind
