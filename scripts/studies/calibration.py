"""Can the intervals be trusted? The figures of the calibration part of docs/validation.md."""

import resource
import time

import numpy as np
import pandas as pd
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist

import gpcalib as gc
from gpcalib.model.discrepancy.drift import CONSTANT_SHARE, DEFAULTS
from gpcalib.model.discrepancy.separable import DEFAULT_LENGTHSCALE
from gpcalib.model.noise import DEFAULT_NOISE, PROPORTION_SD
from scripts.studies.earlier import earlier_model
from scripts.studies.runner import DATA_SETS, command_line, read_data, resumable, show
from scripts.studies.varied import FLAWS, Problem

# The defaults were chosen on seeds below this one.
FRESH = 40_000


def drawn_from_the_default(model, simulate, x, theta, rng):
    """Measurements with φ, δ and the noise all drawn, in plain NumPy. θ's prior is U(0, 1)."""
    m, (n, d), scale = len(model.responses), x.shape, model.emulator.scale.numpy()

    def at(theta):
        return simulate(torch.tensor(x), torch.tensor(theta).expand(n, -1)).numpy()

    def log_normal(median, width, *shape):
        return median * rng.lognormal(0, width, shape)

    sizes = model.local.sizes_at(torch.tensor(theta), torch.arange(m))
    spread, level = (size[:, 0].numpy() * scale for size in (sizes.spread, sizes.level))
    distance = cdist(*[x / log_normal(*DEFAULT_LENGTHSCALE, d)] * 2) * 5**0.5
    smooth = (1 + distance + distance**2 / 3) * np.exp(-distance)
    paths = rng.multivariate_normal(np.zeros(n), smooth, len(theta) + 2 * m, method="eigh")
    slopes = [(at(theta + step) - at(theta)) / 1e-3 for step in 1e-3 * np.eye(len(theta))]
    drifts = (1 - CONSTANT_SHARE) ** 0.5 * paths[: len(theta)]
    drifts += CONSTANT_SHARE**0.5 * rng.standard_normal((len(theta), 1))
    drift = sum(slope * path[:, None] for slope, path in zip(slopes, drifts, strict=True))
    values, vectors = np.linalg.eigh(model.local.correlation.numpy())
    alike = (vectors * values.clip(0) ** 0.5) @ paths[-2 * m : -m]
    amplitude, own_share, odds = (
        log_normal(*DEFAULTS[name]) for name in ("amplitude", "own_share", "independence")
    )
    own = (alike + odds**0.5 * paths[-m:]).T / (1 + odds) ** 0.5 * spread
    factor = log_normal(*DEFAULTS["factor"], m) if m > 1 else 1
    amplitudes = amplitude, amplitude * own_share * factor
    delta = sum(
        a / np.cbrt(1 + a**2) * part for a, part in zip(amplitudes, (drift, own), strict=True)
    )
    share = special.expit(rng.normal(0, PROPORTION_SD, m))
    noise = (
        spread
        * log_normal(*DEFAULT_NOISE, m)
        * np.sqrt(1 - share + share * (at(theta) / level) ** 2)
    )
    return at(theta) + delta + noise * rng.standard_normal((n, m))


def one_rank(r, seed):
    problem = Problem(seed % 20, d=1, r=r, m={1: 1, 3: 2, 8: 3}[r])
    model, x = gc.CalibrationModel(problem.exact_emulator()), problem.plan.numpy()
    assert not model.positive.any()  # which the draws below do not allow for
    rng = np.random.default_rng([r, seed])
    theta = rng.random(r)
    y = drawn_from_the_default(model, problem.simulate, x, theta, rng)
    posterior = gc.calibrate(model, x, y, ess=200, seed=seed, progress=False)
    below = (posterior.samples.numpy() < theta).mean(0)
    return [{"r": r, "parameter": i, "rank": rank} for i, rank in enumerate(below.tolist())]


def ranks(options):
    """Simulation-based calibration: the truth's posterior rank must be uniform."""
    keys = [
        (r, seed)
        for r, times in ((1, 20), (3, 15), (8, 1))
        for seed in range(options.data_sets * times)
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


def one_wrong_model(seed, models=None):
    problem, flaw = Problem(seed, related=seed % 2), FLAWS[seed % len(FLAWS)]
    emulator = gc.fit_emulator(*problem.runs(), progress=False)
    size = 0.5 * float(problem.uniform())
    theta, measure = problem.reality(flaw, size)
    y, model, rows = measure(problem.plan), gc.CalibrationModel(emulator), []
    rivals = {
        "default": (model, "bayes"),
        "version 0.1.0": (earlier_model(emulator), "bayes"),
        "modular": (model, "modular"),
        "no discrepancy": (model.replace(discrepancy=None), "bayes"),
    }
    for name in models or rivals:
        stated, method = rivals[name]
        posterior = gc.calibrate(stated, problem.plan, y, method=method, ess=200, progress=False)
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
    print(f"{len(keys)} problems, {len(found) // 4} parameters")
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
        data_sets=(10, "for r = 8 in `ranks`; 15 and 20 times as many for r = 3 and 1"),
        problems=(120, "in `wrong_models`"),
    )
