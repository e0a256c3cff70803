"""The error raised when an adaptive method cannot reach its accuracy."""

__all__ = ["ConvergenceError"]


class ConvergenceError(RuntimeError):
    """An adaptive method used up its budget, so no result is returned."""
