"""From a request to the tasks that estimate it. Points that differ only in values share the work.

A chain is built and validated once for each `TaskTemplate`. A point then adds only the arrays of
its models and a few numbers.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jaxsmc.channels.coherent import bitwise_rate
from jaxsmc.channels.fading import ARMAFading, GaussMarkovFading
from jaxsmc.channels.phase import ARMAPhaseNoise, WienerPhaseNoise
from jaxsmc.fields import replaced
from jaxsmc.filters.methods import Method
from jaxsmc.filters.tracing import reads, split_arrays
from jaxsmc.model import Model, optional
from jaxsmc.rates import goals
from jaxsmc.rates.adaptive.programs import ChainProgram
from jaxsmc.rates.chain import Chain
from jaxsmc.rates.choice import MIN_PARTICLES, energies, get_selection_key
from jaxsmc.rates.consistency.api import ModelChecker
from jaxsmc.rates.goals import Goal, Request
from jaxsmc.rates.link import Link
from jaxsmc.rates.probes.clocks import align_burn_in
from jaxsmc.rates.probes.mixing import Mixing, probe_mixing
from jaxsmc.rates.probes.resolution import check_resolution, diagnose_rounding, is_clearly_resolved
from jaxsmc.rates.rate import STOPPED, Rate
from jaxsmc.source import Source

MAX_TERMS = 2
Sizes = tuple[int, ...]
"""The size of each term's filter, padded with 1 to `MAX_TERMS`."""

_MAX_TEMPLATES = 1024
_GAUSSIAN_CHANNELS = WienerPhaseNoise, ARMAPhaseNoise, GaussMarkovFading, ARMAFading


def _has_gaussian_tails(chain: Chain) -> bool:
    """Return whether the state and the noise are Gaussian, and no symbol is far rarer than most."""
    source, channel = chain.link.source, chain.link.channel
    if source is None or chain.starts_blind or type(channel) not in _GAUSSIAN_CHANNELS:
        return False
    if source.automaton() or not optional(channel, "equalize"):  # which impulsive noise lacks
        return False
    if source.num_points is None:
        return source.marginal.is_gaussian
    probabilities = np.exp(np.asarray(source.alphabet()[1]))
    return probabilities[probabilities > 0].min() > 0.05 * probabilities.max()


def _get_peak_energy(source: Source | None) -> float:
    pilot = None if source is None else source.pilot
    pilot_energy = 0 if pilot is None else (np.abs(np.asarray(pilot, complex)) ** 2).sum()
    return float(max(energies(source)[0], pilot_energy))


