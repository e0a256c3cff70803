import numpy as np
import pytest
import torch
from scipy import optimize, stats

from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import cholesky, whiten
from gpcalib.numerics.optimise import minimise
from gpcalib.numerics.quadrature import integrate
from gpcalib.numerics.random import Stream
from gpcalib.samplers.importance import QuadraticFeatures
from tests.reference import close, condition

CPU = torch.device("cpu")


def covariances(*shape):
    root = Stream(0, CPU).normal(*shape, shape[-1] + 2)
    return root @ root.mT


def test_log_density_and_its_gradient():
    residual, covariance = Stream(1, CPU).normal(3, 2, 4), covariances(2, 4)
    expected = [
        [stats.multivariate_normal(cov=c).logpdf(r) for r, c in zip(rs, covariance, strict=True)]
        for rs in residual
    ]
    close(Gaussian(-residual, covariance).log_prob(0), np.array(expected))
    inputs = residual.requires_grad_(), covariance.requires_grad_()
    assert torch.autograd.gradcheck(lambda r, c: Gaussian(r, (c + c.mT) / 2).log_prob(0), inputs)


def test_conditioning_pools_independent_blocks_and_leaves_one_out():
    stream, blocks = Stream(2, CPU), covariances(2, 3)
    mean, y, loading = stream.normal(2, 3), stream.normal(2, 3), stream.normal(4, 6)
    within = torch.block_diag(*blocks)
    cross, own = within @ loading.mT, loading @ within @ loading.mT + torch.eye(4)
    joint = torch.cat([torch.cat([within, cross], 1), torch.cat([cross.mT, own], 1)]).numpy()
    expected = condition(
        np.r_[mean.flatten(), np.ones(4)], joint, np.arange(6), y.flatten().numpy()
    )
    targets = Gaussian(torch.ones(2, 2), torch.stack([own[:2, :2], own[2:, 2:]]))
    found = Gaussian(mean, blocks).condition(y, targets, cross.view(2, 3, 4))
    close(found.mean.flatten(), expected[0][6:])
    close(found.covariance[1], expected[1][8:, 8:])

    expected = condition(mean[1].numpy(), blocks[1].numpy(), [0, 2], y[1, [0, 2]].numpy())
    found = Gaussian(mean, blocks).leave_one_out(y)
    close([found[0][1, 1], found[1][1, 1]], [expected[0][1], expected[1][1, 1]])


def test_jitter_goes_only_to_members_that_need_it():
    good, singular = covariances(3), torch.ones(3, 3, dtype=torch.float64) * 1e-20
    factor = cholesky(torch.stack([good, singular, -good]))
    assert factor[0].equal(cholesky(good))
    close(factor[1] @ factor[1].mT, singular)
    assert factor[2].isnan().all()


def test_whiten_with_a_shared_factor():
    factor, columns = cholesky(covariances(2, 4)), Stream(1, CPU).normal(5, 3, 2, 4, 6)
    close(factor @ whiten(factor, columns), columns)


def test_quadratic_features_give_every_pair_of_data_and_node():
    y, mean, covariance = (
        Stream(1, CPU).normal(5, 2, 4),
        Stream(2, CPU).normal(3, 2, 4),
        covariances(3, 2, 4),
    )
    quadratic = QuadraticFeatures(Gaussian(y.mean(0), covariance.mean(0)))
    found = (
        quadratic.features(y).flatten(1)
        @ quadratic.coefficients(Gaussian(mean, covariance))[0].flatten(1).mT
    )
    close(
        found, torch.distributions.MultivariateNormal(mean, covariance).log_prob(y[:, None]).sum(-1)
    )


def test_minimise_agrees_with_scipy_under_bounds():
    shifts = Stream(0, CPU).normal(12, 3)

    def objective(points, rows):
        moved = (points - shifts[rows]).numpy().T
        slopes = np.array([optimize.rosen_der(column) for column in moved.T])
        return torch.tensor(optimize.rosen(moved)), torch.tensor(slopes)

    bound = torch.full((3,), 1.5, dtype=torch.float64)
    found, value, _ = minimise(
        objective, 0 * shifts, -bound, bound, tolerance=1e-12, max_evaluations=500
    )
    for point, own, shift in zip(found, value, shifts.numpy(), strict=True):
        polished = optimize.minimize(
            lambda p, s: optimize.rosen(p - s), point, (shift,), bounds=[(-1.5, 1.5)] * 3
        )
        assert own <= polished.fun + 1e-5


@pytest.mark.parametrize("width", [0.05, 1e-3, 1e-7])
def test_quadrature_weighs_two_narrow_modes(width):
    centres = torch.tensor([[0.2371, 0.75], [0.4999, 0.7313]], dtype=torch.float64)

    def log_density(nodes, panel, problem):
        distance = (nodes[panel] - centres[problem, None]) / width
        return (torch.tensor([0.3, 0.7]).log() - distance.square() / 2).logsumexp(-1)

    panels = integrate(log_density, 2, 1, CPU)
    sums = (panels.log_mass.exp() * panels.nodes[..., 0]).sum(-1)
    close(
        torch.zeros(2).double().index_add(0, panels.problem, sums),
        0.3 * centres[:, 0] + 0.7 * centres[:, 1],
        1e-3,
    )
