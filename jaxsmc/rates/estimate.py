"""The rate from a fixed budget, as a pure function."""

import math
import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxsmc.checks import check_count, check_key, check_memory, is_traced, tree_bytes
from jaxsmc.errors import AccuracyWarning
from jaxsmc.filters import contract
from jaxsmc.filters.compiled import jit_bounded
from jaxsmc.filters.kernel import first_step
from jaxsmc.filters.methods import Method, check_method
from jaxsmc.model import Model
from jaxsmc.rates import credit
from jaxsmc.rates.chain import Chain
from jaxsmc.rates.choice import as_given
from jaxsmc.rates.consistency.api import ModelChecker
from jaxsmc.rates.goals import Request
from jaxsmc.rates.link import Keys, Place
from jaxsmc.source import Source

_CHUNK = 256
_MIN_WINDOW = 16
MAX_UNMEASURED_WINDOW = 256  # a longer one that is not needed would only add noise
_KEPT_BYTES = 2**27  # that a gradient may keep of all steps; beyond it, it runs each chunk again
_PATH_BYTES = 256  # of one simulated step
_MAX_STEPS = 2**31 - 2 * _CHUNK  # steps are numbered in int32


class RateEstimate(eqx.Module):
    """What `estimate_rate` returns, in bits per channel use."""

    bits: Array
    """h(Y) - h(Y|X), raw: it carries the method's bias and may lie outside [0, H(X)]."""
    stderr: Array
    """The standard error of `bits` from sampling alone, across chains; NaN for one chain."""
    output_entropy: Array | None
    """h(Y); None unless the receiver is joint."""
    conditional_entropy: Array | None
    """h(Y|X)."""
    running: Array | None
    """If asked for: entry k is the estimate from the first k + 1 scored symbols of every chain."""
    failed_step: Array
    """The first step at which a filter died or the model gave NaN; -1 if there is none."""


class _Cut(NamedTuple):
    """How a chain is cut into chunks."""

    length: int
    number: int
    num_chains: int


