"""Sources made from another: shaped, or sent on two polarisations."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsmc.checks import check_range, is_traced
from jaxsmc.source import Source
from jaxsmc.sources.alphabet import MAX_POINTS
from jaxsmc.sources.constellation import Constellation
from jaxsmc.sources.continuous import Gaussian, Rings


def maxwell_boltzmann(source: Constellation | Rings, nu: Any) -> Any:
    """The points of `source` with probabilities in proportion to exp(-nu |x|^2).

    x is a point as `source` has it, so at unit mean energy for `qam(M)`. The result is normalised
    anew, unless the source has `normalize=False`. Rings are shaped by their radii.

    >>> import jaxsmc as smc
    >>> round(smc.maxwell_boltzmann(smc.qam(64), nu=1).entropy, 2)
    5.78
    """
    if isinstance(source, Rings):
        return Rings(maxwell_boltzmann(source.radii, nu))
    if not isinstance(source, Constellation):
        raise ValueError(
            f"source must be a constellation or rings, with pilots added later; got {source!r}"
        )
    check_range("nu", nu, -1e6, 1e6)
    xp: Any = jnp if is_traced((source, nu)) else np
    points = xp.asarray(source.points, complex).reshape(source.num_points, -1)
    scores = -xp.asarray(nu) * (points.real**2 + points.imag**2).sum(1)
    weights = xp.exp(scores - scores.max())
    return source.with_probabilities(weights / weights.sum())


def dual_polarization(source: Source) -> Source:
    """Two independent symbols of `source` as one vector. Es = 1 and the bits are for the pair.

    On `WienerPhaseNoise` or `ARMAPhaseNoise` both polarisations turn by the same phase.

    >>> import jaxsmc as smc
    >>> pair = smc.dual_polarization(smc.qam(16))
    >>> pair.points.shape, pair.entropy
    ((256, 2), 8.0)
    """
    if isinstance(source, Source) and source.is_gaussian:
        return Gaussian((2,))
    if not isinstance(source, Constellation) or source.points.ndim > 1:
        raise ValueError(
            "source must be a constellation of single points, or gaussian(), with any pilots added "
            f"afterwards; got {source!r}"
        )
    if (size := source.num_points) ** 2 > MAX_POINTS:
        raise ValueError(f"source has {size} points; a pair may have at most {MAX_POINTS:,} in all")
    xp: Any = jnp if is_traced(source) else np
    pairs = np.column_stack(np.divmod(np.arange(size**2), size))
    points, probabilities, labels = (
        xp.asarray(values)[pairs] for values in (source.points, source.probabilities, source.labels)
    )
    return Constellation(
        points + 0j, probabilities.prod(1), labels.reshape(size**2, -1), source.normalize
    )
