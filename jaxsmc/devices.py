"""Which of this process's devices do the work."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsmc.host_memory import read_memory_limit
from jaxsmc.keys import normalize_key
from jaxsmc.signals import handle_sigterm

Devices = tuple[Any, ...]
DeviceChoice = Any
"""None, "cpu", "gpu", "gpu:1", "gpu:0,2", a `jax.Device`, or a list of devices."""

_LANE = "lane"
_chosen: ContextVar[Devices | None] = ContextVar("devices", default=None)


def _of_platform(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def present() -> dict[str, list[Any]]:
    """This process's devices, by platform."""
    return {name: found for name in ("cpu", "gpu", "tpu") if (found := _of_platform(name))}


def _named(name: str) -> list[Any]:
    match = re.fullmatch(r"(cpu|gpu|cuda|tpu)(?::(\d+(?:,\d+)*))?", "".join(name.lower().split()))
    if not match:
        raise ValueError(f'device must be "cpu", "gpu", or numbered as "gpu:0,1"; got {name!r}')
    found = _of_platform(platform := match[1].replace("cuda", "gpu"))
    numbers = list(map(int, match[2].split(","))) if match[2] else range(max(len(found), 1))
    if max(numbers) >= len(found):
        try:
            jax.local_devices()
        except RuntimeError as error:  # one backend that fails to initialize hides all devices
            raise ValueError(f"device {name!r} is not available: {error}") from None
        names = [f"{kind}:{i}" for kind, own in present().items() for i in range(len(own))]
        hint = "; an NVIDIA GPU needs its driver, and jaxsmc installed with the extra [cuda]"
        raise ValueError(
            f"device {name!r} is not there: JAX finds only {', '.join(names)}"
            + hint * (platform == "gpu" and not found)
        )
    return [found[number] for number in numbers]


def find_devices(device: DeviceChoice) -> Devices:
    parts = device if isinstance(device, list | tuple) else [device]
    found = [each for p in parts for each in (_named(p) if isinstance(p, str) else [p])]
    is_own = all(isinstance(d, jax.Device) and d in _of_platform(d.platform) for d in found)
    if not is_own or len({each.platform for each in found}) != 1:
        raise ValueError(
            'device must be "cpu", "gpu", or some of jax.local_devices() of one kind; '
            f"got {device!r}"
        )
    return tuple(dict.fromkeys(found))


def devices() -> Devices:
    """Those asked for; else JAX's default device, if one is set; else all of the fastest kind."""
    default = jax.config.jax_default_device
    if chosen := _chosen.get():
        return chosen
    return find_devices(default)[:1] if default else tuple(jax.local_devices())


def _platform() -> str:
    return devices()[0].platform


def on_cpu() -> bool:
    return _platform() == "cpu"


@contextmanager
def using(device: DeviceChoice) -> Iterator[None]:
    """Inside, all work goes to `device`."""
    chosen = devices() if device is None else find_devices(device)
    is_default = not jax.config.jax_default_device and chosen[0] == jax.local_devices()[0]
    token = _chosen.set(chosen)
    try:  # naming the default device would compile everything again
        with nullcontext() if is_default else jax.default_device(chosen[0]):
            yield
    finally:
        _chosen.reset(token)


def on_host() -> AbstractContextManager:
    """Inside, small arrays stay on the CPU, where they need not wait for a busy accelerator."""
    hosts = [] if on_cpu() else _of_platform("cpu")
    return jax.default_device(hosts[0]) if hosts else nullcontext()


def on_device[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run `function` on its keyword argument `device`, with its first argument, a key, normalized.

    Under `jax.distributed`, whose own handler only records SIGTERM, that signal stops the call.
    """

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        sigterm_context = handle_sigterm() if jax.distributed.is_initialized() else nullcontext()
        with sigterm_context, using(options.get("device")):
            positional: Any = (*map(normalize_key, arguments[:1]), *arguments[1:])
            named: Any = {"key": normalize_key(options["key"])} if "key" in options else {}
            return function(*positional, **options | named)

    return run


def device_memory() -> float:
    """Return the bytes of memory of one device; on the CPU, at most the cgroup's limit."""
    return _read_device_memory(devices()[0])


@functools.cache
def _read_device_memory(device: Any) -> float:
    return (device.memory_stats() or {}).get("bytes_limit") or read_memory_limit()


def put_lanes(tree: Any) -> Any:
    """Host arrays on the devices, each of which gets an equal part of the first axis."""
    if len(chosen := devices()) == 1:
        return jax.device_put(tree)
    return jax.device_put(tree, NamedSharding(_mesh(chosen), PartitionSpec(_LANE)))


def across(chosen: Devices, function: Callable[..., Any], split: Sequence[bool]) -> Any:
    """`function` on each device, with its part of the first axis of the `split` arguments."""
    if len(chosen) == 1:
        return function
    lanes = PartitionSpec(_LANE)
    specs = tuple(lanes if is_split else PartitionSpec() for is_split in split)
    # The lanes never communicate, so there is nothing for the check of replication to find.
    return jax.shard_map(
        function, mesh=_mesh(chosen), in_specs=specs, out_specs=lanes, check_vma=False
    )


def _mesh(chosen: Devices) -> Mesh:
    return Mesh(np.array(chosen), (_LANE,))
