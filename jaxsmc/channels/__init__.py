"""Channels: state-space models with an input. `snr_db` is Es/N0 with Es = 1 in all of them."""
