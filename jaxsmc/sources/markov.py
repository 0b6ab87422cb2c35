"""Sources with memory: Markov chains of any order, and run-length limited sequences."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import brentq
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import entr

from jaxsmc.checks import check_count, check_stochastic, is_traced
from jaxsmc.filters import branches
from jaxsmc.source import Automaton, Cursor, Sent, Source
from jaxsmc.sources.alphabet import Alphabet, draw_index, symmetry_orders, turns
from jaxsmc.sources.constellation import Labelled, symbols
from jaxsmc.sources.standard import pam

MAX_STATES = 4096
_MOST_EIGENVALUES = 512


class FiniteStateSource(Source):
    """In state s the source sends symbol m with `probabilities[s, m]`, and moves to a set state."""

    _marginal: Labelled
    probabilities: Array
    stationary: Array
    """The probability of each state."""
    _successors: bytes = eqx.field(static=True, repr=False)

    def __init__(self, probabilities: Any, successors: np.ndarray, alphabet: Labelled):
        xp: Any = jnp if is_traced(probabilities) else np
        if xp is np:
            successors = np.where(probabilities > 0, successors, -1)
            _check_irreducible(successors)
        self._successors = successors.astype(np.int32).tobytes()
        stationary = stationary_law(probabilities, successors, xp)
        self._marginal = alphabet.with_probabilities((stationary[:, None] * probabilities).sum(0))
        self.probabilities, self.stationary = jnp.asarray(probabilities), jnp.asarray(stationary)

    @property
    def marginal(self) -> Labelled:
        return self._marginal

    @property
    def successors(self) -> np.ndarray:
        return np.frombuffer(self._successors, np.int32).reshape(self.probabilities.shape)

    @property
    def points(self) -> Array:
        return self.marginal.points

    @property
    def labels(self) -> Array:
        return self.marginal.labels

    @property
    def num_points(self) -> int:
        return self.marginal.num_points

    def alphabet(self) -> tuple[Array, Array]:
        return self.marginal.alphabet()

    def automaton(self) -> Automaton:
        return Automaton(branches.safe_log(self.probabilities), self.successors, self.stationary)

    def given(self, memory: Array | None, pilot: Array | None) -> Source:
        return Alphabet(self.points, self.automaton().log_probabilities[memory])

    def draw(self, key: Array) -> Array:
        return self.marginal.draw(key)

    def begin(self, key: Array) -> Cursor:
        return Cursor(memory=draw_index(key, self.stationary).astype(jnp.int32))

    def stream(self, keys: Array, cursor: Cursor, held: Any = None) -> tuple[Cursor, Sent]:
        memory, index, log_probability = _walk(
            self.probabilities, self.successors, keys, cursor.memory, held
        )
        return cursor._replace(memory=memory), Sent(self.points[index], index, log_probability)

    def controls(self, x: Array) -> Array:
        return self.marginal.controls(x)

    @property
    def entropy(self) -> float:
        p, weights = np.asarray(self.probabilities, float), np.asarray(self.stationary, float)
        return float(
            weights @ entr(p / p.sum(1, keepdims=True)).sum(1) / weights.sum() / math.log(2)
        )

    def time_constant(self) -> float:
        """From the second eigenvalue. Unknown, and so infinite, for a very large chain."""
        if len(self.stationary) > _MOST_EIGENVALUES:
            return math.inf
        matrix = _matrix(np.asarray(self.probabilities, float), self.successors, np)
        second = np.sort(np.abs(np.linalg.eigvals(matrix)))[:-1].max(initial=0)
        return math.log(len(matrix), max(self.num_points, 2)) + 1 / max(1 - second, 1e-12)

    def rotational_symmetry(self, roughly: bool = False) -> int:
        """A turn keeps the law if each likely sequence stays as likely; a long one is tried."""
        points, sample = np.asarray(self.points), self._typical_sequence()
        for order in symmetry_orders(points):
            if (matches := turns(points, order, roughly)) is not None:
                turned, plain = (self._log_probability(s) for s in (matches[sample], sample))
                if abs(turned - plain) < 1e-3:
                    return order
        return 1

    def _typical_sequence(self) -> np.ndarray:
        key = jax.random.key(0)
        return np.asarray(self.stream(jax.random.split(key, 1000), self.begin(key))[1].symbol)

    def _log_probability(self, sequence: np.ndarray) -> float:
        p, belief = np.asarray(self.probabilities, float), np.asarray(self.stationary, float)
        successors, total = np.maximum(self.successors, 0), 0.0
        for symbol in sequence:
            belief = np.bincount(successors[:, symbol], belief * p[:, symbol], len(p))
            if not belief.any():
                return -math.inf
            total, belief = total + math.log(belief.sum()), belief / belief.sum()
        return total


@jax.jit
def _walk(
    probabilities: Array, successors: Array, keys: Array, memory: Array, held: Array | None
) -> tuple[Array, Array, Array]:
    """The last state, and each step's symbol with its log probability."""

    def step(memory: Array, inputs: Any) -> tuple[Array, Any]:
        uniform, is_held = inputs
        index = branches.pick_index(uniform, row := probabilities[memory])
        following = successors[memory, index]
        following = following if is_held is None else jnp.where(is_held, memory, following)
        return following, (index, row[index])

    # Draws vectorise only outside the loop.
    uniforms = jax.vmap(branches.draw_fine_uniform)(keys)
    memory, (index, chance) = jax.lax.scan(step, memory, (uniforms, held))
    return memory, index, jnp.log(chance)


