"""The one file format: a .npz of plain arrays, with a JSON header that says what they are.

Nothing in a file is run. An object is rebuilt field by field, and only if the reader lists its
class. `schema` gives the stored names of classes and fields.
"""

import dataclasses
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmc.storage.schema import StoredClass, find_entry

FORMAT = 1
Classes = Sequence[type]


def _xarray() -> Any:
    import xarray  # which takes longer to load than a single rate takes to compute

    return xarray


def _encode(value: Any, arrays: dict[str, np.ndarray], classes: Classes) -> Any:
    """JSON's own values stand as they are. Any other is a dict from its kind to its parts."""

    def each(part: Any) -> Any:
        return _encode(part, arrays, classes)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(each, value))
    if isinstance(value, tuple):
        return {"tuple": each(list(value))}
    if isinstance(value, dict):
        return {"dict": {name: each(part) for name, part in value.items()}}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": each([list(value.shape), list(value.flat)])}
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name := str(len(arrays))] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "device_array": name}
    if isinstance(value, (_xarray().Dataset, _xarray().DataArray)):
        return {type(value).__name__: each(value.to_dict("array"))}
    if type(value) in classes:
        entry = _get_entry(type(value))
        fields = {
            name: getattr(value, attribute) if attribute else entry.constants[name]
            for name, attribute in entry.attributes.items()
        }
        return {"object": [entry.name, each(fields)]}
    raise ValueError(f"a {type(value).__name__} cannot be saved")


def _decode(value: Any, arrays: Any, classes: Classes) -> Any:
    def each(part: Any) -> Any:
        return _decode(part, arrays, classes)

    if not isinstance(value, dict):
        return list(map(each, value)) if isinstance(value, list) else value
    ((kind, parts),) = value.items()
    if kind == "dict":
        return {name: each(part) for name, part in parts.items()}
    makers: dict[str, Any] = {
        "tuple": tuple,
        "complex": lambda parts: complex(*parts),
        "bytes": bytes.fromhex,
        "objects": lambda parts: np.fromiter(parts[1], object).reshape(parts[0]),
        "array": lambda name: arrays[name],
        "device_array": lambda name: jnp.asarray(arrays[name]),
        "Dataset": _xarray().Dataset.from_dict,
        "DataArray": _xarray().DataArray.from_dict,
        "object": lambda parts: _rebuild_object(parts[0], parts[1], classes),
    }
    return makers[kind](each(parts))


def _get_entry(cls: type) -> StoredClass:
    if entry := find_entry(cls):
        return entry
    raise NotImplementedError(f"{cls} has no entry in jaxsmc.storage.schema.STORED_CLASSES")


def _rebuild_object(stored_name: str, fields: dict[str, Any], classes: Classes) -> Any:
    """Set the attributes to exactly `fields`: a constructor would normalize them again."""
    cls = {_get_entry(cls).name: cls for cls in classes}[stored_name]
    attributes = _get_entry(cls).attributes
    values = {attribute: fields[name] for name, attribute in attributes.items() if attribute}
    instance: Any = object.__new__(cls)
    for field in dataclasses.fields(cls):
        value = values[field.name] if field.name in values else _get_default(field)
        object.__setattr__(instance, field.name, value)
    return instance


def _get_default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        raise NotImplementedError(f"the field {field.name} is not stored and has no default")
    return field.default


def write(file: Any, kind: str, tree: Any, classes: Classes = ()) -> None:
    """To an open file."""
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "kind": kind, "content": _encode(tree, arrays, classes)}
    np.savez(file, jaxsmc=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@contextmanager
def _naming(file: Any, kind: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file} is truncated or damaged, or is not a {kind} of jaxsmc ({error})"
        ) from None


def read(file: Any, kind: str, classes: Classes = (), only: str | None = None) -> Any:
    """From a path or an open file. `only` names the one entry to read of a dict."""
    with _naming(file, kind), zipfile.ZipFile(file) as members:
        arrays = _Arrays(members)
        header = json.loads(arrays["jaxsmc"].tobytes())
        if header["format"] <= FORMAT and header["kind"] == kind:
            content = header["content"]
            return _decode(content["dict"][only] if only else content, arrays, classes)
    if header["format"] > FORMAT:
        raise ValueError(
            f"{file} has format {header['format']}, and this jaxsmc reads up to {FORMAT}; "
            "upgrade jaxsmc"
        )
    raise ValueError(f"{file} holds a {header['kind']}, and not a {kind}")


class _Arrays:
    def __init__(self, members: zipfile.ZipFile):
        self._members = members

    def __getitem__(self, name: str) -> np.ndarray:
        with self._members.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
