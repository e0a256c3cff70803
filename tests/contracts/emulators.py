"""One small simulator, as every kind of emulator."""

import warnings
from functools import cache

import gpytorch
import numpy as np
import torch
from botorch.models import (
    GenericDeterministicModel,
    KroneckerMultiTaskGP,
    ModelList,
    SingleTaskGP,
    SingleTaskVariationalGP,
)
from botorch.models.transforms import Standardize
from scipy import stats

import gpcalib as gc

NAMES = {"inputs": {"x": (0, 1)}, "parameters": {"t": (0, 1)}, "responses": ["a", "b"]}
RUNS = torch.tensor(stats.qmc.LatinHypercube(2, seed=0).random(14))


def simulate(x, t):
    return torch.cat([(2 * x * t).sin() + t, (x - t).square()], -1)


def in_numpy(x, t):
    return simulate(*(torch.tensor(each.detach().numpy()) for each in (x, t))).numpy()


def one_run(x, t):
    return [np.sin(2 * x[0] * t[0]) + t[0], (x[0] - t[0]) ** 2]


def fitted(points=RUNS, **options):
    x, t = points.split(1, -1)
    a, b = simulate(x, t).mT
    options = {"nugget": 1e-6} | options
    return gc.fit_emulator({"x": x[:, 0]}, {"t": t[:, 0]}, {"a": a, "b": b}, **options)


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
        self.kernel = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.RBFKernel(), 2)
        self.likelihood.noise, self.likelihood.task_noises = 1e-3, torch.tensor([1e-3, 2e-3])

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(0 * x, self.kernel(x))


def predicted(model):
    model.posterior(RUNS[:3])
    return model


def network():
    layers = torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers)


Y = simulate(*RUNS.split(1, -1))
SOURCES = {
    "function": lambda: simulate,
    "numpy": lambda: in_numpy,
    "network": network,
    "single task": lambda: predicted(SingleTaskGP(RUNS, Y)),
    "subset": lambda: SingleTaskGP(RUNS, Y[:, [0, 0, 1]]).subset_output([0, 2]),
    "kronecker": lambda: KroneckerMultiTaskGP(RUNS, Y, outcome_transform=Standardize(2)),
    "variational": lambda: predicted(SingleTaskVariationalGP(RUNS, Y)),
    "mixed list": lambda: ModelList(
        SingleTaskGP(RUNS, Y[:, :1]), GenericDeterministicModel(lambda X: X.diff().square())
    ),
    "exact gp": lambda: PlainGP(RUNS.float(), Y.float()),
}
OURS = {
    "matern52": fitted,
    "rbf": lambda: fitted(kernel="rbf", mean="linear"),
    "crossed": lambda: fitted(torch.cartesian_prod(RUNS[:4, 0], RUNS[:7, 1])),
    "own kernel": lambda: fitted(kernel=gpytorch.kernels.RQKernel()),
    "one run": lambda: gc.as_emulator(one_run, **NAMES, vectorised=False),
}


@cache
def source_of(kind):
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        return SOURCES[kind]()


@cache
def emulator_of(kind):
    return OURS[kind]() if kind in OURS else gc.as_emulator(source_of(kind), **NAMES)
