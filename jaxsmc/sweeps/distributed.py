"""The processes that `jax.distributed` has joined. Each computes a subset of a grid's points."""

import io
import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from jaxsmc.errors import PeerLost
from jaxsmc.filters.streams import GOLDEN
from jaxsmc.storage import archive
from jaxsmc.storage.archive import Classes
from jaxsmc.sweeps import coordinator

_HEARTBEAT_SECONDS = 0.5
_MAX_MISSED_HEARTBEATS = 60  # well within the 100 s after which JAX aborts every process
_STOP_TIMEOUT_SECONDS = 10  # SLURM sends SIGKILL 30 s after SIGTERM by default
_FINISHED = b"finished"
_call_numbers = itertools.count()


def is_mine(index: int) -> bool:
    """Return whether this process computes the point with that index."""
    return int(index * GOLDEN % 1 * jax.process_count()) == jax.process_index()


class HeartbeatMonitor:
    """Exchanges the messages of one call, and detects a process that has stopped or died.

    Each process watches the heartbeat of the next, so the traffic is linear in their number.
    """

    def __init__(self) -> None:
        self._index, self._count = jax.process_index(), jax.process_count()
        self._directory = coordinator.Directory(f"calls/{next(_call_numbers)}")
        self._failure: str | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._exchange_heartbeats, daemon=True)
        self._thread.start()

    def _exchange_heartbeats(self) -> None:
        """Missed heartbeats are counted, not timed, so that a suspended job can continue."""
        neighbor, previous, missed_count = (self._index + 1) % self._count, None, 0
        try:
            for number in itertools.count():
                self._directory.write(f"heartbeat/{self._index}", b"%d" % number)
                has_exited = previous is None and coordinator.has_exited(neighbor)
                heartbeat = self._directory.read(f"heartbeat/{neighbor}")
                is_missed = heartbeat == previous and heartbeat not in (None, _FINISHED)
                previous, missed_count = heartbeat, missed_count + 1 if is_missed else 0
                if has_exited and heartbeat is None:
                    self._report_failure(f"process {neighbor} of this job exited before this call")
                elif missed_count == _MAX_MISSED_HEARTBEATS:
                    self._report_failure(
                        f"another process of this job was lost (process {neighbor} sent no "
                        f"heartbeat for {missed_count * _HEARTBEAT_SECONDS:g} s)"
                    )
                self._read_failure()
                if self._closed.wait(_HEARTBEAT_SECONDS):
                    return
        except PeerLost as error:
            self._failure = str(error)

    def _read_failure(self) -> None:
        if message := self._directory.read("failure"):
            self._failure = message.decode()

    def _report_failure(self, message: str) -> None:
        if not self._directory.read("failure"):
            self._directory.write("failure", message.encode())

    def report_stop(self) -> None:
        with suppress(PeerLost):
            self._report_failure(f"process {self._index} of this job stopped")

    def check_processes(self) -> None:
        """Raise `PeerLost` if a failure has been seen. It makes no request."""
        if self._failure:
            raise PeerLost(self._failure)

    def _send(self, topic: str, tree: Any, classes: Classes) -> None:
        archive.write(buffer := io.BytesIO(), "message", tree, classes)
        self._directory.write(f"{topic}/{self._index}", buffer.getvalue())

    def _receive(self, topic: str, index: int, classes: Classes) -> Any:
        data = self._directory.read(f"{topic}/{index}")
        return data and archive.read(io.BytesIO(data), "message", classes)

    def gather(self, topic: str, tree: Any, classes: Classes = ()) -> list[Any]:
        """Return every process's `tree`, waiting without a timeout while all are alive."""
        self._send(topic, tree, classes)
        trees: list[Any] = []
        while len(trees) < self._count:
            failure = self._failure  # read first: a message sent before the failure still counts
            if (received := self._receive(topic, len(trees), classes)) is not None:
                trees.append(received)
            elif failure:
                raise PeerLost(failure)
            else:
                time.sleep(coordinator.POLL_SECONDS)
        return trees

    def gather_partial(self, tree: Any, classes: Classes) -> list[Any]:
        """After a stop, return the `tree` of each process that sends one before the timeout."""
        deadline, trees = time.monotonic() + _STOP_TIMEOUT_SECONDS, dict[int, Any]()
        with suppress(PeerLost):
            self._send("partial", tree, classes)
            while len(trees) < self._count and time.monotonic() < deadline:
                time.sleep(coordinator.POLL_SECONDS)
                for index in set(range(self._count)) - trees.keys():
                    has_left = self._directory.read(f"heartbeat/{index}") == _FINISHED
                    has_left = has_left or coordinator.has_exited(index)
                    received = self._receive("partial", index, classes)
                    if received is not None or has_left:
                        trees[index] = received
        return list(filter(None, trees.values()))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with suppress(PeerLost):
            self._directory.write(f"heartbeat/{self._index}", _FINISHED)
            self._directory.release()


@contextmanager
def monitor_processes() -> Iterator[HeartbeatMonitor]:
    """Monitor the other processes during one call. An exception makes them raise `PeerLost`."""
    coordinator.register_exit_barrier()
    monitor = HeartbeatMonitor()
    try:
        yield monitor
    except BaseException:
        monitor.report_stop()
        raise
    finally:
        monitor.close()
