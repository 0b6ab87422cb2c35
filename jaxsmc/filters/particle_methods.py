"""The particle methods. Each is a recipe: a move for one particle, a resampler and a look-ahead."""

import math
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax

from jaxsmc.checks import check_count
from jaxsmc.errors import ModelError
from jaxsmc.fields import replaced
from jaxsmc.filters.contract import check_members
from jaxsmc.filters.edits import track_method
from jaxsmc.filters.guided import GuidedMove
from jaxsmc.filters.kalman import KalmanMove, linear_shape, regime_keeps_outputs
from jaxsmc.filters.kernel import Observation
from jaxsmc.filters.laplace import guide_of
from jaxsmc.filters.lookahead import Lookahead, check_lookahead
from jaxsmc.filters.methods import Method, Setting, alphabet_size, num_terms
from jaxsmc.filters.moves import BootstrapMove, Move
from jaxsmc.filters.particles import ParticleFilter
from jaxsmc.filters.propagation import Branching, Direct, Matching
from jaxsmc.filters.resampling import MAX_PARTICLES, Resampling
from jaxsmc.filters.thinning import Skipped, Thinned, can_thin
from jaxsmc.filters.tracing import by_shapes, reads
from jaxsmc.model import Model, optional
from jaxsmc.source import Source

_MOST_AVERAGED = 256  # children of one particle, for estimates


class ParticleMethod(Method):
    resampling: Resampling
    lookahead: Lookahead | None
    # Of each particle, once prepared:
    terms: int = eqx.field(static=True)  # likelihoods in a plain move
    cost: float = eqx.field(static=True)  # of the rest of that move, in bootstrap steps
    choices: int = eqx.field(static=True)  # children
    listed: bool = eqx.field(static=True)  # whether its plain move scores each of them

    threshold: ClassVar[float] = 0.85

    def __init__(
        self,
        num_particles: int | None = None,
        *,
        resampling: Resampling | None = None,
        lookahead: Lookahead | None = None,
    ):
        if num_particles is not None:
            num_particles = check_count("num_particles", num_particles, most=MAX_PARTICLES)
        if not isinstance(resampling, Resampling | None):
            raise ValueError(f"resampling must be a Resampling(...); got {resampling!r}")
        self.size = num_particles
        resampling = resampling or Resampling(threshold=self.threshold)
        self.lookahead = check_lookahead(lookahead)
        floor = resampling.floor_for(self.lookahead, resampling.lookahead)
        self.resampling = replaced(resampling, floor=floor)
        self.terms, self.cost, self.choices, self.listed = 1, self.step_work, 1, False

    @property
    def num_particles(self) -> int | None:
        return self.size

    @property
    def _lookaheads(self) -> list[Lookahead]:
        return [each for each in (self.lookahead, self.resampling.lookahead) if each]

    @property
    def _branches(self) -> bool:
        return bool(self.lookahead) or self.resampling.candidates > 1

    @property
    def reach(self) -> int:
        return max((each.reach for each in self._lookaheads), default=0)

    @property
    def averages(self) -> bool:
        return self.listed and 1 < self.choices <= _MOST_AVERAGED

    def move(self, model: Model, source: Source | None) -> Move:
        raise NotImplementedError

    def _has_listed_children(self, setting: Setting) -> bool:
        """Whether its plain move scores every child anyway, and those draw nothing."""
        return False

    def prepare(self, setting: Setting) -> Self:
        track_method(self, setting.model)
        _check_shapes(setting, "observe", "branches", "regime_branches")
        is_listed = self._has_listed_children(setting)
        if not (is_listed or self.reach or self._branches):
            return self
        move = self.move(*setting[:2])
        count, decisions = _count_choices(move, setting.x, setting.y)
        method = self.replace(choices=count, listed=is_listed)
        if setting.source is None and setting.start != "initial":
            # A rate's filter that knows the input has fewer choices than the one it was meant for.
            resampling = self.resampling
            if resampling.lookahead and _misfit(
                resampling.lookahead, count, decisions, setting.model
            ):
                resampling = replaced(resampling, lookahead=None)
            fits = self.lookahead and not _misfit(self.lookahead, count, decisions, setting.model)
            return method.replace(resampling=resampling, lookahead=self.lookahead if fits else None)
        for lookahead in self._lookaheads:
            if problem := _misfit(lookahead, count, decisions, setting.model):
                raise ModelError(problem)
        return method

    def build(self, model: Model, source: Source | None) -> ParticleFilter:
        prepared = optional(model, "prepared")
        move = self.move(prepared() if prepared else model, source)
        forecasts = isinstance(self, Auxiliary)
        size = self.required_size()
        return ParticleFilter(move, self.resampling, size, self._propagation(), forecasts)

    def _propagation(self) -> Direct | Branching | Matching:
        resampling = self.resampling
        if self._branches:
            return Branching(self.lookahead, resampling.candidates, resampling.floor_for())
        return Direct()

    def _descendants(self) -> list[tuple[float, int]]:
        """For each list of children or look-ahead: the states for one particle, and their moves."""
        children = self.choices * self.resampling.candidates
        groups = self.lookahead and self.lookahead.groups
        scouts = sum(groups[0]) + self.resampling.candidates if groups else children
        return [(float(children), 1)] * self._branches + [
            (roots * lookahead.leaves(self.choices), 1 + lookahead.pilot_depth)
            for roots, lookahead in ((scouts, self.lookahead), (1, self.resampling.lookahead))
            if lookahead
        ]

    def num_states(self) -> float:
        held = sum(states for states, _ in self._descendants())
        held += 1 + self.averages * self.choices / 2
        return self.required_size() * held * math.sqrt(self.cost)  # a covariance is a wide state

    def width(self, source: Source | None) -> int:
        return self.required_size() * self.terms

    def work(self, source: Source | None) -> float:
        moves = max(sum(states * count for states, count in self._descendants()), 1)
        return self.required_size() * (moves * self.cost + self._sums() * self.terms)

    def _sums(self) -> float:
        """The cost of one of the `terms`."""
        return 1 / 8

    def __repr__(self) -> str:
        ahead = f", looking {self.reach} steps ahead" if self.reach else ""
        return f"{type(self).__name__}({self.size or ''}{ahead})".replace("(, ", "(")


