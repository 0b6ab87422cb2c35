"""From a user's request to the chain that measures it: a rate, a bound or an entropy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxsmc.channels.isi import Filtered
from jaxsmc.checks import is_traced
from jaxsmc.errors import ModelError
from jaxsmc.filters import contract
from jaxsmc.filters.discovery import NotExact
from jaxsmc.filters.edits import track_model
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.methods import Grid, Method, Setting, check_method
from jaxsmc.filters.particle_methods import ParticleMethod
from jaxsmc.filters.scores import holds_still
from jaxsmc.filters.tracing import reads
from jaxsmc.model import Model, defines, optional
from jaxsmc.rates.chain import Chain, Term
from jaxsmc.rates.choice import first_method
from jaxsmc.rates.link import Link, step_shapes
from jaxsmc.rates.receivers.setup import check_receiver, make_detector
from jaxsmc.rates.rescue import with_rescue
from jaxsmc.rates.stationary import compute_state_table
from jaxsmc.source import Source

Chooser = Callable[[Setting, Source | None, Method | None], Method]


class Check(NamedTuple):
    """How the error of one filter is measured, and what may be done about it."""

    finer: int = 1  # the filter is compared with one this many times larger
    bracket: bool = False  # a free filter is compared with a conditional one
    growth: int = 1  # its size may be multiplied by this
    is_approximate: bool = False  # particles under an auxiliary model, which have no bracket


class Goal(NamedTuple):
    chain: Chain
    checks: tuple[Check, ...]
    limits: tuple[float, float]


def _check(term: Term, asked: Method | None) -> Check:
    fixed = asked is not None and asked.size is not None
    if isinstance(term.method, Exact):
        return Check()
    if isinstance(term.method, Grid):  # a given grid is itself an auxiliary model, with no error
        return Check() if fixed and term.auxiliary else Check(finer=2, growth=1 if fixed else 2)
    growth = 1 if fixed else 4
    if term.auxiliary:
        return Check(finer=4, growth=growth, is_approximate=True)
    return Check(bracket=True, growth=growth)


class Request:
    """A checked source and channel, for which to make terms and chains."""

    def __init__(self, source: Source | None, channel: Model, choose: Chooser = first_method):
        contract.check_model(channel, "channel" if source else "model")
        track_model(channel, source)
        self.source, self.channel, self.choose = source and source.tuned(), channel, choose
        self._check_inputs(channel)
        self.shapes = step_shapes(self.source, channel)

    def _check_inputs(self, model: Model) -> None:
        if self.source:
            contract.check_inputs(model, self.source)

    def _values(self) -> Any:
        return self.source.sendable() if self.source and self.source.num_points else None

    def setting(self, knows_input: bool, auxiliary: Model | None = None) -> Setting:
        source, start = None if knows_input else self.source, "any" if auxiliary else "truth"
        x, y = self.shapes
        return Setting(auxiliary or self.channel, source, x, y, self._values, start)  # type: ignore[arg-type]

    def term(
        self, method: Method | None, knows_input: bool, auxiliary: Model | None = None
    ) -> Term:
        chosen = self.choose(self.setting(knows_input, auxiliary), self.source, method)
        return Term(chosen, knows_input, auxiliary)

    def link(self, *terms: Term) -> Link:
        shadow = terms[-1].auxiliary if terms else None
        if shadow is not None:
            read = reads(shadow, *self.shapes)
            can_emit = defines(shadow, "emit")
            shadow = shadow if can_emit and not (read.key or read.y or read.initial_key) else None
        leads = [term.method.lead for term in terms if shadow or not term.auxiliary]
        leads += [
            lead_in() for m in (self.channel, shadow) if (lead_in := m and optional(m, "lead_in"))
        ]
        # Particles that hold still would turn a moving true state into noise.
        is_held = holds_still(self.channel) and any(
            isinstance(t.method, ParticleMethod) for t in terms
        )
        table = compute_state_table(self.source, self.channel)
        return Link(self.source, self.channel, max(leads, default=0), shadow, is_held, table)

    def chain(self, *terms: Term) -> Chain:
        return Chain(self.link(*terms), terms)

    def rate_chain(self, method: Method | None, receiver: str, sector_known: bool) -> Chain:
        check_receiver(receiver, sector_known)
        try:
            if receiver == "joint":
                return self.chain(self.term(method, True), self.term(method, False))
            return make_detector(self, method, receiver, sector_known)
        except NotExact:
            # Autoregressive noise has a trellis only once it is whitened.
            channel = self.channel
            if is_traced(channel) or not optional(channel, "linear_system"):
                raise
            with jax.core.eval_context():
                whitened = _equivalent(channel)
            if optional(whitened, "linear_system"):
                raise
        return Request(self.source, whitened, self.choose).rate_chain(
            method, receiver, sector_known
        )

    def check_auxiliary(self, auxiliary: Model) -> None:
        """Its densities must be over the same kind of output as the channel's."""
        contract.check_model(auxiliary, "auxiliary")
        track_model(auxiliary, None, *self.shapes)
        self._check_inputs(auxiliary)
        if defines(auxiliary, "emit"):
            ours, theirs = (
                jax.tree.map(_kind, step_shapes(self.source, m)[1])
                for m in (self.channel, auxiliary)
            )
            if ours != theirs:
                raise ModelError(
                    f"the channel's output is {ours} and the auxiliary model's is {theirs}, so "
                    "their densities cannot be compared; choose a model of the same output"
                )


