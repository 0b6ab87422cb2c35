"""Writes that leave the old file or the new one, and never a part."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

_PROBE_BYTES = 4096  # a whole block: some file systems keep smaller files in the inode


def check_writable(name: str, path: str | PathLike) -> Path:
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{name} {path} is a folder; give a file name")
    if not path.parent.is_dir():
        raise ValueError(f"{name} {path}: there is no folder {path.parent}; create it first")
    places = [path] if _is_stream(path) else [path.resolve().parent, *[path] * path.exists()]
    if not all(os.access(place, os.W_OK) for place in places):
        raise ValueError(f"{name} {path} is not writable; choose another place")
    return path


def probe_directory(directory: Path) -> None:
    """Write and delete one block in `directory`, or raise an OSError.

    Only a real write detects all of a full disk, an exhausted quota and a lack of inodes.
    """
    with tempfile.TemporaryFile(prefix=".", dir=directory) as probe:
        probe.write(os.urandom(_PROBE_BYTES))  # zeros may be compressed to nothing
        probe.flush()
        os.fsync(probe.fileno())


@contextmanager
def reject_unwritable(name: str, path: str | PathLike) -> Iterator[None]:
    """Convert an OSError into a ValueError about the argument `name`, whose value is `path`."""
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"{name} {path} cannot be written ({error.strerror}); free some space or give another "
            "path"
        ) from None


def check_free_space(name: str, path: Path) -> None:
    """Raise a ValueError if the file system of the output file `path` accepts no data."""
    if not _is_stream(path):
        with reject_unwritable(name, path):
            probe_directory(path.resolve().parent)


def _is_stream(path: Path) -> bool:
    """A pipe or a terminal, which is written to and not replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def replacing(path: str | PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is complete and on the disk.

    An existing file keeps its permissions. An OSError from writing names `path`, and leaves that
    file unchanged.
    """
    if _is_stream(Path(path)):
        with _report_errors_as(path, Path(path)):
            yield Path(path)
        return
    target = Path(path).resolve()
    prefix = f".{target.name}."
    with (
        _report_errors_as(path, target.parent / prefix),
        tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as directory,
    ):
        yield (draft := Path(directory, target.name))
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        _copy_permissions(target, draft)
        os.replace(draft, target)


def _copy_permissions(existing: Path, draft: Path) -> None:
    """Give `draft` the group, owner and mode of `existing`, each as far as the system permits."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            status = existing.stat()
            os.chown(draft, -1, status.st_gid)
            os.chown(draft, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(existing, draft)


@contextmanager
def _report_errors_as(path: str | PathLike, prefix: Path) -> Iterator[None]:
    """Name `path` in an OSError that names no file, or a file that starts with `prefix`."""
    try:
        yield
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(prefix)):
            raise
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
