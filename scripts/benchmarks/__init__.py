"""Timings, for docs/benchmarks.md."""
