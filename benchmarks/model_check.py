"""Measure how often `check_model` rejects correct models and faulty ones, and what it costs.

Run it from the repository root: `python -m benchmarks.model_check --seeds 100`.
A correct model can exceed the threshold if its outputs have no Lebesgue density. The check then
sees that in its draws, and tests only ratios of the likelihood.
"""

import argparse
import math
import time
from unittest import mock

import jax

import jaxsmc as smc
from jaxsmc.rates.consistency.sequential import LOG_THRESHOLD, ScoreSums
from tests.rates.consistency.built_ins import BUILT_IN
from tests.rates.consistency.cases import BPSK, CORRECT, FAULTY, QPSK, Case, Gaussian, Interference

SMALL_FAULTS = {
    **{f"variance x {r}": Case(Gaussian(1, r), QPSK) for r in (0.8, 0.9, 1.1, 1.15, 1.2)},
    **{f"constant {c:+}": Case(Gaussian(1, 1, c), QPSK) for c in (-0.1, 0.1, 0.2)},
    **{f"proposal std x {r}": Case(Interference(proposal_ratio=r), BPSK) for r in (1.05, 1.1)},
    **{f"control {c:+}": Case(Interference(control_offset=c), BPSK) for c in (0.02, 0.04)},
    **{f"coherent_rate {c:+}": Case(Interference(rate_offset=c), BPSK) for c in (0.01, 0.02)},
}
GROUPS = {"correct": CORRECT, "built-in": BUILT_IN, "faulty": FAULTY, "small": SMALL_FAULTS}


def measure_case(case: Case, num_seeds: int) -> tuple[int, float, float, float]:
    """Return the rejections, the largest log evidence, and the first and mean later CPU seconds."""
    compute_log_evidence, evidences, seconds = ScoreSums.compute_log_evidence, [0.0], []
    num_rejected = 0

    def record_evidence(sums: ScoreSums):
        evidence = compute_log_evidence(sums)
        evidences.append(evidence.max(initial=0))
        return evidence

    with mock.patch.object(ScoreSums, "compute_log_evidence", record_evidence):
        for seed in range(num_seeds):
            key, start = jax.random.key(seed), time.process_time()
            try:
                smc.check_model(key, case.model, case.source)
            except smc.ModelError:
                num_rejected += 1
            seconds.append(time.process_time() - start)
    warm_seconds = sum(seconds[1:]) / (num_seeds - 1) if num_seeds > 1 else math.nan
    return num_rejected, max(evidences), seconds[0], warm_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    print(f"A test rejects at a log evidence of {LOG_THRESHOLD:g}.")
    for group in options.groups:
        print(f"\n{group:44} rejected  evidence  first s  warm s")
        for name, case in GROUPS[group].items():
            rejected, evidence, first, warm = measure_case(case, options.seeds)
            count = f"{rejected}/{options.seeds}"
            print(f"{name:44} {count:>8} {evidence:9.1f} {first:8.2f} {warm:7.3f}", flush=True)


if __name__ == "__main__":
    main()
