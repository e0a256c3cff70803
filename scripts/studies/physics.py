"""Real missing physics: the bank of laws and the beam. The first part of docs/validation.md."""

import itertools

import numpy as np
import pandas as pd
import torch

import gpcalib as gc
from gpcalib.problems import LAWS
from scripts.studies.earlier import earlier_model
from scripts.studies.runner import command_line, resumable, show

SIZES = (0.0, 0.01, 0.03, 0.1, 0.3)
QUICK = {"ess": 200, "progress": False}
MOST_CANDIDATES = 5  # so that every subset can be tried in hindsight


def judged(posterior, truth):
    """For each parameter, in units of its range. The score is the width plus 40 times any miss."""
    width = posterior.model.emulator.parameter_space.width
    low, high, mean = ((t - truth) / width for t in (*posterior.interval(), posterior.mean))
    miss = torch.maximum(low, -high).clamp_min(0)
    columns = {"covered": miss == 0, "width": high - low, "score": high - low + 40 * miss}
    columns |= {"squared": mean.square(), "sd": posterior.sd / width}
    return pd.DataFrame({name: c.tolist() for name, c in columns.items()}).to_dict("records")


def one_trial(name, size, seed):
    """Seeds take turns with exact and fitted emulators, and with known and unknown noise."""
    law, fitted, known = LAWS[name], seed % 2 == 1, seed % 4 < 2
    emulator = law.emulator(fitted=fitted, seed=seed)
    trial = law.trial(size, seed=len(SIZES) * seed + SIZES.index(size))
    model = gc.CalibrationModel(emulator, noise_sd=trial.noise_sd if known else None)
    models = {
        "default": model,
        "version 0.1.0": earlier_model(emulator, trial.noise_sd if known else None),
        "told the size": model.replace(discrepancy=gc.Discrepancy(sd=trial.discrepancy_sd)),
    }
    labels, rows = {"law": name, "size": size, "fitted": fitted, "known noise": known}, []
    for label, each in models.items():
        try:
            found = judged(gc.calibrate(each, trial.x, trial.y, **QUICK), trial.truth)
        except gc.ConvergenceError:
            found = [{"refused": True}]
        rows += [labels | {"model": label} | row for row in found]
    return rows


def coverage(options):
    """On the laws that were set aside, or with `--laws others` on those that chose the defaults."""
    names = [name for name, law in LAWS.items() if law.set_aside == (options.laws == "aside")]
    keys = [(n, size, seed) for seed in range(options.trials) for size in SIZES for n in names]
    found = resumable(one_trial, keys, options, "physics")
    print(f"{len(keys)} trials; refused:", found.get("refused", pd.Series()).count())
    found = found.dropna(subset="covered").astype({"covered": float})
    show(found.groupby(["model", "size"]).size().unstack())
    for column, average in (("covered", "mean"), ("width", "median"), ("score", "mean")):
        print(column)
        show(found.pivot_table(column, "model", "size", average, margins=True))
    for column in ("covered", "score"):
        show(found.pivot_table(column, ["fitted", "known noise", "model"], "size", margins=True))
        show(found.pivot_table(column, "law", "model"))


def one_beam(seed):
    beam = gc.problems.Beam()
    emulator, rival = (
        gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[list(beam.responses)])
        for runs in (beam.runs, beam.rival_runs)
    )
    model = gc.CalibrationModel(emulator, noise_sd=beam.noise_sd)
    exact = gc.Discrepancy(scale=lambda x: x["force"] > beam.first_yield)
    models = {
        "version 0.1.0": earlier_model(emulator, beam.noise_sd),
        "default": model,
        "exact below first yield": model.replace(discrepancy=exact),
        "a rival": model.replace(discrepancy=gc.Discrepancy(rivals=[rival])),
    }
    pairs = list(itertools.combinations(beam.responses, 2))
    pair, truth = pairs[seed % len(pairs)], np.random.default_rng(seed).uniform(157.5, 292.5)
    y = beam.measure(modulus=truth, seed=seed)[list(pair)]
    return [
        {"model": label, "pair": " + ".join(pair)} | row
        for label, each in models.items()
        for row in judged(gc.calibrate(each, beam.plan, y, **QUICK), truth)
    ]


