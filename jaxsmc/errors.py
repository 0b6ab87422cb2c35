"""The errors and warnings that jaxsmc raises itself. Bad arguments raise `ValueError`."""

import signal
from typing import Any

NO_UPPER_BOUND = "the channel has no log_likelihood, so it has only the lower bound"
USE_X64 = "compute in float64, by jax.config.update('jax_enable_x64', True) before building models"


class ModelError(ValueError):
    """A model broke its contract: it returned NaN, a wrong shape, or lacks a method."""


class AccuracyWarning(UserWarning):
    """A rate missed its tolerance, or a point of a sweep failed."""


class SweepInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a sweep. `table` holds what had been computed, with true intervals."""

    def __init__(self, table: Any):
        super().__init__("the sweep was interrupted; its results so far are in .table")
        self.table = table


class PeerLost(ConnectionError):
    """Another process of a distributed job died or stopped. `result` holds the others' work."""

    result: Any = None


class Terminated(SystemExit):
    """SIGTERM stopped a call under `jax.distributed`. `result` holds the results so far, or None.

    If it is not caught, the process exits with status 143.
    """

    def __init__(self, result: Any):
        super().__init__(128 + signal.SIGTERM)
        self.result = result


class OptimizationInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped `optimize_input` or `fit`. `result` holds the best that had been found."""

    def __init__(self, result: Any):
        super().__init__("the optimisation was interrupted; its best so far is in .result")
        self.result = result
