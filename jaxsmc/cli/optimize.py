"""`jaxsmc optimize`."""

import itertools
import re
import sys
from collections.abc import Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jaxsmc as smc
from jaxsmc.cli import outputs
from jaxsmc.cli.link import LinkOptions, text
from jaxsmc.cli.options import with_groups
from jaxsmc.cli.run import RunOptions
from jaxsmc.defaults import DEFAULT_MAX_STEPS

_FORMATS = (".csv", ".mat")


@with_groups
def optimize(
    *,
    link: LinkOptions,
    over: Annotated[
        str | None,
        text(
            "probabilities, points, both with a comma, or transitions.  [default: all but a "
            "Markov source's points]"
        ),
    ] = None,
    average_power: Annotated[
        float | None, text("A limit on the mean energy, in place of a mean energy of 1.")
    ] = None,
    peak_amplitude: Annotated[float | None, text("A limit on the amplitude.")] = None,
    free_power: Annotated[
        bool, Option("--free-power", help="Do not keep a mean energy of 1: only the limits hold.")
    ] = False,
    symmetry: Annotated[int, Option(help="Keep the input the same under a turn of 1/N.")] = 1,
    receiver: Annotated[str, Option(help="joint, symbol or bit.")] = "joint",
    out: Annotated[Path, Option(help="A CSV or .mat file; for a grid, one for each point.")] = Path(
        "constellation.csv"
    ),
    plot: Annotated[
        Path | None, text("A PNG, PDF or SVG of the result and the climb.  [default: beside --out]")
    ] = None,
    max_steps: Annotated[int, Option(help="The most gradient steps.")] = DEFAULT_MAX_STEPS,
    run: RunOptions,
) -> None:
    """Shape the input for the highest rate, and write it with a plot."""
    plot = plot or out.with_suffix(".png")
    outputs.check_format("--out", out, _FORMATS)
    run.begin(link.listed_inputs(), out=out, plot=plot)
    channel = link.make_channel()
    make_source, axes = link.make_source(channel, {})
    compute = partial(
        smc.optimize_input,
        source=_unnormalised(make_source) if free_power or average_power else make_source,
        channel=channel.make,
        axes=axes,
        over=over and [name.strip().lower() for name in over.split(",")],
        average_power=average_power,
        peak_amplitude=peak_amplitude,
        symmetry=symmetry,
        receiver=receiver.strip().lower(),
        max_steps=max_steps,
    )
    run.complete(compute, out, _save_sources, partial(_save_plots, path=plot), _list_paths)


def _unnormalised(make_source: Any) -> Any:
    from jaxsmc.shaping.family import without_normalising

    return wraps(make_source)(lambda **point: without_normalising(make_source(**point)))


def _save_sources(grid: Any, path: Path) -> None:
    for result, own in _with_paths(grid, path):
        smc.save_constellation(result.source, own)
        print(f"wrote {own}", file=sys.stderr)


def _save_plots(grid: Any, path: Path) -> None:
    for result, own in _with_paths(grid, path):
        outputs.save_plot(partial(smc.plot_optimized, result), own, columns=2)


def _list_paths(grid: Any, path: Path) -> list[Path]:
    return [point_path for _, point_path in _with_paths(grid, path)]


def _with_paths(grid: Any, path: Path) -> Iterator[tuple[Any, Path]]:
    """Each point's file is named by the axes that have several values."""
    points = grid.points
    axes = {name: points[name].values.tolist() for name in points.dims if points.sizes[name] > 1}
    for labels, result in zip(itertools.product(*axes.values()), points.values.flat, strict=True):
        texts = (label if isinstance(label, str) else f"{label:.12g}" for label in labels)
        tag = "".join(map("_{}={}".format, axes, texts))
        yield result, path.with_stem(path.stem + re.sub(r"[^\w=.,+-]", "_", tag))
