"""Will calibration succeed, and did it? Similarity, sensitivity and checks of a posterior."""
