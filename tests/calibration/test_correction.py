"""Sampling with the emulator's covariance held, and reweighting."""

import numpy as np
import torch
from scipy.stats import qmc

import gpcalib as gc
from gpcalib.calibration.correction import sample_program
from tests.reference import Linear, within


def test_reweighting_corrects_a_rough_twin_and_a_poor_twin_is_given_up():
    problem = Linear(r=1, m=1)
    y = problem.measure(problem.x)
    mean, covariance = problem.posterior(problem.x, y)
    for shift in (0.03, 0.5):
        program = gc.calibration_program(problem.model, problem.x, y)
        program.rough = lambda shift=shift: gc.calibration_program(
            problem.model,
            problem.x,
            y + shift * np.cos(problem.x * problem.frequency + problem.phase),
        )
        chains = sample_program(program, "chains", 20_000, 0, False)
        assert chains.ess["theta"] >= 20_000
        within(chains.draws["theta"].mean(), mean, np.sqrt(covariance[0] / 20_000))


def test_only_a_costly_emulator_whose_errors_hardly_matter_has_a_twin():
    runs, x = torch.tensor(qmc.LatinHypercube(2, seed=0).random(250)), np.linspace(0, 1, 20)
    emulator = gc.fit_emulator(runs[:, 0], runs[:, 1], (9 * runs.prod(-1)).sin())
    for noise, expected in ((0.05, True), (1e-6, False)):
        model = gc.CalibrationModel(emulator, discrepancy=None, noise_sd=noise)
        assert bool(gc.calibration_program(model, x, np.sin(4 * x)).rough()) == expected
