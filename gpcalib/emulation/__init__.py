"""Emulators: Module 1, its cross-validation, and wrappers for users' own models."""