def _matrix(probabilities: Any, successors: np.ndarray, xp: Any) -> Any:
    size = len(successors)
    cells = (np.arange(size)[:, None] * size + np.maximum(successors, 0)).ravel()
    length = {"minlength" if xp is np else "length": size**2}
    return xp.bincount(cells, probabilities.ravel(), **length).reshape(size, size)


def stationary_law(probabilities: Any, successors: np.ndarray, xp: Any) -> Any:
    """The law under which each state is entered as often as left. One class must be closed."""
    # The rates of leaving are summed from the other entries, as 1 - p would lose their digits.
    unit = xp.eye(len(successors))
    moves = _matrix(probabilities, successors, xp) * (1 - unit)
    balance = moves.T - xp.diag(moves.sum(1))
    weights = xp.linalg.solve(xp.vstack([balance[:-1], xp.ones(len(unit))]), unit[-1])
    weights = xp.where(weights > 1e-13, weights, 0)
    return weights / weights.sum()


def closed_classes(successors: np.ndarray) -> list[int]:
    """The first state of each class that is never left. Forbidden successors are -1."""
    origin = np.nonzero(successors >= 0)[0]
    destination = successors[successors >= 0]
    links = csr_array((np.ones(len(origin)), (origin, destination)), [len(successors)] * 2)
    classes = connected_components(links, connection="strong")[1]
    closed = np.setdiff1d(classes, classes[origin[classes[origin] != classes[destination]]])
    return sorted(int((classes == number).argmax()) for number in closed)


def _check_irreducible(successors: np.ndarray) -> None:
    """States that are left for good are harmless; two classes that never meet are not."""
    if len(closed := closed_classes(successors)) > 1:
        a, b = closed[:2]
        raise ValueError(
            f"transitions is reducible: the states {a} and {b} never lead to one another, so the "
            "source has no one stationary law. Allow a transition between them, or drop one"
        )


