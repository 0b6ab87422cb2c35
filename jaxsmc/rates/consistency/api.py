"""`check_model`, and the same check as the rates run it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsmc.caches import BoundedCache
from jaxsmc.checks import check_key, is_traced
from jaxsmc.devices import on_host
from jaxsmc.filters import contract
from jaxsmc.filters.edits import track_model
from jaxsmc.filters.members import call_member
from jaxsmc.filters.tracing import find_user_code, get_signature, hash_arrays, split_arrays
from jaxsmc.model import Model
from jaxsmc.rates.consistency import densities, identities, means, mixing, names
from jaxsmc.rates.consistency.exploration import explore_states
from jaxsmc.rates.consistency.sampler import BatchSampler, Step
from jaxsmc.rates.link import step_shapes
from jaxsmc.source import Source

_NUM_ALWAYS_CHECKED = 8
_CHECK_INTERVAL = 256
_MAX_TRACKED_ELEMENTS = 16  # of one parameter
_TRACER_ERRORS = jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError
_MEMBERS_WITH_SHAPES = (
    *("observe", "branches", "log_transition", "propose", "log_proposal", "log_predictive"),
    *("propose_independent", "log_independent"),
)
_HOST_MEMBERS = "memory", "lead_in", "is_coherent", "gaussian_rate"


class _Check(NamedTuple):
    run: Callable[[BatchSampler, Step], None]
    claims: str
    """The optional members that it tests, separated by spaces."""
    needs: str = "emit log_likelihood"
    needs_state: bool = True


_CHECKS = (
    _Check(densities.check_likelihood, "", needs_state=False),
    _Check(densities.check_gaussian_likelihood, "log_likelihood_gaussian", "emit", False),
    _Check(identities.check_equalize, "equalize", needs_state=False),
    _Check(identities.check_initial_branches, "initial_branches", ""),
    _Check(identities.check_branches, "branches", ""),
    _Check(identities.check_initial_regime_branches, "initial_regime_branches", "linear_system"),
    _Check(identities.check_regime_branches, "regime_branches", "linear_system"),
    _Check(identities.check_linear_system, "linear_system"),
    _Check(identities.check_remembered_outputs, "", "emit"),
    _Check(identities.check_prepared, "prepared"),
    _Check(identities.check_angle_step, "angle_step", ""),
    _Check(identities.check_rotation_invariance, "rotation_invariant angle_step"),
    _Check(densities.check_transition, "log_transition", ""),
    _Check(densities.check_dense_transition, "dense_transition log_transition", ""),
    _Check(densities.check_proposal, "propose log_proposal log_transition"),
    _Check(densities.check_proposal_level, "propose proposal_level"),
    _Check(densities.check_exact_proposal, "exact_proposal propose log_predictive"),
    _Check(
        densities.check_independent_proposal, "propose_independent log_independent log_transition"
    ),
    _Check(mixing.check_stationary, "stationary", "emit"),
    _Check(mixing.check_memory, "memory", "emit"),
    _Check(mixing.check_homogeneous, "homogeneous"),
    _Check(means.check_controls, "controls", "emit", False),
    _Check(means.check_coherent_rate, "coherent_rate", needs_state=False),
    _Check(means.check_is_coherent, "is_coherent coherent_rate"),
    _Check(means.check_gaussian_rate, "gaussian_rate", needs_state=False),
)
_EXTENSION_CHECK = _Check(densities.check_extension, "propose", "")
_CLAIMS = {name for check in _CHECKS for name in check.claims.split()}
_OUTPUT_METHODS = {"emit", "log_likelihood"}
_accepted = BoundedCache[None](4096)


def _list_models(value: Any) -> Iterator[Model]:
    """Yield every model in the pytree `value`, the nested ones too."""
    for node in jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, Model)):
        if isinstance(node, Model):
            yield node
            yield from _list_models(list(vars(node).values()))


def _select_user_checks(model: Model, owners: frozenset[Hashable]) -> list[_Check]:
    """Return the checks whose outcome the user's classes and functions, `owners`, can change."""
    classes = {type(each) for each in _list_models(model)}
    if not owners <= classes:
        return list(_CHECKS)
    defined = {name for cls in classes for name in names.list_user_attributes(cls)}
    inherited = {name for cls in classes for name in names.list_library_attributes(cls)}
    if (defined - _CLAIMS - _OUTPUT_METHODS) & (inherited | {"lead_in"}):
        return list(_CHECKS)
    # `Model` drops the inherited members that replaced output methods would make false.
    checks = [check for check in _CHECKS if defined & set(check.claims.split())]
    return [_CHECKS[0], *checks] if defined & _OUTPUT_METHODS else checks


def _check_shapes(sampler: BatchSampler) -> None:
    if not sampler.has("emit"):
        return
    model, (x, y) = sampler.model, step_shapes(sampler.source, sampler.model)
    if sampler.has("log_likelihood"):
        contract.check_scoring(model, sampler.state_shape, x, y)
    contract.check_members(model, x, y, *filter(sampler.has, _MEMBERS_WITH_SHAPES))


def _run_checks(seed: Any, model: Model, source: Source | None, checks: list[_Check]) -> None:
    if not checks:
        return
    with jax.core.eval_context(), on_host(), np.errstate(all="ignore"):
        sampler = BatchSampler(model, source, np.random.default_rng(seed))
        leaves = jax.tree.leaves(sampler.state_shape)
        if any(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves):
            return  # NumPy cannot hold such a state
        _check_shapes(sampler)
        step = explore_states(sampler)
        # A `Growth` has no outputs, and its transition is not normalized.
        for check in [_EXTENSION_CHECK] if sampler.has("log_target") else checks:
            members = [*check.claims.split(), *check.needs.split()]
            if sampler.has(*members) and (sampler.has_state or not check.needs_state):
                check.run(sampler, step)


