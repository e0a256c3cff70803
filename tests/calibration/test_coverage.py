"""Quick, seeded versions of the studies in docs/validation.md."""

import itertools

import numpy as np
import pytest
from pyro import poutine
from scipy import stats

import gpcalib as gc
from gpcalib.numerics.random import seeded
from scripts.studies import calibration as study
from scripts.studies.earlier import earlier_model
from scripts.studies.varied import Problem
from tests.reference import within


@pytest.mark.parametrize("r", [1, 3])
def test_ranks_are_uniform_under_the_default_model(r):
    ranks = np.array([[row["rank"] for row in study.one_rank(r, seed)] for seed in range(12)])
    squares = (stats.norm.ppf(ranks.clip(1e-3, 1 - 1e-3)) ** 2).mean(1)
    within(squares.mean(), 1, squares.std() / 12**0.5)
    assert stats.kstest(ranks[:, 0], "uniform").pvalue > 1e-3


@pytest.mark.parametrize("r", [3, 8])
def test_ranks_are_uniform_under_the_papers_model_with_uncertain_hyperparameters(r):
    ranks = []
    for seed in range(12):
        problem = Problem(seed, d=1, r=r, m=2)
        model, x = earlier_model(problem.exact_emulator()), problem.plan
        program = poutine.uncondition(gc.calibration_program(model, x, x.expand(-1, 2)))
        with seeded(seed, model.device):
            sites = poutine.trace(program).get_trace().nodes
        y = sites["measurements"]["value"].view(-1, 2)
        below = gc.calibrate(model, x, y, ess=200, seed=seed).samples < sites["theta"]["value"]
        ranks.append(below.double().mean(0).numpy())
    squares = (stats.norm.ppf(np.clip(ranks, 1e-3, 1 - 1e-3)) ** 2).mean(1)
    within(squares.mean(), 1, squares.std() / 12**0.5)


def test_intervals_cover_when_the_model_is_wrong_and_still_inform():
    names = "default", "no discrepancy"
    rows = [row for seed in range(12) for row in study.one_wrong_model(study.FRESH + seed, names)]
    default, bare = ([row for row in rows if row["model"] == name] for name in names)
    covered = sum(row["covered"] for row in default)
    assert covered >= stats.binom(len(default), 0.9).ppf(1e-3)
    assert covered > sum(row["covered"] for row in bare)
    assert np.mean([row["width"] for row in default]) < 0.7  # the prior's is 0.95


def test_most_of_the_real_beams_intervals_hold_the_truth(beam, beam_model):
    measured, held = beam.measure(), 0
    for pair in itertools.combinations(beam.responses, 2):
        low, high = gc.calibrate(beam_model, beam.plan, measured[list(pair)], ess=400).interval()
        held += bool(low < beam.truth < high)
    assert held >= 12


@pytest.mark.parametrize(
    ("name", "reference"),
    [("small", [0.65]), ("wiffle_ball", [9.81]), ("tower_ball_drop", [0.64, 10.34])],
)
def test_outside_data_sets(data_folder, name, reference):
    runs, measured = study.read_data(data_folder, name)
    posterior = gc.calibrate(gc.CalibrationModel(gc.fit_emulator(*runs)), **measured)
    assert posterior.ess.min() >= 400
    within(posterior.mean, reference, posterior.sd, 2)


def test_badly_modelled_responses_do_not_spoil_the_others(beam, beam_model):
    """With one size for all six discrepancies, any truth comes out as 275 ± 20."""
    posterior = gc.calibrate(beam_model, beam.plan, beam.measure(modulus=170.0), ess=2000)
    within(posterior.mean, 170, posterior.sd, 2.5)
    assert posterior.sd < 15
