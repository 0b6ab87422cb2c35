"""The compiled programs of a chain, and the shapes in which they run.

A program has one batch shape on a given device. Its rounding, and so each job's result, is then
the same whichever other jobs share the batch.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmc.caches import BoundedCache
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.devices import across, device_memory, devices, on_cpu
from jaxsmc.filters.kernel import select
from jaxsmc.filters.particle_methods import ParticleMethod
from jaxsmc.filters.tracing import get_signature, join_arrays, split_arrays
from jaxsmc.model import Model
from jaxsmc.rates.chain import Chain
from jaxsmc.rates.link import Keys, Link, Path, Place
from jaxsmc.workers import num_workers

CHAINS_PER_JOB = 8
MAX_CHUNK_LENGTH = 64
MAX_SEGMENT_LENGTH = 16
"""A program returns sums over segments of this many steps, from which the host forms blocks."""

_MAX_CHUNK_WORK = 3e7  # of one job: about a fifth of a second on one core
_CPU_BATCH_JOBS = {1024: 8, 8192: 2, math.inf: 1}
"""By the most work of a symbol. The shapes are few, since the simulator is compiled for each."""
ACCELERATOR_BATCH_WORK = 2**20
"""Of one step of a batch of particle filters, which hides the cost of launching its kernels."""
_EXACT_BATCH_FRACTION = 0.2  # of that, for a grid or a trellis: far fewer jobs fill its batches
_ACCELERATOR_BATCH_JOBS = {True: 256, False: 512}  # at most, with and without particles
_MEMORY_FRACTION = 0.25


def floor_power_of_two(limit: float) -> int:
    """Return the largest power of two that is at most `limit`, and at least 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)


@dataclasses.dataclass(eq=False)
class ChainSignature:
    """What is compiled for a chain. Equal signatures are one object, and can share a batch."""

    chain_structure: Hashable
    link_structure: Hashable
    num_link_arrays: int
    looks_back: bool
    starts_from_prior: bool
    has_particles: bool
    lag: int
    work: float
    """Of one symbol, in steps of one bootstrap particle."""
    chunk_length: int
    filter_bytes: float
    step_bytes: float
    is_compiled: bool = False

    def get_batch_size(self, chain_length: int, has_burn_in: bool) -> int:
        """Return the number of jobs in a batch, over all devices."""
        num_bytes = self.filter_bytes + self.chunk_length * self.step_bytes
        if self.looks_back:  # it keeps each chunk, and then each step of one chunk
            num_bytes *= chain_length / self.chunk_length
            num_bytes += self.chunk_length * self.filter_bytes
        max_jobs: float
        if on_cpu():
            # The long jobs of a receiver or a burn-in make the padding of a batch more costly.
            work = self.work * (4 if self.starts_from_prior else 1)
            max_jobs = next(jobs for limit, jobs in _CPU_BATCH_JOBS.items() if work <= limit)
            max_jobs /= 1 + has_burn_in
        else:
            work = ACCELERATOR_BATCH_WORK * (1 if self.has_particles else _EXACT_BATCH_FRACTION)
            max_jobs = work / self.work / CHAINS_PER_JOB
            max_jobs = min(max_jobs, _ACCELERATOR_BATCH_JOBS[self.has_particles])
        memory = _MEMORY_FRACTION * device_memory() / num_workers()
        max_jobs = min(max_jobs, memory / num_bytes / CHAINS_PER_JOB)
        return floor_power_of_two(max_jobs) * len(devices())


