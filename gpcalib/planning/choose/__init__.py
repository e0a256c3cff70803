"""The planners. Each is a search over `ResponseSubsetAcquisition`."""
