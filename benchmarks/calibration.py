"""How often the 95% interval covers the truth, over 200 independent runs. Fails below 90%.

Run from the repository's root: python -m benchmarks.calibration [WORDS IN THE CASES' NAMES]
"""

import sys
from unittest import mock

import jax
import numpy as np
from scipy.stats import entropy

import jaxsmc as smc
from jaxsmc.defaults import DEFAULT_BUDGET, DEFAULT_TOL
from jaxsmc.paper import figure_4_channel
from jaxsmc.rates.adaptive import dispatcher
from jaxsmc.rates.adaptive.tasks import TaskFactory
from jaxsmc.rates.information import estimate_tasks
from tests.models import Drift

NUM_REPLICATES = 200
# The true rates come from separate NumPy programs (see tests/reference.py), to 0.0008 bit or less.
CASES = {
    "easy: sigma_w 0.5, 10 dB": (smc.WienerPhaseNoise(0.5, 10), 1.36298, {}),
    "slow phase: 0.01, -10 dB": (smc.WienerPhaseNoise(0.01, -10), 0.13427, {}),
    "16-QAM: 0.1, 15 dB": (smc.WienerPhaseNoise(0.1, 15), 3.81943, {"source": smc.qam(16)}),
    "ARMA: 1, 0 dB": (figure_4_channel(1, 0), 0.74965, {}),
    "nearly saturated: 0.1, 15 dB": (smc.WienerPhaseNoise(0.1, 15), 1.99997, {}),
    "nearly saturated: 0.1, 10 dB": (smc.WienerPhaseNoise(0.1, 10), 1.98457, {}),
    "Guided: 1, 5 dB": (smc.WienerPhaseNoise(1, 5), 0.41217, {"method": smc.Guided}),
    "user's model, tol 0.02: 0.5, 0 dB": (Drift(0.5, 1), 0.50525, {"tol": 0.02}),
    "user's model, budget 1e7: 0.5, 10 dB": (Drift(0.5, 0.1), 1.36298, {"budget": 1e7}),
    "fading: rho 0.99, 10 dB": (smc.GaussMarkovFading(0.99, 10), 1.60801, {}),
    # Nearly all that is lost is lost in rare, brief fades.
    "slow fading: rho 0.999, 30 dB": (smc.GaussMarkovFading(0.999, 30), 1.98852, {}),
    # These two true rates come from a grid over the complex gain.
    "thinned, impulsive noise: rho 0.9, 10 dB": (
        smc.GaussMarkovFading(0.9, 10, noise=smc.Mixture((0.9, 0.1), (1, 30))),
        1.22054,
        {},
    ),
    "thinned, BPSK with an echo: rho 0.9, 10 dB": (
        smc.with_isi(smc.GaussMarkovFading(0.9, 10), (0.9, 0.3j)),
        0.72172,
        {"source": smc.pam(2)},
    ),
    "Gilbert-Elliott": (smc.GilbertElliott(0.1, 0.1), 0.280225, {"source": smc.symbols(2)}),
    # A binary symmetric channel. Most short runs observe one error or none.
    "rare errors: 3e-4": (
        smc.GilbertElliott(0.5, 0.5, 3e-4, 3e-4),
        1 - entropy([3e-4, 1 - 3e-4], base=2),
        {"source": smc.symbols(2)},
    ),
    "Gaussian input on dicode, Kalman: 10 dB": (
        smc.ISI("dicode", 10),
        np.log2((11 + 21**0.5) / 2),  # the integral of log2(1 + 10 (1 - cos))
        {"source": smc.gaussian(), "method": smc.Exact},
    ),
    # The memoryless rate, reached by a trellis with the one tap at its far end.
    "bit-wise on a pure delay: 0 dB": (
        smc.ISI((0, 0, 1), 0),
        0.97189,
        {"receiver": "bit", "method": smc.Exact},
    ),
}

# At a loose tolerance a rate rests on the fewest and shortest chains.
CASES |= {
    f"{name}, tol 0.02": (channel, truth, options | {"tol": 0.02})
    for name, (channel, truth, options) in CASES.items()
    if not options.keys() & {"budget", "tol"}
}


def estimate_replicates(channel: smc.Model, options: dict) -> list[smc.Rate]:
    """Run `information_rate`'s task many times in full batches, each on its own chains."""
    factory, run_ranges = TaskFactory(options.get("method")), dispatcher._run_ranges
    link = options.get("source", smc.psk(4)), channel, options.get("receiver", "joint"), False
    tasks = [factory.make_rate_task(*link) for _ in range(NUM_REPLICATES)]
    offsets = {task: index * 2**18 for index, task in enumerate(tasks)}

    def run_on_own_chains(key, queue, ranges, *rest):
        shifted = [
            jobs._replace(
                start=jobs.start + offsets[jobs.task], stop=jobs.stop + offsets[jobs.task]
            )
            for jobs in ranges
        ]
        return run_ranges(key, queue, shifted, *rest)

    limits = options.get("tol", DEFAULT_TOL), options.get("budget", DEFAULT_BUDGET)
    with mock.patch.object(dispatcher, "_run_ranges", run_on_own_chains):
        return estimate_tasks(jax.random.key(0), tasks, *limits, None, False)


def measure_coverage(name: str, channel: smc.Model, truth: float, options: dict) -> float:
    rates = estimate_replicates(channel, options)
    covered = np.mean([rate.lower <= truth <= rate.upper for rate in rates])
    errors = np.array([rate.bits - truth for rate in rates])
    print(
        f"{name:52} covered {covered:6.1%}"
        f"  mean half-width {np.mean([r.upper - r.lower for r in rates]) / 2:.4f}"
        f"  mean error {errors.mean():+.4f}  spread {errors.std():.4f}"
        f"  mean stderr {np.mean([r.stderr for r in rates]):.4f}",
        flush=True,
    )
    return float(covered)


if __name__ == "__main__":
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    sys.exit(min([measure_coverage(name, *CASES[name]) for name in names]) < 0.9)
