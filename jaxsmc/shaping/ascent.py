"""The gradient steps of many climbs, in batches over the devices."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.devices import across, devices, on_cpu
from jaxsmc.errors import ModelError
from jaxsmc.filters.kernel import select
from jaxsmc.filters.primitives import rows_of
from jaxsmc.filters.tracing import join_arrays, split_arrays
from jaxsmc.keys import as_batchable_key
from jaxsmc.shaping.climb import ROUND, SCALES, SCORED_SHARDS, Climb, Problem
from jaxsmc.shaping.optimizers import compute_updates, get_evaluation_parameters, take_trial_step
from jaxsmc.storage.checkpoint import Checkpoint
from jaxsmc.workers import POLL_SECONDS, progress_bar, workers

SHARDS = 2  # of each step's sample, which run side by side
_LANES = 64  # climbs in one batch on an accelerator


def value_and_slope(problem: Problem, parameters: Any, key: Array) -> tuple[Array, Any]:
    """Its value alone has run before, so an error while tracing comes from the gradient."""
    try:
        return jax.value_and_grad(problem.value)(parameters, key)
    except ModelError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise ModelError(f"the model cannot be differentiated: {error}") from error


def _compiled(function: Callable[..., Any], in_axes: tuple, num_static: int = 1) -> Any:
    """`function(*statics, problem, ...)` for a batch of problems, given as their arrays."""

    def batched(*arguments: Any) -> Any:
        *statics, (static, chosen) = arguments[:num_static]

        def one(arrays: list[Array], *rest: Any) -> Any:
            return function(*statics, join_arrays(arrays, static), *rest)

        def on_one_device(*own: Any) -> Any:
            if len(jax.tree.leaves(own[1])[0]) > 1:
                return jax.vmap(one, (0, *in_axes))(*own)
            # Without vmap, a step that does not resample does not pay for it.
            pairs = zip(own, split, strict=True)
            result = one(*(rows_of(part, 0) if is_split else part for part, is_split in pairs))
            return rows_of(result, None)

        split = [axis is not None for axis in (0, *in_axes)]
        return across(chosen, on_one_device, split)(*arguments[num_static:])

    return jax.jit(batched, static_argnums=range(num_static), compiler_options=COMPILER_OPTIONS)


def _shard_key(key: Array, step: Any, shard: Any) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, step), shard)


@partial(_compiled, in_axes=(0, None, None, None))
def _slope(problem: Problem, parameters: Any, key: Array, step: Array, shard: Array) -> Any:
    return value_and_slope(problem, parameters, _shard_key(key, step, shard))


def sample_gradients(problem: Problem, parameters: Any, key: Array, count: int) -> Any:
    """Return the values and gradients of `count` shards, from the program that `ascend` runs."""
    arrays, static = split_arrays(problem)
    batch = jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf)[None], (arrays, parameters)))
    arguments = (static, devices()[:1]), *batch, as_batchable_key(key), np.int32(0)
    shards = jax.device_get([_slope(*arguments, np.int32(shard)) for shard in range(count)])
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _without_keys(state: Any) -> Any:
    """NumPy and a checkpoint can hold only the words of a noisy optimiser's key."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _with_keys(state: Any, like: Any) -> Any:
    def restored(leaf: Any, old: Any) -> Any:
        return (
            jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(old)) if _is_key(old) else leaf
        )

    return jax.tree.map(restored, state, like)


@partial(jax.jit, static_argnums=0)
def _first_state(optimizer: Any, parameters: Any) -> Any:
    jax.eval_shape(partial(take_trial_step, optimizer), parameters)
    return _without_keys(optimizer.init(parameters))


@partial(_compiled, in_axes=(0, 0, 0, 0, 0, None, None), num_static=2)
def _update(
    optimizer: Any,
    problem: Problem,
    parameters: Any,
    state: Any,
    slopes: Any,
    scale: Array,
    optimum: Array,
    key: Array,
    step: Array,
) -> tuple[Any, Any, Any, Array]:
    """Return the parameters, the state, the parameters to score, and whether the step failed.

    A step is skipped if anything in it is not finite. `optimum` is from `Climb.estimate_optimum`.
    """
    values, gradients = jax.tree.map(lambda *shards: jnp.stack(shards), *slopes)
    value = values.mean()
    # Optax takes a loss to be positive, with its minimum near 0.
    loss = jnp.maximum(optimum[0] - value, optimum[1])

    def compute_loss(parameters: Any) -> Array:  # most optimizers never call it
        keys = jax.vmap(_shard_key, (None, None, 0))(key, step, jnp.arange(SHARDS))
        return loss + (value - jax.vmap(problem.value, (None, 0))(parameters, keys).mean())

    old_state = _with_keys(state, optimizer.init(parameters))
    updates, new_state = compute_updates(
        optimizer, old_state, parameters, optax.tree.scale(-1, gradients), loss, compute_loss
    )
    moved = problem.tidy(optax.apply_updates(parameters, optax.tree.scale(scale, updates)))
    is_finite = jnp.isfinite(value + optax.tree.norm((gradients, moved)))
    parameters, state = select(is_finite, (moved, _without_keys(new_state)), (parameters, state))
    return parameters, state, get_evaluation_parameters(state, parameters), ~is_finite


