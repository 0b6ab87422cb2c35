"""A directory to which finished work is only ever added, in files that appear whole or not at all.

It needs no locks, so any number of processes can share it, on any file system.
"""

import functools
import itertools
import shutil
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsmc.atomic import check_writable, probe_directory, reject_unwritable, replacing
from jaxsmc.storage import archive
from jaxsmc.storage.settings import Settings, difference, digest, versions

MOST_BYTES = 2**31
"""Beyond this a checkpoint takes only results, and no more of the samples that they rest on."""

PARAMETER_DIGEST = "a parameter, beyond its seventh digit,"
"""An entry of a checkpoint's `code`. Other versions may round it differently, and ignore it."""

_FILE_BYTES = 2**25
_INTERVALS = 1, 60  # seconds between files, which grow to a hundredth of the time so far
_KIND = "checkpoint"
_CLAIM = "settings.npz"
_WORK = "work-*.npz"


class _Record(NamedTuple):
    owner: str
    note: Any
    size: int
    is_sample: bool
    arrays: tuple[np.ndarray, ...]


class Automatic:
    """Asks for a checkpoint under `parent` that is named by its settings, and so never clashes."""

    def __init__(self, parent: Path, purpose: str, on_resume: Callable[[Path], None]):
        self.parent, self.purpose, self.on_resume = parent, purpose, on_resume
        self.paths: list[Path] = []

    def get_directory(self, *settings: Settings) -> Path:
        path = self.parent / digest(map(repr, [*settings, versions(), self.purpose]))
        if any(path.glob(_WORK)):
            self.on_resume(path)
        self.paths.append(path)
        return path

    def remove(self) -> None:
        for path in self.paths:
            shutil.rmtree(path, ignore_errors=True)


CheckpointChoice = str | PathLike | Automatic | None