def beam(options):
    """Each of the 15 pairs in turn, at a fresh modulus each time. The figures are in GPa."""
    found = resumable(one_beam, [(seed,) for seed in range(options.truths)], options, "beam")
    found = found.assign(sd=150 * found["sd"], squared=150**2 * found["squared"])
    figures = {"coverage": ("covered", "mean"), "median sd": ("sd", "median")}
    show(found.groupby("model").agg(**figures, rmse=("squared", lambda s: s.mean() ** 0.5)))
    show(found.pivot_table("sd", "pair", "model", "median"))


def one_closed_loop(name, truths):
    law, stated = LAWS[name], LAWS[name].trial(0)
    model = gc.CalibrationModel(law.emulator(), noise_sd=stated.noise_sd)
    models = {
        "no discrepancy": model.replace(discrepancy=None),
        "default": model,
        "a rival": model.replace(discrepancy=gc.Discrepancy(rivals=[law.emulator(rival=True)])),
    }
    places = np.unique(np.linspace(0, len(law.responses) - 1, MOST_CANDIDATES).round())
    candidates = [law.responses[int(place)] for place in places]
    size, excluded = 1 + (len(candidates) > 3), set(law.responses) - set(candidates)
    subsets = list(itertools.combinations(candidates, size))
    masks = torch.tensor([[[float(n in subset) for n in law.responses]] for subset in subsets])
    fisher = gc.ResponseSubsetAcquisition(models["no discrepancy"], stated.x, method="screen")
    chosen = {"Fisher": subsets[fisher(masks).argmax()]}
    for label in ("default", "a rival"):
        options = {"size": size, "excluded": excluded, "progress": False}
        chosen[label] = gc.select_responses(models[label], stated.x, **options).best
    # Every subset is calibrated with the rival, and each choice also by its chooser's own model.
    analyses = [(subset, "a rival") for subset in subsets]
    analyses += [(chosen["Fisher"], "no discrepancy"), (chosen["default"], "default")]
    rows = []
    trials = [law.trial(0.1, seed=1000 + seed) for seed in range(truths)]
    for trial, (subset, label) in itertools.product(trials, analyses):
        y = trial.y[list(subset)]
        posterior = gc.calibrate(models[label], trial.x, y, ess=100, progress=False)
        squared = np.mean([row["squared"] for row in judged(posterior, trial.truth)])
        by = {who: subset == choice for who, choice in chosen.items()}
        rows.append({"law": name, "subset": str(subset), "model": label, "squared": squared} | by)
    return rows


def closed_loop(options):
    """Choose responses, measure reality with δ at 10%, and calibrate. RMSE over θ's range."""
    names = [name for name, law in LAWS.items() if law.rival and len(law.responses) > 2]
    found = resumable(one_closed_loop, [(n, options.loops) for n in names], options, "physics_loop")
    choosers = ["Fisher", "default", "a rival"]
    each = found.groupby(["model", "law", "subset"])[["squared", *choosers]].mean()
    laws = each.groupby(["model", "law"])["squared"]
    table = {who: each["squared"][each[who] == 1].droplevel("subset") for who in choosers}
    every = {"random": laws.mean()[["a rival"]], "hindsight": laws.min()[["a rival"]]}
    rmse = pd.DataFrame(table | every) ** 0.5
    for model, who in (("no discrepancy", "Fisher"), ("default", "default")):
        rmse.loc[model, rmse.columns != who] = np.nan
    print("Rows: the model that calibrates. Columns: who chose. Geometric means over the laws:")
    show(np.exp(np.log(rmse).groupby("model").mean()))
    show(rmse)


if __name__ == "__main__":
    command_line(
        __doc__,
        {part.__name__: part for part in (coverage, beam, closed_loop)},
        laws=("aside", "or `others`"),
        trials=(4, "for each law and size in `coverage`"),
        truths=(30, "in `beam`"),
        loops=(4, "truths for each law in `closed_loop`"),
    )
