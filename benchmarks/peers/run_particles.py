"""Run the benchmark task with `particles`. Usage: python run_particles.py TASK.npz"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import particles
from task import ESS_THRESHOLD, WORKERS, Phase, Task, log_likelihood, qpsk, report


class Cloud:
    """One contiguous array per phase component, which steps faster than an [N, 3] array."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase

    def __getitem__(self, ancestors: np.ndarray) -> "Cloud":
        return Cloud(tuple(component.take(ancestors) for component in self.phase))


class Bootstrap(particles.FeynmanKac):
    """The bootstrap model of filter `index`, in float32 for NumPy's vectorised sine and cosine."""

    isAPF = False  # The inherited property calls dir() at every step.

    def __init__(self, task: Task, index: int) -> None:
        super().__init__(T=task.y.shape[1])
        self.task = task
        self.x, self.y, self.n0 = task.x[index], task.y[index], task.n0[index]
        self.rng = np.random.Generator(np.random.SFC64(index))  # Faster than PCG64 and MT19937.

    def M0(self, N: int) -> Cloud:
        """Draw the phase of the first symbol."""
        return self.M(0, Cloud(self.task.start(np, self.rng.random(N, np.float32))))

    def M(self, t: int, xp: Cloud) -> Cloud:
        """Advance the phase."""
        normal = self.rng.standard_normal(self.task.num_particles, np.float32)
        return Cloud(self.task.step(np, xp.phase, normal))

    def logG(self, t: int, xp: Cloud | None, x: Cloud) -> np.ndarray:
        """Weight the particles, drawing a symbol for each unless the symbols are known."""
        theta = x.phase[0]
        if self.task.known:
            symbol = self.x[t]
        else:
            words = self.rng.bit_generator.random_raw(-(-theta.size // 8))
            symbol = qpsk(np, words.view(np.uint8)[: theta.size])
        # The resampler has no bounds check, so it needs weights that sum to one in float64.
        return log_likelihood(np, theta, symbol, self.y[t], self.n0).astype(np.float64)


def run_filter(task: Task, index: int) -> float:
    """Return the log-likelihood estimate of filter `index`."""
    np.random.seed(index)  # The resampler draws from the global generator.
    smc = particles.SMC(
        fk=Bootstrap(task, index),
        N=task.num_particles,
        resampling="systematic",
        ESSrmin=ESS_THRESHOLD,
        collect="off",
    )
    smc.run()
    return float(smc.logLt)


def main() -> None:
    """Time the task named on the command line."""
    task = Task.load(sys.argv[1])
    run, count = partial(run_filter, task), len(task.n0)
    # A persistent pool sidesteps the GIL and keeps the compiled resampler between runs.
    with ProcessPoolExecutor(WORKERS) as pool:
        mapper = map if count == 1 else pool.map
        report("particles", None, lambda: list(mapper(run, range(count))), task.repeats)


if __name__ == "__main__":
    main()
