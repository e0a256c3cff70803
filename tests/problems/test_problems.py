import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import pdist

import gpcalib as gc
from gpcalib.problems import suite_cells, suite_problem
from tests.reference import close

RIGIDITY = 200e9 * 0.0525 * 0.02**3 / 12


def respond(function, force):
    return function(
        torch.tensor(force, dtype=torch.float64)[:, None], torch.tensor([200.0]).double()
    )


@pytest.mark.parametrize("law", ["simulate", "reality"])
def test_the_beam_is_elastic_at_first_and_conserves_energy(beam, law):
    force, deflection = 1400.0, 1400 * 2**3 / (48 * RIGIDITY)
    elastic = [
        force / 2 * 0.01 / RIGIDITY,
        0,
        force * 2**2 / (16 * RIGIDITY),
        force * deflection / 2,
        deflection,
        0,
    ]
    np.testing.assert_allclose(
        respond(getattr(beam, law), [force])[0], elastic, rtol=1e-12, atol=1e-18
    )
    forces = np.linspace(1e-6, 2300, 2001)
    path = respond(getattr(beam, law), forces).numpy()
    assert path[-1, 3] == pytest.approx(np.trapezoid(forces, path[:, 4]), rel=1e-5)
    assert 0 < path[-1, 5] < path[-1, 3] - 2300**2 * 2**3 / (96 * RIGIDITY)


def test_the_beam_against_an_independent_computation(beam, data_folder):
    runs, truth = (
        pd.read_csv(data_folder / "beam" / f"{name}.csv") for name in ("simulations", "truth")
    )
    real = beam.reality(torch.tensor(beam.plan.to_numpy()), torch.tensor([beam.truth]).double())
    for j, name in enumerate(beam.responses):
        close(beam.runs[name], runs[name], 1e-5)
        close(real[:, j], truth[name], 1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_suite_problems_are_as_requested(seed):
    assert len(set(suite_cells())) == 32
    for cell in suite_cells():
        problem = suite_problem(cell, seed=seed)
        curves, delta = problem.curves.numpy(), problem.delta.numpy()
        shares = np.array([curves.mean(1).var(), curves.mean(0).var()]) / 20
        close([curves.var(), delta.var()], [20, 5])
        close(shares, [0.5, 0.25] if cell.interaction else [0.6, 0.4])
        inside = curves @ np.linalg.lstsq(curves, delta, rcond=1e-3)[0]
        angle = np.degrees(np.arctan2(np.linalg.norm(delta - inside), np.linalg.norm(inside)))
        assert abs(angle - cell.angle) < 1e-6
        assert abs(gc.similarity_angle(curves, delta) - cell.angle) < 1e-6
        assert not cell.regression or abs(np.corrcoef(curves.mean(0), problem.grid)[0, 1]) > 0.94


def test_suite_designs():
    problem = suite_problem(suite_cells()[13], noise_variance=0)
    levels = (25 * problem.runs[["x", "theta"]]).round().to_numpy(int, copy=True)
    assert sorted(levels[:, 0]) == sorted(levels[:, 1]) == list(range(26))
    assert pdist(levels).min() > 4
    close(problem.runs["y"], problem.curves[levels[:, 0], levels[:, 1]])
    close(problem.experiments["x"], np.linspace(0, 1, 6).repeat(2))
    close(problem.experiments["y"][::2], (problem.curves[:, 12] + problem.delta)[::5])
    assert problem.truth == 0.48
