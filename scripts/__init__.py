"""Tooling, benchmarks and studies. Run each from the repository's root, with `python -m`."""
