"""The elements of a state that depend on time alone, such as a frame counter.

All chains of a rate share them, except that their burn-ins differ: those are spread evenly from
one to two times the burn-in length. So that length must cover the phases of a clock equally.
"""

import math

import numpy as np

MAX_PERIOD = 2**17

_MAX_RESPONSE_DISTANCE = 1e-3  # one minus a correlation
_CHUNK_LENGTH = 64  # of which a burn-in is a multiple
_SCORED_STEPS = _CHUNK_LENGTH, 8 * _CHUNK_LENGTH  # of the shortest chain with a burn-in


def find_clocks(values: np.ndarray) -> np.ndarray:
    """Return which elements are equal in all chains, and neither constant nor decaying.

    `values` has axes [snapshot, chain, element].
    """
    early, _, late = (np.ptp(part, axis=0) for part in np.split(values[:, 0], 3))
    return (values == values[:, :1]).all((0, 1)) & (late > 0.1 * early)


def find_period(trajectory: np.ndarray) -> int | None:
    """Return the period of `trajectory`, with axes [step, element], if it is up to `MAX_PERIOD`."""
    returns = np.flatnonzero((trajectory[1 : MAX_PERIOD + 1] == trajectory[0]).all(1)) + 1
    # A clock that shows only a part of its state can repeat a value within a period.
    for period in returns[:64].tolist():
        if (trajectory[period:] == trajectory[:-period]).all():
            return period
    return None


def find_response_period(responses: np.ndarray) -> int:
    """Return the lag at which `responses`, with axes [step, number], nearly repeat; or else 1.

    A time index has no period, but its effect can, as that of `t % 1000` or `sin(0.007 t)` does.
    """
    responses = responses[:, np.isfinite(responses).all(0)].astype(float)
    responses = responses[:, responses.std(0) > 1e-5 * np.abs(responses).max(0)]
    if not responses.size:
        return 1
    scaled = (responses - responses.mean(0)) / responses.std(0)
    num_steps = len(scaled)
    lags = np.arange(min(num_steps // 2, MAX_PERIOD) + 1)
    power = (np.abs(np.fft.rfft(scaled, 2 * num_steps, axis=0)) ** 2).sum(1)
    energies = np.append(0, (scaled**2).sum(1).cumsum())
    overlap_energies = energies[num_steps - lags] + energies[-1] - energies[lags]
    distances = 1 - 2 * np.fft.irfft(power)[lags] / np.maximum(overlap_energies, 1e-30)
    has_left = np.logical_or.accumulate(distances > 0.5)
    if not (first := int(np.argmax(has_left & (distances < _MAX_RESPONSE_DISTANCE)))):
        return 1
    return first + int(np.argmin(distances[first : first + first // 2 + 1]))


def align_burn_in(min_steps: int, period: int, max_excess: float) -> int:
    """Return the fewest whole chunks from `min_steps` up that are nearly whole periods.

    `max_excess` is the fraction of the steps by which they may differ.
    """
    if period <= _CHUNK_LENGTH:  # each chain sees all its phases
        return min_steps
    multiples = period * (math.ceil(min_steps / period) + np.arange(_CHUNK_LENGTH))  # one is exact
    rounded = np.round(multiples / _CHUNK_LENGTH) * _CHUNK_LENGTH
    return int(rounded[np.argmax(np.abs(rounded - multiples) <= max_excess * multiples)])


def draw_scored_steps(rng: np.random.Generator, burn_in_steps: int, shape: tuple) -> np.ndarray:
    """Return steps since `initial`, distributed as those that a rate's chains score."""
    return rng.integers(burn_in_steps, 2 * burn_in_steps, shape) + rng.integers(
        *_SCORED_STEPS, shape
    )