@by_shapes
def _count_choices(move: Move, x: Any, y: Any) -> tuple[int, int]:
    def count(move: Move, key: jax.Array, x: Any, y: Any) -> tuple[int, int]:
        source = move.source
        pilots = source.pilot_flags(0, 1) if source else None
        seen = Observation(None if source else x, y, pilot=None if pilots is None else pilots[0])
        return move.choices(key, move.init(key), seen)[:2]

    return eqx.filter_eval_shape(count, move, jax.eval_shape(jax.random.key, 0), x, y)


def _misfit(lookahead: Lookahead, count: int, decisions: int, model: Model) -> str:
    """Why the look-ahead does not suit a particle with so many children, if it does not."""
    lacks = f"{type(model).__name__} has no `branches` and no unknown symbols here"
    if lookahead.depth and count == 1:
        return (
            f"Lookahead(depth={lookahead.depth}) sums over finite choices, and {lacks}; "
            f"use Lookahead(pilot_depth={lookahead.reach}) instead"
        )
    if lookahead.confidence is not None and decisions == 1:
        return f"confidence is the probability of a finite choice, and {lacks}"
    if lookahead.groups and (listed := math.prod(lookahead.groups[0])) != count:
        return f"groups must list all {count} children of a particle; got {listed}"
    return ""


def _require(method: Method, model: Model, reason: str, *members: str) -> None:
    if absent := [f"`{name}`" for name in members if not optional(model, name)]:
        raise ModelError(
            f"method={type(method).__name__} needs {type(model).__name__} to define "
            f"{' and '.join(absent)}{reason}; do so, or use method=Bootstrap"
        )


def _check_shapes(setting: Setting, *members: str) -> None:
    check_members(setting.model, setting.x, setting.y, *members)


class Bootstrap(ParticleMethod):
    """The algorithm of Dauwels and Loeliger: symbols and states are drawn from their priors.

    It needs only `transition` and `log_likelihood`, and resamples when ESS < 0.3 N. Choose it to
    reproduce the paper; `Guided` has less bias for the same time. Each step costs O(N).
    """

    threshold: ClassVar[float] = 0.3
    __init__ = ParticleMethod.__init__

    def prepare(self, setting: Setting) -> Self:
        if optional(setting.model, "log_target"):
            raise ModelError(
                f"{type(setting.model).__name__} is a Growth, which has no prior for Bootstrap to "
                "draw from; use method=Guided"
            )
        return super().prepare(setting)

    def move(self, model: Model, source: Source | None) -> Move:
        return BootstrapMove(model, source)


class Guided(ParticleMethod):
    """Particles that move in the light of y, as far as the model allows.

    The unknown symbol is summed out. A model with `propose` moves by that, one with
    `transition_moments` by a Gaussian fit, and one with `branches` by their exact posterior: the
    full-information proposal. It works for every model, and is the default where `Grid` does not
    apply. It resamples when ESS < 0.85 N. Each step costs O(N M) for M symbols or branches.
    """

    by_prior: bool = eqx.field(static=True, default=False, init=False)
    step_work: ClassVar[float] = 1.5
    __init__ = ParticleMethod.__init__

    def prepare(self, setting: Setting) -> Self:
        model, source = setting[:2]
        if model.exact_proposal:
            _require(self, model, ", as exact_proposal is set", "propose", "log_predictive")
        elif optional(model, "propose"):
            _require(self, model, ", as it has `propose`", "log_proposal", "log_transition")
        elif guide_of(model):
            _require(self, model, ", as it has `transition_moments`", "log_transition")
        if guide := self.move(model, source).guide:
            _check_shapes(setting, "propose", "log_proposal", "log_transition", "log_predictive")
        method = super().prepare(setting)
        terms = num_terms(model, source, summed=not guide)
        return method.replace(terms=max(terms, method.choices))

    def _has_listed_children(self, setting: Setting) -> bool:
        model, source, x, y = setting[:4]
        if self.move(model, source).guide or (source and not source.num_points):
            return False
        return bool(optional(model, "branches")) or reads(model, x, y)[:2] == (False, True)

    def move(self, model: Model, source: Source | None) -> Move:
        return GuidedMove(model, source, by_prior=self.by_prior)