def _add(total: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Kahan's summation: a plain float32 total of a million terms loses its third digit."""
    value, lost = total
    new = value + (term + lost)
    return new, jnp.where(jnp.isfinite(new), (term + lost) - (new - value), 0)


def _bits_by_chunk(
    chain: Chain, keys: Keys, place: Place, cut: _Cut, fold: Any, total: Any, scores_draws: bool
) -> tuple[Any, Any]:
    """Scan `fold(total, steps, bits, log_draws)` over the chunks of one chain, in order."""
    chunk, count, num_chains = cut

    def forward(carry: Any, _: None) -> tuple[Any, Any]:
        before, filters, first, total = carry
        steps = first + jnp.arange(chunk)
        place, path = chain.link.simulate(keys, before, steps)
        moved, bits = chain.score(keys, filters, path, steps)
        log_draws = credit.log_step_draws(chain.link, before, path) if scores_draws else None
        if chain.looks_back:
            return (place, moved, first + chunk, total), (filters, path, steps, log_draws)
        total, output = fold(total, steps, bits, log_draws)
        return (place, moved, first + chunk, total), output

    carry = place, chain.start(keys, place), jnp.array(0), total
    if (
        count > 1
        and num_chains * count * chunk * (tree_bytes(carry[1]) + _PATH_BYTES) > _KEPT_BYTES
    ):
        forward = jax.checkpoint(forward, prevent_cse=False)
    (_, filters, _, total), outputs = jax.lax.scan(forward, carry, length=count)
    if not chain.looks_back:
        return total, outputs
    *tape, log_draws = outputs

    def backward(message: Any, saved: list[Any]) -> tuple[Any, Array]:
        filters, path, steps = saved
        return chain.look_back(keys, filters, path, steps, message)

    _, bits = jax.lax.scan(backward, jax.tree.map(jnp.zeros_like, filters), tape, reverse=True)
    return jax.lax.scan(lambda total, rows: fold(total, *rows), total, (tape[2], bits, log_draws))


@jit_bounded
def run_chains(
    key: Array,
    chain: Chain,
    num_symbols: int,
    num_chains: int,
    warmup: int,
    running: bool = False,
    window: credit.Window | None = None,
) -> RateEstimate:
    """Without a `window`, the result lacks the gradient through the simulation's discrete draws."""
    shortest, num_longer = divmod(num_symbols, num_chains)
    tail, warmup = warmup * chain.looks_back, warmup + chain.lag
    num_steps = warmup + shortest + (num_longer > 0)
    num_chunks = math.ceil((num_steps + tail) / _CHUNK)
    chunk = math.ceil((num_steps + tail) / num_chunks)
    cut = _Cut(chunk, num_chunks, num_chains)

    def run(index: Array, length: Array) -> tuple[Array, Array, Array | None, Any]:
        def fold(carry: Any, steps: Array, bits: Array, log_draws: Any) -> tuple[Any, Any]:
            total, failed = carry
            bits = jnp.vstack([bits[0], jnp.zeros(chunk)]) if chain.starts_blind else bits
            columns = jnp.where(steps < warmup + length, bits, 0)
            failure = first_step(~jnp.isfinite(columns).all(0))
            failed = jnp.where((failed < 0) & (failure >= 0), steps[0] + failure, failed)
            # A NaN in the warm-up must spoil the result too.
            columns = jnp.where((steps >= warmup) | jnp.isnan(columns), columns, 0)
            values = jnp.vstack([columns, columns.sum(0)])
            history = total[0][2] + jnp.cumsum(values[2]) if running else None
            draws = (columns, log_draws) if window else None
            return (_add(total, values.sum(1)), failed), (history, draws)

        keys, start = chain.link.begin(key, index)
        carry = (jnp.zeros(3), jnp.zeros(3)), jnp.array(-1)
        carry, (history, draws) = _bits_by_chunk(chain, keys, start, cut, fold, carry, bool(window))
        if draws:
            columns, log_draws = (jnp.moveaxis(part, 0, 1).reshape(2, -1) for part in draws)
            draws = columns, log_draws.at[:, 0].add(credit.log_initial_draws(chain.link, start))
        return carry[0][0], carry[1], history, draws

    indices = jnp.arange(num_chains)
    lengths = shortest + (indices < num_longer)
    if num_chains == 1:  # without vmap, a step that does not resample does not pay for it
        outputs = jax.tree.map(lambda a: a[None], run(indices[0], lengths[0]))
    else:
        outputs = jax.vmap(run)(indices, lengths)
    totals, failed, history, draws = outputs
    sums = totals.sum(0)
    if window:
        offsets = jnp.arange(num_chunks * chunk) - warmup
        is_scored = (offsets >= 0) & (offsets < lengths[:, None])
        window = window._replace(min_steps=window.min_steps + chain.lag)
        steps = credit.compute_window_lengths(key, chain.link, window, num_chains, num_steps)
        terms = credit.compute_score_function_term(
            draws[0], is_scored, draws[1], steps, chain.looks_back
        )
        sums += jnp.append(terms, terms.sum())
    given, without, bits = sums / float(num_symbols)
    spread = jax.lax.stop_gradient(totals[:, 2] - bits * lengths) / float(num_symbols)
    stderr = jnp.sqrt((spread**2).sum() * num_chains / (num_chains - 1 or math.nan))
    if history is not None:
        counts = jnp.minimum(
            jnp.arange(1.0, num_steps - warmup + 1) * num_chains, num_symbols * 1.0
        )
        history = history.sum(0).reshape(-1)[warmup:num_steps] / counts
    failed_step = jnp.where((failed >= 0).any(), jnp.where(failed < 0, num_steps, failed).min(), -1)
    if chain.starts_blind:
        return RateEstimate(bits, stderr, None, None, history, failed_step)
    return RateEstimate(bits, stderr, without, -given, history, failed_step)


def estimate_rate(
    key: Array,
    source: Source,
    channel: Model,
    *,
    method: Method,
    num_symbols: int,
    num_chains: int | None = None,
    warmup: int | None = None,
    running: bool = False,
    receiver: str = "joint",
    sector_known: bool = False,
) -> RateEstimate:
    """Estimate I(X; Y) with a fixed method and length: equation 3 of Dauwels and Loeliger.

    A pure function: `jax.jit`, `jax.vmap` and `jax.grad` work on it. The result is raw. Its
    `stderr` does not count the bias of too few particles or bins, so for a number to publish use
    `information_rate`. Memory does not grow with `num_symbols`, except for `running` or a gradient.

    Args:
        num_symbols: how many symbols are scored, over all chains.
        num_chains: how many independent sequences share them. By default 16, or fewer where that
            would leave under 64 symbols each.
        warmup: how many symbols each chain runs unscored, from the true state. By default an
            eighth of the chain, and at most 1000. The gradient follows the effect of a discrete
            draw for as long as the source and the channel remember it, and for at least the
            `warmup` that is given.
        running: also return the estimate after each symbol, as in the paper's Figure 5.
        receiver, sector_known: as for `information_rate`. A symbol-wise or bit-wise receiver
            starts blind and keeps its chain in memory. It looks ahead by `warmup` symbols or more
            on a trellis or grid, and by 32 with particles.

    >>> import jax, jaxsmc as smc
    >>> channel = smc.WienerPhaseNoise(sigma_w=0.5, snr_db=10)
    >>> estimate = smc.estimate_rate(
    ...     jax.random.key(0), smc.psk(4), channel, method=smc.Grid(32), num_symbols=100_000
    ... )
    >>> round(float(estimate.bits), 1)
    1.4
    """
    key, method = check_key(key), check_method(method)
    contract.check_source(source)
    method.required_size()
    num_symbols = check_count("num_symbols", num_symbols)
    if num_chains is None:
        num_chains = min(max(num_symbols // 64, 2), 16, num_symbols)
    num_chains = check_count("num_chains", num_chains, most=num_symbols)
    max_window = MAX_UNMEASURED_WINDOW if warmup is None else _MAX_STEPS
    if warmup is None:
        warmup = min(num_symbols // num_chains // 8, 1000)
    warmup = check_count("warmup", warmup, least=0, most=_MAX_STEPS)
    check_count("num_symbols", num_symbols, most=(_MAX_STEPS - warmup) * num_chains)
    check_memory(num_chains * _CHUNK * 64, f"num_chains={num_chains:,}", "use fewer chains")
    if running:
        check_memory(16 * num_symbols, "running=True", "score fewer symbols")
    ModelChecker().check(source, channel)
    chain = Request(source, channel, as_given).rate_chain(method, receiver, sector_known)
    chain.check(num_chains)
    window = None
    if is_traced((source, channel)):  # otherwise there is no gradient
        min_steps = min(max(warmup, _MIN_WINDOW), max_window)
        window = credit.select_window(chain.link, min_steps, is_traced(source))
    estimate = run_chains(key, chain, num_symbols, num_chains, warmup, bool(running), window)
    if not is_traced(estimate) and (step := int(estimate.failed_step)) >= 0:
        entropies = jax.tree.leaves((estimate.output_entropy, estimate.conditional_entropy))
        if jnp.isnan(jnp.array(entropies or estimate.bits)).any():
            raise contract.nan_error(channel, step)
        message = f"method={method} gave the output zero probability at step {step}; make it larger"
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return estimate
