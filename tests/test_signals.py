import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxsmc as smc
from jaxsmc.errors import Terminated
from jaxsmc.signals import handle_sigterm, override_handler


@pytest.fixture(autouse=True)
def received():
    """The signals that reach the caller's own handler."""
    numbers = []
    with override_handler(signal.SIGTERM, lambda number, frame: numbers.append(number)):
        yield numbers


def test_sigterm_raises_terminated_once_and_restores_the_handler(received):
    handler, hook = signal.getsignal(signal.SIGTERM), sys.unraisablehook
    with pytest.raises(Terminated) as stop, handle_sigterm(), handle_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGTERM)
            raise smc.SweepInterrupted("table") from None
    assert (stop.value.code, stop.value.result) == (143, "table")
    assert received == [signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) is handler and sys.unraisablehook is hook


def test_sigterm_does_not_interrupt_saving_after_peer_lost():
    with pytest.raises(Terminated) as stop, handle_sigterm():
        try:
            raise smc.PeerLost
        except smc.PeerLost as lost:
            signal.raise_signal(signal.SIGTERM)
            lost.result = "saved"
            raise
    assert stop.value.result == "saved"


def test_sigterm_in_a_finalizer_is_raised_again():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Terminated), handle_sigterm():
        Finalized()
        for _ in range(1000):
            threading.Event().wait(0.01)
        pytest.fail("the block was not interrupted")


def test_ctrl_c_is_not_converted():
    with pytest.raises(KeyboardInterrupt), handle_sigterm():
        raise KeyboardInterrupt


def test_no_handler_is_installed_in_a_thread_or_over_sig_ign():
    def get_active_handler():
        with handle_sigterm():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_active_handler).result() is signal.getsignal(signal.SIGTERM)
    with override_handler(signal.SIGTERM, signal.SIG_IGN):
        assert get_active_handler() is signal.SIG_IGN
