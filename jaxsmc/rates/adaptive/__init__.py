"""How much is computed for each rate: host code that works on whole grids of points."""
