"""The unit of work: a job of eight chains of one point, run from the host in compiled chunks.

A chain is one block of warm-up and seven scored blocks, and one more for a receiver with a
backward pass. A job's result depends only on the key and on the job itself, and chains of the same
number see the same data under every method.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsmc.devices import devices, put_lanes
from jaxsmc.filters.streams import GOLDEN
from jaxsmc.rates.adaptive import programs
from jaxsmc.rates.adaptive.programs import (
    CHAINS_PER_JOB,
    MAX_CHUNK_LENGTH,
    MAX_SEGMENT_LENGTH,
    ChainSignature,
)
from jaxsmc.rates.link import SIMULATION_WORK

SCORED_BLOCKS = 7


class JobKind(NamedTuple):
    """Equal for jobs that can run in one batch."""

    signature: ChainSignature
    block_length: int
    burn_in_steps: int
    """The most steps that the channel runs alone before the chain starts."""
    stagger_steps: int
    """Each chain runs up to this many fewer, so that no periodic state stays in phase."""
    restart: bool
    """Restart the filters before every block; or start a receiver at the true state."""

    @property
    def chain_length(self) -> int:
        chunk_length = self.signature.chunk_length
        num_steps = (1 + SCORED_BLOCKS + self.signature.looks_back) * self.block_length
        return -(-num_steps // chunk_length) * chunk_length

    @property
    def work(self) -> float:
        """Of one job."""
        filtering = self.chain_length * self.signature.work
        return CHAINS_PER_JOB * (filtering + self.burn_in_steps * SIMULATION_WORK)

    def get_batch_size(self) -> int:
        return self.signature.get_batch_size(self.chain_length, self.burn_in_steps > 0)


class Jobs(NamedTuple):
    """Jobs of one kind. Job i has the row `array_rows[i]` of each of `chain_arrays`."""

    chain_arrays: list[np.ndarray]
    array_rows: np.ndarray
    numbers: np.ndarray
    conditional: np.ndarray


class Cancelled(Exception):
    """The run was stopped before its batch ended."""


def run_jobs(
    key: Array,
    kind: JobKind,
    jobs: Jobs,
    batch_size: int,
    stop: threading.Event,
    report_work: Callable[[float], None],
) -> np.ndarray:
    """Return block means in bits per symbol, with axes [job, chain, scored block, column].

    The columns are the terms, then a fixed-lag smoother's gain from the later half of its lag, and
    then the control variates. A NaN anywhere in a chain makes that term NaN in all its blocks.
    The last batch is padded with copies. Once `stop` is set, `Cancelled` is raised within a chunk.
    """
    results = []
    for start in range(0, len(jobs.numbers), batch_size):
        rows = np.arange(start, min(start + batch_size, len(jobs.numbers)))
        padded = np.resize(rows, batch_size)
        batch = Jobs(jobs.chain_arrays, *(column[padded] for column in jobs[1:]))
        sums = _BlockSums(kind, len(rows))
        chunk_work = len(rows) * kind.work / _count_chunks(kind)
        previous: Sequence[_Output] = ()
        # A chunk is read only after the next is dispatched, so that the device does not wait.
        for outputs in _dispatch_chunks(key, kind, batch):
            if stop.is_set():
                raise Cancelled
            sums.add(previous)
            previous = outputs
            kind.signature.is_compiled |= len(outputs) > 1
            report_work(chunk_work)
        sums.add(previous)
        results.append(sums.get_means())
    return np.concatenate(results)


def _count_chunks(kind: JobKind) -> int:
    num_steps = kind.burn_in_steps + kind.chain_length * (1 + kind.signature.looks_back)
    return num_steps // kind.signature.chunk_length


class _Output(NamedTuple):
    """Sums with axes [job, chain, segment, column] over the chunk that begins at `step`."""

    sums: Array
    step: int
    is_control: bool = False
    is_scored: bool = True


def _dispatch_chunks(key: Array, kind: JobKind, batch: Jobs) -> Iterator[list[_Output]]:
    """Yield the outputs of each chunk of one batch, without waiting for them."""
    signature, block_length, burn_in_steps = kind[:3]
    indices = batch.numbers[:, None] * CHAINS_PER_JOB + np.arange(CHAINS_PER_JOB)
    delays = indices * GOLDEN % 1 * kind.stagger_steps // MAX_CHUNK_LENGTH * MAX_CHUNK_LENGTH
    arrays, conditional, start_steps = put_lanes(
        (
            [array[batch.array_rows] for array in batch.chain_arrays],
            np.repeat(batch.conditional[:, None], CHAINS_PER_JOB, 1),
            (delays - burn_in_steps).astype(np.int32),
        )
    )
    link = (signature.link_structure, devices()), arrays[: signature.num_link_arrays]
    chain = (signature.chain_structure, devices()), arrays
    restarts = kind.restart and not signature.starts_from_prior
    keys, state = programs.initialize_simulator(*link, key, indices)
    history_buffer = []
    for step in range(-burn_in_steps, kind.chain_length, signature.chunk_length):
        if step == 0 or (restarts and step > 0 and step % block_length == 0):
            use_true_state = np.bool_(kind.restart)
            filters = programs.initialize_filters(*chain, use_true_state, keys, state, conditional)
        steps = np.arange(step, step + signature.chunk_length)
        state, path, controls = programs.simulate_chunk(*link, steps, keys, state, start_steps)
        if step < 0:
            yield [_Output(controls, step, is_control=True, is_scored=False)]
            continue
        if signature.looks_back and step + signature.chunk_length > block_length:
            history_buffer.append((steps, keys, filters, path))
        filters, bits = programs.run_forward_chunk(*chain, steps, keys, filters, path, conditional)
        yield [
            _Output(controls, step + signature.lag, is_control=True),  # where their scores fall
            _Output(bits, step, is_scored=not signature.looks_back),
        ]
    if history_buffer:
        message = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), filters)
    while history_buffer:
        step = int(history_buffer[-1][0][0])
        message, bits = programs.run_backward_chunk(*chain, *history_buffer.pop(), message)
        yield [_Output(bits, step)]


class _BlockSums:
    """Accumulates the outputs of the first `num_jobs` jobs of a batch, in float64."""

    def __init__(self, kind: JobKind, num_jobs: int):
        self._block_length, self._num_jobs = kind.block_length, num_jobs
        self._segment_length = min(kind.signature.chunk_length, MAX_SEGMENT_LENGTH)
        self._totals: dict[bool, np.ndarray] = {}  # [block, job, chain, column], by `is_control`

    def add(self, outputs: Sequence[_Output]) -> None:
        for device_sums, step, is_control, is_scored in outputs:
            if is_control and not is_scored:
                jax.block_until_ready(device_sums)
                continue
            sums = np.asarray(device_sums)[: self._num_jobs]
            if is_control not in self._totals:
                shape = SCORED_BLOCKS, *sums.shape[:2], sums.shape[3]
                self._totals[is_control] = np.zeros(shape)
            self._add_segments(self._totals[is_control], sums, step, is_scored)
            if not is_control and (is_nan := np.isnan(sums)).any():
                self._totals[False][:, is_nan.any(2)] = np.nan

    def _add_segments(self, totals: Any, sums: np.ndarray, step: int, is_scored: bool) -> None:
        if not is_scored:  # of a forward pass before a backward one, only a zero likelihood counts
            sums = np.where(np.isinf(sums), sums, 0)
        with np.errstate(invalid="ignore"):
            for index in range(sums.shape[2]):
                block = (step + index * self._segment_length) // self._block_length - 1
                if 0 <= block < SCORED_BLOCKS:
                    totals[block] += sums[:, :, index]

    def get_means(self) -> np.ndarray:
        totals = np.concatenate([self._totals[False], self._totals[True]], -1)
        return totals.transpose(1, 2, 0, 3) / self._block_length
