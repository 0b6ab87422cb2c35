"""The names under which files store jaxsmc's classes and their fields.

Saved results contain these names, and checkpoints identify a source, channel or method by them. So
a stored name and the order of its fields never change. When a class changes, edit its entry:

- the class is renamed or moved: update `path`;
- a field is renamed: add it to `renamed`;
- a field is added that no result depends on: give it a default, and add it to `unstored`;
- a field is removed, or its value must no longer matter: add its old value to `constants`.

Classes are given by path, because this package cannot import them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class StoredClass:
    """How files represent one class.

    Args:
        name: the stored name of the class.
        path: its current module and name, relative to `jaxsmc`.
        fields: the stored names of its fields, in order, separated by spaces.
        renamed: the current attribute name for each stored field name that differs from it.
        constants: the value of each stored field that is not read from the object.
        unstored: attributes that files omit. A loaded object has their defaults.
    """

    name: str
    path: str
    fields: str
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unstored: tuple[str, ...] = ()

    @property
    def attributes(self) -> dict[str, str | None]:
        """The attribute name for each stored field name, in order; None for a constant."""
        return {
            name: None if name in self.constants else self.renamed.get(name, name)
            for name in self.fields.split()
        }


_RATE = "bits lower upper stderr converged method num_symbols message approximate settings"
_FINITE_STATE_SOURCE = "_marginal probabilities stationary _successors"
_PARTICLE_METHOD = "size resampling lookahead terms cost choices listed"

STORED_CLASSES = (
    # Results
    StoredClass("Rate", "rates.rate.Rate", _RATE),
    StoredClass("Bounds", "rates.information.Bounds", "lower_bound upper_bound"),
    StoredClass(
        "RequiredSNR",
        "rates.threshold.RequiredSNR",
        "snr_db lower upper ebn0_db ebn0_lower ebn0_upper converged message settings",
    ),
    StoredClass(
        "Optimized",
        "shaping.results.Optimized",
        "source rate start history converged message settings",
    ),
    StoredClass("OptimizedGrid", "shaping.results.OptimizedGrid", "points rate start"),
    StoredClass(
        "Achieved",
        "capture.results.Achieved",
        f"{_RATE} auxiliary parameters bitwise memoryless_mi memoryless_gmi num_fitted trace",
    ),
    StoredClass("Trace", "capture.results.Trace", "received derotated places phase"),
    # Sources
    StoredClass(
        "Constellation",
        "sources.constellation.Constellation",
        "probabilities _labels points shortcut normalize",
    ),
    StoredClass("Symbols", "sources.constellation.Symbols", "probabilities _labels"),
    StoredClass("Gaussian", "sources.continuous.Gaussian", "shape"),
    StoredClass("Rings", "sources.continuous.Rings", "radii"),
    StoredClass("FiniteStateSource", "sources.markov.FiniteStateSource", _FINITE_STATE_SOURCE),
    StoredClass("MarkovSource", "sources.markov.MarkovSource", f"{_FINITE_STATE_SOURCE} order"),
    StoredClass("Piloted", "sources.pilots.Piloted", "data period point"),
    StoredClass("Lattice", "sources.shortcuts.Lattice", "columns rows table cells"),
    StoredClass("Factors", "sources.shortcuts.Factors", "component size"),
    # Channels
    StoredClass("AWGN", "channels.awgn.AWGN", "snr_db"),
    StoredClass("Mixture", "channels.mixture.Mixture", "weights variances"),
    StoredClass("MixtureNoise", "channels.mixture.MixtureNoise", "snr_db mixture"),
    StoredClass("ARMA", "channels.arma.ARMA", "ar ma root"),
    StoredClass("Process", "channels.process.Process", "dynamics noise row"),
    StoredClass("AngleWalk", "angles.AngleWalk", "sigma_w"),
    StoredClass("WienerPhaseNoise", "channels.phase.WienerPhaseNoise", "sigma_w snr_db"),
    StoredClass("ARMAPhaseNoise", "channels.phase.ARMAPhaseNoise", "process sigma_w snr_db"),
    StoredClass("ColoredNoise", "channels.colored.ColoredNoise", "process snr_db _filter"),
    StoredClass(
        "GaussMarkovFading", "channels.fading.GaussMarkovFading", "snr_db k_factor noise rho"
    ),
    StoredClass("ARMAFading", "channels.fading.ARMAFading", "snr_db k_factor noise process"),
    StoredClass(
        "FiniteStateChannel", "channels.finite.FiniteStateChannel", "moves emissions first"
    ),
    StoredClass("GilbertElliott", "channels.finite.GilbertElliott", "moves emissions first"),
    StoredClass("Filtered", "channels.isi.Filtered", "taps channel"),
    StoredClass("ISI", "channels.isi.ISI", "taps channel"),
    # Ready-made models
    StoredClass(
        "ClutterTracking",
        "models.clutter.ClutterTracking",
        "period detection clutter_density process_variance noise_variance width capacity mean "
        "covariance",
    ),
    StoredClass("BlindEqualizer", "models.equalizer.BlindEqualizer", "noise_variance prior before"),
    StoredClass("LinearGaussian", "models.linear.LinearGaussian", "matrices prior _step"),
    StoredClass("ConditionalLinear", "models.linear.ConditionalLinear", "matrices prior chain"),
    StoredClass("DifferentialPSK", "models.receiver.DifferentialPSK", "channel order"),
    StoredClass(
        "ConvolutionalBPSK", "models.receiver.ConvolutionalBPSK", "channel order generators"
    ),
    StoredClass("RegimeChain", "models.regimes.RegimeChain", "transitions initial"),
    StoredClass(
        "SwitchingAR",
        "models.switching.SwitchingAR",
        "coefficients sigma intercepts means past chain",
    ),
    StoredClass(
        "StochasticVolatility",
        "models.volatility.StochasticVolatility",
        "phi sigma beta log_squared",
    ),
    StoredClass("SelfAvoidingWalk", "models.walks.SelfAvoidingWalk", "num_steps foresight"),
    # Methods
    StoredClass("Exact", "filters.exact.Exact", "size trellis whole move cost most_edges"),
    StoredClass("Grid", "filters.methods.Grid", "size symmetry terms dense"),
    StoredClass("Bootstrap", "filters.particle_methods.Bootstrap", _PARTICLE_METHOD),
    StoredClass("Guided", "filters.particle_methods.Guided", f"{_PARTICLE_METHOD} by_prior"),
    StoredClass("Auxiliary", "filters.particle_methods.Auxiliary", f"{_PARTICLE_METHOD} by_prior"),
    StoredClass(
        "Independent", "filters.particle_methods.Independent", f"{_PARTICLE_METHOD} matchings"
    ),
    StoredClass("MixtureKalman", "filters.particle_methods.MixtureKalman", _PARTICLE_METHOD),
    StoredClass(
        "Resampling",
        "filters.resampling.Resampling",
        "scheme threshold period rule power rejection priority lookahead floor candidates "
        "differentiable",
    ),
    StoredClass(
        "Lookahead", "filters.lookahead.Lookahead", "depth pilot_depth num_pilots groups confidence"
    ),
)
_ENTRIES_BY_PATH = {f"jaxsmc.{entry.path}": entry for entry in STORED_CLASSES}


def find_entry(cls: type) -> StoredClass | None:
    """Return the entry of exactly `cls`. A subclass does not inherit one."""
    return _ENTRIES_BY_PATH.get(f"{cls.__module__}.{cls.__qualname__}")


def derive_entry(cls: type) -> StoredClass:
    """Return an entry for any dataclass: its own, or one made from its name and fields.

    Fields that a user's subclass inherits from a built-in class keep their stored names.
    """
    if entry := find_entry(cls):
        return entry
    entries = {base: entry for base in cls.__mro__ if (entry := find_entry(base))}
    attributes: dict[str, str | None] = {}
    constants: dict[str, Any] = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        if base in entries:
            attributes |= entries[base].attributes
            constants |= entries[base].constants
        elif not any(issubclass(stored, base) for stored in entries):
            parents = (stored for stored in entries if issubclass(base, stored))
            inherited = {field.name for parent in parents for field in dataclasses.fields(parent)}
            names = (field.name for field in dataclasses.fields(base))
            attributes |= {name: name for name in names if name not in inherited}
    renamed = {name: attribute for name, attribute in attributes.items() if attribute}
    return StoredClass(cls.__name__, "", " ".join(attributes), renamed, constants)
