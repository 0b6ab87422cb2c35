"""BPSK through an ISI channel, as the hidden Markov model that the peers need."""

import json
import sys
import time
from collections.abc import Callable

import numpy as np


def load() -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The outputs [sequence, step], the transition matrix, each state's mean, and the variance.

    Their outputs depend on a state, not on an edge, so a state holds one bit for each tap.
    """
    task = np.load(sys.argv[1])
    taps = task["taps"]
    states = np.arange(2 ** len(taps))
    means = (2 * ((states[:, None] >> np.arange(len(taps))) & 1) - 1) @ taps
    transitions = 0.5 * ((states[:, None] & (len(states) // 2 - 1)) == states >> 1)
    return task["y"], transitions, means, 10 ** (-float(task["snr_db"]) / 10) / 2


def report(runs: list[Callable[[], float]], scale: float = 1) -> None:
    """Print the best warm time of the fastest variant, and its log-likelihood per symbol."""
    results = []
    for run in runs:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            value = run()
            seconds.append(time.perf_counter() - start)
        results.append({"seconds": scale * min(seconds[1:]), "log_likelihood": float(value)})
    print(json.dumps(min(results, key=lambda result: result["seconds"])))