def _check_total_probability(auxiliary: Model, channel: Model, source: Source | None) -> None:
    """An auxiliary model with no `emit` has only the channel's outputs to be tested on."""
    with jax.core.eval_context(), on_host(), np.errstate(all="ignore"):
        rng = np.random.default_rng(0)
        scorer, sampler = (BatchSampler(each, source, rng) for each in (auxiliary, channel))
        is_testable = scorer.has("log_likelihood") and sampler.has("emit", "log_likelihood")
        if is_testable and not scorer.has("emit") and scorer.num_lanes == sampler.num_lanes:
            densities.check_total_probability(scorer, sampler)


def _check_structure(model: Model, source: Source | None) -> None:
    contract.check_model(model)
    if source is not None:
        contract.check_source(source)
        contract.check_inputs(model, source)
    for each in _list_models(model):
        names.check_member_names(type(each))
        names.check_flags(each)


def check_model(key: Array, model: Model, source: Source | None = None) -> None:
    """Raise `ModelError` if the densities or optional members of `model` contradict its samplers.

    It simulates a few thousand short chains, and tests each log density against the function that
    draws from it, and each optional member against the four required ones. The error names the
    members that disagree. A correct model is rejected with a probability below 1e-6.
    docs/models.md lists the tests and their limits.

    Every rate runs this check on a model that contains user code. Call it yourself before
    `run_filter` or `fit`, or before `estimate_rate` with traced parameters.

    Args:
        source: the input, for a model that has one.

    >>> import jax, jaxsmc as smc
    >>> class Attenuated(smc.AWGN):
    ...     def emit(self, key, state, x): return super().emit(key, state, x / 2)
    >>> smc.check_model(jax.random.key(0), Attenuated(10), smc.psk(4))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    jaxsmc.errors.ModelError: Attenuated.log_likelihood does not describe emit: ...
    """
    if is_traced((key := check_key(key), model, source)):
        raise ValueError(
            "check_model received a traced argument; call it outside jit, vmap or grad"
        )
    _check_structure(model, source)
    track_model(model, source)
    _run_checks(np.asarray(jax.random.key_data(key)), model, source, list(_CHECKS))


def _list_cells(arrays: list[Any]) -> set[tuple]:
    """Return the octave of each parameter, and that of its distance from +-1."""
    cells = set()
    for index, array in enumerate(arrays):
        values = np.asarray(array).ravel()[:_MAX_TRACKED_ELEMENTS].astype(complex)
        with np.errstate(all="ignore"):
            distances = np.abs([values, np.minimum(1 - np.abs(values), 1).clip(-1)])
            levels = np.floor(np.log2(distances))
        rows = zip(*levels.tolist(), np.sign(values.real).tolist(), strict=True)
        cells |= {(index, element, *row) for element, row in enumerate(rows)}
    return cells


class _Family:
    """The models of one call that differ only in the values of their arrays."""

    def __init__(self, model: Model, source: Source | None, owners: frozenset[Hashable]):
        _check_structure(model, source)
        self.digest = track_model(model, source)
        self.checks = _select_user_checks(model, owners)
        self._visited_cells: set[tuple] = set()
        self._count = 0

    def is_due(self, arrays: list[Any]) -> bool:
        """Return whether to check the next model: an early one, or one with a novel value."""
        cells, self._count = _list_cells(arrays), self._count + 1
        is_novel = not cells <= self._visited_cells
        self._visited_cells |= cells
        return is_novel or self._count <= _NUM_ALWAYS_CHECKED or self._count % _CHECK_INTERVAL == 0


class ModelChecker:
    """Runs `check_model` for one call of the library, on the models that contain user code.

    It has a fixed seed, so it changes none of the caller's draws, and remembering that a model was
    accepted changes no result.
    """

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}

    def check(self, source: Any, *models: Any) -> None:
        """Check a channel and any auxiliary model, each against itself.

        Arguments of the wrong type are left to the caller, whose error can name them.
        """
        for model in models:
            is_valid = isinstance(model, Model) and isinstance(source, Source | None)
            if is_valid and (owners := find_user_code(split_arrays(model)[1])):
                # A NaN fails one point of a sweep, and a closure may hold a tracer.
                with suppress(densities.UndefinedDensityError, *_TRACER_ERRORS):
                    self._check_once(model, source, owners, models[0])

    def _check_once(
        self, model: Model, source: Source | None, owners: frozenset[Hashable], channel: Model
    ) -> None:
        arrays, static = split_arrays((model, source))
        if is_traced(arrays):
            return
        structure = static, get_signature(arrays)
        if structure not in self._families:
            self._families[structure] = _Family(model, source, owners)
        family = self._families[structure]
        if family.checks and family.is_due(arrays):
            contract.check_model(model)
            with jax.core.eval_context():
                declared = [call_member(model, name, "", {}) for name in _HOST_MEMBERS]
                values = {"marginal": source and source.marginal}
                declared.append(call_member(model, "coherent_rate", "marginal", values))
            key = structure, family.digest, hash_arrays(arrays), repr(declared)
            _accepted.get_or_compute(key, lambda: _run_checks(0, model, source, family.checks))
            if model is not channel and isinstance(channel, Model):
                channel_arrays, channel_static = split_arrays(channel)
                _accepted.get_or_compute(
                    (key, channel_static, hash_arrays(channel_arrays)),
                    lambda: _check_total_probability(model, channel, source),
                )
