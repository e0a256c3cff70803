"""Default forecasts against brute force. The figures of docs/validation.md on their accuracy.

The reference shares only the likelihood: plain draws from the prior, each data set's posterior on
a great many shared nodes, and no weights, control variate or tempering.
"""

import numpy as np
import pandas as pd
import torch
from pyro.distributions import Normal

import gpcalib as gc
from gpcalib.model.likelihood import Likelihood
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.random import Stream
from gpcalib.planning.experiments import Crossing
from gpcalib.planning.forecast import solve
from gpcalib.problems import LAWS
from scripts.studies.runner import command_line, resumable, show

NODES, DATA_SETS = 2**17, 2**14
SETTINGS = np.linspace(0, 1, 3)


def formula(function, parameters, noise_sd, **options):
    emulator = gc.as_emulator(
        lambda x, t: function(x[..., 0], *t.unbind(-1)),
        inputs={"x": (0, 1)},
        parameters=dict.fromkeys("abc"[:parameters], (-1, 1)),
        responses=["y"],
    )
    return gc.CalibrationModel(emulator, noise_sd=noise_sd, **options), SETTINGS


def law(name, response):
    trial = LAWS[name].trial(0, noise=0.05)
    emulator = LAWS[name].emulator(fitted=True).subset_output([response])
    return gc.CalibrationModel(emulator, noise_sd=[*trial.noise_sd.values()][response]), trial.x[
        ::3
    ]


BARE = {"discrepancy": None}
CASES = {
    "wide": lambda: formula(lambda x, a, b, c: a + b * x + (c * x).exp(), 3, 0.3),
    "narrow": lambda: formula(lambda x, a, b: (a + b * x).exp(), 2, 0.02, **BARE),
    "narrow, with δ": lambda: formula(lambda x, a: (a * (1 + x)).exp(), 1, 0.02),
    "curved": lambda: formula(lambda x, a, b: b - 2 * a**2 + 0.2 * a * x, 2, 0.03, **BARE),
    "curved, with δ": lambda: formula(lambda x, a, b: b - 2 * a**2 + 0.2 * a * x, 2, 0.05),
    "two modes": lambda: formula(lambda x, a, b: (a - 0.3) ** 2 + b * x, 2, 0.02, **BARE),
    "two modes, with δ": lambda: formula(lambda x, a: (a - 0.5) ** 2 * (1 + x), 1, 0.02),
    "many modes": lambda: formula(lambda x, a: (9 * a + x).sin(), 1, 0.05, prior=Normal(0.0, 0.4)),
    "band_pass": lambda: law("band_pass", 1),
    "decay_counts": lambda: law("decay_counts", 0),
}


@torch.no_grad()
def brute_force(model, x):
    """Each parameter's forecast sd, and its standard error."""
    experiment = Crossing(model, x)
    likelihood = Likelihood(model, experiment.design([0]))
    truth, nodes = experiment.draw(DATA_SETS, 1001), experiment.draw(NODES, 1002)
    scores = Stream(1003, model.device).normal(DATA_SETS, *likelihood.layout.entries.shape)
    y = likelihood.gaussian(truth).sample(scores)[:, 0]

    def coefficients(values):
        each = likelihood.gaussian(values)
        precision = each.covariance[..., 0, :, :].inverse().expand(len(each.mean), -1, -1)
        pull = (precision @ each.mean.mT)[..., 0]
        level = precision.logdet() / 2 - (pull * each.mean[:, 0]).sum(-1) / 2
        return torch.cat([-precision.flatten(1) / 2, pull, level[:, None]], -1)

    table, theta = in_chunks(coefficients, 4096, nodes), nodes["theta"]
    features = torch.cat([(y[:, None] * y[..., None]).flatten(1), y, y[:, :1] ** 0], -1)
    powers = torch.cat([theta, theta.square()], -1)
    moments = in_chunks(lambda some: (some @ table.mT).softmax(-1) @ powers, 16, features)
    mean, square = moments.chunk(2, -1)
    variance = square - mean.square()
    sd = variance.mean(0).sqrt()
    return sd, variance.view(16, -1, len(sd)).mean(1).std(0) / 4 / (2 * sd)


def one_case(name, seeds, only_tempering=False):
    if only_tempering:  # in this worker process alone
        solve.replicates_to_repay_nodes = lambda *_: np.inf
    model, x = CASES[name]()
    reference, error = brute_force(model, x)
    rows = []
    for seed in range(seeds):
        found = gc.preposterior(model, x, model.responses, seed=seed, progress=False)
        gap, z = found.sd / reference - 1, (found.sd - reference) / found.sd_stderr.hypot(error)
        each = zip(gap.tolist(), z.tolist(), (error / reference).tolist(), strict=True)
        own = {"case": name, "replicates": found.replicates}
        rows += [
            own | {"parameter": i, "gap": g, "z": z, "error": e} for i, (g, z, e) in enumerate(each)
        ]
    return rows


def accuracy(options):
    report(resumable(one_case, [(name, options.seeds) for name in CASES], options, "forecasts"))


def tempering(options):
    """The solver that larger problems need, forced on those where brute force can check it."""
    names = "narrow", "narrow, with δ", "curved", "two modes", "wide"
    report(resumable(one_case, [(n, options.seeds, True) for n in names], options, "tempered"))


def report(found):
    """The bias is the worst parameter's mean gap over the seeds."""
    cases = found.groupby("case", sort=False)
    bias = found.pivot_table("gap", "case", "parameter").apply(
        lambda g: g[g.abs().idxmax()], axis=1
    )
    table = {"bias": bias, "replicates": cases["replicates"].median()}
    table |= {f"rms {c}": cases[c].apply(lambda v: np.mean(v**2) ** 0.5) for c in ("gap", "z")}
    show(pd.DataFrame(table | {"reference's error": cases["error"].max()}))
    gap, z = (np.mean(found[column] ** 2) ** 0.5 for column in ("gap", "z"))
    print(f"In all: rms gap {gap:.3f}, rms z {z:.2f}")


if __name__ == "__main__":
    command_line(
        __doc__, {"accuracy": accuracy, "tempering": tempering}, seeds=(6, "forecasts of each case")
    )
