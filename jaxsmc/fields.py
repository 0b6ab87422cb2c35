"""From the annotations of a model's fields to pytree leaves, so that new values never recompile."""

import dataclasses
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxsmc.checks import FLOAT64_REMEDY, MAX_RELATIVE_SPACING, as_array, compute_spacing, is_traced

# Annotations may be strings, so all are read as text.
_NUMERIC = re.compile(r"\b(float|complex|Array|ArrayLike|ndarray|NDArray)\b")
_CONTAINER = re.compile(r"\b(tuple|list|dict|Sequence|Mapping)\[", re.IGNORECASE)
_OTHER = re.compile(r"\b(Callable|ClassVar|InitVar|str)\b")


LeafConverter = Callable[[str, type | None, Any], Any]
_MAX_SHARED_LEAVES = 4096
_MIN_OFFSET = 1e3  # smaller values that nearly agree are ordinary, as probabilities are
shared_leaves: ContextVar[LeafConverter | None] = ContextVar("shared_leaves", default=None)
"""While it holds the result of `make_leaf_cache`, equal numbers become one array."""


def make_leaf_cache() -> LeafConverter:
    """Return a cached conversion, which is most of the time that a small model takes to build.

    It is not the default, since donating one model's arrays would then delete another's.
    """
    return lru_cache(_MAX_SHARED_LEAVES, typed=True)(_convert_leaf)


def _as_leaf(name: str, dtype: type | None, value: Any) -> Any:
    is_number = isinstance(value, int | float)
    return ((is_number and shared_leaves.get()) or _convert_leaf)(name, dtype, value)


def _convert_leaf(name: str, dtype: type | None, value: Any) -> Any:
    if value is None:
        return None
    try:
        if isinstance(value, str) or (dtype is float and jnp.iscomplexobj(value)):
            raise TypeError
        leaf = as_array(value) if dtype is None else jnp.asarray(value, dtype)
    except (TypeError, ValueError):
        kind = "a real number" if dtype is float else "a number or an array"
        raise ValueError(f"{name} must be {kind}; got {value!r}") from None
    if not is_traced(leaf) and np.isnan(np.asarray(leaf)).any():
        raise ValueError(f"{name} must be a number; got NaN")
    if leaf.size > 1 and not (isinstance(value, jax.Array) or is_traced(leaf)):
        _check_offset(name, np.asarray(value), leaf.dtype)
    return leaf


def _check_offset(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Refuse an array whose differences are lost beside a large common offset, in `dtype`."""
    if dtype.kind not in "fc" or not np.isfinite(values).all():
        return
    offset, spacing = np.abs(values).min(), compute_spacing(values).max()
    spread = np.abs(values - values.flat[0]).max()
    if offset > _MIN_OFFSET and 1e-13 * offset < spread < spacing / MAX_RELATIVE_SPACING:
        raise ValueError(
            f"{name} has values near {offset:.3g} that differ by {spread:.2g}, and float32 rounds "
            f"them to multiples of {spacing:.2g}. Subtract the offset, {FLOAT64_REMEDY}"
        )


class Plain(eqx.Module):
    """A module whose bound methods are Python's own.

    Equinox makes each a pytree as it is looked up, which took half the time of planning a point.
    """

    __getattribute__ = object.__getattribute__


def replaced(module: Any, **fields: Any) -> Any:
    """A copy of a module with other values in these fields, unchecked."""
    # Equinox takes what `copy.copy` makes to be still under construction, and keeps it for ever.
    made = object.__new__(type(module))
    vars(made).update(vars(module), **fields)
    return made


def parameter_field(name: str, annotation: Any, declared: Any) -> Any:
    """The field to replace `declared`, the class's own default or field; None to keep it."""
    options: dict[str, Any] = {"default": declared}
    if isinstance(declared, dataclasses.Field):
        if declared.metadata:  # static, or converted by its owner
            return None
        options = {key: getattr(declared, key) for key in ("default", "default_factory", "init")}
        options["kw_only"] = declared.kw_only
    elif eqx.is_array(declared):
        options = {"default_factory": lambda: declared}

    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    if text in ("int", "bool", "str"):
        return eqx.field(static=True, **options)
    kinds = set(_NUMERIC.findall(text))
    if not kinds or _OTHER.search(text):
        return None
    dtype = float if kinds == {"float"} else complex if kinds == {"complex"} else None
    converter = partial(_as_leaf, name, dtype)
    if _CONTAINER.search(text):
        return eqx.field(converter=partial(jax.tree.map, converter), **options)
    return eqx.field(converter=converter, metadata={"scalar": dtype is not None}, **options)