class Checkpoint:
    """Records, each with an owner, a note that JSON can hold, and some numbers. None keeps nothing.

    Args:
        settings: what must be the same for the work to be of use.
        code: the same, but comparable only under the same versions.
        first: options that may change from run to run. `self.first` has those of the first run.
    """

    def __init__(
        self,
        path: CheckpointChoice = None,
        settings: Any = None,
        code: Any = None,
        first: Any = None,
    ):
        self.first = first
        self.path: Path | None = None
        self._index: dict[str, list[tuple[Any, Path, slice]]] = defaultdict(list)
        self._unsaved: list[_Record] = []
        self._num_bytes = self._unsaved_bytes = 0
        self._began = self._saved = time.monotonic()
        self._values_of = functools.lru_cache(8)(functools.partial(_read, only="values"))
        self._origin = {"settings": settings, "code": code, "versions": versions()}
        self._has_warned = self._last_save_failed = False
        if isinstance(path, Automatic):
            try:
                self._open(_check_directory(path.get_directory(settings, code, first)))
            except OSError as error:  # nobody asked for it, so it must not stop the work
                message = f"checkpoint {path.parent} cannot be written ({error.strerror}); going on"
                warnings.warn(message, stacklevel=2)
        elif path is not None:
            with reject_unwritable("checkpoint", path):
                probe_directory(directory := _check_directory(path))
                self._open(directory)

    def _open(self, directory: Path) -> None:
        """Each file records its origin, since two runs may claim a new directory at once."""
        claim = directory / _CLAIM
        if claim.exists():
            self._check(directory, self._origin, _read(claim))
        brief = {
            "digest of the settings": digest(sorted(map(repr, self._origin["settings"].items())))
        }
        self._brief = self._origin | {"settings": brief}
        for file in sorted(directory.glob(_WORK)):
            self._read_index(file)
        if not claim.exists():
            _write(claim, self._origin | {"first": self.first})
        self._check(directory, self._origin, _read(claim))
        self.path = directory

    def _check(self, path: Path, ours: Settings, saved: Settings) -> None:
        found = difference(ours["settings"], saved["settings"])
        is_comparable = saved["versions"] == ours["versions"]
        obsolete_names = saved["code"].keys() - ours["code"].keys()
        ignored = dict.fromkeys(() if is_comparable else (PARAMETER_DIGEST, *obsolete_names))
        edit = difference(ours["code"] | ignored, saved["code"] | ignored)
        if found := found or (edit if is_comparable else ""):
            raise ValueError(
                f"checkpoint {path} was made with other settings: {found}. "
                "Give another directory, or delete that one"
            )
        if edit and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"checkpoint {path} is from other versions, so an edit to your own model or "
                "optimizer cannot be seen; if you have made one, give another directory",
                stacklevel=2,
            )
        self.first = saved["first"]

    def _read_index(self, file: Path) -> None:
        (origin, records), start = _read(file, "index"), 0
        self._check(file, self._brief, origin)
        self._num_bytes += file.stat().st_size
        is_current = origin["versions"] == versions()  # other versions draw other samples
        for owner, note, size, is_sample in records:
            if is_current or not is_sample:
                self._index[owner].append((note, file, slice(start, start + size)))
            start += size

    def take(self, owner: str) -> Iterator[tuple[Any, np.ndarray]]:
        """What earlier runs recorded for `owner`, oldest first. It is given once."""
        for note, file, part in self._index.pop(owner, ()):
            is_empty = part.start == part.stop
            yield note, np.zeros(0) if is_empty else self._values_of(file)[part].copy()

    def add(self, owner: str, note: Any, *arrays: np.ndarray, is_sample: bool = False) -> None:
        """A sample is of no use to other versions, and can be drawn again."""
        if self.path is None or (is_sample and self._num_bytes > MOST_BYTES):
            return
        size = sum(array.size for array in arrays)
        self._unsaved.append(_Record(owner, note, size, is_sample, arrays))
        self._num_bytes += 8 * size
        self._unsaved_bytes += 8 * size

    def save_if_due(self) -> None:
        now = time.monotonic()
        interval = np.clip((now - self._began) / 100, *_INTERVALS)
        is_large = self._unsaved_bytes > _FILE_BYTES and not self._last_save_failed
        if now - self._saved > interval or is_large:
            self.save()

    def save(self) -> None:
        """Write the unsaved records. Those that fail, as on a full disk, wait for the next save."""
        if not (self.path and self._unsaved):
            return
        try:
            while self._unsaved:
                record_count = _count_records_in_next_file(self._unsaved)
                self._write_records(self.path, self._unsaved[:record_count])
                del self._unsaved[:record_count]
            self._last_save_failed = False
        except OSError as error:
            self._save_results_only(self.path)
            if not self._last_save_failed:
                self._last_save_failed = True
                warnings.warn(
                    f"checkpoint {self.path} cannot be written ({error.strerror}); the run "
                    "continues, and unsaved work is retried at each later save",
                    stacklevel=2,
                )
        finally:
            self._unsaved_bytes = 8 * sum(record.size for record in self._unsaved)
            self._saved = time.monotonic()

    def _save_results_only(self, directory: Path) -> None:
        """Results are far smaller than samples, so they may fit where the samples do not."""
        results = [record for record in self._unsaved if not record.is_sample]
        if 0 < len(results) < len(self._unsaved):
            with suppress(OSError):
                self._write_records(directory, results)
                self._unsaved = [record for record in self._unsaved if record.is_sample]

    def _write_records(self, directory: Path, records: list[_Record]) -> None:
        parts = (array.ravel() for record in records for array in record.arrays)
        values = np.concatenate([np.zeros(0), *parts], dtype=float)
        rows = [[record.owner, record.note, record.size, record.is_sample] for record in records]
        index = [self._brief | {"first": self.first}, rows]
        file = directory / f"work-{time.time_ns():020}-{uuid.uuid4().hex[:8]}.npz"
        _write(file, {"index": index, "values": values})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """A call that failed before any work leaves the directory free for other settings."""
        self.save()
        if self.path and isinstance(error, Exception) and not any(self.path.glob(_WORK)):
            with suppress(OSError):
                (self.path / _CLAIM).unlink()


def _count_records_in_next_file(records: list[_Record]) -> int:
    """Split a backlog, so that a retry never copies much more than twice `_FILE_BYTES`."""
    end_offsets = itertools.accumulate(8 * record.size for record in records)
    counts = (count for count, offset in enumerate(end_offsets, 1) if offset > 2 * _FILE_BYTES)
    return next(counts, len(records))


def _check_directory(path: Any) -> Path:
    if not isinstance(path, str | PathLike) or not str(path):
        raise ValueError(f"checkpoint must be the path of a directory; got {path!r}")
    if (directory := Path(path)).is_file():
        raise ValueError(f"checkpoint {directory} is a file; give a directory, or a new name")
    if not directory.is_dir():
        check_writable("checkpoint", directory)
        directory.mkdir(exist_ok=True)
    # A name with a dot first is a write in progress, or one that was killed.
    is_used = any(not (entry.match(".*") or entry.match(_WORK)) for entry in directory.iterdir())
    if not check_writable("checkpoint", directory / _CLAIM).exists() and is_used:
        raise ValueError(
            f"checkpoint {directory} holds other files; give an empty or a new directory"
        )
    return directory


def _write(file: Path, tree: Any) -> None:
    with replacing(file) as draft, open(draft, "wb") as stream:
        archive.write(stream, _KIND, tree)


def _read(file: Path, only: str | None = None) -> Any:
    try:
        return archive.read(file, _KIND, only=only)
    except ValueError as error:
        raise ValueError(f"{error}. Without that file, only its work is done again") from None
