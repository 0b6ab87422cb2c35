"""Grids of rates: their axes, their checkpoints, and the processes that share them."""
