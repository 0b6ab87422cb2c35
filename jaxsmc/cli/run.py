"""What `rate` and `optimize` do around their work: join the hosts, resume, and keep the results."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import jaxsmc as smc
from jaxsmc.cli import job, outputs, parsing
from jaxsmc.cli.cache import resumable
from jaxsmc.cli.options import (
    DEVICE_HELP,
    MethodName,
    Quiet,
    Save,
    Seed,
    Tol,
    check_device,
    make_key,
)
from jaxsmc.defaults import DEFAULT_TOL
from jaxsmc.errors import NO_UPPER_BOUND

_CHECKPOINT = "A folder that keeps the work, to resume from or to build on with a tighter --tol."
_DISTRIBUTED = "Share the grid among the processes of a SLURM, Open MPI or Kubernetes job."
_COORDINATOR = "HOST:PORT on which process 0 listens. Shares the grid with no cluster detection."


@dataclasses.dataclass
class RunOptions:
    sector_known: Annotated[
        bool, Option("--sector-known", help="For symbol and bit: assume no cycle slips.")
    ] = False
    save: Save = None
    checkpoint: Annotated[Path | None, Option(help=_CHECKPOINT)] = None
    device: Annotated[str | None, Option(help=DEVICE_HELP)] = None
    distributed: Annotated[bool, Option("--distributed", help=_DISTRIBUTED)] = False
    coordinator: Annotated[str | None, Option(help=_COORDINATOR)] = None
    num_processes: Annotated[
        int | None, Option(min=1, max=2**20, help="With --coordinator: the number of processes.")
    ] = None
    process_index: Annotated[
        int | None, Option(min=0, help="With --coordinator: this process's index, from 0.")
    ] = None
    tol: Tol = DEFAULT_TOL
    method: MethodName = "auto"
    time_limit: Annotated[
        float | None, Option(help="Stop the sweep or the climb after this many seconds.")
    ] = None
    seed: Seed = 0
    quiet: Quiet = False

    def begin(self, inputs: list[str], **files: Path | None) -> None:
        """Check the output files, join the job and check the device, before JAX does any work."""
        self._inputs = inputs
        outputs.check_all(inputs, **files, save=self.save, checkpoint=self.checkpoint)
        arguments = job.parse_job_options(self.coordinator, self.num_processes, self.process_index)
        if self.distributed or arguments:
            job.join_job(arguments, self.device)
        check_device(self.device)

    def complete(
        self,
        compute: Callable[..., Any],
        out: Path | None,
        write: Callable[[Any, Path], None],
        draw: Callable[[Any], None],
        list_paths: Callable[[Any, Path], Iterable[Path]] = lambda result, path: [path],
    ) -> None:
        """Compute a result; then the first process saves, draws and prints it.

        `list_paths` gives the files that `write` makes for the same arguments.
        """
        import jax

        is_writer = jax.process_index() == 0
        options = {n: getattr(self, n) for n in ("sector_known", "device", "tol", "time_limit")}
        options |= {"method": parsing.method(self.method), "progress": is_writer and not self.quiet}
        with resumable(self.checkpoint, out, is_timed=self.time_limit is not None) as directory:
            try:
                result = compute(make_key(self.seed), checkpoint=directory, **options)
            except (smc.SweepInterrupted, smc.OptimizationInterrupted, smc.PeerLost) as stop:
                result = stop.table if isinstance(stop, smc.SweepInterrupted) else stop.result
                if is_writer and result is not None:
                    try:
                        if out:
                            write(result, outputs.partial_path(out))
                    finally:
                        _show(result)
                raise
            if not is_writer:
                return
            try:
                if out:
                    write(result, out)
                    partial_paths = list_paths(result, outputs.partial_path(out))
                    outputs.remove_partial_files(partial_paths, self._inputs)
                if self.save:
                    outputs.save_result(result, self.save)
                draw(result)
            finally:  # a full disk must not cost the results, nor a closed pipe the files
                table = _show(result)
        if (table["bits"].isnull() & (table["message"] != NO_UPPER_BOUND)).any():
            raise typer.Exit(1)


def _show(result: Any) -> Any:
    """Print the table of its rates, and return it."""
    import xarray as xr

    if isinstance(result, xr.Dataset):
        outputs.print_table(result)
        return result
    outputs.print_table(result.rate, start=result.start["bits"])
    return result.rate
