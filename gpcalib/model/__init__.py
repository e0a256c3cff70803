"""The statistical model: priors, the terms beside the simulator, and their likelihood."""
