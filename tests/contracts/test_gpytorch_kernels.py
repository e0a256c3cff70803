"""Our kernels wherever GPyTorch's own go."""

import unittest

import gpytorch
import pytest
import torch
from gpytorch.priors import LKJCholeskyFactorPrior, LKJPrior
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

from gpcalib.kernels import CalibrationKernel, SeparableKernel, SpatialKernel
from tests.reference import close


class TestRbf(unittest.TestCase, BaseKernelTestCase):
    family = "rbf"

    def create_kernel_no_ard(self, **options):
        return SpatialKernel(self.family, **options)

    def create_kernel_ard(self, num_dims, **options):
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **options)


class TestMatern(TestRbf):
    family = "matern52"


class TestSeparable(TestRbf):
    def create_kernel_no_ard(self, active_dims=None, batch_shape=(), **options):
        spatial = SpatialKernel("matern52", batch_shape=torch.Size(batch_shape), **options)
        kernel = SeparableKernel(spatial, 2, active_dims=active_dims, batch_shape=batch_shape)
        kernel.sigma = torch.tensor([[2.0, 0.5], [0.5, 1.0]])
        return kernel


class TestCalibration(TestSeparable):
    def create_kernel_no_ard(self, active_dims=None, ard_num_dims=None, **options):
        parts = (super(TestCalibration, self).create_kernel_no_ard(**options) for _ in range(2))
        return CalibrationKernel(*parts, num_inputs=1, active_dims=active_dims)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, kernel):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, distribution))
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))


@pytest.mark.parametrize(
    ("family", "theirs"),
    [("rbf", gpytorch.kernels.RBFKernel), ("matern52", gpytorch.kernels.MaternKernel)],
)
def test_a_float32_variational_gp_trains_as_with_gpytorchs_kernel(family, theirs):
    x, found = torch.rand(30, 2), []
    for kernel in (SpatialKernel(family), theirs()):
        torch.manual_seed(0)
        model, likelihood = (
            Variational(x[:5].clone(), kernel),
            gpytorch.likelihoods.GaussianLikelihood(),
        )
        elbo = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            optimiser.zero_grad()
            (-elbo(model(x), x.sum(-1).sin())).backward()
            optimiser.step()
        found.append(model.eval()(x).mean)
    assert found[0].dtype == torch.float32
    close(*found, 1e-3)


def test_a_prior_on_the_correlation():
    with pytest.raises(TypeError, match="use LKJCholeskyFactorPrior"):
        SeparableKernel(SpatialKernel(), 3, correlation_prior=LKJPrior(3, 2.0))
    prior = LKJCholeskyFactorPrior(3, 2.0)
    kernel = SeparableKernel(SpatialKernel(), 3, correlation_prior=prior)
    torch.manual_seed(0)
    root = prior.sample()
    torch.manual_seed(0)
    kernel.sample_from_prior("correlation_prior")
    close(kernel.sigma, root @ root.mT, 1e-5)


@pytest.mark.parametrize("family", ["rbf", "matern52"])
def test_second_derivatives_of_every_kernel(family):
    def separable():
        return SeparableKernel(SpatialKernel(family), 2)

    x = torch.rand(3, 3, dtype=torch.float64, requires_grad=True)
    for kernel in (
        SpatialKernel(family),
        separable(),
        CalibrationKernel(separable(), separable(), 1),
    ):
        assert torch.autograd.gradgradcheck(lambda x, k=kernel: k.double()(x).to_dense(), [x])
