"""The preposterior analysis (Fig. 3): simulate experiments, and calibrate on each."""
