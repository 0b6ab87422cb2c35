"""The axes of a grid, and the sources and channels at its points."""

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Self

import numpy as np
import xarray as xr

from jaxsmc.checks import tree_bytes
from jaxsmc.devices import on_host
from jaxsmc.fields import make_leaf_cache, shared_leaves
from jaxsmc.filters.tracing import split_arrays
from jaxsmc.model import Model
from jaxsmc.rates.rate import Rate
from jaxsmc.source import Source

MAX_POINTS = 1_000_000
FIELDS = tuple(field.name for field in dataclasses.fields(Rate) if field.compare)
_MAX_RECENT = 1024  # sources or channels, which many points may share
_MAX_KEPT_BYTES, _OBJECT_BYTES = 2**24, 2**10


def _list_values(name: str, axis: Any) -> Any:
    """Return the axis as a collection with a length, without reading one that is too long."""
    if isinstance(axis, str) or not isinstance(axis, Iterable) or getattr(axis, "ndim", 1) == 0:
        raise ValueError(f"the axis {name!r} must be a sequence or a dict; got {axis!r}: use [...]")
    if isinstance(axis, range):  # whose `len` can overflow
        axis = axis[: MAX_POINTS + 1]
    elif not isinstance(axis, Sized):
        axis = list(itertools.islice(axis, MAX_POINTS + 1))
    if len(axis) > MAX_POINTS:
        raise ValueError(
            f"the axis {name!r} has more than {MAX_POINTS:,} values, which is the limit on the "
            "points of a grid; use a larger step, or split it"
        )
    return axis


def read_axis(name: str, axis: Any) -> dict[Any, Any]:
    """The axis as a dict from labels to values."""
    if name in FIELDS:
        raise ValueError(f"the axis {name!r} has the name of a result; rename the parameter")
    axis = _list_values(name, axis)
    if not isinstance(axis, Mapping):
        if getattr(axis, "dtype", None) == np.float32:  # 0.1 is labelled 0.1, not 0.10000000149
            axis = np.asarray(axis).astype(str).astype(float)
        values = np.asarray(axis).tolist() if hasattr(axis, "ndim") else list(axis)
        if not all(np.isscalar(value) or getattr(value, "ndim", 1) == 0 for value in values):
            raise ValueError(
                f"the axis {name!r} holds values that are not single numbers or strings; "
                "give a dict from labels to values"
            )
        axis = {np.asarray(value).item(): value for value in values}
        if len(axis) < len(values):
            raise ValueError(f"the axis {name!r} repeats a value; give each once")
    if not axis:
        raise ValueError(f"the axis {name!r} is empty; give it at least one value")
    return dict(axis)


def _factory(role: str, given: Any, axes: dict[str, dict]) -> tuple[Any, set[str]]:
    """A function from a point's labels to its source or channel, or an error; and the axes read."""
    if isinstance(given, Source | Model) or not callable(given):
        return lambda labels: given, set()
    signature = inspect.signature(given)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    names = [name for name in axes if takes_any or name in signature.parameters]

    # Each point is made to be validated and again to be computed, unless it is among those kept.
    kept: dict[tuple, Any] = {}
    free_bytes = _MAX_KEPT_BYTES

    @functools.lru_cache(_MAX_RECENT)
    def make(*labels: Any) -> Any:
        nonlocal free_bytes
        if labels in kept:
            return kept[labels]
        made = given(**{name: axes[name][label] for name, label in zip(names, labels, strict=True)})
        if (free_bytes := free_bytes - _OBJECT_BYTES - tree_bytes(split_arrays(made)[0])) > 0:
            kept[labels] = made
        return made

    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        missing = ValueError(
            f"the {role} cannot be made from the axes ({error}); add that axis, or fix its value "
            "with functools.partial"
        )
        return missing, set(names)
    return lambda labels: make(*(labels[name] for name in names)), set(names)


def point_at(axes: Mapping[str, Any], index: int) -> dict[str, Any]:
    """The labels of the point with that number. The last axis varies fastest."""
    point = {}
    for name, labels in reversed(list(axes.items())):
        index, position = divmod(index, len(labels))
        point[name] = labels[position]
    return dict(reversed(point.items()))


def format_point(point: dict[str, Any]) -> str:
    return ", ".join(f"{name}={label}" for name, label in point.items())


class Axes:
    """Checked axes. Each of `roles` is an object, or a function of the axes that it names."""

    def __init__(self, axes: Any, **roles: Any):
        if not isinstance(axes, Mapping) or not axes:
            raise ValueError(f'axes must be a dict such as {{"snr_db": [0, 10]}}; got {axes!r}')
        self._leaf_cache = make_leaf_cache()
        axes = {name: _list_values(name, axis) for name, axis in axes.items()}
        self.size = math.prod(map(len, axes.values()))
        if self.size > MAX_POINTS:
            raise ValueError(
                f"axes has {self.size:,} points, and the limit is {MAX_POINTS:,}; split it"
            )
        self.axes = {name: read_axis(name, axis) for name, axis in axes.items()}
        self.labels = {name: list(axis) for name, axis in self.axes.items()}
        makers, read = zip(*(_factory(*role, self.axes) for role in roles.items()), strict=True)
        self._makers = dict(zip(roles, makers, strict=True))
        if unused := [name for name in self.axes if name not in set().union(*read)]:
            others = " nor the auxiliary model" * (len(roles) > 2)
            raise ValueError(
                f"neither the source nor the channel{others} has a parameter {unused[0]!r}; check "
                "its spelling, and pass a class or a function rather than an instance"
            )
        if errors := [maker for maker in makers if isinstance(maker, ValueError)]:
            raise errors[0]

    @classmethod
    def single(cls, **roles: Any) -> Self:
        """One point, and no axes."""
        made = object.__new__(cls)
        made.axes, made.labels, made.size, made._leaf_cache = {}, {}, 1, make_leaf_cache()
        made._makers = {role: lambda _, given=given: given for role, given in roles.items()}
        return made

    def at(self, index: int, function: Callable[..., Any]) -> Any:
        """`function` of the roles at one point. An error says where it arose."""
        point, token = point_at(self.labels, index), shared_leaves.set(self._leaf_cache)
        try:
            with on_host():
                return function(**{role: make(point) for role, make in self._makers.items()})
        except Exception as error:
            if point:
                error.add_note(f"(at {format_point(point)})")
            raise
        finally:
            shared_leaves.reset(token)


def rate_table(rates: list[Rate], axes: Mapping[str, Any], settings: dict[str, Any]) -> xr.Dataset:
    shape = [len(axis) for axis in axes.values()]
    columns = {}
    for name in FIELDS:  # text of fixed width would give every point the longest message's size
        values = [getattr(rate, name) for rate in rates]
        columns[name] = np.array(values, object if type(values[0]) is str else None).reshape(shape)
    # Labels that are not plain numbers or strings, such as tuples, are shown as text.
    coordinates = {
        name: [label if np.isscalar(label) else str(label) for label in axis]
        for name, axis in axes.items()
    }
    variables = {name: (list(axes), column) for name, column in columns.items()}
    return xr.Dataset(variables, coordinates, settings)
