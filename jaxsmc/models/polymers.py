"""The voids and the packing density of chain polymers, estimated by growing self-avoiding walks.

A chain of n monomers is a walk of n - 1 steps, and its rotations and mirror images count once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxsmc.checks import check_count, check_key, check_range
from jaxsmc.fields import replaced
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.lookahead import Lookahead
from jaxsmc.filters.particle_methods import Guided
from jaxsmc.filters.resampling import Resampling
from jaxsmc.models import lattice
from jaxsmc.models.walks import MAX_STEPS, SelfAvoidingWalk, Walk, grow, guided

_BATCH = 1024  # chains whose shapes are measured at once, at a cost of n^2 each
# Contacts for each step, and the chance that one leads to another. Tuned at 36 monomers; they
# change the spread of an estimate and not its mean.
_CONTACT_RATE, _CONTACT_RUN = 0.25, 0.3


class PackingDensity(NamedTuple):
    """What `packing_density` returns."""

    mean: Array
    """NaN if no chain had that compactness."""
    log_count: Array
    """The log of the number of chains that have it, as `count_voids` counts them."""
    num_contacts: Array
    """Of each of those chains."""
    num_accepted: Array
    """The particles that ended with that compactness. Many may share their ancestors."""


def _measure(shape: Callable[[Array], Array], model: SelfAvoidingWalk, walks: Walk) -> Array:
    return jax.lax.map(lambda walk: shape(model.sites(walk)), walks, batch_size=_BATCH)


def _chain(num_monomers: Any) -> SelfAvoidingWalk:
    num_steps = check_count("num_monomers", num_monomers, 2, MAX_STEPS + 1) - 1
    return SelfAvoidingWalk(num_steps, foresight=True)


def _log_chains(log_walks: Array, has_rod: Any) -> Array:
    """Each chain is 8 walks, except the straight one, which is its own mirror image and is 4."""
    return jnp.logaddexp(log_walks, jnp.where(has_rod, math.log(4), -jnp.inf)) - math.log(8)


def count_voids(
    key: Array,
    num_monomers: int,
    num_particles: int,
    *,
    resampling: Resampling | None = None,
    lookahead: Lookahead | None = None,
) -> Array:
    """The log of the number of chains with exactly 0, 1, ..., `num_monomers` // 3 voids.

    A chain of n monomers is a walk of n - 1 steps, and its rotations and mirror images count once,
    so there are (c_{n-1} + 4) / 8 in all. A void is a finite set of empty sites that are connected
    through all 8 neighbours. An entry is -inf if no particle had so many; its exponential is
    unbiased. The options are those of `count_walks`.

    >>> import jax, jax.numpy as jnp, jaxsmc as smc
    >>> log_counts = smc.models.count_voids(jax.random.key(0), 11, 100_000)
    >>> [round(float(count), -2) for count in jnp.exp(log_counts)]
    [5400.0, 100.0, 0.0, 0.0]
    """
    method = guided(num_particles, resampling, lookahead)
    return _count_voids(check_key(key), _chain(num_monomers), method)


@jit_bounded
def _count_voids(key: Array, model: SelfAvoidingWalk, method: Guided) -> Array:
    log_count, walks, weights = grow(key, model, method)
    voids = _measure(lattice.num_voids, model, walks)
    bins = jnp.arange((model.num_steps + 1) // 3 + 1)  # a void has at least 8 edges around it
    # A scatter would add the weights one by one, and lose the small ones in float32.
    shares = jnp.where(voids == bins[:, None], weights, 0).sum(1)
    return _log_chains(log_count + jnp.log(shares), bins == 0)


class _Prospect(eqx.Module):
    """Roughly the log chance of ending with so many contacts, up to a constant.

    Contacts come in runs, so the number still to come is taken as negative binomial.
    """

    num_contacts: Array
    num_steps: int = eqx.field(static=True)

    def __call__(self, walk: Walk, step: Array) -> Array:
        lacking, steps_left = self.num_contacts - walk.num_contacts, self.num_steps - walk.length
        shape = steps_left * _CONTACT_RATE * (1 - _CONTACT_RUN) / _CONTACT_RUN
        log_ways = gammaln(lacking + shape) - gammaln(lacking + 1.0)
        log_chance = log_ways + lacking * math.log(_CONTACT_RUN)
        # A step adds at most 2 contacts, but for the last, which may end in a trap.
        return jnp.where((lacking >= 0) & (lacking <= 2 * steps_left + 1), log_chance, -jnp.inf)


def packing_density(
    key: Array,
    num_monomers: int,
    num_particles: int,
    *,
    compactness: float,
    targeted: bool = True,
    resampling: Resampling | None = None,
    lookahead: Lookahead | None = None,
) -> PackingDensity:
    """The mean of n / (n + the sites in voids) over the chains of n monomers and one compactness.

    Chains grow with no constraint, and those of another compactness are rejected at the end. The
    mean is a ratio of two estimates, so it is biased if few are accepted. Near compactness 1 the
    weights have a heavy tail: compare independent runs, and more particles.

    Args:
        compactness: a chain's contacts over the most for its length, from 0 to 1. It is rounded to
            a whole number of contacts.
        targeted: resample in favour of chains that are likely to end with that number.
        resampling: as for `Guided`. Any `priority` of its own needs `targeted=False`.
        lookahead: as for `count_walks`.

    >>> import jax, jaxsmc as smc
    >>> packed = smc.models.packing_density(jax.random.key(0), 16, 1000, compactness=1)
    >>> int(packed.num_contacts), round(float(packed.mean), 3)
    (9, 1.0)
    """
    model, method = _chain(num_monomers), guided(num_particles, resampling, lookahead)
    check_range("compactness", compactness, 0, 1)
    if np.shape(compactness):
        raise ValueError(f"compactness must be one number; got {compactness}. Use jax.vmap")
    most = lattice.most_contacts(model.num_steps + 1)
    contacts = jnp.round(jnp.asarray(compactness, float) * most).astype(jnp.int32)
    if targeted:
        if priority := method.resampling.priority:
            raise ValueError(f"resampling has the priority {priority!r}; pass targeted=False too")
        prospect = _Prospect(contacts, model.num_steps)
        method = method.replace(resampling=replaced(method.resampling, priority=prospect))
    return _packing_density(check_key(key), model, method, contacts)


@jit_bounded
def _packing_density(
    key: Array, model: SelfAvoidingWalk, method: Guided, num_contacts: Array
) -> PackingDensity:
    log_count, walks, weights = grow(key, model, method)
    weights = jnp.where(walks.num_contacts == num_contacts, weights, 0)
    densities, share = _measure(lattice.packing_density, model, walks), weights.sum()
    return PackingDensity(
        jnp.where(weights > 0, weights * densities, 0).sum() / share,
        _log_chains(log_count + jnp.log(share), num_contacts == 0),
        num_contacts,
        (weights > 0).sum(),
    )
