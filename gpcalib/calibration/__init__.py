"""The calibration model, its one likelihood, the Pyro program, samplers and prediction."""
