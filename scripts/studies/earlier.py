"""The default model of version 0.1.0, as the changelog restores it: the studies' baseline."""

import numpy as np
import torch
from pyro.distributions import LogNormal
from scipy.cluster.hierarchy import fcluster, linkage

import gpcalib as gc


def earlier_model(emulator, noise_sd=None, **options):
    alike = np.atleast_2d(np.corrcoef(emulator.survey().numpy().T))
    if len(alike) > 1:
        distance = (1 - abs(alike)).clip(0)[np.triu_indices(len(alike), 1)]
        cluster = fcluster(linkage(distance, "average"), 0.3, "distance")
        alike *= cluster[:, None] == cluster
    discrepancy = gc.Discrepancy(
        sd=[LogNormal(torch.log(0.4 * spread), 0.8) for spread in emulator.scale],
        pattern=alike,
    )
    noise_sd = noise_sd or [LogNormal(torch.log(0.03 * spread), 1.5) for spread in emulator.scale]
    return gc.CalibrationModel(emulator, discrepancy=discrepancy, noise_sd=noise_sd, **options)
