"""Set up a symbol-wise or bit-wise receiver, or say why its rate would mean nothing."""

import math
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import is_traced
from jaxsmc.errors import ModelError
from jaxsmc.filters.discovery import NotExact
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.inputs import distances
from jaxsmc.filters.kernel import Observation, drive
from jaxsmc.filters.methods import Grid, Method
from jaxsmc.filters.moves import sums_inputs
from jaxsmc.filters.particle_methods import Guided, MixtureKalman, ParticleMethod
from jaxsmc.model import Model, defines, optional
from jaxsmc.rates.chain import Term
from jaxsmc.rates.link import Link
from jaxsmc.rates.receivers.detector import Detector
from jaxsmc.rates.receivers.fixed_lag import FixedLag
from jaxsmc.rates.receivers.forward_backward import ForwardBackward
from jaxsmc.sources.alphabet import turns

if TYPE_CHECKING:
    from jaxsmc.rates.goals import Request

RECEIVERS = ("joint", "symbol", "bit")
_PROBE_STEPS = 64
_LONGEST_PERIOD = 2048


def check_receiver(receiver: Any, sector_known: Any) -> None:
    if receiver not in RECEIVERS:
        raise ValueError(f'receiver must be "joint", "symbol" or "bit"; got {receiver!r}')
    if not isinstance(sector_known, bool | np.bool_):
        raise ValueError(f"sector_known must be True or False; got {sector_known!r}")


def make_detector(
    request: "Request", method: Method | None, receiver: str, sector_known: bool
) -> Detector:
    source: Any = request.source
    channel, setting = request.channel, request.setting(knows_input=False)._replace(start="blind")
    if source.num_points is None:
        raise ValueError(f'receiver="{receiver}" needs a source with finitely many points')
    points = source.alphabet()[0]
    if not is_traced(points) and len(np.unique(np.asarray(points), axis=0)) < len(points):
        raise ValueError(f'source repeats a point, which receiver="{receiver}" cannot tell apart')
    if (
        source.pilot is not None
        and not is_traced(source)
        and float(source.period) > _LONGEST_PERIOD
    ):
        raise ValueError(
            f'receiver="{receiver}" keeps over seventy periods in memory, so period may be at most '
            f"{_LONGEST_PERIOD}; got {source.period:.0f}"
        )
    if method is not None and method.reach:
        raise ValueError(
            f'receiver="{receiver}" has no true interval with a look-ahead, which lets later '
            "outputs into the particles; leave lookahead out, as the receiver smooths by itself"
        )
    chosen = request.choose(setting, source, method)
    order = _unresolved_symmetry(request, chosen, sector_known)
    if order > 1:
        _check_sectors(channel, order, receiver, sector_known)
        has_phases = not isinstance(chosen, Exact | MixtureKalman)
        if not has_phases or (isinstance(chosen, Grid) and source.automaton()):
            if method is not None:
                raise ModelError(f"method={method} cannot use sector_known here; use Guided")
            chosen = request.choose(setting, source, Guided())

    term = Term(chosen, knows_input=False)
    labels = source.marginal._labels if receiver == "bit" else None
    turned = _turned(source, max(order, getattr(chosen, "symmetry", 1)))
    parts: Any = request.link(term), (term,), labels, turned, order > 1
    if not isinstance(chosen, ParticleMethod):
        return ForwardBackward(*parts)
    keeps_states = not defines(channel, "observe") and not isinstance(chosen, MixtureKalman)
    summed = sums_inputs(channel, source, *request.shapes)
    return FixedLag(*parts, from_states=keeps_states and summed)  # type: ignore[misc]


def _turned(source: Any, order: int) -> np.ndarray | None:
    """Where each multiple of a turn of 1 / `order` takes each point."""
    if order == 1:
        return None
    if is_traced(source):
        raise ValueError("a Grid with a symmetry needs the source's values: close over it in jit")
    points = np.asarray(source.alphabet()[0])
    live, rows = np.flatnonzero(source.marginal.probabilities), [np.arange(len(points))]
    step = rows[0].copy()
    step[live] = live[turns(points[live], order, roughly=True)]
    for _ in range(order - 1):
        rows.append(step[rows[-1]])
    return np.stack(rows)


def _check_sectors(channel: Model, order: int, receiver: str, sector_known: bool) -> None:
    name, has_phase = type(channel).__name__, optional(channel, "phase")
    if not (sector_known and has_phase):
        raise ValueError(
            f"on {name}, turning all symbols by 1/{order} of a circle changes no output, so "
            f'receiver="{receiver}" cannot tell the {order} sectors apart. Send pilots, as in '
            "with_pilots(source, 32), or pass sector_known=True to assume that no cycle slips"
            + f", which needs a method {name}.phase(state)"
            * (not has_phase)
        )


def _unresolved_symmetry(request: "Request", method: Method, sector_known: bool) -> int:
    """The order of the turn of all symbols that changes neither the source nor the output."""
    source: Any = request.source
    channel = request.channel
    if is_traced(source):
        if sector_known:
            raise ValueError("sector_known=True needs the source's values: close over it in jit")
        return 1
    with jax.core.eval_context():
        order = source.rotational_symmetry(roughly=True)
        if order == 1 or channel.rotation_invariant:
            return order
        if is_traced(channel) or isinstance(method, ParticleMethod):
            return 1
        # A model that does not say whether it has the symmetry is tried.
        setting = request.setting(knows_input=True)._replace(start="any")
        try:
            known = request.choose(setting, source, method if isinstance(method, Grid) else Exact())
        except NotExact:
            return 1
        if isinstance(known, Grid):
            known = known.resized(order * math.ceil(known.required_size() / order))
        orders = np.array([n for n in range(order, 0, -1) if order % n == 0])
        scores = np.asarray(_turned_scores(request.link(), known, np.exp(1j * math.tau / orders)))
        return int(orders[np.isclose(scores, scores[-1], 2e-6, 1e-4).all(1).argmax()])


@eqx.filter_jit
def _turned_scores(link: Link, method: Method, factors: Array) -> Array:
    """The increments of log p(y | c x) along one sequence, for each factor c."""
    keys, place = link.begin(jax.random.key(0), jnp.int32(0))
    steps, kernel = jnp.arange(_PROBE_STEPS), method.build(link.channel, None)
    path = link.simulate(keys, place, steps)[1]
    points = link.source.alphabet()[0]  # type: ignore[union-attr]

    def scores(factor: Array) -> Array:
        nearest = jax.vmap(lambda x: distances(points, factor * x).argmin())(path.x)
        observations = Observation(points[nearest], path.y)
        return drive(kernel, keys.filters, kernel.init(keys.filters), observations, steps)[1]

    return jax.vmap(scores)(factors)
