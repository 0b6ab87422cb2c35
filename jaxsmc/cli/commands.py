"""The commands."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import jaxsmc as smc
from jaxsmc.cli import outputs, parsing
from jaxsmc.cli.bench import bench
from jaxsmc.cli.cache import resumable
from jaxsmc.cli.capture import capture
from jaxsmc.cli.optimize import optimize
from jaxsmc.cli.options import Device, Quiet, Seed, SnrDb, Tol, make_key
from jaxsmc.cli.rate import rate
from jaxsmc.defaults import DEFAULT_TOL

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxsmc {smc.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Information rates of channels with memory, with intervals that count every error."""


@app.command()
def paper(
    out: Annotated[Path, Option(help="Folder for the plots and CSV files.")] = Path("figures"),
    figures: Annotated[str, Option(help="Which of 3, 4 and 5 to make.")] = "3,4,5",
    snr_db: SnrDb = "-10:30:2",
    tol: Tol = DEFAULT_TOL,
    device: Device = None,
    seed: Seed = 0,
    quiet: Quiet = False,
) -> None:
    """Reproduce Figures 3, 4 and 5 of Dauwels and Loeliger, as plots and CSV."""
    numbers, snrs = parsing.numbers("--figures", figures), parsing.numbers("--snr-db", snr_db)
    if not set(numbers) <= {3, 4, 5}:
        raise ValueError(f"--figures must be among 3,4,5; got {figures!r}")
    if out.is_file():
        raise ValueError(f"--out {out} is a file; give a folder")
    out.mkdir(parents=True, exist_ok=True)
    paths = {int(number): out / f"figure{number:.0f}.csv" for number in numbers}
    for path in paths.values():
        outputs.check_writable("--out", path)
        outputs.check_plot("--out", path.with_suffix(".png"))

    import jaxsmc.paper as recipes
    from jaxsmc.devices import using
    from jaxsmc.workers import workers

    def write_figure(number: int, table: Any) -> None:
        outputs.save_table(table, path := paths[number])
        outputs.remove_partial_files([outputs.partial_path(path)])
        outputs.save_plot(partial(recipes.plot_figure, number, table), path.with_suffix(".png"))

    with using(device), resumable(None, out) as checkpoint, workers() as submit:
        key = make_key(seed)
        # Figure 4 compiles one program after another, which leaves a core for Figure 5.
        sweeps = {4: recipes.figure_4, 3: recipes.figure_3}
        sweeps = {number: figure for number, figure in sweeps.items() if number in paths}
        figure_5 = partial(recipes.figure_5, key, tol=tol, progress=not (quiet or sweeps))
        future = submit(figure_5) if 5 in paths else None
        for number, figure in sweeps.items():
            try:
                table = figure(key, snr_db=snrs, tol=tol, checkpoint=checkpoint, progress=not quiet)
            except smc.SweepInterrupted as interrupted:
                outputs.save_table(interrupted.table, outputs.partial_path(paths[number]))
                raise
            write_figure(number, table)
        if future:
            write_figure(5, future.result())


app.command()(rate)
app.command()(optimize)
app.command()(capture)
app.command()(bench)
