"""The user's own cache: compiled programs, and the checkpoints of commands that have not ended."""

import os
import stat
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

READ_ERROR = "Error reading persistent compilation cache entry"
_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"


def _check_trusted(directory: Path, forbidden_mode: int) -> bool:
    """Warn and return False if another user can write there: JAX executes what it finds."""
    if os.name != "posix":
        return True
    status = directory.stat()
    if status.st_uid != os.geteuid():
        problem = "belongs to another user"
    elif status.st_mode & forbidden_mode:
        problem = "is writable by other users"
    else:
        return True
    warnings.warn(
        f"the cache directory {directory} {problem}, so it is not used; delete it, or name another",
        stacklevel=1,
    )
    return False


def _get_cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxsmc")


def _make_cache_directory(name: str) -> Path | None:
    """Return None if it cannot be written or trusted."""
    try:
        root = _get_cache_root()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _check_trusted(root, stat.S_IWGRP | stat.S_IWOTH):
            return None
        (directory := root / name).mkdir(mode=0o700, exist_ok=True)
        # A umask of 002 makes it group-writable, which is harmless inside a private root.
        is_reachable = root.stat().st_mode & stat.S_IXGRP or directory.is_symlink()
        if not _check_trusted(directory, stat.S_IWOTH | (stat.S_IWGRP if is_reachable else 0)):
            return None
    except (OSError, RuntimeError):
        return None
    return directory if os.access(directory, os.W_OK) else None


def enable_compilation_cache() -> None:
    """Call it before JAX is imported. A trusted directory in the user's own settings is kept."""
    if (requested := os.environ.get(_DIRECTORY_VARIABLE)) is not None:
        if not os.path.isdir(requested) or _check_trusted(Path(requested), stat.S_IWOTH):
            return
        del os.environ[_DIRECTORY_VARIABLE]
    if directory := _make_cache_directory("compiled"):
        os.environ[_DIRECTORY_VARIABLE] = str(directory)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def remove_damaged_entry(warning: Any) -> bool:
    """If `warning` reports a damaged entry of our cache, delete that entry and return True.

    JAX never overwrites an entry. Its warning names only the function, which many entries share,
    so the key is taken from the traceback of the error that JAX is handling.
    """
    error = sys.exception()
    if not (error and str(warning).startswith(READ_ERROR)):
        return False
    if isinstance(error, OSError) or type(error) is RuntimeError:  # the cache failed, not the entry
        return False
    try:
        directory = _get_cache_root() / "compiled"
        frames = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
        key = next((names["cache_key"] for names in frames if "cache_key" in names), None)
        if not key or str(directory) != os.environ.get(_DIRECTORY_VARIABLE):
            return False
        (directory / f"{key}-cache").unlink(missing_ok=True)
    except (OSError, RuntimeError):
        return False
    return True


@contextmanager
def resumable(path: Path | None, out: Path | None, is_timed: bool = False) -> Iterator[Any]:
    """The checkpoint that was asked for, or one that lasts until the results are written.

    That of a command with a time limit stays, so that the same command goes on from it.
    """
    if path or not (parent := _make_cache_directory("checkpoints")):
        if not path:
            warnings.warn(
                "the cache cannot be used, so this run could not resume; set XDG_CACHE_HOME",
                stacklevel=1,
            )
        yield path
        return
    import jax

    from jaxsmc.storage.checkpoint import Automatic

    def announce(directory: Path) -> None:
        print(f"resuming from {directory}", file=sys.stderr)

    yield (automatic := Automatic(parent, str(out and out.resolve()), announce))
    if jax.process_index() == 0 and not is_timed:
        automatic.remove()
