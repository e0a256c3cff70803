"""Each public call on a problem of chosen size, for `run.py`."""

import itertools
import tempfile
from functools import cached_property, partial
from pathlib import Path

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete

import gpcalib as gc
from scripts.benchmarks.plain_loop import BEAM
from scripts.studies.varied import Problem

# Load the whole package now, so that no timing includes an import.
PUBLIC = [getattr(gc, name) for name in gc.__all__]


def beam_model():
    runs = BEAM.runs
    emulator = gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[list(BEAM.responses)])
    return gc.CalibrationModel(emulator, noise_sd=BEAM.noise_sd)


class Workload:
    """One input, with the default discrepancy and known noise. Two responses are measured."""

    def __init__(self, runs=40, parameters=1, responses=4, settings=6, replicates=400):
        self.problem = problem = Problem(7, d=1, r=parameters, m=responses)
        x, theta = problem.design(runs, 1 + parameters).tensor_split([1], -1)
        self.runs, self.replicates = (x, theta, problem.simulate(x, theta)), replicates
        self.x, self.pair = torch.linspace(0, 1, settings).double()[:, None], problem.responses[:2]
        self.y = problem.reality("trend", 0.1)[1](self.x)
        self.y[:, 2:] = torch.nan

    @cached_property
    def emulator(self):
        return gc.fit_emulator(*self.runs)

    @cached_property
    def model(self):
        return gc.CalibrationModel(self.emulator, noise_sd=self.problem.noise_sd)

    @cached_property
    def posterior(self):
        return gc.calibrate(self.model, self.x, self.y)

    def wrapped(self):
        source = SingleTaskGP(torch.cat(self.runs[:2], -1), self.runs[2])
        ranges = {f"theta{i}": (0, 1) for i in range(self.problem.r)}
        names = self.problem.responses
        emulator = gc.as_emulator(source, inputs={"x0": (0, 1)}, parameters=ranges, responses=names)
        return self.model.replace(emulator=emulator)


def subsets_under_botorch(w):
    masks = torch.eye(w.problem.m).double()[list(itertools.combinations(range(4), 2)), :].sum(1)
    return partial(optimize_acqf_discrete, gc.ResponseSubsetAcquisition(w.model, w.x), 1, masks)


def under_optimize_acqf(acquisition, q):
    return partial(optimize_acqf, acquisition, torch.tensor([[0.0], [1.0]]).double(), q, 4, 64)


def save_and_load(item):
    with tempfile.TemporaryDirectory() as folder:
        gc.save(item, Path(folder, "item"))
        return gc.load(Path(folder, "item"))


# Each entry prepares what the call needs, untimed, and returns the call.
CALLS = {
    "fit_emulator": lambda w: partial(gc.fit_emulator, *w.runs),
    "cross_validate": lambda w: w.emulator.cross_validate,
    "sensitivity": lambda w: partial(gc.sensitivity, w.emulator),
    "calibrate": lambda w: partial(gc.calibrate, w.model, w.x, w.y),
    "calibrate, modular": lambda w: partial(gc.calibrate, w.model, w.x, w.y, method="modular"),
    "calibrate, SingleTaskGP": lambda w: partial(gc.calibrate, w.wrapped(), w.x, w.y, ess=400),
    "sample(program)": lambda w: partial(gc.sample, gc.calibration_program(w.model, w.x, w.y)),
    "predict": lambda w: partial(w.posterior.predict, torch.linspace(0, 1, 50)),
    "check": lambda w: partial(gc.check, w.posterior),
    "posterior_similarity": lambda w: partial(gc.posterior_similarity, w.posterior),
    "save and load": lambda w: partial(save_and_load, w.posterior),
    "fisher_information": lambda w: partial(gc.fisher_information, w.model, w.x, w.pair),
    "preposterior": lambda w: partial(
        gc.preposterior, w.model, w.x, w.pair, replicates=w.replicates
    ),
    "select_responses": lambda w: partial(gc.select_responses, w.model, w.x, size=2, shortlist=4),
    "select_responses, next": lambda w: partial(
        gc.select_responses, w.posterior, w.x, size=1, shortlist=2, replicates=100
    ),
    "cost_front": lambda w: partial(gc.cost_front, w.model, w.x, budget=2),
    "ranking_robustness": lambda w: partial(gc.ranking_robustness, w.model, w.x, size=1),
    "plan_experiment": lambda w: partial(gc.plan_experiment, w.model, 4, size=2),
    "ResponseSubsetAcquisition": subsets_under_botorch,
    "DesignAcquisition": lambda w: under_optimize_acqf(gc.DesignAcquisition(w.model, w.pair), 4),
    "reality, qLogEI": lambda w: under_optimize_acqf(
        qLogExpectedImprovement(w.posterior.reality().subset_output([0]), 0.0), 1
    ),
}

GROWTH = [
    ("fit_emulator", "runs", 100),
    ("fit_emulator", "responses", 6),
    ("fit_emulator", "parameters", 2),
    ("calibrate", "runs", 40),
    ("calibrate", "settings", 10),
    ("calibrate", "parameters", 2),
    ("select_responses", "responses", 6),
    ("preposterior", "settings", 5),
    ("preposterior", "parameters", 1),
    ("preposterior", "replicates", 1600),
]