class TaskTemplate:
    """A chain and its bias checks, for all points whose `models` lead to the same filters."""

    def __init__(self, goal: Goal, models: tuple[Model, ...]):
        self.chain, self.limits = goal.chain, (float(goal.limits[0]), float(goal.limits[1]))
        # The builder may have replaced the channel, which makes the template valid for no other.
        self.is_reusable = goal.chain.link.channel is models[0]
        self.models = goal.chain.link.channel, *models[1:]
        padding = MAX_TERMS - len(goal.checks)
        self.checks = *goal.checks, *[goals.Check()] * padding
        self.first_sizes = *(t.method.required_size() for t in goal.chain.terms), *[1] * padding
        work = [term.method.work(term.source(goal.chain.link)) for term in goal.chain.terms]
        self.unit_work = np.array([*work, *[1] * padding]) / self.first_sizes
        """Of each term, for one particle or bin."""
        self.has_bracket = any(check.bracket for check in goal.checks)
        self.is_approximate = any(check.is_approximate for check in goal.checks)
        self.has_auxiliary = any(term.auxiliary is not None for term in goal.chain.terms)
        self.has_gaussian_tails = not self.has_auxiliary and _has_gaussian_tails(goal.chain)
        self.looks_ahead = any(term.method.reach for term in goal.chain.terms)
        self.tracks_one_angle = (
            bool(optional(self.models[0], "angle_step")) and not self.has_auxiliary
        )
        self.smallest_sizes = tuple(
            max(size // 16, min(size, MIN_PARTICLES)) if check.bracket else size
            for size, check in zip(self.first_sizes, self.checks, strict=True)
        )
        """Of the coarse level, for particles whose number the user has fixed."""
        self.may_resize = any(check.growth > 1 for check in goal.checks)
        source = goal.chain.link.source
        self.source_memory = source.time_constant() if source else 0.0
        self.peak_energy = _get_peak_energy(source)
        self.min_block_length = goal.chain.shortest_block()
        self.min_lag = goal.chain.shortest_lag()
        self.plans: dict[Hashable, Any] = {}
        self._programs: dict[tuple[Sizes, int], ChainProgram] = {}
        self._descriptions: dict[Sizes, str] = {}

    def get_finer_sizes(self, sizes: Sizes) -> Sizes:
        """Return the sizes against which filters of `sizes` are checked."""
        return tuple(size * check.finer for size, check in zip(sizes, self.checks, strict=True))

    def resize_methods(self, sizes: Sizes) -> list[Method]:
        return [t.method.resized(size) for t, size in zip(self.chain.terms, sizes, strict=False)]

    def describe_filters(self, sizes: Sizes) -> str:
        """Name the filters that have a bias, or else the exact one."""
        if sizes not in self._descriptions:
            names = dict.fromkeys(map(repr, self.resize_methods(sizes)))
            self._descriptions[sizes] = (
                " and ".join(n for n in names if n != "Exact()") or "Exact()"
            )
        return self._descriptions[sizes]

    def get_program(self, sizes: Sizes, lag: int) -> ChainProgram:
        """Return the chain at these sizes. It raises ValueError if that would not fit in memory."""
        if (sizes, lag) not in self._programs:
            chain = self.chain.resized(sizes[: len(self.chain.terms)], lag)
            self._programs[sizes, lag] = ChainProgram(chain, self.models)
        return self._programs[sizes, lag]


@dataclasses.dataclass(eq=False)
class EstimationTask:
    """One rate, bound or entropy. The scheduler fills in `rate`, `error` and `sizes`."""

    template: TaskTemplate
    link: Link
    model_arrays: list[np.ndarray]
    memory: float
    """The longest time constant of the source and the models, in steps."""
    channel_memory: float
    rate: Rate
    sizes: Sizes
    closed_form: float = math.nan
    """The value by quadrature, or NaN."""
    joint_task: "EstimationTask | None" = None
    """The joint rate, where side information could lift this rate above it."""
    name: str = ""
    """The owner of its samples in a checkpoint."""
    error: BaseException | None = None
    burn_in_steps: int = 0
    """The shortest burn-in, in whole chunks; 0 if the start is stationary."""
    clock_period: int = 1
    mixing_fault: str = ""
    """Why the channel's state is not shown to forget its start; empty if it is."""
    rounding_bits: float = 0.0
    """About how much floating-point rounding of the model can change the rate."""

    def set_name(self, name: str) -> None:
        self.name = name
        if self.joint_task:
            self.joint_task.name = f"{name} joint"

    @property
    def methods(self) -> list[Method]:
        """Each term's filter, at the size that it has reached."""
        return self.template.resize_methods(self.sizes)

    def choose_burn_in_steps(self, tol: float) -> int:
        """Return a burn-in that weights no phase of a clock enough to add over `tol` / 2."""
        max_bits = min(max(self.template.limits[1], 1), 16)
        return align_burn_in(self.burn_in_steps, self.clock_period, tol / 2 / max_bits)

    def get_tracker_memory(self) -> float:
        """Return the time constant of a receiver, which pilots can make far less than `memory`."""
        source: Any = self.link.source
        pilot_memory = optional(self.link.channel, "pilot_memory")
        if not pilot_memory or source.pilot is None or not np.any(source.pilot):
            return self.memory
        return min(self.memory, max(pilot_memory(int(source.period)), self.template.source_memory))


def _get_memory(model: Model) -> float:
    memory = optional(model, "memory")
    return memory() if memory else math.inf


def _make_task(
    template: TaskTemplate,
    models: tuple[Model, ...],
    compute_closed_form: Callable[[EstimationTask], float] = lambda task: math.nan,
) -> EstimationTask:
    models = models if template.is_reusable else template.models
    memories = list(map(_get_memory, models))
    task = EstimationTask(
        template,
        replaced(template.chain.link, channel=models[0]),
        list(map(np.asarray, split_arrays(models)[0])),
        max(template.source_memory, *memories),
        memories[0],
        Rate(math.nan, *template.limits, math.nan, False, message=STOPPED),
        template.first_sizes,
    )
    template.get_program(template.first_sizes, template.min_lag)  # refuses what cannot run
    task.closed_form = compute_closed_form(task)
    _probe_channel(task)
    return task


def _probe_channel(task: EstimationTask) -> None:
    """Find the burn-in and the rounding error. It raises ValueError if that error is too large."""
    template, link = task.template, replaced(task.link, shadow=None)
    # A closed form is computed in float64, but its points may have been rounded together.
    if task.closed_form > template.limits[1] - 1e-4 or (
        math.isfinite(task.closed_form) and template.limits[1] == math.inf
    ):
        return
    mixing = probe_mixing(link) if math.isnan(task.closed_form) else Mixing(0)
    task.burn_in_steps, task.clock_period = mixing.burn_in_steps, mixing.period
    task.mixing_fault = mixing.fault
    if not is_clearly_resolved(link.channel, template.peak_energy):
        is_difference = len(template.chain.terms) > 1 or template.chain.starts_blind
        task.rounding_bits = check_resolution(link, is_difference, mixing.chains)


def _compute_closed_form(task: EstimationTask, channel: Any, receiver: str) -> float:
    source: Any = task.link.source
    if source.is_gaussian and (gaussian_rate := optional(channel, "gaussian_rate")):
        return gaussian_rate()
    if not ((is_coherent := optional(channel, "is_coherent")) and is_coherent()):
        return math.nan
    if source.automaton():
        return math.nan
    if receiver != "bit":
        return task.link.coherent_rate()
    return float(source.data_share) * bitwise_rate(source.marginal, channel.coherent_rate)


def _find_graph_arrays(request: Request, model: Model) -> list[int]:
    """Return the indices of the arrays of `model` on whose values a trellis could depend."""
    dependencies = reads(model, *request.shapes)
    if optional(model, "inputs"):
        return list(range(len(dependencies.parameters)))
    if dependencies.key and not optional(model, "branches"):
        return []
    return np.flatnonzero(dependencies.parameters).tolist()


class TaskFactory:
    """Makes the tasks of one call, for whose points `method` is the same."""

    def __init__(self, method: Any):
        self._method = method
        self._checker = ModelChecker()
        self._templates: dict[Hashable, list[TaskTemplate]] = {}
        # The source is kept beside its `id`, which could otherwise be given to another.
        self._structures: dict[Hashable, tuple[Source, Source, list[list[int]]]] = {}

    def make_rate_task(
        self, source: Source, channel: Model, receiver: str, sector_known: bool
    ) -> EstimationTask:
        self._check_models(source, channel)
        models = (goals.simplify_channel(channel, self._method),)

        def build_goals() -> list[Goal]:
            return [goals.build_rate_goal(source, *models, self._method, receiver, sector_known)]

        # A symbol-wise receiver probes the channel for symmetries, which reads all its values.
        if isinstance(receiver, str) and receiver == "joint":
            (template,) = self._get_templates(build_goals, source, models)
        else:
            template = TaskTemplate(build_goals()[0], models)
        if self._method is None:
            task = _make_task(
                template, models, lambda t: _compute_closed_form(t, channel, receiver)
            )
        else:
            task = _make_task(template, models)
        if getattr(template.chain, "sector_known", False):
            task.joint_task = TaskFactory(None).make_rate_task(source, channel, "joint", False)
        return task

    def make_bound_tasks(
        self, source: Source, channel: Model, auxiliary: Model
    ) -> list[EstimationTask]:
        """Return the lower bound, and the upper bound if the channel has a likelihood."""
        self._check_models(source, channel, auxiliary)

        def build_goals() -> list[Goal]:
            return goals.build_bound_goals(source, channel, auxiliary, self._method)

        models = channel, auxiliary
        return [
            _make_task(each, models) for each in self._get_templates(build_goals, source, models)
        ]

    def make_entropy_task(self, source: Source | None, model: Model) -> EstimationTask:
        self._check_models(source, model)
        goal = goals.entropy_goal(source, model, self._method)
        return _make_task(TaskTemplate(goal, (model,)), (model,))

    def _check_models(self, source: Source | None, *models: Model) -> None:
        with diagnose_rounding(source, models[0]):
            self._checker.check(source, *models)

    def _get_templates(
        self, build_goals: Callable[[], list[Goal]], source: Source, models: tuple[Model, ...]
    ) -> list[TaskTemplate]:
        """Call `build_goals`, unless an earlier point of this structure led to the same filters.

        The key holds every value that it reads: the source, the arrays that shape a trellis, the
        outcome of each choice of method or size, and the length of the transient.
        """
        parts = [split_arrays(model) for model in models]
        shapes = tuple((a.shape, a.dtype) for arrays, _ in parts for a in arrays)
        structure = id(source), models[0] is models[-1], *(static for _, static in parts), shapes
        if max(len(self._structures), len(self._templates)) >= _MAX_TEMPLATES:
            self._structures.clear()
            self._templates.clear()
        built = None
        if structure not in self._structures:
            built = build_goals()  # first, since it names what is wrong with an argument
            request = Request(source, models[0])
            indices = [_find_graph_arrays(request, model) for model in models]
            self._structures[structure] = built[0].chain.link.source or source, source, indices
        tuned_source, _, indices = self._structures[structure]
        key: Any = [id(indices)]
        for model, (arrays, _), graph_indices in zip(models, parts, indices, strict=True):
            lead_in = optional(model, "lead_in")
            key += get_selection_key(tuned_source, model), lead_in and lead_in()
            key += (np.asarray(arrays[index]).tobytes() for index in graph_indices)
        if (templates := self._templates.get(key := tuple(key))) is None:
            templates = [TaskTemplate(goal, models) for goal in built or build_goals()]
            if all(template.is_reusable for template in templates):
                self._templates[key] = templates
        return templates
