"""What a result was computed from, as a flat dict of text and numbers."""

import dataclasses
import functools
import hashlib
import platform
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jaxlib
import numpy as np

import jaxsmc
from jaxsmc.devices import devices
from jaxsmc.storage.schema import StoredClass, derive_entry, find_entry

Settings = dict[str, Any]
_MOST_LISTED = 4096  # numbers of one array
_format_number = "{:.7g}".format


def digest(texts: Iterable[str]) -> str:
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(f"{text}\n".encode())
    return hashed.hexdigest()[:20]


def describe(value: Any) -> str:
    """All of an object's parameters, in the same words in every process.

    >>> import jaxsmc as smc
    >>> describe(smc.WienerPhaseNoise(0.1, 10))
    'WienerPhaseNoise(sigma_w=0.1, snr_db=10)'
    """
    return _select_formatter(type(value))(value)  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _select_formatter(cls: type) -> Callable[[Any], str]:
    """Dispatch once for each type, because a sweep describes every one of its points."""
    if cls in (float, complex):
        return _format_number
    if cls in (int, bool, str, type(None)):
        return repr
    if issubclass(cls, jax.Array | np.ndarray | np.generic):
        return _describe_array
    if entry := find_entry(cls):
        return _make_object_formatter(entry, object.__getattribute__)  # Equinox's is slow
    return _describe_other


@functools.lru_cache(1024)
def _make_dataclass_formatter(cls: type) -> Callable[[Any], str]:
    return _make_object_formatter(derive_entry(cls), getattr)


def _make_object_formatter(
    entry: StoredClass, get_attribute: Callable[[Any, str], Any]
) -> Callable[[Any], str]:
    attributes = tuple(entry.attributes.items())

    def format_object(value: Any) -> str:
        fields = []
        for name, attribute in attributes:
            field_value = get_attribute(value, attribute) if attribute else entry.constants[name]
            fields.append(f"{name}={describe(field_value)}")
        return f"{entry.name}({', '.join(fields)})"

    return format_object


def _describe_array(value: Any) -> str:
    dtype = value.dtype
    if not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return f"{jax.random.key_impl(value)} {jax.random.key_data(value).tolist()}"
    array = np.asarray(value)
    if array.size > _MOST_LISTED:
        return f"<array of shape {array.shape}, {digest([array.tobytes().hex()])}>"
    if array.dtype.kind in "fc":
        return _format_numbers(array.tolist(), array.ndim)
    return describe(array.tolist())


def _format_numbers(numbers: Any, depth: int) -> str:
    """Format floats or complex numbers in lists that are nested `depth` deep."""
    if depth == 0:
        return _format_number(numbers)
    if depth == 1:
        return f"[{', '.join(map(_format_number, numbers))}]"
    return f"[{', '.join([_format_numbers(row, depth - 1) for row in numbers])}]"


def _describe_other(value: Any) -> str:
    if isinstance(value, jax.Array):  # the type of a key or a tracer may not be a subclass
        return _describe_array(value)
    if isinstance(value, float | complex):
        return _format_number(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, dict):
        return ", ".join(f"{name}={describe(part)}" for name, part in value.items())
    if isinstance(value, functools.partial):
        return f"{describe(value.func)}({describe(value.args)}, {describe(value.keywords)})"
    if isinstance(value, type) and (entry := find_entry(value)):
        return entry.name
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if dataclasses.is_dataclass(value):
        return _make_dataclass_formatter(type(value))(value)  # type: ignore[arg-type]
    if isinstance(value, bytes):
        return digest([value.hex()])
    is_plain = type(value).__repr__ is not object.__repr__  # which would give an address
    return repr(value) if is_plain else type(value).__name__


def versions() -> Settings:
    """All that can change the random draws or their rounding."""
    return {
        "jaxsmc": jaxsmc.__version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "precision": "float64" if jax.config.jax_enable_x64 else "float32",
    }


def described(function: str, **arguments: Any) -> Settings:
    """Numbers and text stay as they are. An argument that is None is left out."""
    return {"function": function} | {
        name: value if type(value) in (int, float, str) else describe(value)
        for name, value in arguments.items()
        if value is not None
    }


def stamped(settings: Settings) -> Settings:
    """With the versions and the hardware."""
    chosen = devices()
    hardware = f"{len(chosen) * jax.process_count()} x {chosen[0].device_kind}"
    others = {"numpy": np.__version__, "python": platform.python_version(), "devices": hardware}
    return settings | versions() | others


def difference(ours: Settings, theirs: Settings) -> str:
    """The first setting that differs, in words; empty if there is none."""
    for name in ours | theirs:
        if (here := ours.get(name)) != (there := theirs.get(name)):
            here, there = (textwrap.shorten(str(value), 100) for value in (here, there))
            shown = f" ({there} there, {here} here)" if here != there else ""
            return f"{name} differs{shown}"
    return ""
