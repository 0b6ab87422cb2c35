"""SIGTERM, which schedulers send on cancellation, preemption and at a time limit."""

import _thread
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from jaxsmc.errors import PeerLost, Terminated

_RETRY_SECONDS = 0.05
_MAX_SIGACTION_BYTES = 512


class _SigtermHandler:
    """Raises one `KeyboardInterrupt`, so that SIGTERM saves everything that Ctrl-C saves."""

    def __init__(self) -> None:
        self.is_received = False
        self._interrupt: KeyboardInterrupt | None = None
        self._outer_error = sys.exception()
        self.previous_hook = sys.unraisablehook

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_received = True
        if not (self._interrupt or self._is_stopping()):
            self._interrupt = KeyboardInterrupt()
            raise self._interrupt

    def _is_stopping(self) -> bool:
        """Return whether the call is already saving its work, which must not be interrupted."""
        error = sys.exception()
        while error and error is not self._outer_error:
            if isinstance(error, KeyboardInterrupt | PeerLost):
                return True
            error = error.__context__
        return False

    def retry_interrupt(self, unraisable: Any) -> None:
        """Python discards an exception raised in a finalizer, or in JAX's collector callback."""
        if self._interrupt and unraisable.exc_value is self._interrupt:
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, [signal.SIGTERM]).start()
            self._interrupt = None
        else:
            self.previous_hook(unraisable)


@contextmanager
def override_handler(number: int, handler: Any) -> Iterator[None]:
    """Install `handler`, then restore both the Python handler and the native one.

    `jax.distributed.initialize` installs a native handler, which the `signal` module does not see.
    """
    sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: None
    native_action = ctypes.create_string_buffer(_MAX_SIGACTION_BYTES)
    sigaction(number, None, native_action)
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)
        sigaction(number, native_action, None)


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """On SIGTERM, interrupt the block, call any previous Python handler, and raise `Terminated`.

    It has no effect when nested, outside the main thread, or if SIGTERM is ignored.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous is signal.SIG_IGN or isinstance(previous, _SigtermHandler):
        yield
        return
    handler, result = _SigtermHandler(), None
    try:
        sys.unraisablehook = handler.retry_interrupt
        with override_handler(signal.SIGTERM, handler):
            yield
    except (KeyboardInterrupt, PeerLost) as error:
        if not handler.is_received:
            raise
        result = getattr(error, "table", getattr(error, "result", None))
    finally:
        sys.unraisablehook = handler.previous_hook
    if handler.is_received:
        if callable(previous):
            previous(signal.SIGTERM, None)
        raise Terminated(result)
