"""Worker threads and the progress bar.

Compiling and computing happen in workers. The calling thread only waits, so Ctrl-C and a time limit
take effect at once.
"""

import contextvars
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from tqdm import tqdm

from jaxsmc.devices import on_cpu

_MAX_ACCELERATOR_WORKERS = 8
_THREAD_LOCAL_SETTINGS = (
    *("enable_x64", "default_device", "default_matmul_precision", "default_prng_impl"),
    *("debug_nans", "debug_infs", "disable_jit", "log_compiles", "threefry_partitionable"),
)
POLL_SECONDS = 0.2
Submit = Callable[..., Future]


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def num_workers() -> int:
    """For an accelerator, they compile programs side by side and prepare its batches."""
    return num_cores() if on_cpu() else min(max(num_cores(), 2), _MAX_ACCELERATOR_WORKERS)


@contextmanager
def workers() -> Iterator[Submit]:
    """Yield a function that starts a task under the caller's JAX settings. Exit never waits."""
    settings = {name: getattr(jax.config, f"jax_{name}") for name in _THREAD_LOCAL_SETTINGS}

    def run(task: Callable[..., Any], *arguments: Any) -> Any:
        with ExitStack() as stack:
            for name, value in settings.items():
                stack.enter_context(getattr(jax, name)(value))
            return task(*arguments)

    pool = ThreadPoolExecutor(num_workers())
    try:
        yield lambda *call: pool.submit(contextvars.copy_context().run, run, *call)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def progress_bar(name: str, total: int, shown: bool) -> tqdm:
    """A bar on stderr that appears after two seconds, in a terminal, a notebook or a log."""
    return tqdm(
        total=total,
        desc=name,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}",
        delay=2,
        miniters=0,
        mininterval=POLL_SECONDS if sys.stderr.isatty() else 2,
        disable=not shown,
    )


def run_all(name: str, tasks: Sequence[Callable[[], Any]], progress: bool) -> list[Any]:
    """The results of a few long tasks."""
    with workers() as submit, progress_bar(name, len(tasks), progress) as bar:
        futures = [submit(task) for task in tasks]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, POLL_SECONDS)
            bar.update(len(done))
        return [future.result() for future in futures]
