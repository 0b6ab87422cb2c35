"""The methods a user chooses between. Each is a recipe that builds a filter for a model."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import numpy as np

from jaxsmc.checks import check_count, check_memory, is_traced, tree_bytes
from jaxsmc.errors import ModelError
from jaxsmc.fields import Plain, replaced
from jaxsmc.filters.convolution import ConvolutionPlan, get_step_scale, plan_convolution
from jaxsmc.filters.grid import GridFilter
from jaxsmc.filters.inputs import can_sum_inputs
from jaxsmc.filters.kernel import Filter
from jaxsmc.model import Model, State, optional
from jaxsmc.source import Source

MAX_BINS = 2**20


class Setting(NamedTuple):
    """What a filter is for."""

    model: Model
    source: Source | None  # the law of an unknown input
    x: Any  # the shapes of one input and of one output
    y: Any
    values: Callable[[], Any] = lambda: None  # what a known input can be, if that is a finite set
    start: Literal["initial", "truth", "any", "blind"] = "initial"
    """The model's own S_0, or the simulated state; or a law that the filter will forget, which is
    "any" for an auxiliary model, and "blind" for a receiver that smooths."""


class Method(Plain):
    """A way to filter. Without a size it suits only the functions that choose one."""

    size: int | None = eqx.field(static=True)
    step_work: ClassVar[float] = 1

    def replace(self, **fields: Any) -> Self:
        return replaced(self, **fields)

    def resized(self, size: int | None) -> Self:
        return self.replace(size=size)

    def prepare(self, setting: Setting) -> Self:
        """The method, ready to `build` for this setting; or an error that says why it cannot."""
        return self

    def opening(self, model: Model, source: Source | None) -> Filter | None:
        """A filter for the first `lead` steps, if the main one is to `take_over` from it."""
        return None

    def unopened(self) -> Self:
        """The method with one filter for all steps."""
        return self

    @property
    def reach(self) -> int:
        """How many later outputs a step reads."""
        return 0

    @property
    def averages(self) -> bool:
        """Whether estimates are taken over all children of the particles, drawn or not."""
        return False

    @property
    def lead(self) -> int:
        """How many steps the model must have run before a filter can start at its state."""
        return 0

    def build(self, model: Model, source: Source | None) -> Filter:
        """The filter for p(y) if `source` is given, and otherwise for p(y | x)."""
        raise NotImplementedError

    def width(self, source: Source | None) -> int:
        """How many likelihoods that filter evaluates at each step."""
        raise NotImplementedError

    def num_atoms(self) -> int:
        """How many states that filter keeps from one step to the next."""
        return self.required_size()

    def num_states(self) -> float:
        """And how many it holds during a step."""
        return self.required_size()

    def work(self, source: Source | None) -> float:
        """About what a step of that filter costs, in steps of one bootstrap particle."""
        return self.step_work * self.required_size() + self.width(source) / 8

    def required_size(self) -> int:
        if self.size is None:
            name = type(self).__name__
            raise ValueError(f"method needs a size here, such as {name}(256); got {name}()")
        return self.size


def filter_bytes(method: Method, source: Source | None, state: State) -> float:
    """About how much memory one filter needs while it runs."""
    return (3 * method.num_states() + method.width(source)) * (tree_bytes(state) + 12)


def check_filter_memory(num_bytes: float, method: Method, request: str) -> None:
    remedy = "lower the look-ahead's depth, or explore with a few pilots" if method.reach else ""
    check_memory(num_bytes, request, remedy or "make the method smaller")


def alphabet_size(source: Source | None) -> int:
    return 1 if source is None else source.num_points or 1


def num_terms(model: Model, source: Source | None, summed: bool) -> int:
    """How many likelihoods an unknown input costs for one state."""
    if source and summed and source.automaton() is None and optional(model, "equalize"):
        return source.marginal.density_terms
    return alphabet_size(source)


class Grid(Method):
    """The forward recursion on `num_bins` values of the phase: no sampling error in the filter.

    For `WienerPhaseNoise` and other subclasses of `AngleWalk`. Bins should be narrower than the
    likelihood's peak and than about twice sigma_w. Each step costs O(B M) for B bins and M points,
    and a convolution.

    Args:
        num_bins: the number of bins on the whole circle.
        symmetry: an order of rotational symmetry of the input, which shrinks the grid for p(y)
            by that factor and changes no value. `information_rate` finds it by itself.
    """

    symmetry: int = eqx.field(static=True)
    terms: int = eqx.field(static=True)  # likelihoods for each bin
    dense: bool = eqx.field(static=True)
    step_work: ClassVar[float] = 0.25

    def __init__(self, num_bins: int | None = None, *, symmetry: int = 1):
        self.size = None if num_bins is None else check_count("num_bins", num_bins, 2, MAX_BINS)
        self.symmetry = check_count("symmetry", symmetry)
        self.terms, self.dense = 1, False

    @property
    def num_bins(self) -> int | None:
        return self.size

    def prepare(self, setting: Setting) -> Self:
        model, source = setting[:2]
        name = type(model).__name__
        if optional(model, "angle_step") is None:
            raise ModelError(
                f"method=Grid needs a state that is one randomly walking angle (an AngleWalk), "
                f"and {name} is not one; use Guided"
            )
        if source is not None and not can_sum_inputs(model, source):
            raise ModelError(
                f"method=Grid with a continuous input needs {name}.log_likelihood_gaussian; "
                "define it, or use Guided"
            )
        if self.symmetry > 1 and source is not None and not is_traced(source):
            found = source.marginal.rotational_symmetry() if model.rotation_invariant else 1
            if found % self.symmetry:
                raise ValueError(f"symmetry must divide {found} here; got {self.symmetry}")
        automaton = source and source.automaton()
        terms = automaton.successors.size if automaton else num_terms(model, source, True)
        # Rounded Fourier modes let the phase jump once in 1e8 steps. Data from another model can
        # make such jumps the likeliest paths, and p(y) and p(y | x) would then not agree.
        dense = setting.start == "any"
        std, symmetry = model.angle_step(), 1 if automaton else self.symmetry  # type: ignore[attr-defined]
        grid: Any = Grid() if is_traced(std) else _GridWithStep(std)
        return grid.replace(terms=terms, dense=dense, symmetry=symmetry).resized(self.size)

    def build(self, model: Any, source: Source | None) -> Filter:
        size, fold = self.required_size(), self._fold(source)
        return GridFilter(model, source, size, fold, self.dense, self._get_plan())

    def width(self, source: Source | None) -> int:
        scored = self.required_size() // self._fold(source)
        bins = self.required_size() if source and source.pilot is not None else scored
        is_matrix = self.dense and not self._get_plan().band_width
        return scored * self.terms + is_matrix * bins**2 // 64

    def _get_plan(self) -> ConvolutionPlan:
        return ConvolutionPlan()

    def _fold(self, source: Source | None) -> int:
        return 1 if source is None else math.gcd(self.symmetry, self.required_size())

    def __repr__(self) -> str:
        return f"Grid({self.size or ''})"


class _GridWithStep(Grid):
    """A prepared grid. Its fields are kept out of `Grid`, whose own identify a checkpoint."""

    std: np.ndarray  # an array, so that its value is not compiled in
    plan: ConvolutionPlan = eqx.field(static=True)

    def __init__(self, std: Any = 0.0):
        super().__init__()
        self.std, self.plan = np.asarray(std), ConvolutionPlan()

    def resized(self, size: int | None) -> Self:
        plan = plan_convolution(get_step_scale(float(self.std)), size or 0, self.dense)
        return self.replace(size=size, plan=plan)

    def _get_plan(self) -> ConvolutionPlan:
        return self.plan


def check_method(method: Any) -> Method:
    """A method, from an instance or from its class."""
    if isinstance(method, type) and issubclass(method, Method):
        return method()  # type: ignore[call-arg]
    if not isinstance(method, Method):
        raise ValueError(
            "method must be Exact(), Grid(n), MixtureKalman(n), Guided(n), Auxiliary(n), "
            f"Independent(n) or Bootstrap(n); got {method!r}"
        )
    return method
