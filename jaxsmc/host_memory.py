"""The host memory that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC_DIRECTORY = Path("/proc/self")
_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def read_memory_limit() -> float:
    """Return the minimum of physical memory and of every enclosing cgroup's limit, in bytes."""
    if os.name != "posix":
        return math.inf
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, ValueError):  # no procfs, or one in another format
        for file in _find_limit_files():
            with suppress(OSError, ValueError):  # no memory controller, or the value "max"
                limits.append(int(file.read_text()))
    return min(limits)


def _find_limit_files() -> Iterator[Path]:
    """Include the ancestors: SLURM sets the limit on the job or the step, not on the task."""
    groups = {}
    for line in (_PROC_DIRECTORY / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (_PROC_DIRECTORY / "mountinfo").read_text().splitlines():
        mount, _, source = line.partition(" - ")
        (root, mount_point), filesystem = mount.split()[3:5], source.partition(" ")[0]
        if group := groups.get(filesystem):
            # A container mounts only its own subtree of the hierarchy.
            subtree = group.relative_to(root) if group.is_relative_to(root) else Path()
            for directory in (subtree, *subtree.parents):
                yield Path(mount_point, directory, _LIMIT_FILES[filesystem])
