"""The filters that score a capture, and their size."""

import math
from typing import Any, NamedTuple

from jaxsmc.capture.bitwise import mean_snr
from jaxsmc.capture.chains import Chains
from jaxsmc.capture.joint import Scorer
from jaxsmc.channels.phase import WienerPhaseNoise
from jaxsmc.defaults import DEFAULT_BUDGET
from jaxsmc.filters.circle import TURN
from jaxsmc.filters.exact import Exact
from jaxsmc.filters.kalman import linear_shape
from jaxsmc.filters.methods import Grid, Method
from jaxsmc.filters.particle_methods import MixtureKalman, ParticleMethod
from jaxsmc.model import defines
from jaxsmc.rates.goals import Request

_FIRST_SIZE = 32
_LARGEST = 2048
_TRIED = 2**14  # symbols, to compare two sizes
_MOST_BINS = 4096
_LARGEST_DENSE = 512


class Choice(NamedTuple):
    scorer: Scorer
    loss: float = 0.0
    """About how many bits a larger filter could change."""


def _bins(request: Request, model: Any) -> int:
    """As for a rate, but no narrower than what costs 0.0005 bit, however slow the phase."""
    usual = request.choose(request.setting(False), request.source, Grid()).required_size()
    width = 0.06 / math.sqrt(mean_snr(request.source, model))
    enough = min(max(2 ** round(math.log2(TURN / width)), 32), _MOST_BINS)
    return min(usual, enough) if float(model.sigma_w) else enough


def _scorer(request: Request, chains: Chains, method: Method | None, size: int) -> Scorer:
    model: Any = request.channel
    source: Any = request.source
    given, blind = request.setting(True, model), request.setting(False)
    unknown = request.choose(blind, source, method).resized(size)
    conditional = False
    if isinstance(unknown, Grid):
        # The bound needs both filters to allow the same jumps, and Fourier modes add some.
        known, unknown = (
            request.choose(setting, source, Grid(size)).replace(dense=size <= _LARGEST_DENSE)
            for setting in (given, blind)
        )
    elif isinstance(unknown, ParticleMethod):
        known = request.choose(given, source, method or type(unknown)()).resized(size)
        # A filter's states lack what a path must hold: the state before it observed y, or the
        # draws that a Kalman filter sums out.
        is_mixed = (
            isinstance(unknown, MixtureKalman) and not linear_shape(model, given.x).is_gaussian
        )
        conditional = not (is_mixed or defines(model, "observe"))
    else:
        known = request.choose(given, source, method).resized(_LARGEST)
    layout = chains.layout
    return Scorer(model, source, known, unknown, conditional, layout.warmup, layout.length)


def choose_scorer(
    request: Request, chains: Chains, method: Method | None, tol: float, progress: bool
) -> Choice:
    """A size that is not given grows until the bound on the first chains is stable."""
    if method and method.size:
        return Choice(_scorer(request, chains, method, method.size))
    if type(request.channel) is WienerPhaseNoise and isinstance(method, Grid | None):
        return Choice(_scorer(request, chains, Grid(), _bins(request, request.channel)))
    size, scorer = _FIRST_SIZE, _scorer(request, chains, method, _FIRST_SIZE)
    if isinstance(scorer.unknown, Exact):
        return Choice(scorer)

    def trial(scorer: Scorer) -> float:
        count = math.ceil(_TRIED / chains.layout.length)
        sums, counts = chains.run(scorer, None, progress, count).joint.parts.sum(0)
        return float(sums / counts)

    bits = trial(scorer)
    while True:
        size *= 4
        coarse, scorer = scorer, _scorer(request, chains, method, size)
        # The error falls at least as 1 / size, so a third of the change is left.
        loss = abs(bits - (bits := trial(scorer))) / 3
        if 4 * loss < tol / 2 and len(chains.recording) > 4 * _TRIED:
            return Choice(coarse, 4 * loss)
        work = (scorer.known.work(None) + scorer.unknown.work(scorer.source)) * 4
        if loss < tol / 2 or size >= _LARGEST or work * len(chains.recording) > DEFAULT_BUDGET:
            return Choice(scorer, loss)
