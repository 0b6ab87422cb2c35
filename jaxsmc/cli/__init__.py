"""The command line. It imports JAX only once the arguments have been read."""

import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer
from tqdm import tqdm

from jaxsmc.cli import cache, job
from jaxsmc.cli.commands import app
from jaxsmc.errors import Terminated
from jaxsmc.signals import handle_sigterm

__all__ = ["app", "main", "run"]

# The library's remedies, as the command line spells them.
_SPELLINGS: dict[str, Any] = {
    r"with_pilots\(source, (\d+)\)": r"--pilots \1",
    r"sector_known(=True)?": "--sector-known",
    r'receiver="(\w+)"': r"--receiver \1",
    r"symbols\((\d+)\)": r"--input \1symbols",
    r"auxiliary_bounds": "--auxiliary",
    r"make (it|the source) with normalize=False": "pass --free-power",
    r"\b(average_power|peak_amplitude|max_steps|num_fitted)\b=?": lambda m: (
        f"--{m[1].replace('_', '-')} "
    ),
    r"fit=False": "--no-fit",
    r"auxiliary=AWGN": "--auxiliary awgn",
    r"dual_polarization\(source\)": "an --input such as dp-16qam",
    r'add "points" to over': "add points to --over",
    r"^error: over must": "error: --over must",
    r"^error: (device|checkpoint) ": r"error: --\1 ",
    r"^error: alphabet has": "error: --input has",
}


def _say(message: Any) -> None:
    text = " ".join(str(message).split())
    for pattern, option in _SPELLINGS.items():
        text = re.sub(pattern, option, text)
    print("jaxsmc:", *text.split(), file=sys.stderr)


def _warn(message: Any, *_: Any, **__: Any) -> None:
    if not cache.remove_damaged_entry(message):
        _say(f"warning: {message}")


@contextmanager
def _report_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        warnings.filterwarnings("always", cache.READ_ERROR)  # its text is the same for many entries
        yield


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. An error or a warning is one line on stderr."""
    command = typer.main.get_command(app)
    with _report_warnings():
        try:
            with handle_sigterm():
                return command.main(arguments or ["--help"], "jaxsmc", standalone_mode=False) or 0
        except Terminated:
            _say("stopped by SIGTERM")
            return 128 + signal.SIGTERM
        except typer.TyperException as error:
            _say(f"error: {error.format_message()}")
            return 2
        except (ValueError, OSError, MemoryError) as error:
            places = [note for note in getattr(error, "__notes__", ()) if note.startswith("(at")]
            _say(" ".join([f"error: {error}", *places]))
            return 2 if isinstance(error, ValueError) else 1


def main() -> None:
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which `os._exit` would leak
    with _report_warnings():
        cache.enable_compilation_cache()
    status = run(sys.argv[1:])
    with suppress(OSError):  # a closed pipe
        sys.stdout.flush()
    if status and job.is_in_job():
        job.leave_job(status)
    if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        os._exit(status)  # a normal exit would wait for a worker that is compiling
    sys.exit(status)
