"""Files that the commands write. They are checked before the work starts."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jaxsmc as smc
from jaxsmc import atomic
from jaxsmc.cli import parsing

_PLOT_FORMATS = (".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg")


def check_writable(option: str, path: Path) -> None:
    atomic.check_writable(option, path)
    atomic.check_free_space(option, path)


def check_format(option: str, path: Path, suffixes: tuple[str, ...]) -> None:
    check_writable(option, path)
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{option} must end in one of {', '.join(suffixes)}; got {path}")


def check_plot(option: str, path: Path) -> None:
    check_format(option, path, _PLOT_FORMATS)


def _is_input(path: Path, inputs: Sequence[str]) -> bool:
    sources = (os.path.expanduser(parsing.file_and_options(item)[0]) for item in inputs)
    return path.is_file() and any(map(path.samefile, filter(os.path.isfile, sources)))


def check_all(inputs: Sequence[str], **paths: Path | None) -> None:
    """Each is named by its option. None may replace another, or a file among the `inputs`."""
    suffixes = {"plot": _PLOT_FORMATS, "heatmap": _PLOT_FORMATS, "save": (".npz",)}
    seen: dict[Path, str] = {}
    for name, path in paths.items():
        if path is None:
            continue
        if (other := seen.setdefault(path.resolve(), name)) != name:
            raise ValueError(f"--{other} and --{name} are both {path}; give two files")
        if _is_input(path, inputs):
            raise ValueError(
                f"--{name} {path} would replace --input or the data; give another --{name}"
            )
        if name in suffixes:
            check_format(f"--{name}", path, suffixes[name])
        elif name != "checkpoint":
            check_writable(f"--{name}", path)


def save_result(result: Any, path: Path) -> None:
    smc.save(result, path)
    print(f"wrote {path}", file=sys.stderr)


def save_table(table: Any, path: Path) -> None:
    smc.save_csv(table, path)
    print(f"wrote {path}", file=sys.stderr)


def save_plot(draw: Callable[[Any], Any], path: Path, columns: int = 1) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 + 3 * columns, 4.6), layout="constrained")
    draw(figure.subplots(1, columns))
    with atomic.replacing(path) as draft:
        figure.savefig(draft, dpi=150)
    print(f"wrote {path}", file=sys.stderr)


def partial_path(path: Path) -> Path:
    """For an interrupted result: beside `path`, where a complete one may already be."""
    return path.with_stem(f"{path.stem}.partial")


def remove_partial_files(paths: Iterable[Path], inputs: Sequence[str] = ()) -> None:
    """Delete what an interrupted run wrote, unless this run was given it among its `inputs`."""
    for path in paths:
        if path.is_file() and not _is_input(path, inputs):
            with suppress(OSError):  # the complete result is written, so the command has succeeded
                path.unlink()


def print_table(table: Any, **others: Any) -> None:
    """`others` are further columns of rates."""
    from jaxsmc.tables import COLUMNS, to_frame

    frame = to_frame(table).assign(**{name: rates.values.ravel() for name, rates in others.items()})
    formats = {name: "{:.5f}".format for name in [*COLUMNS[:4], *others]}
    print(frame.to_string(index=False, formatters=formats), flush=True)
