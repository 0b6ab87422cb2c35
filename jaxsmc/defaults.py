"""Defaults that the library and the command line share."""

DEFAULT_TOL = 0.005
"""The half-width of an interval, in bits."""

DEFAULT_BUDGET = 2e10
"""The most work for one point, in steps of one bootstrap particle."""

DEFAULT_MAX_STEPS = 20_000
"""Of a climb by gradients."""

MAX_ROUNDING_BITS = 2e-3
"""A model is refused if floating-point rounding can change its rate by more."""