class ChainProgram:
    """A chain in which the arrays of `models` are left open, to be filled in for each point."""

    def __init__(self, chain: Chain, models: Sequence[Model]):
        self.chain, self.signature = chain, _find_signature(chain)
        offsets = np.cumsum([0, *(len(split_arrays(model)[0]) for model in models)]).tolist()
        ranges = {id(model): range(*offsets[i : i + 2]) for i, model in enumerate(models)}
        self._arrays: list[int | np.ndarray] = []  # an integer indexes the point's arrays
        for node in jax.tree.leaves(chain, lambda node: id(node) in ranges):
            self._arrays += ranges.get(id(node)) or map(np.asarray, split_arrays(node)[0])

    def get_arrays(self, model_arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the arrays of the chain at a point whose models have `model_arrays`."""
        return [model_arrays[each] if isinstance(each, int) else each for each in self._arrays]


_signatures = BoundedCache[ChainSignature](1024)


def _find_signature(chain: Chain) -> ChainSignature:
    """Return the signature of `chain`, which is validated the first time that it is seen."""
    arrays, structure = split_arrays(chain)
    key = structure, get_signature(arrays), devices()
    return _signatures.get_or_compute(key, partial(_make_signature, chain, structure))


def _make_signature(chain: Chain, structure: Hashable) -> ChainSignature:
    chain.check(CHAINS_PER_JOB)
    link_arrays, link_structure = split_arrays(chain.link)
    work = chain.work()
    chunk_length = floor_power_of_two(_MAX_CHUNK_WORK / CHAINS_PER_JOB / work)
    return ChainSignature(
        structure,
        link_structure,
        len(link_arrays),
        chain.looks_back,
        chain.starts_blind,
        any(isinstance(term.method, ParticleMethod) for term in chain.terms),
        chain.lag,
        work,
        min(chunk_length, MAX_CHUNK_LENGTH),
        *chain.sizes_in_bytes(),
    )


def _compile_for_batch(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function(module, shared, *per_chain)`, with one module for each job."""

    def run_batch(layout: Any, arrays: list[Array], shared: Any, *per_chain: Any) -> Any:
        structure, chosen_devices = layout

        def run_job(arrays: list[Array], shared: Any, *per_chain: Any) -> Any:
            return jax.vmap(partial(function, join_arrays(arrays, structure), shared))(*per_chain)

        is_split = True, False, *[True] * len(per_chain)
        run_jobs = jax.vmap(run_job, tuple(0 if flag else None for flag in is_split))
        with jax.default_matmul_precision("highest"):  # a GPU would round products to TF32
            return across(chosen_devices, run_jobs, is_split)(arrays, shared, *per_chain)

    run_batch.__name__ = function.__name__
    return jax.jit(run_batch, static_argnums=0, compiler_options=COMPILER_OPTIONS | options)


_compile_quickly = partial(_compile_for_batch, xla_backend_optimization_level=0)
"""For a function that runs once in a chain, and takes far longer to optimize than to run."""


def _sum_segments(values: Array) -> Array:
    """Sum [step, column] to [segment, column]."""
    length = min(len(values), MAX_SEGMENT_LENGTH)
    return values.reshape(-1, length, values.shape[1]).sum(1)


# The simulator is compiled apart from the filters, so that all filter sizes share it.


@_compile_quickly
def initialize_simulator(link: Link, key: Array, index: Array) -> tuple[Keys, Place]:
    return link.begin(key, index)


@_compile_for_batch
def simulate_chunk(
    link: Link, steps: Array, keys: Keys, state: Place, start_step: Array
) -> tuple[Place, Path, Array]:
    """Return the state, the trajectory and the control variates. Before `start_step` it waits."""
    last_state, path = link.simulate(keys, state, steps)
    controls = _sum_segments(link.controls(state.state, path))
    return select(steps[0] >= start_step, last_state, state), path, controls


@_compile_quickly
def initialize_filters(
    chain: Chain, use_true_state: Array, keys: Keys, state: Place, conditional: Array
) -> Any:
    return chain.start(keys, state, conditional, use_true_state)


@_compile_for_batch
def run_forward_chunk(
    chain: Chain, steps: Array, keys: Keys, filters: Any, path: Path, conditional: Array
) -> tuple[Any, Array]:
    """Return the filters after `steps`, and the information density of each term."""
    filters, bits = chain.score(keys, filters, path, steps, conditional)
    return filters, _sum_segments(bits.T)


@_compile_for_batch
def run_backward_chunk(
    chain: Chain, steps: Array, keys: Keys, filters: Any, path: Path, message: Any
) -> tuple[Any, Array]:
    message, bits = chain.look_back(keys, filters, path, steps, message)
    return message, _sum_segments(bits.T)
