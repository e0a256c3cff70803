"""Curves, long logs and specimens. The part of docs/validation.md with that name."""

import resource
import time

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from scipy.stats import qmc

import gpcalib as gc
from gpcalib.problems import LAWS
from scripts.studies.physics import judged
from scripts.studies.runner import command_line, resumable, show

QUICK = {"ess": 400, "progress": False}
CURVED = [name for name, law in LAWS.items() if law.set_aside and len(law.inputs) == 1]


def one_response(law):
    """The law's exact simulator of its first response."""
    return gc.as_emulator(
        lambda x, theta: law.respond(x, theta)[..., :1],
        inputs=law.inputs,
        parameters=law.parameters,
        responses=law.responses[:1],
    )


def truth_of(seed, points, size):
    """A law, its true θ, evenly spaced settings, and reality's first response there."""
    law = LAWS[CURVED[seed // 2 % len(CURVED)]]
    theta = law.trial(0, seed=seed).truth
    x = torch.linspace(*next(iter(law.inputs.values())), points, dtype=torch.float64)[:, None]
    return law, theta, x, law.respond(x, theta, law.strength(theta, size))[:, 0]


def noisy_log(seed, points, correlation):
    """Every other log omits physics of 3%. The noise is AR(1), with 1% of the spread."""
    law, theta, x, y = truth_of(seed, points, 0.03 * (seed % 2))
    shocks = np.random.default_rng(seed).normal(size=points)
    shocks[1:] *= (1 - correlation**2) ** 0.5
    noise = torch.tensor(lfilter([1], [1, -correlation], shocks))
    return gc.CalibrationModel(one_response(law)), theta, x, y + 0.01 * law.spread[0] * noise


def one_log(seed):
    correlation = (0.9, 0.99, 0.998)[seed % 3]
    model, theta, x, y = noisy_log(seed, 20_000, correlation)
    rows = judged(posterior := gc.calibrate(model, x, y, **QUICK), theta)
    share = posterior.learned_noise()["correlated_share"].max()
    return [row | {"omitted": seed % 2 == 1, "found": bool(share > 0.5)} for row in rows]


def logs(options):
    """Default intervals on 100 logs of 20,000 points."""
    found = resumable(one_log, [(seed,) for seed in range(100)], options, "logs")
    averages = {"covered": "mean", "width": "median", "found": "mean", "seconds": "median"}
    show(found.groupby("omitted").agg(averages | {"key": "size"}))
    print("Covered:", found["covered"].mean())


def one_thinning(seed):
    model, theta, x, y = noisy_log(seed, 20_000, 0.998)
    whole, thinned = (
        pd.DataFrame(judged(gc.calibrate(model, x[::k], y[::k], ess=6400, progress=False), theta))
        for k in (1, 10)
    )
    return (thinned[["sd", "width"]] / whole[["sd", "width"]]).to_dict("records")


def thinning(options):
    """A tenth of a log's points against them all, where the noise has a memory of 500."""
    found = resumable(
        one_thinning, [(seed,) for seed in range(2 * len(CURVED))], options, "thinning"
    )
    show(found[["sd", "width"]].describe(percentiles=[0.1, 0.5, 0.9]))


def log_growth(options):
    torch.set_num_threads(1)
    for points in (1000, 10_000, 100_000):
        model, _, x, y = noisy_log(1, points, 0.99)
        for name, call, data in (
            ("calibrate", gc.calibrate, y),
            ("preposterior", gc.preposterior, model.responses),
        ):
            began = time.process_time()
            call(model, x, data, progress=False)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            print(f"{name}, {points} points: {time.process_time() - began:.1f} s, {peak:.0f} MB")


def one_layout(seed):
    law, theta, x, y = truth_of(seed, 60, 0.03 * (seed % 2))
    y = y + 0.01 * law.spread[0] * torch.tensor(np.random.default_rng(seed).normal(size=len(y)))
    unit = qmc.LatinHypercube(len(theta), seed=seed).random(20 * len(theta))
    runs = torch.tensor(qmc.scale(unit, *np.array([*law.parameters.values()]).T))
    curves = law.respond(x, runs[:, None])[..., 0]
    long = x.repeat(len(runs), 1), runs.repeat_interleave(len(x), 0), curves.flatten()
    layouts = {
        "gridded": (gc.fit_emulator(None, runs, curves, grid={"x0": x}), x, y),
        "long": (gc.fit_emulator(*long), x, y),
        "wide": (gc.fit_emulator(None, runs, curves), None, y[None]),
    }
    return [
        row | {"layout": name, "parameter": i}
        for name, (emulator, *measured) in layouts.items()
        for i, row in enumerate(
            judged(gc.calibrate(gc.CalibrationModel(emulator), *measured, **QUICK), theta)
        )
    ]


def layouts(options):
    """The same 60-point curves, held in three ways. Half the trials omit physics of 3%."""
    found = resumable(one_layout, [(seed,) for seed in range(options.trials)], options, "layouts")
    show(found.groupby("layout").agg({"covered": "mean", "width": "median", "key": "size"}))
    for figure in ("sd", "width"):
        each = found.pivot_table(figure, ["key", "parameter"], "layout")
        print(f"Each {figure} over the gridded one")
        show(each.div(each["gridded"], axis=0).describe(percentiles=[0.1, 0.5, 0.9]))


def one_population(seed):
    """Up to two parameters vary, by 3–10% of their ranges. Half the models have no δ."""
    law, _, x, _ = truth_of(seed, 6, 0)
    rng, (low, high) = np.random.default_rng(seed), np.array([*law.parameters.values()]).T
    count, v = rng.integers(10, 41), min(2, len(low))
    mean = low + (high - low) * rng.uniform(0.3, 0.7, len(low))
    sd, correlation = (high - low)[:v] * rng.uniform(0.03, 0.1, v), rng.uniform(-0.8, 0.8)
    between = np.outer(sd, sd) * np.where(np.eye(v), 1, correlation)
    theta = np.tile(mean, (count, 1))
    theta[:, :v] = rng.multivariate_normal(mean[:v], between, count)
    y = law.respond(x, torch.tensor(theta)[:, None]).flatten(0, 1)
    y = y + 0.01 * law.spread * torch.tensor(rng.normal(size=y.shape))
    stated = {"discrepancy": None} if seed % 2 else {}
    model = gc.CalibrationModel(law.emulator(), varying=list(law.parameters)[:v], **stated)
    labels = np.arange(count).repeat(len(x))
    found = gc.calibrate(model, x.repeat(count, 1), y, specimens=labels, **QUICK)
    tables = {
        "mean": (found.summary(), mean, high - low),
        "scatter": (
            found.scatter_summary(),
            [*sd, correlation][: 2 * v - 1],
            [*sd, 2][: 2 * v - 1],
        ),
        "specimen": (
            found.specimen_summary(),
            theta[:, :v].ravel(),
            np.tile((high - low)[:v], count),
        ),
    }
    return [
        {"of": name, "with δ": not stated, "covered": bool(a <= true <= b), "width": (b - a) / unit}
        for name, (table, truth, units) in tables.items()
        for a, b, true, unit in zip(table["2.5%"], table["97.5%"], truth, units, strict=True)
    ]


def populations(options):
    """10 to 40 specimens of six settings each, from a correct simulator."""
    found = resumable(
        one_population, [(seed,) for seed in range(options.trials)], options, "populations"
    )
    averages = {"covered": "mean", "width": "median", "key": "size", "seconds": "median"}
    show(found.groupby(["of", "with δ"]).agg(averages))
    show(found.groupby("of").agg(averages))


def johnson_cook(x, theta):
    """Flow stress, from 70 K to the melting point."""
    (kelvin, rate, strain), (A, B, n, C, m) = x.unbind(-1), theta.unbind(-1)
    softening = 1 - ((kelvin - 70) / (1900 - 70)) ** m
    return (A + B * (strain + 1e-4) ** n) * (1 + C * rate.log()) * softening


def titanium(options):
    """All the curves of `ti64`, pooled and by paper."""
    if options.data is None:
        return print("Skipped: give --data.")
    table = pd.read_csv(options.data / "ti64" / "experiments.csv")
    inputs = {
        c: (table[c].min(), table[c].max()) for c in ("temp_K", "strain_rate_s", "plastic_strain")
    }
    ranges = {"A": (500, 2000), "B": (0, 1500), "n": (0.05, 1), "C": (0, 0.06), "m": (0.4, 2)}
    named = {"inputs": inputs, "parameters": ranges, "responses": "stress_MPa"}
    emulator = gc.as_emulator(johnson_cook, **named, log="strain_rate_s")
    for varying, specimens in (([], None), (["A", "B"], "paper")):
        began, model = time.process_time(), gc.CalibrationModel(emulator, varying=varying)
        print(found := gc.calibrate(model, table, specimens=specimens, **QUICK))
        print(found.learned_noise(), f"{time.process_time() - began:.0f} CPU seconds\n", flush=True)


if __name__ == "__main__":
    parts = logs, thinning, log_growth, layouts, populations, titanium
    command_line(
        __doc__, {part.__name__: part for part in parts}, trials=(60, "of layouts or populations")
    )
