"""State-space models with an input. A channel is one, and so is a plain time series (x is None).

Time runs as follows: S_0 comes from `initial`; then for k = 1..n, S_k comes from
`transition(S_{k-1}, x_k)` and Y_k from `emit(S_k, x_k)`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.errors import ModelError
from jaxsmc.fields import parameter_field

State = Any
"""The hidden state of one particle: any pytree of arrays."""

# Optional members describe the required methods. A subclass that replaces one of those no longer
# inherits its descriptions, which would then be false.
_OF_THE_LAW = (
    *(
        "controls",
        "coherent_rate",
        "is_coherent",
        "homogeneous",
        "brief_fades",
        "equivalent",
        "noise_filter",
        "pilot_memory",
        "log_draws",
    ),
    *("linear_system", "absorb_gaussian_input", "gaussian_rate", "additive_noise"),
)
_OF_THE_STATE = (*_OF_THE_LAW, "stationary", "memory", "lead_in", "angle_step")
_OF_THE_OUTPUT = (*_OF_THE_LAW, "rotation_invariant", "log_likelihood_gaussian", "equalize")
_PROPOSAL = (
    *("propose", "log_proposal", "proposal_level", "proposal_gain"),
    *("log_predictive", "exact_proposal"),
)
_TRANSITION = ("log_transition", "dense_transition", "transition_moments", "branches")
_DERIVED_FROM = {
    "initial": (*_OF_THE_STATE, "initial_branches"),
    "transition": (*_OF_THE_STATE, *_PROPOSAL, *_TRANSITION),
    "observe": _OF_THE_STATE,
    "emit": _OF_THE_OUTPUT,
    "log_likelihood": (*_OF_THE_OUTPUT, *_PROPOSAL, "handles_missing_elements"),
    "linear_system": (*_OF_THE_STATE, *_OF_THE_OUTPUT),
    "initial_regime": ("initial_regime_branches",),
    "next_regime": ("regime_branches",),
    "propose": ("log_proposal", "proposal_level", "exact_proposal"),
    "propose_independent": ("log_independent",),
}


def _made_false(cls: type, parent: type) -> set[str]:
    """The parent's optional members that `cls` inherits, though not the methods they describe."""

    def inherited(name: str) -> bool:
        return inspect.getattr_static(cls, name, None) is inspect.getattr_static(parent, name, None)

    replaced = (
        members
        for method, members in _DERIVED_FROM.items()
        if not (inherited(method) or method in vars(parent).get("_blanks", ()))
    )
    return {
        member
        for members in replaced
        for member in members
        if getattr(parent, member, None) and inherited(member) and member not in vars(cls)
    }


class Remembering(NamedTuple):
    """A state that `Exact` can filter although it holds past outputs.

    Only `observe` changes `outputs`, from their old value and y alone. The law of `hidden` does not
    depend on them, and `observe` leaves it as it is.
    """

    hidden: State
    outputs: Any


class Model(eqx.Module):
    """A pytree of parameters and four pure functions, written for one particle.

    Declare the parameters as annotated fields. Those annotated `float`, `complex` or as arrays
    become JAX arrays, so new values never recompile and gradients reach them; `int`, `bool` and
    `str` fields are static. docs/models.md lists the optional methods and what each unlocks.

    >>> import jax, jaxsmc as smc
    >>> from jax.scipy.stats import norm
    >>> class Level(smc.Model):
    ...     step: float
    ...     def initial(self, key): return jax.random.normal(key)
    ...     def transition(self, key, state, x): return state + self.step * jax.random.normal(key)
    ...     def emit(self, key, state, x): return state + jax.random.normal(key)
    ...     def log_likelihood(self, state, x, y): return norm.logpdf(y, state)
    >>> states, y = smc.simulate(jax.random.key(0), Level(0.1), num_steps=50)
    >>> y.shape
    (50,)
    """

    stationary: ClassVar[bool] = False
    """Whether `initial` draws from the stationary law. If not, rates run the state in first."""

    rotation_invariant: ClassVar[bool] = False
    """Whether turning all inputs by one angle is the same as turning the state's uniform phase."""

    homogeneous: ClassVar[bool] = False
    """Whether the rate is the same in every state, so that there is no bad regime to miss."""

    brief_fades: ClassVar[bool] = False
    """Whether a bad regime that holds a share s of the time lasts at most sqrt(s) of `memory()`."""

    exact_proposal: ClassVar[bool] = False
    """Whether `propose` draws from p(S_k | S_{k-1}, x_k, y_k), and `log_predictive` is exact."""

    dense_transition: ClassVar[bool] = False
    """Whether `log_transition` is the density of the whole next state, from any state."""

    handles_missing_elements: ClassVar[bool] = False
    """Whether `log_likelihood` and any proposal leave out the elements of y that are NaN."""

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        for parent in (base for base in cls.__bases__ if issubclass(base, Model)):
            for member in _made_false(cls, parent):
                setattr(cls, member, None)
        for name, annotation in inspect.get_annotations(cls).items():
            declared = vars(cls).get(name, dataclasses.MISSING)
            if not hasattr(Model, name) and (field := parameter_field(name, annotation, declared)):
                setattr(cls, name, field)

    def __repr__(self) -> str:
        names = (field.name for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!s}' for n in names)})"

    def initial(self, key: Array) -> State:
        """Draw S_0."""
        raise self._lacks("initial(self, key)")

    def transition(self, key: Array, state: State, x: Any) -> State:
        """Draw S_k given S_{k-1} and x_k. Sampling is enough: no density is needed."""
        raise self._lacks("transition(self, key, state, x)")

    def emit(self, key: Array, state: State, x: Any) -> Any:
        """Draw Y_k given S_k and x_k."""
        raise self._lacks("emit(self, key, state, x)")

    def log_likelihood(self, state: State, x: Any, y: Any) -> Array:
        """log p(y_k | S_k, x_k) in nats, with every constant."""
        raise self._lacks("log_likelihood(self, state, x, y)")

    def observe(self, state: State, x: Any, y: Any) -> State:
        """The state once y_k is known, for a model that remembers its outputs."""
        return state

    def moments(self, states: State, weights: Array) -> tuple[State, State]:
        """The mean and variance of states stacked along the first axis, leaf by leaf."""

        def average(leaf: Array) -> Array:
            return (weights.reshape(-1, *[1] * (leaf.ndim - 1)) * leaf).sum(0)

        def variance(leaf: Array, mean: Array) -> Array:
            return average(((leaf - mean) * (leaf - mean).conj()).real)

        means = jax.tree.map(average, states)
        return means, jax.tree.map(variance, states, means)

    def _lacks(self, signature: str) -> ModelError:
        return ModelError(f"{type(self).__name__} must define {signature}")


def optional(model: Any, name: str) -> Callable[..., Any] | None:
    """The model's optional method of that name, if it has one."""
    try:  # as `Plain` does, since `getattr` would make the method a pytree
        member = object.__getattribute__(model, name)
    except AttributeError:
        member = getattr(model, name, None)
    return member if callable(member) else None


def defines(model: Model, name: str) -> bool:
    """Whether the model has its own version of a method of `Model`."""
    return getattr(type(model), name) is not getattr(Model, name)


def draw_initial(model: Model, key: Array) -> State:
    """S_0 as arrays of fixed dtype, even where `initial` returns Python numbers."""
    with jax.default_matmul_precision("highest"):  # a GPU would round matrix products to TF32
        state = model.initial(key)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
