"""The rate as a noisy function of a family's parameters, and the choices that make it cheap."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxsmc.filters import contract
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.methods import Grid, Method
from jaxsmc.filters.particle_methods import ParticleMethod
from jaxsmc.filters.scores import is_discrete
from jaxsmc.model import Model, optional
from jaxsmc.rates.chain import Chain
from jaxsmc.rates.credit import Window
from jaxsmc.rates.estimate import MAX_UNMEASURED_WINDOW, run_chains
from jaxsmc.rates.goals import Request, rate_goal
from jaxsmc.rates.link import step_shapes
from jaxsmc.shaping.family import Family, Parameters

_JITTER = 0.1  # of a step's unit, so that the climb does not start on a saddle
_FEWEST_PARTICLES = 32
_SHARD_WORK = 1e6
_SHARD_SYMBOLS = 2**9, 2**13
_SYMBOLS_PER_POINT = 16
_WARMUPS = 16, 512
_UNKNOWN_MEMORY = 32
_SCORED_PER_WARMUP = 8


class RateObjective(eqx.Module):
    family: Family
    chain: Chain
    num_chains: int = eqx.field(static=True)
    length: int = eqx.field(static=True)
    warmup: int = eqx.field(static=True)
    window: Window | None = eqx.field(static=True)

    def value(self, parameters: Parameters, key: Array) -> Array:
        source, chain = self.family.source(parameters), self.chain
        chain = eqx.tree_at(lambda chain: chain.link.source, chain, source)
        # `state_table` stays that of the first source: the warm-up covers any effect of the input.
        for index, term in enumerate(chain.terms):
            if isinstance(term.method, Exact) and term.method.trellis is not None:
                # The states on a trellis hold the points, so they move with them.
                setting = Request(source, chain.link.channel).setting(term.knows_input)
                setting = setting._replace(start="blind") if chain.starts_blind else setting
                method = Exact().prepare(setting)
                chain = eqx.tree_at(lambda chain, i=index: chain.terms[i].method, chain, method)  # type: ignore[misc]
        count = self.num_chains
        return run_chains(
            key, chain, count * self.length, count, self.warmup, False, self.window
        ).bits

    def tidy(self, parameters: Parameters) -> Parameters:
        return self.family.tidy(parameters)


make_source = eqx.filter_jit(Family.source)


def jittered(family: Family, key: Array) -> Parameters:
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    first = family.first()
    noisy = jax.tree.map(lambda a: a + _JITTER * rng.standard_normal(a.shape, a.dtype), first[:2])
    return first._replace(logits=noisy[0], coordinates=noisy[1])


def rate_objective(
    family: Family,
    start: Parameters,
    channel: Model,
    method: Method | None,
    receiver: str,
    sector_known: bool,
    trusted: list[Method],
) -> RateObjective:
    """`trusted` are the filters that measured the start: a gradient needs fewer particles."""
    chain = rate_goal(make_source(family, start), channel, method, receiver, sector_known).chain
    methods = []
    for term, measured in zip(chain.terms, trusted, strict=True):
        own, size = term.method, term.method.required_size()
        if isinstance(own, Grid):  # only the symmetry that the family keeps will last
            own = own.replace(symmetry=math.gcd(own.symmetry, family.symmetry))
        if isinstance(own, ParticleMethod) and not (method and method.size):
            is_alike = isinstance(measured, ParticleMethod)
            size = max(measured.required_size() // 4 * is_alike, _FEWEST_PARTICLES)
        methods.append(own.resized(size))
    chain = eqx.tree_at(lambda chain: [term.method for term in chain.terms], chain, methods)

    warmup = _warmup(chain)
    length = max(_SCORED_PER_WARMUP * warmup, _WARMUPS[0])
    fewest = max(_SHARD_SYMBOLS[0], _SYMBOLS_PER_POINT * (chain.link.source.num_points or 1))
    num_symbols = max(min(_SHARD_WORK / chain.work(), _SHARD_SYMBOLS[1]), fewest)
    num_chains = max(2 ** round(math.log2(num_symbols / length)), 2)
    chain.check(num_chains)
    window = Window(min(max(warmup, 1), MAX_UNMEASURED_WINDOW))
    return RateObjective(family, chain, num_chains, length, warmup, window)


def get_state_shape(chain: Chain) -> Any:
    link = chain.link
    return contract.state_shape(link.channel, step_shapes(link.source, link.channel)[0])


def _warmup(chain: Chain) -> int:
    """Return a power of two of steps that covers the filters' memory; 0 if there is none."""
    link: Any = chain.link
    tracker, memory = (optional(link.channel, name) for name in ("pilot_memory", "memory"))
    state = get_state_shape(chain)
    # An array in the state may be a delay line.
    sizes = [leaf.size for leaf in jax.tree.leaves(state)]
    steps = memory() if memory else max([_UNKNOWN_MEMORY, *sizes])
    if all(is_discrete(state)):  # the outputs soon reveal a finite state, however slow it is
        steps = min(steps, max([_UNKNOWN_MEMORY, *sizes]))
    if tracker:  # a tracker that must guess the symbols is a few times slower
        steps = min(steps, 4 * tracker(1))
    steps += link.source.time_constant()
    if steps == 0:
        return 0
    return int(np.clip(2 ** np.ceil(np.log2(steps)), *_WARMUPS))
