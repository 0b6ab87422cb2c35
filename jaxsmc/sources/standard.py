"""The standard constellations, with equally likely points, unit mean energy and Gray labels."""

from typing import Any

import numpy as np

from jaxsmc.checks import check_count, check_range
from jaxsmc.sources.alphabet import MAX_POINTS
from jaxsmc.sources.constellation import Constellation, finite_array
from jaxsmc.sources.labels import gray, make_cyclic_gray_labels, to_bits

# The rings of DVB-S2 at code rate 3/4: the radius, the angle of the first point in spacings, and
# the points' labels in counterclockwise order.
_DVB_S2_RINGS = {
    16: ((1, 0.5, (12, 14, 15, 13)), (2.85, 0.5, (4, 0, 8, 10, 2, 6, 7, 3, 11, 9, 1, 5))),
    32: (
        (1, 0.5, (17, 21, 23, 19)),
        (2.84, 0.5, (16, 0, 1, 5, 4, 20, 22, 6, 7, 3, 2, 18)),
        (5.27, 0.0, (24, 8, 25, 9, 13, 29, 12, 28, 30, 14, 31, 15, 11, 27, 10, 26)),
    ),
}


def _levels(size: int) -> np.ndarray:
    return np.arange(1 - size, size, 2)


def psk(M: int) -> Constellation:
    """M points exp(2 pi j k / M) on the unit circle, with Gray labels.

    For an odd M no labelling is Gray all the way round: the last and the first may differ more.
    """
    M = check_count("M, the number of points,", M, 2, MAX_POINTS)
    return Constellation(np.exp(2j * np.pi * np.arange(M) / M), labels=make_cyclic_gray_labels(M))


def pam(M: int) -> Constellation:
    """M evenly spaced real points."""
    M = check_count("M, the number of points,", M, 2, MAX_POINTS)
    return Constellation(_levels(M), labels=gray(M))


def qam(M: int) -> Constellation:
    """A square of M = 4, 16, 64, ... points, a cross of 32, 128, ..., or a rectangle of 2 or 8.

    A cross has no Gray labelling; it takes that of the rectangle it is folded from.

    >>> import jaxsmc as smc
    >>> smc.qam(32).points.shape, smc.qam(32).labels.shape
    ((32,), (32, 5))
    """
    M = check_count("M, the number of points,", M, 2, MAX_POINTS)
    if M & (M - 1):
        raise ValueError(f"qam needs M to be a power of two; got {M}. Use Constellation(points)")
    rows = 2 ** ((M.bit_length() - 1) // 2)
    columns = M // rows
    column, row = np.divmod(np.arange(M), rows)
    real, imag = _levels(columns)[column], _levels(rows)[row]
    if columns > rows >= 4:
        # The outer columns of the rectangle turn a quarter and move above and below it.
        outer = np.abs(real) > 3 * rows // 2
        real, imag = (
            np.where(outer, np.sign(real) * np.abs(imag), real),
            np.where(outer, np.sign(imag) * (np.abs(real) - rows // 2), imag),
        )
    labels = np.hstack([gray(columns)[column], gray(rows)[row]])
    return Constellation(real + 1j * imag, labels=labels)


def apsk(sizes: Any, radii: Any = None) -> Constellation:
    """Rings of evenly spaced points.

    `apsk(16)` and `apsk(32)` have the points and labels of DVB-S2 at code rate 3/4; `radii` gives
    those of another rate. With a list of sizes, each ring is rotated half a spacing off the real
    axis, and the labels are Gray along a path that winds from ring to ring. If every size is a
    multiple of 4, that path stays in one quadrant, and the first two bits are the signs.

    Args:
        sizes: the number of points on each ring, innermost first; or 16 or 32.
        radii: in any unit; by default 1, 2, 3, ... for a list of sizes.

    >>> import jaxsmc as smc
    >>> smc.apsk(16).labels.shape, smc.apsk((8, 8), radii=(1, 2)).points.shape
    ((16, 4), (16,))
    """
    ring_labels = offsets = None
    if np.ndim(sizes) == 0:
        if sizes not in _DVB_S2_RINGS:
            raise ValueError(f"sizes must be 16, 32, or a size for each ring; got {sizes!r}")
        standard_radii, offsets, ring_labels = zip(*_DVB_S2_RINGS[sizes], strict=True)
        sizes, radii = map(len, ring_labels), standard_radii if radii is None else radii
    sizes = [check_count("each of sizes", size, most=MAX_POINTS) for size in sizes]
    radii = finite_array("radii", np.arange(len(sizes)) + 1 if radii is None else radii)
    check_range("each of radii", radii, 0)
    if len(radii) != len(sizes):
        raise ValueError(
            f"radii has {len(radii)} entries but sizes has {len(sizes)}; give one each"
        )
    parts = 1 if any(size % 4 for size in sizes) else 4
    path = [(i, k) for i, size in enumerate(sizes) for k in range(size // parts)[:: (-1) ** i]]
    rings, indices = np.tile(np.array(path).T, parts)
    counts = np.array(sizes)[rings]
    # The other quadrants mirror the first.
    quadrants = np.arange(parts).repeat(len(path))
    indices = (quadrants + 1) // 2 * counts // 2 + np.where(quadrants % 2, -1 - indices, indices)
    angles = (indices + (np.array(offsets)[rings] if offsets else 0.5)) / counts
    if ring_labels:
        numbers = np.array([ring_labels[i][k] for i, k in zip(rings, indices, strict=True)])
        labels = to_bits(numbers, len(numbers))
    else:
        labels = np.hstack([gray(parts)[quadrants], np.tile(gray(len(path)), (parts, 1))])
    return Constellation(radii[rings] * np.exp(2j * np.pi * angles), labels=labels)
