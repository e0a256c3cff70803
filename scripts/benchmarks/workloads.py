"""Each public call on a problem of chosen size, for `run.py`."""

import itertools
import tempfile
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_discrete

import gpcalib as gc
from gpcalib.numerics.random import sobol, sobol_normal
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
        problem = Problem(7, d=1, r=parameters, m=responses)
        x, theta = problem.design(runs, 1 + parameters).tensor_split([1], -1)
        self.runs, self.replicates = (x, theta, problem.simulate(x, theta)), replicates
        self.x, self.noise_sd = torch.linspace(0, 1, settings).double()[:, None], problem.noise_sd
        self.y = problem.reality("trend", 0.1)[1](self.x)
        self.y[:, 2:] = torch.nan

    @cached_property
    def emulator(self):
        return gc.fit_emulator(*self.runs)

    @property
    def pair(self):
        return self.emulator.responses[:2]

    @cached_property
    def model(self):
        return gc.CalibrationModel(self.emulator, noise_sd=self.noise_sd)

    @cached_property
    def posterior(self):
        return gc.calibrate(self.model, self.x, self.y)

    def candidates(self, count):
        space, responses = self.emulator.input_space, self.emulator.responses
        x = space.from_unit(sobol(count // len(responses), len(space), 0))
        settings = pd.DataFrame(x.numpy(), columns=space.names)
        return settings.merge(pd.DataFrame({"response": responses}), how="cross")

    def wrapped(self):
        points, fitted = torch.cat(self.runs[:2], -1), self.emulator
        source = SingleTaskGP(points, self.runs[2], input_transform=Normalize(points.shape[-1]))
        inputs, parameters = (
            dict(zip(space.names, space.bounds.mT.tolist(), strict=True))
            for space in (fitted.input_space, fitted.parameter_space)
        )
        named = {"inputs": inputs, "parameters": parameters, "responses": fitted.responses}
        return self.model.replace(emulator=gc.as_emulator(source, **named))


class LawWorkload(Workload):
    """A law's fitted emulator, with `times` the usual 15 runs a column and 10 settings."""

    def __init__(self, name, times=1):
        law = gc.problems.LAWS[name]
        (low, high), d, trial = law.emulator().bounds, len(law.inputs), law.trial(0)
        x, theta = low.lerp(high, sobol(15 * len(low) * times, len(low), 0)).tensor_split([d], -1)
        self.runs, self.replicates = (x, theta, law.respond(x, theta)), None
        self.x = x.amin(0).lerp(x.amax(0), sobol(10 * times, d, 1))
        self.noise_sd, y = 0.01 * law.spread, law.respond(self.x, trial.truth)
        self.y = y + self.noise_sd * sobol_normal(*y.shape, 2)
        self.y[:, 2:] = torch.nan


def subsets_under_botorch(w):
    m = w.emulator.num_outputs
    pairs = list(itertools.combinations(range(min(m, 4)), len(w.pair)))
    masks = torch.eye(m).double()[pairs, :].sum(1)
    return partial(optimize_acqf_discrete, gc.ResponseSubsetAcquisition(w.model, w.x), 1, masks)


def under_optimize_acqf(w, acquisition, q):
    return partial(optimize_acqf, acquisition, w.emulator.input_space.bounds, q, 4, 64)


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
    "calibrate, SingleTaskGP": lambda w: partial(gc.calibrate, w.wrapped(), w.x, w.y, ess=1600),
    "sample(program)": lambda w: partial(gc.sample, gc.calibration_program(w.model, w.x, w.y)),
    "predict": lambda w: partial(w.posterior.predict, w.runs[0][:50]),
    "check": lambda w: partial(gc.check, w.posterior),
    "posterior_similarity": lambda w: partial(gc.posterior_similarity, w.posterior),
    "save and load": lambda w: partial(save_and_load, w.posterior),
    "fisher_information": lambda w: partial(gc.fisher_information, w.model, w.x, w.pair),
    "preposterior": lambda w: partial(
        gc.preposterior, w.model, w.x, w.pair, replicates=w.replicates
    ),
    "select_responses": lambda w: partial(gc.select_responses, w.model, w.x, size=len(w.pair)),
    "select_responses, next": lambda w: partial(gc.select_responses, w.posterior, w.x, size=1),
    "select_measurements": lambda w: partial(
        gc.select_measurements, w.model, w.candidates(4 * len(w.x)), size=4
    ),
    "next_runs": lambda w: partial(gc.next_runs, w.posterior, 8),
    "cost_front": lambda w: partial(gc.cost_front, w.model, w.x, budget=2),
    "ranking_robustness": lambda w: partial(gc.ranking_robustness, w.model, w.x, size=1),
    "plan_experiment": lambda w: partial(gc.plan_experiment, w.model, 4, size=len(w.pair)),
    "ResponseSubsetAcquisition": subsets_under_botorch,
    "DesignAcquisition": lambda w: under_optimize_acqf(w, gc.DesignAcquisition(w.model, w.pair), 4),
    "reality, qLogEI": lambda w: under_optimize_acqf(
        w, qLogExpectedImprovement(w.posterior.reality().subset_output([0]), 0.0), 1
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
