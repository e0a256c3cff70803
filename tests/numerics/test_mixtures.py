import numpy as np
import pytest
import torch
from scipy import stats

from gpcalib.numerics.mixtures import summarise_mixture
from tests.reference import close


@pytest.mark.parametrize("least", [-np.inf, 0.0])
def test_against_a_grid(least):
    means, sds = np.array([-1.0, 0.3, 2.0]), np.array([0.7, 0.2, 1.0])
    grid = np.linspace(max(least, -8), 10, 200_001)
    weight = stats.norm.pdf(grid[:, None], means, sds).sum(-1)
    weight /= weight.sum()
    mean = weight @ grid
    ends = np.interp([0.025, 0.975], weight.cumsum(), grid)
    given = means[:, None], sds[:, None], np.array([0.025, 0.975]), np.array([least])
    found = summarise_mixture(*map(torch.tensor, given))
    close(found[0], [mean, (weight @ (grid - mean) ** 2) ** 0.5, *ends], 1e-4)
