"""Monte Carlo methods. They see only log densities, and know nothing of calibration or Pyro."""
