"""How Figures 3 and 4 would be batched on a GPU: `python benchmarks/gpu_plan.py [TOL]`.

The jobs run on the CPU, and are grouped as for one 80 GB card whose programs are compiled. It fails
if less than 70% of the work in the batches was requested.
"""

import math
import sys
from collections import defaultdict
from unittest import mock

import jax
import numpy as np

from jaxsmc import paper
from jaxsmc.rates.adaptive import dispatcher, programs, scheduler


def plan_figures(tol: float) -> dict[tuple[str, float, int], np.ndarray]:
    """Return the batches, the sequential steps, the requested work and all work of each program."""
    totals: dict = defaultdict(lambda: np.zeros(4))
    run_jobs, make_queue = dispatcher.run_jobs, dispatcher.JobQueue

    def make_gpu_queue(kind, cpu_batch_size):
        kind.signature.is_compiled = True
        with mock.patch.multiple(programs, on_cpu=lambda: False, device_memory=lambda: 60e9):
            batch_size = kind.get_batch_size()
        cpu_batch_sizes[kind] = cpu_batch_size
        return make_queue(kind, batch_size)

    def count_and_run(key, kind, jobs, batch_size, *rest):
        num_batches = math.ceil(len(jobs.numbers) / batch_size)
        work = np.array([len(jobs.numbers), num_batches * batch_size]) * kind.work
        row = num_batches, num_batches * kind.chain_length, *work
        totals[figure.__name__, kind.signature.work, batch_size] += row
        return run_jobs(key, kind, jobs, cpu_batch_sizes[kind], *rest)

    cpu_batch_sizes: dict = {}
    with (
        mock.patch.multiple(
            dispatcher, on_cpu=lambda: False, JobQueue=make_gpu_queue, run_jobs=count_and_run
        ),
        mock.patch.object(scheduler, "on_cpu", lambda: False),
    ):
        for figure in paper.figure_3, paper.figure_4:
            table = figure(jax.random.key(0), snr_db=range(-10, 31), tol=tol, progress=False)
            assert table.converged.all()
    return totals


if __name__ == "__main__":
    totals = plan_figures(float(sys.argv[1]) if sys.argv[1:] else 0.002)
    print(
        f"{'':10}{'work a symbol':>14}{'jobs':>7}{'batches':>9}{'steps':>9}{'work':>10}{'used':>7}"
    )
    rows = {**dict(sorted(totals.items())), ("all", math.nan, math.nan): sum(totals.values())}
    for (name, symbol_work, batch_size), (batches, steps, requested, work) in rows.items():
        shape = f"{symbol_work:14.0f}{batch_size:7.0f}".replace("nan", "   ")
        print(f"{name:10}{shape}{batches:9.0f}{steps:9.0f}{work:10.2g}{requested / work:7.0%}")
    sys.exit(bool(requested / work < 0.7))