class MarkovSource(FiniteStateSource):
    """A stationary Markov chain of any order m, over the integers or over a constellation.

    Args:
        transitions: `transitions[x_{k-m}, ..., x_{k-1}, x_k]`, the probability of the next symbol,
            of shape (M, ..., M) or (M^m, M). Zeros forbid a transition. The row of a history that
            can never occur may be all zeros.
        alphabet: the points, as a constellation; by default the integers 0, ..., M - 1. Its own
            probabilities are ignored, and it is normalised under the chain's, if it was at all.

    >>> import jaxsmc as smc
    >>> sticky = smc.MarkovSource([[0.9, 0.1], [0.1, 0.9]], smc.pam(2))
    >>> round(sticky.entropy, 3)
    0.469
    """

    order: int = eqx.field(static=True)

    def __init__(self, transitions: Any, alphabet: Labelled | None = None):
        xp: Any = jnp if is_traced(transitions) else np
        array = xp.asarray(transitions)
        size = array.shape[-1] if array.ndim else 0
        count = array.size // size if size else 0
        self.order = order = round(math.log(max(count, 1), max(size, 2)))
        shapes = (size,) * (order + 1), (size**order, size)
        if array.ndim < 2 or size < 2 or array.shape not in shapes or array.dtype.kind not in "iuf":
            raise ValueError(
                "transitions must be real numbers of shape (M, M), or (M, ..., M) or (M^m, M) for "
                f"order m, with M at least 2; got {array.dtype} of shape {array.shape}"
            )
        check_count("the number of states, M^m,", count, most=MAX_STATES)
        alphabet = _check_alphabet(symbols(size) if alphabet is None else alphabet, size)
        successors = np.arange(count * size).reshape(count, size) % count
        rows = array.reshape(count, size).astype(float)
        if xp is np:
            rows = _fill_unreachable(rows, successors)
        rows = check_stochastic("transitions", rows.reshape(array.shape), 1).reshape(count, size)
        super().__init__(rows, successors, alphabet)

    @property
    def transitions(self) -> Array:
        return self.probabilities.reshape([self.num_points] * (self.order + 1))


def _fill_unreachable(rows: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Rows of zeros that nothing leads to become uniform, and are left for good."""
    entered = np.bincount(successors[rows > 0], minlength=len(rows)) > 0
    return np.where((entered | rows.any(1) | ~rows.any())[:, None], rows, 1 / rows.shape[1])


def _check_alphabet(alphabet: Any, size: int) -> Labelled:
    if not isinstance(alphabet, Labelled):
        raise ValueError(f"alphabet must be a constellation, such as pam(2); got {alphabet!r}")
    if alphabet.num_points != size:
        raise ValueError(f"alphabet has {alphabet.num_points} points but transitions is for {size}")
    if not is_traced(alphabet) and len(np.unique(np.asarray(alphabet.points), axis=0)) < size:
        raise ValueError("alphabet repeats a point; the points of a Markov source must differ")
    return alphabet


def rll(d: int, k: float = math.inf, *, nrzi: bool = False) -> FiniteStateSource:
    """The bits of greatest entropy with at least `d` and at most `k` zeros between ones.

    With `nrzi`, each one flips a level of +1 or -1, which is sent instead: the input of a
    recording channel.

    >>> import jaxsmc as smc
    >>> round(smc.rll(1, 7).entropy, 4)
    0.6793
    """
    d = check_count("d", d, least=0, most=MAX_STATES // 2 - 2)
    unlimited = k is None or k == math.inf
    last = d if unlimited else check_count("k", k, least=d + 1, most=MAX_STATES // 2 - 1)
    runs = np.arange(last + 1)  # the state is the number of zeros since the last one

    # A run of n zeros and its one have the probability z^(n + 1), for the z that normalises them.
    def tails(z: float) -> np.ndarray:
        """The total probability of runs of at least each length."""
        lengths = np.where(runs >= d, z ** (runs + 1.0), 0)
        return lengths[::-1].cumsum()[::-1] / (1 - z if unlimited else 1)

    z = brentq(lambda z: tails(z)[0] - 1, 0.4, 1 - 1e-9, xtol=1e-15)
    remaining = 1 - z ** (math.inf if unlimited else last + 1.0 - runs)
    one = np.where(runs < d, 0, (1 - z) / remaining)
    probabilities = np.column_stack([1 - one, one])
    successors = np.column_stack([np.minimum(runs + 1, last), 0 * runs])
    if not nrzi:
        return FiniteStateSource(probabilities, successors, symbols(2))
    # The states at level -1, then those at +1. Sending the other level is a one.
    low = successors + np.array([0, len(runs)])
    high = (successors + np.array([len(runs), 0]))[:, ::-1]
    return FiniteStateSource(
        np.vstack([probabilities, probabilities[:, ::-1]]), np.vstack([low, high]), pam(2)
    )
