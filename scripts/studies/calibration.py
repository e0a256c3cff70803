"""Can the intervals be trusted? The figures of the calibration part of docs/validation.md."""

import resource
import time

import numpy as np
import pandas as pd
import torch
from scipy import stats

import gpcalib as gc
from gpcalib.model.discrepancy import DEFAULT_LENGTHSCALE, DEFAULT_SD
from gpcalib.model.noise import DEFAULT_NOISE_SD
from scripts.studies.runner import DATA_SETS, command_line, read_data, resumable, show
from scripts.studies.varied import FLAWS, Problem

# The defaults were chosen on seeds below this one.
FRESH = 30_000


def one_rank(r, seed):
    """Draw θ, the hyperparameters and the data from the default model, in plain NumPy."""
    problem = Problem(seed % 20, d=1, r=r, m={1: 1, 3: 2, 8: 3}[r])
    emulator, x = problem.exact_emulator(), problem.plan.numpy()
    rng, spread = np.random.default_rng([r, seed]), emulator.scale.numpy()
    model, theta = gc.CalibrationModel(emulator), rng.random(r)
    sd, noise = (
        spread * m * rng.lognormal(0, s, problem.m) for m, s in (DEFAULT_SD, DEFAULT_NOISE_SD)
    )
    length = DEFAULT_LENGTHSCALE[0] * rng.lognormal(0, DEFAULT_LENGTHSCALE[1])
    smooth = np.exp(-0.5 * ((x - x.T) / length) ** 2)
    related = np.where(
        np.eye(problem.m), 1, rng.random() * model.resolved_discrepancy().pattern.numpy()
    )
    covariance = np.kron(smooth, related * np.outer(sd, sd))
    delta = rng.multivariate_normal(np.zeros(len(covariance)), covariance, method="eigh").reshape(
        len(x), -1
    )
    y = problem.simulate(problem.plan, torch.tensor(theta).expand(len(x), -1)).numpy()
    y += delta + noise * rng.standard_normal(y.shape)
    posterior = gc.calibrate(model, x, y, ess=400, seed=seed, progress=False)
    below = (posterior.samples.numpy() < theta).mean(0)
    return [{"r": r, "parameter": i, "rank": rank} for i, rank in enumerate(below.tolist())]


def ranks(options):
    """Simulation-based calibration: the truth's posterior rank must be uniform."""
    keys = [
        (r, seed) for r in (1, 3, 8) for seed in range(options.data_sets * (5 if r == 1 else 1))
    ]
    rows = []
    for r, found in resumable(one_rank, keys, options, "ranks").groupby("r"):
        each = found.groupby("parameter")["rank"]
        coverage = each.apply(lambda rank: (abs(rank - 0.5) <= 0.475).mean())
        p = each.apply(lambda rank: stats.chisquare(np.histogram(rank, 20, (0, 1))[0]).pvalue)
        rows.append(
            (r, coverage.mean(), coverage.min(), coverage.max(), p.min(), found["seconds"].mean())
        )
    show(pd.DataFrame(rows, columns=["r", "coverage", "least", "most", "least p", "seconds"]))


def one_wrong_model(seed):
    problem, flaw = Problem(seed, related=seed % 2), FLAWS[seed % len(FLAWS)]
    emulator = gc.fit_emulator(*problem.runs(), progress=False)
    size = 0.5 * float(problem.uniform())
    theta, measure = problem.reality(flaw, size)
    y, model, rows = measure(problem.plan), gc.CalibrationModel(emulator), []
    rivals = {
        "default": (model, "bayes"),
        "modular": (model, "modular"),
        "no discrepancy": (model.replace(discrepancy=None), "bayes"),
    }
    for name, (stated, method) in rivals.items():
        posterior = gc.calibrate(stated, problem.plan, y, method=method, ess=400, progress=False)
        for truth, low, high in zip(theta.tolist(), *posterior.interval().tolist(), strict=True):
            outside = max(low - truth, truth - high, 0)
            scores = {
                "covered": outside == 0,
                "width": high - low,
                "score": high - low + 40 * outside,
            }
            rows.append({"model": name, "flaw": flaw, "size": size} | scores)
    return rows


def wrong_models(options):
    """Fitted emulators, and discrepancies that are no GP draws. The prior's width is 0.95."""
    keys = [(seed,) for seed in range(FRESH, FRESH + options.problems)]
    found = resumable(one_wrong_model, keys, options, "wrong_models")
    print(f"{len(keys)} problems, {len(found) // 3} parameters")
    show(found.groupby("model")[["covered", "width", "score"]].mean())
    show(found.pivot_table("covered", "model", "flaw"))
    for column in ("covered", "width"):
        show(
            found.pivot_table(
                column, "model", pd.cut(found["size"], np.linspace(0, 0.5, 5)), observed=True
            )
        )


def data_sets(options):
    """Every data set under default settings."""
    if options.data is None:
        return print("Skipped: give --data.")
    for name in DATA_SETS:
        runs, measured = read_data(options.data, name)
        began = time.perf_counter()
        emulator = gc.fit_emulator(*runs)
        fitted = time.perf_counter()
        posterior = gc.calibrate(gc.CalibrationModel(emulator), **measured)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{name}: fit {fitted - began:.1f} s, "
            f"calibration {time.perf_counter() - fitted:.1f} s, "
            f"peak memory so far {peak:.2f} GB"
        )
        show(posterior.summary(), 4)


if __name__ == "__main__":
    command_line(
        __doc__,
        {part.__name__: part for part in (ranks, wrong_models, data_sets)},
        data_sets=(1000, "for each r in `ranks`; five times as many for r = 1"),
        problems=(300, "in `wrong_models`"),
    )
