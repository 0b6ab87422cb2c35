"""How much work and time a run has left."""

import math
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from jaxsmc.rates.adaptive.controller import AdaptiveController
from jaxsmc.rates.rate import STOPPED

_DEFAULT_WORK_RATIO = 4  # of a point's total work to its first round's, until one is measured


def _sum_work(controller: AdaptiveController) -> np.ndarray:
    """Return the total and the first work of the points with a prediction, the first work of the
    others, and the number of points."""
    total_work = controller.spent_work + controller.get_remaining_work()
    is_known, first_work = ~np.isnan(total_work), controller.first_work
    sums = total_work[is_known].sum(), first_work[is_known].sum(), first_work[~is_known].sum()
    return np.array([*sums, controller.num_requested])


class Progress:
    """The started points predict the others, so they should span the grid."""

    def __init__(self, num_points: int):
        self.num_points, self.num_finished = num_points, 0
        self.completed_work = 0.0
        self.restored_work = 0.0
        """Of jobs that came from a checkpoint, and took no time."""
        self._retired_sums = np.zeros(4)
        self._start_time = time.monotonic()
        self._history = deque([(self._start_time, 0.0)])

    def add_work(self, work: float) -> None:
        self.completed_work += work

    def retire(self, controller: AdaptiveController) -> None:
        self._retired_sums += _sum_work(controller)

    def estimate_seconds_left(self, controllers: Sequence[AdaptiveController]) -> float:
        """Return NaN before any work is complete.

        The speed is that of the later half of the run, since the first includes compilation.
        """
        now, history = time.monotonic(), self._history
        if not self.completed_work:
            history.clear()
        while len(history) > 1 and history[1][0] < (self._start_time + now) / 2:
            history.popleft()
        history.append((now, self.completed_work))
        work, seconds = self.completed_work - history[0][1], now - history[0][0]
        sums = sum(map(_sum_work, controllers), self._retired_sums)
        known_total, known_first, unknown_first, num_started = sums.tolist()
        if not (work and num_started):
            return math.nan
        ratio = known_total / known_first if known_first else _DEFAULT_WORK_RATIO
        total_work = (known_total + ratio * unknown_first) * self.num_points / num_started
        return max(total_work - self.completed_work - self.restored_work, 0) * seconds / work

    def show(self, bar: tqdm, controllers: Sequence[AdaptiveController]) -> None:
        """The bar shows the fraction of the time, and never moves back."""
        if bar.disable:
            return
        seconds_left, parts = self.estimate_seconds_left(controllers), []
        if self.num_points > 1:
            parts.append(f"{self.num_finished}/{self.num_points} points")
        fraction = float(self.num_finished == self.num_points)
        if not (fraction or math.isnan(seconds_left)):
            elapsed = time.monotonic() - self._start_time
            fraction = min(elapsed / (elapsed + seconds_left), 0.99)
            parts.append(f"about {tqdm.format_interval(math.ceil(seconds_left))} left")
        bar.set_postfix_str(", ".join(parts), refresh=False)
        bar.update(max(fraction - bar.n, 0))


def describe_stop(seconds_left: float) -> str:
    """Return the message of a point that a time limit or an interruption left unfinished."""
    rounded = float(f"{max(seconds_left, 1):.2g}")
    return f"{STOPPED}. The whole call needs about {rounded:,.0f} s more"
