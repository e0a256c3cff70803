"""Trajectories on a learned density, which the target then corrects."""

import torch

from gpcalib.numerics.random import Stream
from gpcalib.numerics.soap import Soap
from gpcalib.samplers.ensemble import Ensemble
from gpcalib.samplers.hamiltonian import Trajectories
from gpcalib.samplers.learned import LearnedDensity
from gpcalib.samplers.target import Evaluation
from tests.reference import within

CPU = torch.device("cpu")


def bent_funnel(z):
    """z₀ sets the width of z₂ about z₁²."""
    scores = (z[:, 2] - z[:, 1].square() / 2) * (-z[:, 0] / 2).exp()
    return -(z[:, :2].square().sum(-1) + scores.square() + z[:, 0]) / 2


def draws(count, stream):
    z = stream.normal(count, 3)
    z[:, 2] = z[:, 1].square() / 2 + (z[:, 0] / 2).exp() * z[:, 2]
    return z


def test_soap_solves_an_ill_conditioned_least_squares_problem():
    stream = Stream(0, CPU)
    design = (
        stream.normal(40, 8) * torch.logspace(-2, 0, 8) @ torch.linalg.qr(stream.normal(8, 8)).Q
    )
    truth, weights = stream.normal(8, 3), torch.zeros(8, 3, dtype=torch.float64)
    optimiser = Soap(weights)
    for step in range(400):
        optimiser.step(design.mT @ design @ (weights - truth), 0.05 * (1 - step / 400))
    assert (weights - truth).abs().max() < 0.02


def test_slopes_teach_a_bent_funnel_at_points_that_were_never_seen():
    stream = Stream(0, CPU)
    seen, fresh = draws(400, stream).requires_grad_(), draws(1000, stream)
    (slopes,) = torch.autograd.grad(bent_funnel(seen).sum(), seen)
    learned = LearnedDensity(3 * stream.normal(1000, 3), seen := seen.detach(), stream)
    before = (learned(fresh) - bent_funnel(fresh)).std()
    learned.fit(seen, bent_funnel(seen), slopes, 250)
    errors = learned(fresh) - bent_funnel(fresh)
    assert (errors - errors.median()).abs().quantile(0.9) < before / 7


def test_roaming_a_wrong_density_leaves_the_target_as_it_is():
    class Funnel:
        size = 3

        def __call__(self, z):
            return Evaluation(0 * z[:, 0], bent_funnel(z), z)

    class NoJumps:
        def note(self, *_):
            pass

        def log_prob(self, z):
            return 0 * z[:, 0]

    stream, count = Stream(1, CPU), 4000
    ensemble = Ensemble(Funnel(), NoJumps(), start := draws(count, stream), 1, stream)
    trajectories = Trajectories(ensemble, lambda z: -(z - 0.5).square().sum(-1) / 3, 10, count)
    trajectories.tune(start, 4)
    for _ in range(8):
        ensemble.consider(*trajectories.propose())
    assert (ensemble.position != start).any(-1).double().mean() > 0.8
    within(ensemble.position[:, :2].mean(0), 0, count**-0.5)
    within(ensemble.position[:, :2].var(0), 1, (2 / count) ** 0.5)
