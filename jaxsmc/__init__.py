"""Information rates of channels with memory, by Sequential Monte Carlo on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

# Names load on first use, so that `jaxsmc --help` does not wait for JAX.
_MODULES = {
    "angles": ["AngleWalk"],
    "capture.achievable": ["achievable_rate"],
    "capture.plot": ["plot_capture"],
    "capture.results": ["Achieved"],
    "channels.awgn": ["AWGN"],
    "channels.colored": ["ColoredNoise"],
    "channels.fading": ["ARMAFading", "GaussMarkovFading"],
    "channels.finite": ["FiniteStateChannel", "GilbertElliott"],
    "channels.isi": ["ISI", "with_isi"],
    "channels.mixture": ["Mixture", "MixtureNoise"],
    "channels.phase": ["ARMAPhaseNoise", "WienerPhaseNoise"],
    "errors": [
        "AccuracyWarning",
        "ModelError",
        "OptimizationInterrupted",
        "PeerLost",
        "SweepInterrupted",
        "Terminated",
    ],
    "files.constellations": ["load_constellation"],
    "files.symbols": ["load_symbols"],
    "files.writing": ["save_constellation"],
    "filters.exact": ["Exact"],
    "filters.kernel": ["Posterior"],
    "filters.lookahead": ["Lookahead"],
    "filters.methods": ["Grid"],
    "filters.online": ["OnlineFilter"],
    "filters.particle_methods": [
        "Auxiliary",
        "Bootstrap",
        "Guided",
        "Independent",
        "MixtureKalman",
    ],
    "filters.resampling": ["Resampling"],
    "filters.results": ["FilterResult"],
    "filters.run": ["run_filter"],
    "filters.simulation": ["simulate"],
    "filters.summaries": ["Summary"],
    "filters.systems": ["LinearState", "LinearSystem"],
    "files.results": ["load", "save"],
    "heatmap": ["plot_heatmap"],
    "growth": ["Growth"],
    "linear": ["LinearModel"],
    "model": ["Model", "Remembering"],
    "plots": ["plot_constellation", "plot_optimized", "plot_rates"],
    "rates.consistency.api": ["check_model"],
    "rates.estimate": ["RateEstimate", "estimate_rate"],
    "rates.information": ["Bounds", "auxiliary_bounds", "entropy_rate", "information_rate"],
    "rates.rate": ["Rate"],
    "sweeps.api": ["sweep"],
    "rates.threshold": ["RequiredSNR", "required_snr"],
    "shaping.fitting": ["Fitted", "fit"],
    "shaping.optimize": ["optimize_input"],
    "shaping.results": ["Optimized", "OptimizedGrid"],
    "sources.constellation": ["Constellation", "symbols"],
    "sources.continuous": ["gaussian", "rings"],
    "sources.derived": ["dual_polarization", "maxwell_boltzmann"],
    "sources.markov": ["MarkovSource", "rll"],
    "sources.pilots": ["with_pilots"],
    "sources.standard": ["apsk", "pam", "psk", "qam"],
    "tables": ["save_csv"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from jaxsmc.angles import AngleWalk as AngleWalk
    from jaxsmc.capture.achievable import achievable_rate as achievable_rate
    from jaxsmc.capture.plot import plot_capture as plot_capture
    from jaxsmc.capture.results import Achieved as Achieved
    from jaxsmc.channels.awgn import AWGN as AWGN
    from jaxsmc.channels.colored import ColoredNoise as ColoredNoise
    from jaxsmc.channels.fading import ARMAFading as ARMAFading
    from jaxsmc.channels.fading import GaussMarkovFading as GaussMarkovFading
    from jaxsmc.channels.finite import FiniteStateChannel as FiniteStateChannel
    from jaxsmc.channels.finite import GilbertElliott as GilbertElliott
    from jaxsmc.channels.isi import ISI as ISI
    from jaxsmc.channels.isi import with_isi as with_isi
    from jaxsmc.channels.mixture import Mixture as Mixture
    from jaxsmc.channels.mixture import MixtureNoise as MixtureNoise
    from jaxsmc.channels.phase import ARMAPhaseNoise as ARMAPhaseNoise
    from jaxsmc.channels.phase import WienerPhaseNoise as WienerPhaseNoise
    from jaxsmc.errors import AccuracyWarning as AccuracyWarning
    from jaxsmc.errors import ModelError as ModelError
    from jaxsmc.errors import OptimizationInterrupted as OptimizationInterrupted
    from jaxsmc.errors import PeerLost as PeerLost
    from jaxsmc.errors import SweepInterrupted as SweepInterrupted
    from jaxsmc.errors import Terminated as Terminated
    from jaxsmc.files.constellations import load_constellation as load_constellation
    from jaxsmc.files.results import load as load
    from jaxsmc.files.results import save as save
    from jaxsmc.files.symbols import load_symbols as load_symbols
    from jaxsmc.files.writing import save_constellation as save_constellation
    from jaxsmc.filters.exact import Exact as Exact
    from jaxsmc.filters.kernel import Posterior as Posterior
    from jaxsmc.filters.lookahead import Lookahead as Lookahead
    from jaxsmc.filters.methods import Grid as Grid
    from jaxsmc.filters.online import OnlineFilter as OnlineFilter
    from jaxsmc.filters.particle_methods import Auxiliary as Auxiliary
    from jaxsmc.filters.particle_methods import Bootstrap as Bootstrap
    from jaxsmc.filters.particle_methods import Guided as Guided
    from jaxsmc.filters.particle_methods import Independent as Independent
    from jaxsmc.filters.particle_methods import MixtureKalman as MixtureKalman
    from jaxsmc.filters.resampling import Resampling as Resampling
    from jaxsmc.filters.results import FilterResult as FilterResult
    from jaxsmc.filters.run import run_filter as run_filter
    from jaxsmc.filters.simulation import simulate as simulate
    from jaxsmc.filters.summaries import Summary as Summary
    from jaxsmc.filters.systems import LinearState as LinearState
    from jaxsmc.filters.systems import LinearSystem as LinearSystem
    from jaxsmc.growth import Growth as Growth
    from jaxsmc.heatmap import plot_heatmap as plot_heatmap
    from jaxsmc.linear import LinearModel as LinearModel
    from jaxsmc.model import Model as Model
    from jaxsmc.model import Remembering as Remembering
    from jaxsmc.plots import plot_constellation as plot_constellation
    from jaxsmc.plots import plot_optimized as plot_optimized
    from jaxsmc.plots import plot_rates as plot_rates
    from jaxsmc.rates.consistency.api import check_model as check_model
    from jaxsmc.rates.estimate import RateEstimate as RateEstimate
    from jaxsmc.rates.estimate import estimate_rate as estimate_rate
    from jaxsmc.rates.information import Bounds as Bounds
    from jaxsmc.rates.information import auxiliary_bounds as auxiliary_bounds
    from jaxsmc.rates.information import entropy_rate as entropy_rate
    from jaxsmc.rates.information import information_rate as information_rate
    from jaxsmc.rates.rate import Rate as Rate
    from jaxsmc.rates.threshold import RequiredSNR as RequiredSNR
    from jaxsmc.rates.threshold import required_snr as required_snr
    from jaxsmc.shaping.fitting import Fitted as Fitted
    from jaxsmc.shaping.fitting import fit as fit
    from jaxsmc.shaping.optimize import optimize_input as optimize_input
    from jaxsmc.shaping.results import Optimized as Optimized
    from jaxsmc.shaping.results import OptimizedGrid as OptimizedGrid
    from jaxsmc.sources.constellation import Constellation as Constellation
    from jaxsmc.sources.constellation import symbols as symbols
    from jaxsmc.sources.continuous import gaussian as gaussian
    from jaxsmc.sources.continuous import rings as rings
    from jaxsmc.sources.derived import dual_polarization as dual_polarization
    from jaxsmc.sources.derived import maxwell_boltzmann as maxwell_boltzmann
    from jaxsmc.sources.markov import MarkovSource as MarkovSource
    from jaxsmc.sources.markov import rll as rll
    from jaxsmc.sources.pilots import with_pilots as with_pilots
    from jaxsmc.sources.standard import apsk as apsk
    from jaxsmc.sources.standard import pam as pam
    from jaxsmc.sources.standard import psk as psk
    from jaxsmc.sources.standard import qam as qam
    from jaxsmc.sweeps.api import sweep as sweep
    from jaxsmc.tables import save_csv as save_csv


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module("jaxsmc.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxsmc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxsmc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "models", "__version__"]
