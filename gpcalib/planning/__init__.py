"""Before the experiment: forecasts, the Fisher screen, search and BoTorch acquisitions."""