def _kind(leaf: Any) -> str:
    name = {"c": "complex", "f": "real"}.get(leaf.dtype.kind, "discrete")
    return f"{name} of shape {leaf.shape}" if leaf.shape else name


def _equivalent(channel: Model) -> Model:
    """A channel with the same rates and entropies that is easier to filter, or itself."""
    equivalent = optional(channel, "equivalent")
    return equivalent() if equivalent else channel


def _method(method: Any) -> Method | None:
    return None if method is None else check_method(method)


def simplify_channel(channel: Model, method: Any) -> Model:
    """Return an equivalent channel that is easier to filter, unless the user chose `method`."""
    if method is not None or not optional(channel, "equivalent"):
        return channel
    contract.check_model(channel, "channel")
    return _equivalent(channel)


def rate_goal(
    source: Source, channel: Model, method: Any, receiver: str, sector_known: bool
) -> Goal:
    return build_rate_goal(
        source, simplify_channel(channel, method), method, receiver, sector_known
    )


def build_rate_goal(
    source: Source, channel: Model, method: Any, receiver: str, sector_known: bool
) -> Goal:
    """Return the goal for `channel` as it is given."""
    contract.check_source(source)
    request, method = Request(source, channel), _method(method)
    if not can_score(channel):
        raise ModelError(
            f"{type(channel).__name__} must define log_likelihood(self, state, x, y) to have a "
            "rate; without one, auxiliary_bounds still gives its lower bound"
        )
    chain = with_rescue(request.rate_chain(method, receiver, sector_known), request.shapes[0])
    return Goal(chain, tuple(_check(term, method) for term in chain.terms), (0, source.entropy))


def build_bound_goals(source: Source, channel: Model, auxiliary: Model, method: Any) -> list[Goal]:
    """Return the lower bound, and the upper bound if the channel has a likelihood."""
    contract.check_source(source)
    request, method = Request(source, channel), _method(method)
    request.check_auxiliary(auxiliary)
    limits = 0, source.entropy
    given, without = (request.term(method, knows, auxiliary) for knows in (True, False))
    checks = _check(given, method), _check(without, method)
    lower = Goal(request.chain(given, without), checks, limits)
    if not can_score(channel):
        return [lower]
    true = request.term(None, True)
    return [lower, Goal(request.chain(true, without), (_check(true, None), checks[1]), limits)]


def can_score(model: Model) -> bool:
    if isinstance(model, Filtered):
        return can_score(model.channel)
    return defines(model, "log_likelihood")


def entropy_goal(source: Source | None, model: Model, method: Any) -> Goal:
    if source is not None:
        contract.check_source(source)
    request, method = Request(source, model), _method(method)
    term = request.term(method, knows_input=False)
    is_discrete = all(y.dtype.kind in "biu" for y in jax.tree.leaves(request.shapes[1]))
    limits = 0 if is_discrete else -math.inf, math.inf
    return Goal(request.chain(term), (_check(term, method),), limits)