class Auxiliary(Guided):
    """Pitt and Shephard's filter: resample by a forecast of the coming output, then move.

    The forecast is the model's `log_predictive`, or the Gaussian fit's, or the sum over its
    `branches`; or else the mean likelihood of four trial moves. Particles move as in `Guided`.
    Choose it when the forecast is good and outputs are sharp. It resamples when the ESS of weight
    times forecast is below 0.85 N.
    """

    step_work: ClassVar[float] = 3
    __init__ = ParticleMethod.__init__


class Independent(ParticleMethod):
    """New states are drawn from the output alone, and then matched with old particles.

    Choose it when y says much more about the state than the previous state does. The model needs
    `propose_independent`, `log_independent` and `log_transition`. Each step costs O(N matchings).

    Args:
        matchings: against how many old particles each new one is weighed. With "all", the old
            particles are discharged: they are summed out of every weight, so that no weight is
            inherited, and by default there is no resampling.
    """

    matchings: int = eqx.field(static=True)

    def __init__(
        self,
        num_particles: int | None = None,
        *,
        matchings: int | Literal["all"] = 8,
        resampling: Resampling | None = None,
    ):
        if matchings == "all":
            matchings, resampling = MAX_PARTICLES, resampling or Resampling(threshold=0)
        self.matchings = check_count('matchings, unless it is "all",', matchings)
        super().__init__(num_particles, resampling=resampling)
        if self.resampling.candidates > 1:
            raise ValueError("Independent tries several parents, not candidates: raise matchings")

    def prepare(self, setting: Setting) -> Self:
        model, source = setting[:2]
        members = "propose_independent", "log_independent", "log_transition"
        _require(self, model, "", *members)
        _check_shapes(setting, *members)
        if source and source.automaton():
            raise ValueError("method=Independent needs a source with no memory; use Guided")
        return super().prepare(setting)

    def move(self, model: Model, source: Source | None) -> Move:
        return BootstrapMove(model, source)

    def _propagation(self) -> Matching:
        return Matching(self.matchings)

    def _sums(self) -> float:
        return min(self.matchings, self.required_size())


class MixtureKalman(ParticleMethod):
    """Particles over the symbols and regimes, each with a Kalman filter for the rest of the state.

    For models that are linear and Gaussian given those, such as fading, tracking in clutter and
    blind equalisation. A particle draws its finite choices from their exact posterior. It resamples
    when ESS < 0.85 N. Each step costs O(N (M + d^3)) for M choices and d states.
    """

    __init__ = ParticleMethod.__init__

    def prepare(self, setting: Setting) -> Self:
        if not optional(setting.model, "linear_system"):
            raise ModelError(
                "method=MixtureKalman needs a model that is linear and Gaussian given the symbols "
                f"(a LinearModel), and {type(setting.model).__name__} is not one; use Guided"
            )
        if regime_keeps_outputs(setting.model, setting.x, setting.y):
            raise ModelError(
                f"method=MixtureKalman cannot follow {type(setting.model).__name__}.observe, which "
                "keeps y in the regime; pass the past outputs as inputs, or use Guided"
            )
        shape = linear_shape(setting.model, setting.x)
        if not shape.circular:
            raise ModelError("method=MixtureKalman needs a complex z for a complex y; use Guided")
        method = super().prepare(setting)
        terms = max(alphabet_size(setting.source), method.choices)
        return method.replace(terms=terms, cost=shape.work)

    def _has_listed_children(self, setting: Setting) -> bool:
        return True

    def move(self, model: Model, source: Source | None) -> Move:
        return KalmanMove(model, source)

    def _sums(self) -> float:
        return 1 / 4


class ThinnedKalman(MixtureKalman):
    """Keeps different children of all its particles, where `MixtureKalman` draws one of each.

    A step costs twice as much. That pays at a high SNR and in impulsive noise, where plain
    resampling fills the slots with copies of the likeliest particle, and loses its rivals.
    """

    __init__ = ParticleMethod.__init__

    def build(self, model: Model, source: Source | None) -> ParticleFilter:
        plain = super().build(model, source)
        if not can_thin(plain.num_particles, self.choices):
            return plain
        return ParticleFilter(plain.kernel, Skipped(), plain.num_particles, Thinned())

    def _sums(self) -> float:
        return 1 / 2

    def __repr__(self) -> str:
        return f"MixtureKalman({self.size or ''}, thinned)".replace("(, ", "(")
