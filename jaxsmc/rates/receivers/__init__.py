"""Receivers that detect and then decode: their chains score the posterior of each symbol."""
