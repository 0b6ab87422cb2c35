"""The caches that outlive a call. Each is bounded, and `clear_caches` empties them all."""

import gc
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path

import jax

_MAPS_FILE = Path("/proc/self/maps")
_MAP_CHECK_INTERVAL_SECONDS = 5.0
_MAX_NEW_MAPS = 2**14  # about 1 GB of compiled programs
_MISSING = object()

_all_caches: "weakref.WeakSet[BoundedCache]" = weakref.WeakSet()
_next_map_check_time = 0.0
_map_count_after_clear = 0


class BoundedCache[Value]:
    """A thread-safe cache that evicts its least recently used entry beyond `max_size`."""

    def __init__(self, max_size: int):
        self._max_size = max_size
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.RLock()
        _all_caches.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value of `key`. If two threads compute it at once, both get the first one."""
        with self._lock:
            if (value := self._entries.get(key, _MISSING)) is not _MISSING:
                self._entries.move_to_end(key)
                return value  # type: ignore[return-value]
        computed = compute()
        with self._lock:
            stored = self._entries.setdefault(key, computed)
            if len(self._entries) > self._max_size:
                self._entries.popitem(last=False)
        return stored

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def clear_caches() -> None:
    """Discard every trace and compiled program of JAX, and every `BoundedCache` entry."""
    for cache in list(_all_caches):
        cache.clear()
    jax.clear_caches()
    gc.collect()  # traces are in reference cycles, and hold copies of the user's NumPy arrays


def limit_memory_maps() -> None:
    """Clear the caches once the process has gained `_MAX_NEW_MAPS` memory maps since the last time.

    A program compiled for the CPU holds dozens of maps, and XLA aborts the process at Linux's
    limit of 65,530. JAX bounds its own caches by entry count only, which allows more.
    """
    global _next_map_check_time, _map_count_after_clear
    if (now := time.monotonic()) < _next_map_check_time:
        return
    _next_map_check_time = now + _MAP_CHECK_INTERVAL_SECONDS
    with suppress(OSError):  # not Linux
        if count_memory_maps() > _map_count_after_clear + _MAX_NEW_MAPS:
            clear_caches()
            _map_count_after_clear = count_memory_maps()


def count_memory_maps() -> int:
    return _MAPS_FILE.read_bytes().count(b"\n")
