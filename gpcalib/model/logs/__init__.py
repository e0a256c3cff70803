"""Long logs and wide curves, condensed to a few readings that tell the same about θ."""
