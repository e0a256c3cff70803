"""Emulators of curves and fields: a basis along the grid, and Gaussian processes for its scores."""