class _Batch:
    """Climbs that share their compiled programs, and step together."""

    def __init__(
        self, climbs: list[Climb], size: int, optimizer: Any, key: Array, checkpoint: Checkpoint
    ):
        self.climbs, self.optimizer, self.key, self.checkpoint = climbs, optimizer, key, checkpoint
        rows = [
            (split_arrays(c.problem)[0], *c.resume(checkpoint, _first_state(optimizer, c.start)))
            for c in climbs
        ]
        spare = size - len(climbs)
        self.lanes, rows = climbs + climbs[:1] * spare, rows + rows[:1] * spare
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
        arrays, self.parameters, self.state = jax.device_put(stacked)
        self.problem = (split_arrays(climbs[0].problem)[1], devices()[:size]), arrays
        self.num_steps = max(climb.num_steps for climb in climbs)

    @property
    def is_over(self) -> bool:
        return all(climb.is_over for climb in self.climbs)

    def record(self, point: Any, values: np.ndarray, failures: Any) -> None:
        """The scores of a round's mean, with axes [shard, lane]."""
        now = jax.device_get((self.parameters, self.state))
        for lane, climb in enumerate(self.climbs):
            if not (climb.is_over or self.num_steps < ROUND * len(climb.scores)):
                climb.record(rows_of(point, lane), values[:, lane], round(failures[lane]))
                if not climb.error:
                    climb.save(self.checkpoint, *rows_of(now, lane))

    def slope(self, parameters: Any, step: int, shard: int) -> Any:
        slope = _slope(*self.problem, parameters, self.key, np.int32(step), np.int32(shard))
        # A CPU computes shards side by side only in threads that wait for them.
        return jax.block_until_ready(slope) if on_cpu() else slope

    def update(self, slopes: list[Any]) -> tuple[Any, Array]:
        """Take a step. Its results stay on the device, so that a round needs one transfer."""
        self.num_steps += 1
        scales = np.float32([0 if c.is_over else SCALES[c.stage] for c in self.lanes])
        optima = np.float32([climb.estimate_optimum() for climb in self.lanes])
        self.parameters, self.state, evaluated, failed = _update(
            self.optimizer,
            *self.problem,
            self.parameters,
            self.state,
            slopes,
            scales,
            optima,
            self.key,
            np.int32(self.num_steps),
        )
        return evaluated, failed


def _batches(climbs: Sequence[Climb], *shared: Any) -> list[_Batch]:
    groups: dict[Hashable, list[Climb]] = defaultdict(list)
    for climb in climbs:
        arrays, static = split_arrays((climb.problem, climb.start))
        groups[static, tuple((a.shape, a.dtype) for a in arrays)].append(climb)
    batches = []
    for group in groups.values():
        count = min(len(devices()), len(group))
        size = count * min(lanes(), math.ceil(len(group) / count))
        starts = range(0, len(group), size)
        batches += [_Batch(group[i : i + size], size, *shared) for i in starts]
    return batches


def lanes() -> int:
    """Of each device. On a CPU one climb fills a core, and costs nothing once it is over."""
    return 1 if on_cpu() else _LANES


def ascend(
    key: Array,
    climbs: Sequence[Climb],
    optimizer: Any,
    max_steps: int,
    time_limit: float | None,
    progress: bool,
    unit: str,
    checkpoint: Checkpoint | None = None,
    poll: Callable[[], None] = lambda: None,
) -> None:
    """Advance the climbs until each is over. An interruption leaves them at their last round."""
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    checkpoint, total = checkpoint or Checkpoint(), len(climbs) * len(SCALES)
    batches = _batches(climbs, optimizer, as_batchable_key(key), checkpoint)
    with workers() as submit, progress_bar("climbing", total, progress) as bar:

        def results(futures: list[Future]) -> list[Any]:
            while wait(futures, POLL_SECONDS).not_done:
                bar.update(0)
                _check_time(deadline)
            _check_time(deadline)
            return [future.result() for future in futures]

        def slopes(calls: list[tuple[_Batch, Any, int]], num_shards: int) -> list[list[Any]]:
            found = results([submit(b.slope, *c, n) for b, *c in calls for n in range(num_shards)])
            return [found[i : i + num_shards] for i in range(0, len(found), num_shards)]

        def score(rounds: list[tuple[_Batch, Any, Any]]) -> None:
            # Step 0 is never taken, so its sample is only ever scored.
            found = slopes([(batch, point, 0) for batch, point, _ in rounds], SCORED_SHARDS)
            for (batch, point, failures), shards in zip(rounds, found, strict=True):
                batch.record(point, np.array([value for value, _ in shards], float), failures)
            checkpoint.save_if_due()
            poll()

        def step(active: list[_Batch]) -> list[Any]:
            found = slopes([(b, b.parameters, b.num_steps + 1) for b in active], SHARDS)
            return results([submit(b.update, own) for b, own in zip(active, found, strict=True)])

        try:
            new = [batch for batch in batches if not all(climb.scores for climb in batch.climbs)]
            score([(b, jax.device_get(b.parameters), [0] * len(b.lanes)) for b in new])
            while active := [b for b in batches if not b.is_over and b.num_steps < max_steps]:
                steps = [step(active) for _ in range(ROUND)]
                (trails,) = results([submit(jax.device_get, steps)])
                means = jax.tree.map(lambda *values: np.mean(values, 0), *trails)
                score([(b, m[0], ROUND * m[1]) for b, m in zip(active, means, strict=True)])
                highest = np.mean([max(climb.scores, default=math.nan) for climb in climbs])
                text = f"step {active[0].num_steps}, {highest:.4f} {unit}"
                bar.set_postfix_str(text, refresh=False)
                bar.update(sum(len(SCALES) if c.error else c.stage for c in climbs) - bar.n)
        except TimeoutError:
            return


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError
