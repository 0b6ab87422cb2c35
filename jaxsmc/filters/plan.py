"""A checked request to filter, and its compiled parts, which the batch and online forms share."""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmc.checks import (
    check_count,
    check_function,
    check_memory,
    check_range,
    is_traced,
    tree_bytes,
)
from jaxsmc.errors import AccuracyWarning, ModelError
from jaxsmc.filters import contract
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.inference import FULL, Carry, Inference, Row, Wanted
from jaxsmc.filters.kernel import Observation, drive, select, with_future
from jaxsmc.filters.methods import Method, Setting, check_filter_memory, check_method, filter_bytes
from jaxsmc.filters.particle_methods import MixtureKalman
from jaxsmc.filters.scores import is_discrete
from jaxsmc.filters.simulation import any_nan, as_inputs
from jaxsmc.filters.summaries import Summariser
from jaxsmc.filters.tracing import reads
from jaxsmc.model import Model, Remembering, optional
from jaxsmc.padding import get_padded_length, pad_sequence
from jaxsmc.source import Source

_TAG = 0xF117
_MAX_STEPS = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Data:
    """A stretch of the sequence. An online step makes several, and modules are slow to make."""

    x: Any
    y: Any
    length: int = eqx.field(static=True)
    gaps: bool = eqx.field(static=True)  # whether an output may be missing
    valid_length: Any = None  # if it is padded, the number of steps before the padding

    def part(self, start: int, stop: int) -> "Data":
        x, y = jax.tree.map(lambda leaf: leaf[start:stop], (self.x, self.y))
        valid_length = None if self.valid_length is None else self.valid_length - start
        return Data(x, y, len(range(self.length)[start:stop]), self.gaps, valid_length)

    def with_padding(self, padded_length: int) -> "Data":
        x, y = pad_sequence((self.x, self.y), padded_length)
        return Data(x, y, padded_length, self.gaps, np.int32(self.length))

    def with_promoted_outputs(self, model: Model, source: Source | None) -> "Data":
        y = contract.promote_integer_outputs(model, source, self.x, self.y)
        return self if y is self.y else dataclasses.replace(self, y=y)


def check_data(y: Any, inputs: Any, num_steps: int | None) -> Data:
    lengths = {}
    if y is not None:
        y, lengths["y"] = contract.as_sequence("y", y)
    if inputs is not None:
        inputs, lengths["inputs"] = as_inputs(inputs)
    if num_steps is not None:
        lengths["num_steps"] = check_count("num_steps", num_steps, most=_MAX_STEPS)
    if not lengths:
        raise ValueError("give the outputs y, or num_steps=n for a model that has none")
    if len(set(lengths.values())) > 1:
        found = " but ".join(f"{name} has {n} steps" for name, n in reversed(lengths.items()))
        raise ValueError(f"{found}; they must match")
    known = [] if is_traced(y) else list(map(np.asarray, jax.tree.leaves(y)))
    for leaf in (leaf for leaf in known if np.isinf(leaf).any()):
        step = np.argwhere(np.isinf(leaf))[0, 0]
        raise ValueError(f"y is infinite at step {step}; write a missing output as NaN")
    gaps = is_traced(y) or any(np.isnan(leaf).any() for leaf in known)
    return Data(inputs, y, max(lengths.values()), bool(gaps))


def check_wanted(
    model: Model, statistic: Any, quantiles: Any, lag: Any, horizon: Any, history: Any
) -> Wanted:
    contract.check_model(model)
    if quantiles is not None:
        check_range("each of quantiles", quantiles, 0, 1)
        quantiles = jnp.asarray(quantiles, float).reshape(-1)
    if not (lag is None or (isinstance(lag, str) and lag == FULL)):
        lag = check_count(f'lag, unless it is "{FULL}",', lag, 0, _MAX_STEPS)
    summarise = Summariser(model, check_function("statistic", statistic, "one state"), quantiles)
    return Wanted(summarise, lag, check_count("horizon", horizon, 0, 2**20), bool(history))


