"""Filters: one kernel interface, one loop, one resampling rule. Nothing here knows channels."""
