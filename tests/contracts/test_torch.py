"""Derivatives of any order are right, or raise."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import hessian

import gpcalib as gc
from gpcalib.kernels.correlation import correlation
from tests.contracts.emulators import RUNS, SOURCES, emulator_of
from tests.reference import Linear, close

X = np.array([0.1, 0.5, 0.9])
FIRST_ORDER = {"numpy", "one run", *SOURCES} - {"function", "network"}


def log_likelihood_of(emulator, **discrepancy):
    model = gc.CalibrationModel(emulator, discrepancy=gc.Discrepancy(**discrepancy))
    y = emulator.posterior(torch.tensor(np.c_[X, np.full(3, 0.4)])).mean + 0.03
    program = gc.calibration_program(model, X, y)
    typical = {name: prior.typical for name, prior in program.unknowns.priors.items()}

    def log_likelihood(*values):
        return program.log_likelihood(dict(zip(typical, values, strict=True)))

    return log_likelihood, [value.clone().requires_grad_() for value in typical.values()]


def test_first_and_second_derivatives_of_the_likelihood(emulator, kind):
    function, values = log_likelihood_of(emulator, kernel="matern52")
    assert gradcheck(function, values, atol=1e-3)
    if kind in FIRST_ORDER:
        with pytest.raises(RuntimeError, match="only its first derivatives"):
            hessian(function, tuple(values))
    else:
        assert gradgradcheck(function, values, atol=1e-2, rtol=1e-2)


def test_the_hessian_of_a_linear_model_by_every_route():
    problem = Linear()
    y = problem.measure(problem.x)
    program = gc.calibration_program(problem.model, problem.x, y)
    typical = {name: prior.typical for name, prior in program.unknowns.priors.items()}

    def function(theta):
        return program.log_likelihood(typical | {"theta": theta})

    expected = np.diag(problem.scale**-2) - np.linalg.inv(problem.posterior(problem.x, y)[1])
    close(hessian(function, typical["theta"]), expected, 1e-6)
    close(torch.func.hessian(function)(typical["theta"]), expected, 1e-6)
    close(torch.func.jacrev(torch.func.jacrev(function))(typical["theta"]), expected, 1e-6)


@pytest.mark.parametrize("name", ["matern52", "rbf", "crossed"])
def test_torch_func_agrees_with_autograd_on_fitted_emulators(name):
    function, values = log_likelihood_of(emulator_of(name))

    def of_theta(theta):
        return function(theta, *(value.detach() for value in values[1:]))

    close(torch.func.hessian(of_theta)(values[0].detach()), hessian(of_theta, values[0]), 1e-5)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize(("family", "expected"), [("rbf", (-1, 3)), ("matern52", (-5 / 3, 25))])
def test_second_and_fourth_derivatives_where_two_points_coincide(family, expected, columns):
    points = torch.cat([RUNS, RUNS.square()], -1)[:, :columns]
    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    moved = points + shift * torch.eye(columns)[0]
    found = [correlation(family, moved, points, points.new_ones(columns)).diagonal().mean()]
    for _ in range(4):
        found += torch.autograd.grad(found[-1], shift, create_graph=True)
    close(torch.stack(found[2::2]), expected, 1e-6)


def test_a_posteriors_derivatives_in_its_points(emulator, kind):
    def moments(X):
        found = emulator.posterior(X)
        return found.mean, found.variance

    points = [torch.tensor([[0.3, 0.6], [0.8, 0.2]], dtype=torch.float64, requires_grad=True)]
    assert gradcheck(moments, points, atol=1e-4)
    if kind in FIRST_ORDER:
        with pytest.raises(RuntimeError, match="only its first derivatives"):
            hessian(lambda X: moments(X)[0].sum(), points[0])
    else:
        assert gradgradcheck(moments, points, atol=1e-3)
