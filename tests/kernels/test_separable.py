import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.priors import LogNormalPrior
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from gpcalib.kernels import CalibrationKernel, RegressionMean, SeparableKernel, SpatialKernel
from gpcalib.kernels.correlation import correlation
from gpcalib.kernels.kronecker import Cells, kronecker
from tests.reference import close, spatial

SIGMA = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
RNG = np.random.default_rng(0)
A, B = RNG.random((4, 2)), RNG.random((5, 2))


def separable(family="rbf", sigma=SIGMA, inner=None, **options):
    kernel = SeparableKernel(SpatialKernel(family, active_dims=inner), 3, **options).double()
    kernel.sigma, kernel.spatial.lengthscale = (
        torch.tensor(sigma),
        torch.tensor(0.4, dtype=torch.float64),
    )
    return kernel


def dense(kernel, *points, **options):
    return kernel(*map(torch.tensor, points), **options).to_dense()


@pytest.mark.parametrize("family", ["rbf", "matern52"])
def test_values_diagonal_and_gradient(family):
    close(dense(separable(family), A, B), np.kron(spatial(family, A, B, 0.4), SIGMA))
    close(
        dense(separable(family), A, B[:4], diag=True),
        np.diag(np.kron(spatial(family, A, B[:4], 0.4), SIGMA)),
    )
    inputs = torch.tensor(A, requires_grad=True), torch.tensor([0.4, 0.9]).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda a, scale: correlation(family, a, a, scale), inputs)


def test_active_dims_inside_and_outside():
    expected = np.kron(spatial("rbf", A[:, 1:], B[:, 1:], 0.4), SIGMA)
    close(dense(separable(inner=[1]), A, B), expected)
    close(dense(separable(active_dims=[1]), A, B), expected)


def test_batches_sums_scaling_and_indexing():
    batch = separable(sigma=np.stack([SIGMA, 3 * SIGMA]), batch_shape=[2])
    expected = np.stack(
        [np.kron(spatial("rbf", p, p, 0.4), s * SIGMA) for p, s in ((A, 1), (B[:4], 3))]
    )
    close(dense(batch, np.stack([A, B[:4]])), expected)
    scaled = gpytorch.kernels.ScaleKernel(separable() + separable("matern52")).double()
    both = np.kron(spatial("rbf", A, B, 0.4) + spatial("matern52", A, B, 0.4), SIGMA) * np.log(2)
    close(dense(scaled, A, B), both)
    close(scaled(torch.tensor(A), torch.tensor(B))[3:9, :6].to_dense(), both[3:9, :6])


def test_calibration_kernel_is_equation_7():
    kernel = CalibrationKernel(separable(), separable("matern52", np.eye(3)), num_inputs=1)
    measured = np.array([1.0, 0, 1, 0, 1])
    smooth = spatial("matern52", B[:, :1], B[:, :1], 0.4) * np.outer(measured, measured)
    expected = np.kron(spatial("rbf", B, B, 0.4), SIGMA) + np.kron(smooth, np.eye(3))
    close(dense(kernel, np.c_[B, measured]), expected)
    close(dense(kernel, np.c_[B, measured], diag=True), np.diag(expected))


class OwnGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(3).double())
        self.mean, self.kernel = RegressionMean(2, 3, "linear"), kernel

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


def test_in_a_users_exact_gp_with_priors():
    x = torch.tensor(RNG.random((14, 2)))
    y = torch.stack([(3 * x[:, 0]).sin(), x.prod(-1), -(3 * x[:, 0]).sin()], -1)
    model = OwnGP(x, y, separable(sd_prior=LogNormalPrior(0.0, 1.0)))
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    noise = (model.likelihood.task_noises + model.likelihood.noise).detach().numpy()
    covariance = np.kron(spatial("rbf", x.numpy(), x.numpy(), 0.4), SIGMA) + np.diag(
        np.tile(noise, 14)
    )
    expected = stats.multivariate_normal(cov=covariance).logpdf(y.flatten())
    expected += stats.lognorm(1).logpdf(np.sqrt(np.diag(SIGMA))).sum()
    close(mll(model(x), y) * 42, np.float64(expected), 1e-6)
    with torch.random.fork_rng():
        assert (
            not copy.deepcopy(model).pyro_sample_from_prior().kernel.sigma.equal(model.kernel.sigma)
        )
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        optimiser.zero_grad()
        (-mll(model(x), y)).backward()
        optimiser.step()
    model.eval()
    assert model.kernel.sigma[0, 2] < 0
    new = torch.tensor(A)
    with torch.no_grad():
        noise = (model.likelihood.task_noises + model.likelihood.noise).repeat(14).diag()
        weights = torch.linalg.solve(
            model.kernel(x).to_dense() + noise, (y - model.mean(x)).flatten()
        )
        close(
            model(new).mean,
            model.mean(new) + (model.kernel(new, x).to_dense() @ weights).view(4, 3),
            1e-6,
        )


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 5), st.booleans(), st.integers(0, 99))
def test_the_grid_and_gather_paths_are_the_same_kronecker_product(k, n, grouped, seed):
    rng = np.random.default_rng(seed)
    sigma, within = (
        torch.tensor(rng.random((2, 5, 5))),
        torch.tensor(rng.random((2, 1 + 2 * grouped, 6, 6))),
    )
    grid, group = (
        torch.tensor(rng.integers(5, size=(3, k))),
        torch.tensor(rng.integers(3, size=5) * grouped),
    )
    cells = Cells.crossing(grid, n)
    a, i = cells.response[..., None], cells.setting[..., None]
    expected = sigma[:, a, a.mT] * within[:, group[a], i, i.mT]
    for each in (cells, cells._replace(grid=None)):
        close(kronecker(sigma, within, each, each, group if grouped else None), expected)