def setting_for(key: Array, model: Model, source: Any, data: Data, is_whole: bool) -> Setting:
    """Check that the model suits the data, which is the whole sequence or an example of it."""
    x, y = contract.one_step((data.x, data.y))
    if source is not None:
        if x is not None:
            raise ValueError("give inputs (x is known) or source (x is unknown), not both")
        contract.check_source(source)
        x = jax.eval_shape(source.draw, key)
    contract.check_scoring(model, contract.state_shape(model, x), x, y)
    contract.check_inputs(model, source, data.x)

    def values() -> Any:
        listable = is_whole and isinstance(data.x, Array) and not is_traced(data.x)
        return np.unique(np.asarray(data.x), axis=0) if listable else None

    return Setting(model, source and source.tuned(), x, y, values)


def _all_nan(sequence: Any) -> Array:
    """Return, for each step, whether all its floating-point elements are NaN."""
    leaves = jax.tree.leaves(eqx.filter(sequence, eqx.is_inexact_array)) or jax.tree.leaves(
        sequence
    )
    return jnp.hstack([jnp.isnan(leaf).reshape(len(leaf), -1) for leaf in leaves]).all(1)


def _handles_missing_elements(setting: Setting) -> bool:
    """Return whether the model's densities marginalize the NaN elements of an output."""
    model = setting.model
    is_linear = optional(model, "linear_system") and not optional(model, "associations")
    if model.handles_missing_elements:
        return True
    return bool(is_linear and not reads(model, setting.x, setting.y).y)


