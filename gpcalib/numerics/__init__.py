"""Batched numerics: tensors in and out, with no knowledge of calibration."""
