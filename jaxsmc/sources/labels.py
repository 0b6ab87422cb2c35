"""The bits that each point of a constellation carries."""

from typing import Any

import numpy as np

from jaxsmc.checks import is_traced
from jaxsmc.sources.shortcuts import levels

_RADIUS_TOLERANCE = 2e-3  # allows for points printed with three decimals


def to_bits(integers: np.ndarray, size: int) -> np.ndarray:
    """The bits, most significant first, of integers below `size`."""
    return (integers[:, None] >> np.arange((size - 1).bit_length())[::-1]) & 1


def gray(size: int) -> np.ndarray:
    index = np.arange(size)
    return to_bits(index ^ (index >> 1), size)


def make_cyclic_gray_labels(size: int) -> np.ndarray:
    """Return Gray labels whose last and first differ in one bit too, which needs an even `size`."""
    if size % 2:
        return gray(size)
    half = gray(size // 2)
    return np.column_stack([np.arange(size) >= size // 2, np.vstack([half, half[::-1]])])


def default_labels(points: Any) -> np.ndarray:
    """Gray along each axis of a full lattice, or else round a circle; otherwise the index."""
    size = len(points)
    if not is_traced(points):
        rows = np.asarray(points, complex).reshape(size, -1)
        rows = rows / (np.abs(rows).max() or 1)
        choices = [(np.round(rows.view(float), 5).T, gray)]
        if rows.shape[1] == 1 and np.ptp(np.abs(rows)) < _RADIUS_TOLERANCE:
            choices.append(((np.angle(rows.T) + 1e-6) % (2 * np.pi), make_cyclic_gray_labels))
        for axes, make_labels in choices:
            ranks = [levels(axis)[1] for axis in axes]
            labels = np.hstack([make_labels(int(rank.max()) + 1)[rank] for rank in ranks])
            is_full = np.prod([rank.max() + 1.0 for rank in ranks]) == size
            if is_full and len(np.unique(labels, axis=0)) == size:
                return labels
    return to_bits(np.arange(size), size)


def check_labels(labels: Any, size: int) -> Any:
    if is_traced(labels):
        return labels
    labels = np.asarray(labels)
    if labels.ndim != 2 or len(labels) != size or not np.isin(labels, (0, 1)).all():
        raise ValueError(
            f"labels must be {size} rows of bits, 0 or 1, one for each point; got shape "
            f"{labels.shape} with the values {np.unique(labels)[:4]}"
        )
    _, first, numbers = np.unique(labels, axis=0, return_index=True, return_inverse=True)
    if len(first) < size:
        repeat = int((first[numbers.ravel()] != np.arange(size)).argmax())
        raise ValueError(
            f"labels must differ from point to point; rows {first[numbers.ravel()[repeat]]} and "
            f"{repeat} repeat one another"
        )
    return labels