class Plan(eqx.Module):
    key: Array
    source: Source | None
    method: Method
    wanted: Wanted
    window: int = eqx.field(static=True)  # how many later steps a step reads
    needs_outputs: bool = eqx.field(static=True)  # as the state keeps them, and none can be drawn
    uses_partial_rows: bool = eqx.field(static=True)  # or else a step with one NaN is missing
    tape_step_bytes: int = eqx.field(static=True)  # of all the particles of one step

    def __init__(
        self, key: Array, method: Any, source: Any, wanted: Wanted, data: Data, is_whole: bool
    ):
        model = wanted.summarise.model
        if optional(model, "log_target") and (data.y is not None or wanted.horizon):
            raise ValueError(
                f"{type(model).__name__} is a Growth, which has no outputs to filter or predict: "
                "leave out y and horizon, and give num_steps=n"
            )
        setting = setting_for(key, model, source, data, is_whole)
        source, state = setting.source, contract.state_shape(model, setting.x)
        method = check_method(method).prepare(setting)
        is_plain = is_whole and wanted.lag is None and not wanted.history
        self.method = method if is_plain and data.length > method.lead else method.unopened()
        self.key, self.source, self.wanted = key, source, wanted
        self.window = max(method.reach, 0 if data.x is None else wanted.horizon)
        lists_states = isinstance(method, Exact) and not optional(model, "linear_system")
        self.needs_outputs = lists_states and reads(model, setting.x, setting.y).y
        self.uses_partial_rows = _handles_missing_elements(setting)
        self.check_gaps(data)
        kept = state.outputs if isinstance(state, Remembering) else state
        if self.needs_outputs and wanted.horizon and any(is_discrete(kept)):
            raise ModelError(
                f"{type(model).__name__} keeps its outputs in its state as whole numbers, which "
                "Exact cannot mark as unknown; leave out horizon, or use Guided, which draws them"
            )
        check_filter_memory(filter_bytes(method, source, state), method, f"method={method}")
        self.tape_step_bytes = self.method.num_atoms() * self._count_atom_bytes(state)
        self._check_tapes(data)

    def check_gaps(self, data: Data) -> None:
        if not data.gaps or is_traced(data.y):
            return
        model = self.wanted.summarise.model
        if self.needs_outputs:
            raise ModelError(
                f"y is missing at step {any_nan(data.y).argmax()}, and {type(model).__name__} "
                "keeps its outputs in its state, so Exact cannot go on; use Guided, which draws it"
            )
        if self.uses_partial_rows or optional(model, "associations"):
            return
        y = pad_sequence(data.y, get_padded_length(data.length) or data.length)
        with jax.ensure_compile_time_eval():
            partial_steps = np.flatnonzero(any_nan(y) & ~_all_nan(y))
        if len(partial_steps):
            warnings.warn(
                f"y is partly NaN at step {partial_steps[0]}, and its other elements are ignored. "
                f"To use them, leave NaN elements out in {type(model).__name__}.log_likelihood, "
                "and set handles_missing_elements = True in the class",
                AccuracyWarning,
                stacklevel=4,
            )

    def _count_atom_bytes(self, state: Any) -> int:
        """Return what a tape or a history stores of one particle at one step."""
        wanted, num_bytes = self.wanted, tree_bytes(state) + 12
        model: Any = wanted.summarise.model
        is_kalman = isinstance(self.method, Exact | MixtureKalman) and optional(
            model, "linear_system"
        )
        if is_kalman and (wanted.lag or wanted.history):  # a smoother's factors are 2d x 2d
            num_bytes += 4 * tree_bytes(eqx.filter_eval_shape(model.linear_prior))
        return num_bytes

    def _check_tapes(self, data: Data) -> None:
        wanted = self.wanted
        lag = data.length if wanted.lag == FULL else 2 * (wanted.lag or 0)
        for name, steps in (f"lag={wanted.lag!r}", lag), ("history", wanted.history * data.length):
            request = f"{name} with method={self.method}"
            num_bytes = steps * self.tape_step_bytes
            check_memory(num_bytes, request, "use a short lag, or make the method smaller")
        request = f"reading {self.window} steps ahead of each of {data.length:,}"
        check_memory(self.window * tree_bytes(data), request, "feed an OnlineFilter in parts")

    def _inference(self, kernel: Any) -> Inference:
        return Inference(kernel, self.source, self.wanted, self.method.averages)

    @property
    def inference(self) -> Inference:
        return self._inference(self.method.build(self.wanted.summarise.model, self.source))

    @property
    def opening(self) -> Inference | None:
        kernel = self.method.opening(self.wanted.summarise.model, self.source)
        return self._inference(kernel) if kernel else None

    def _keys(self) -> Array:
        return jax.random.split(jax.random.fold_in(self.key, _TAG))

    def _observations(self, data: Data, first_step: Any) -> Observation:
        y, missing = data.y, None
        if data.gaps:
            # A likelihood that is finite at some real y keeps the gradient finite at the gaps.
            missing = _all_nan(y) if self.uses_partial_rows else any_nan(y)
            stand_in = jax.tree.map(lambda leaf: jnp.nan_to_num(leaf[missing.argmin()]), y)
            y = jax.vmap(select, (0, None, 0))(missing, stand_in, y)
        pilots = self.source.pilot_flags(first_step, data.length) if self.source else None
        observations = Observation(data.x, y, missing, pilot=pilots)
        return with_future(observations, data.length, self.window, data.valid_length)

    def begin(self, inference: Inference, data: Data) -> Carry:
        first = jax.tree.map(lambda leaf: leaf[0], self._observations(data.part(0, 1), 0))
        return inference.begin(self._keys()[0], first)

    def advance(
        self, inference: Inference, carry: Carry, data: Data, count: int
    ) -> tuple[Carry, Row]:
        """Take the first `count` steps of `data`. The others are only looked ahead to."""
        seen = jax.tree.map(lambda leaf: leaf[:count], self._observations(data, carry.step))
        steps = carry.step + jnp.arange(count)
        step_count = None if data.valid_length is None else jnp.minimum(data.valid_length, count)
        carry, rows, _ = drive(
            inference, self._keys()[1], carry, seen, steps, step_count=step_count
        )
        if self.needs_outputs and data.gaps:  # under jit, where `check_gaps` cannot tell
            rows = rows._replace(increment=jnp.where(seen.missing, jnp.nan, rows.increment))
        return carry, rows

    def last_steps(self, carry: Carry, tape: Any, count: int, valid_length: Any = None) -> Any:
        """The smoothed laws of the last `count` steps, given all the outputs.

        If `tape` has only `valid_length` steps, only that many of the last rows are valid.
        """
        step_count = None if valid_length is None else valid_length - 1
        key = self._keys()[0]
        return self.inference.look_back(key, carry.state, tape, count - 1, True, step_count)
