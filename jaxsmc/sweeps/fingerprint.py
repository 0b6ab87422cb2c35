"""What distinguishes the work on one grid from that on any other."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsmc.filters import members
from jaxsmc.filters.edits import track_method, track_model
from jaxsmc.filters.tracing import find_user_code, get_signature, split_arrays
from jaxsmc.model import Model
from jaxsmc.rates.link import step_shapes
from jaxsmc.source import Source
from jaxsmc.storage.checkpoint import PARAMETER_DIGEST
from jaxsmc.storage.settings import Settings, describe, digest
from jaxsmc.sweeps.axes import Axes

_FLOAT64_DROPPED_BITS = 10  # which may differ between the linear algebra libraries of two hosts


def identify(axes: Axes, method: Any, with_code: bool) -> tuple[Settings, Settings]:
    """Return the settings, and the code if `with_code`. It makes, and so checks, every point.

    The settings are the first point in full, and a digest of them all, to seven digits. The code
    holds digests of what those do not show: the further digits, and what the user's own classes and
    functions compute.
    """
    latest: dict[str, tuple[Any, str, bool]] = {}  # adjacent points often share a source
    digests_by_structure: dict[Hashable, str] = {}
    code_digests, parameter_hash = [], hashlib.sha256()
    method_has_code = _has_user_code(method)

    def describe_point(**roles: Any) -> Settings:
        for role, value in roles.items():
            if role not in latest or latest[role][0] is not value:
                arrays, static = split_arrays(value) if with_code else ([], None)
                latest[role] = value, describe(value), with_code and bool(find_user_code(static))
                for array in filter(eqx.is_inexact_array, arrays):
                    parameter_hash.update(_get_significant_bytes(np.asarray(array)))
        if (with_code and method_has_code) or any(has_code for *_, has_code in latest.values()):
            arrays, static = split_arrays(roles)
            if (structure := (static, get_signature(arrays))) not in digests_by_structure:
                digests_by_structure[structure] = _fingerprint_point(method, **roles)
            code_digests.append(digest([digests_by_structure[structure], *_describe_host(**roles)]))
        return {role: text for role, (_, text, _) in latest.items()}

    labels = {f"axis {name}": describe(list(axis)) for name, axis in axes.axes.items()}
    first_roles = axes.at(0, dict)
    first = axes.at(0, describe_point)
    first_digest = axes.at(0, lambda **_: _fingerprint_point(method, **first_roles))
    points = (axes.at(index, describe_point) if index else first for index in range(axes.size))
    settings = labels | first | {"digest of all points": digest(map(str, points))}
    if (
        axes.size > 1
        and axes.at(0, lambda **_: _fingerprint_point(method, **first_roles)) != first_digest
    ):
        raise ValueError(
            "making a later point changed what the first point's model computes. Pass each axis "
            "value to the model as a field, and do not assign it to a global or a class attribute"
        )
    code = {"the code of your model": digest(code_digests)}
    return settings, code | {PARAMETER_DIGEST: parameter_hash.hexdigest()[:20]} if with_code else {}


def _has_user_code(tree: Any) -> bool:
    return bool(find_user_code(split_arrays(tree)[1]))


def _get_significant_bytes(array: np.ndarray) -> bytes:
    if array.real.dtype != np.float64:
        return array.tobytes()
    bits = np.frombuffer(array.tobytes(), np.uint64) + (1 << _FLOAT64_DROPPED_BITS - 1)
    return (bits >> _FLOAT64_DROPPED_BITS).tobytes()


def _fingerprint_point(method: Any, source: Source, channel: Model, auxiliary: Any = None) -> str:
    digests = [track_model(channel, source), track_method(method, auxiliary or channel)]
    if _has_user_code(auxiliary):
        digests.append(track_model(auxiliary, None, *step_shapes(source, channel)))
    return digest(digests)


def _describe_host(source: Source, **models: Model) -> Iterator[str]:
    """Yield the results of the user's members that run on the host, and so have no jaxpr."""
    values = {"marginal": source.marginal, "period": int(getattr(source, "period", 8))}
    for owner in _list_modules((source, *models.values())):
        is_model = isinstance(owner, Model)
        signatures = members.HOST_MODEL_MEMBERS if is_model else members.HOST_SOURCE_MEMBERS
        for name, signature in signatures.items():
            defining_class = next((cls for cls in type(owner).__mro__ if name in vars(cls)), None)
            if defining_class and _has_user_code(defining_class):
                result = members.call_member(owner, name, signature, values)
                yield f"{name}={describe(result)}"
                if isinstance(result, Model):
                    yield track_model(result, source)


def _list_modules(tree: Any) -> Iterator[Model | Source]:
    """Yield the models and sources in `tree`, including those inside others."""
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, Model | Source)):
        if isinstance(node, Model | Source):
            yield node
            yield from _list_modules(list(vars(node).values()))
