"""The key-value store of the `jax.distributed` coordinator, which carries every message.

Unlike a collective, it needs no device, no NCCL or Gloo connection, and has no deadline.
"""

import atexit
import functools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from jaxsmc.errors import PeerLost

POLL_SECONDS = 0.1


@contextmanager
def _connect() -> Iterator[Any]:
    from jax._src.distributed import global_state  # JAX has no public accessor for the client

    try:
        yield global_state.client
    except jax.errors.JaxRuntimeError as error:
        raise PeerLost(f"another process of this job was lost ({error})") from None


class Directory:
    """The keys under one prefix. Methods raise `PeerLost` if the coordinator is unreachable."""

    def __init__(self, name: str):
        self._path = f"jaxsmc/{name}"

    def write(self, key: str, value: bytes) -> None:
        with _connect() as client:
            client.key_value_set_bytes(f"{self._path}/{key}", value, allow_overwrite=True)

    def read(self, key: str) -> bytes | None:
        with _connect() as client:
            try:
                return client.key_value_try_get_bytes(f"{self._path}/{key}")
            except jax.errors.JaxRuntimeError as error:
                if not str(error).startswith("NOT_FOUND"):
                    raise
                return None

    def release(self) -> None:
        """The last process to call this deletes the keys from the coordinator's memory."""
        with _connect() as client:
            if client.key_value_increment(f"{self._path}/released", 1) == jax.process_count():
                client.key_value_delete(self._path)


_EXITS = Directory("exits")


def announce_exit() -> None:
    with suppress(PeerLost):
        _EXITS.write(str(jax.process_index()), b"exited")


def has_exited(process_index: int) -> bool:
    return _EXITS.read(str(process_index)) is not None


@functools.cache
def register_exit_barrier() -> None:
    """At exit, wait for all processes without a timeout.

    JAX's own barrier, which runs next, aborts a process that is 300 s later than the first.
    """
    process_count = jax.process_count()

    @atexit.register
    def wait_for_processes() -> None:
        if not jax.distributed.is_initialized():
            return
        announce_exit()
        if hasattr(sys, "last_exc") and not isinstance(sys.last_exc, PeerLost):
            return  # after a crash the others may be blocked in a collective of the caller's
        with suppress(PeerLost):
            for index in range(process_count):
                while not has_exited(index):
                    time.sleep(POLL_SECONDS)
