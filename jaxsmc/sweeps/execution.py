"""One call on a grid: its settings, its checkpoint, and the processes that share its points."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from jaxsmc.errors import PeerLost
from jaxsmc.storage.archive import Classes
from jaxsmc.storage.checkpoint import Checkpoint, CheckpointChoice
from jaxsmc.storage.settings import described, difference, digest
from jaxsmc.sweeps import distributed
from jaxsmc.sweeps.axes import Axes
from jaxsmc.sweeps.fingerprint import identify


class GridRun:
    """A single point, with no axes, is computed whole in each process.

    Args:
        options: the arguments that must be the same for a checkpoint to be of use.
        ends: those that may change from run to run, `tol` and `budget` among them.
        programs: functions that give the text of any code that matters, beyond the models'.
    """

    def __init__(
        self,
        function: str,
        axes: Axes,
        options: dict[str, Any],
        ends: dict[str, Any],
        checkpoint: CheckpointChoice,
        **programs: Callable[[], str],
    ):
        points, code = identify(axes, options["method"], with_code=checkpoint is not None)
        code |= {name: digest([text()]) for name, text in programs.items() if code}
        identity, limits = described(function, **options) | points, [ends["tol"], ends["budget"]]
        self.axes, self.settings = axes, identity | described(function, **ends)
        self.checkpoint = Checkpoint(checkpoint, identity, code, {"limits": limits})

    def is_mine(self, cell: int) -> bool:
        """The k-th result of a point has the cell k * size + the point's number."""
        return not self.axes.axes or distributed.is_mine(cell % self.axes.size)

    def share[Result](
        self,
        work: Callable[[Callable[[], None]], None],
        so_far: Callable[[], dict[int, Result]],
        outcome: Callable[[dict[int, Result]], Any],
        interrupted: Callable[[Any], KeyboardInterrupt],
        classes: Classes,
    ) -> dict[int, Result]:
        """Return the results of all processes, by cell, once each has done its `work(poll)`.

        After an interrupt or the loss of a process, the error carries the `outcome` of the results
        so far, with those of every process that could still send them.
        """
        partial_results: list[list[tuple[int, Result]]] = []

        def get_local_results() -> list[tuple[int, Result]]:
            return [(cell, result) for cell, result in so_far().items() if self.is_mine(cell)]

        def make_partial_outcome() -> Any:
            return outcome(so_far() | dict(itertools.chain(*partial_results)))

        try:
            if not self.axes.axes or jax.process_count() == 1:
                work(lambda: None)
                self.checkpoint.save()
                return dict(get_local_results())
            with distributed.monitor_processes() as monitor:
                try:
                    self._compare_settings(monitor)
                    work(monitor.check_processes)
                    self.checkpoint.save()
                    results = monitor.gather("results", get_local_results(), classes)
                    return dict(itertools.chain(*results))
                except (KeyboardInterrupt, PeerLost):
                    self.checkpoint.save()  # first, since JAX aborts if the coordinator exits
                    monitor.report_stop()
                    partial_results += monitor.gather_partial(get_local_results(), classes)
                    raise
        except KeyboardInterrupt:
            raise interrupted(make_partial_outcome()) from None
        except PeerLost as lost:
            lost.result = make_partial_outcome()
            raise

    def _compare_settings(self, monitor: distributed.HeartbeatMonitor) -> None:
        for index, settings in enumerate(monitor.gather("settings", self.settings)):
            if mismatch := difference(self.settings, settings):
                raise ValueError(
                    f"process {index} has other settings: {mismatch}. All processes must make the "
                    "same call, with the same key"
                )
