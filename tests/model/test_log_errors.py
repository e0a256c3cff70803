import numpy as np
import pytest
import torch
from scipy import stats

from gpcalib.model.log_errors import LogErrors
from gpcalib.numerics.gaussian import Gaussian


@pytest.mark.parametrize("simulated", [1e-9, 1.0, 5.0, 100.0])
@pytest.mark.parametrize("sd", [0.05, 0.3])
def test_the_likelihood_and_the_draws_against_quadrature(simulated, sd):
    """y = `simulated` × exp(`sd` z) + a standard normal noise."""

    def normal(mean, variance):
        return Gaussian(*(torch.tensor(np.array(each)) for each in ([[mean]], [[[variance]]])))

    errors = LogErrors(
        torch.tensor([[True]]), normal(simulated, 1 + (sd * simulated) ** 2), normal(0.0, 1.0)
    )
    first, second = torch.tensor(np.random.default_rng(0).normal(size=(2, 400, 1, 1)))
    noiseless = errors.stand_in(errors.gaussian.mean, measured=False).gaussian
    y = errors.with_noise(noiseless.sample(first), second)
    np.testing.assert_allclose(y, simulated * (sd * first).exp() + second, atol=1e-3)

    z, step = np.linspace(-7, 7, 8001, retstep=True)
    exact = (
        stats.norm.pdf(y[:, 0].numpy() - simulated * np.exp(sd * z)) @ stats.norm.pdf(z)
    ) * step
    gaussian, stand_in, slope = errors.stand_in(y)
    found = gaussian.log_prob(stand_in)[:, 0] + slope.log().flatten()
    assert np.abs(found.numpy() - np.log(exact)).mean() < 0.05
