"""The Gaussian processes that `fit_emulator` fits (Module 1)."""
