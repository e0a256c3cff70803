"""Is the advice good? The figures of the planning part of docs/validation.md."""

import itertools
import time

import numpy as np
import pandas as pd
import torch

import gpcalib as gc
from gpcalib.numerics.progress import Progress
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.search import SubsetSearch
from gpcalib.planning.choose.shortlist import screen_searches, shortlist_of
from scripts.studies.runner import command_line, read_data, resumable, show
from scripts.studies.varied import FLAWS, Problem


def beam(options):
    """The default forecast against its audit, and the screen against the forecast."""
    problem = gc.problems.Beam()
    runs = problem.runs
    emulator = gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[list(problem.responses)])
    model = gc.CalibrationModel(emulator, noise_sd=problem.noise_sd)
    ranking = gc.select_responses(model, problem.plan, size=2, shortlist=15, replicates=1600)
    rows = {}
    for pair, forecast in ranking.forecasts.items():
        gap = forecast.errors.square() - forecast.variances
        posterior = gc.calibrate(model, problem.plan, problem.measure()[list(pair)])
        low, high = posterior.interval()[:, 0].tolist()
        rows[" + ".join(pair)] = forecast.to_frame().iloc[0].drop("prior_sd").to_dict() | {
            "z": float(gap.mean() / gap.std() * len(gap) ** 0.5),
            "real mean": float(posterior.mean),
            "real sd": float(posterior.sd),
            "holds 206.8": low < problem.truth < high,
        }
    show(pd.DataFrame.from_dict(rows, orient="index"), 4)
    table = ranking.to_frame()
    agreement = table["screen"].corr(table["criterion"], "spearman")
    print(f"Spearman, screen against forecast: {agreement:.3f}")


def planning_problem(seed, m, folded=0.0):
    """Fixed hyperparameters, which differ by response. Odd seeds get near-duplicate responses."""
    problem = Problem(seed, d=1, m=m, folded=folded)
    if seed % 2:
        for weights in (problem.by_x, problem.by_theta, problem.gains):
            weights[1::3] = weights[0::3][: len(weights[1::3])] * (1 + 0.01 * problem.normal(1))
        for j in range(1, m, 3):
            problem.shapes[j], problem.folded[j] = problem.shapes[j - 1], problem.folded[j - 1]
    emulator = problem.exact_emulator()
    sd, correlation = emulator.scale * 0.1 * 4 ** problem.uniform(m), 0.5 * (seed % 3 == 0)
    discrepancy = gc.Discrepancy(
        sd=sd, correlation=correlation, lengthscale=0.3 + float(problem.uniform())
    )
    model = gc.CalibrationModel(
        emulator, discrepancy=discrepancy, noise_sd=0.2 * sd + 0.05 * emulator.scale
    )
    return model, problem.plan[:4]


def one_search(seed):
    model, x = planning_problem(seed, 16)
    acquisition, size = gc.ResponseSubsetAcquisition(model, x, seed=seed), 2 + seed % 4
    costs = (1 + 2 * np.random.default_rng(seed).random(16)).tolist()
    options = (
        Candidates(model.responses, None, costs, 7)
        if size == 5
        else Candidates(model.responses, size)
    )
    score = screen_searches(acquisition, options)[0].score
    # The default effort would enumerate these, so the search gets what a large problem leaves it.
    everything = SubsetSearch(options, score, 10**6)
    search = SubsetSearch(options, score, 50)
    best, found = everything.run()[0], search.run()[0]
    singles = np.argsort(score([(j,) for j in range(16)]))[:2]
    loss = everything.scores[found] / everything.scores[best] - 1
    return [{"loss": loss, "hidden": not set(singles) & set(best), "duplicates": bool(seed % 2)}]


def search(options):
    """Greedy and exchange search against enumeration, on the screen's score."""
    found = resumable(one_search, [(seed,) for seed in range(100)], options, "search")
    cases = {
        "all": found,
        "best holds neither best single": found[found["hidden"]],
        "near-duplicates": found[found["duplicates"]],
    }
    show(
        pd.DataFrame(
            {
                name: (len(c), (c["loss"] <= 0.02).sum(), c["loss"].max())
                for name, c in cases.items()
            },
            ["problems", "within 2%", "worst loss"],
        ).T
    )


def one_shortlist(seed):
    folded = 0.6 * (seed % 4 >= 2)
    model, x = planning_problem(1000 + seed, 9, folded)
    acquisition = gc.ResponseSubsetAcquisition(model, x)
    passed = shortlist_of(acquisition, Candidates(model.responses, 2), 10, Progress()).subsets
    passed = {tuple(model.responses[j] for j in subset) for subset in passed}
    truth = gc.select_responses(model, x, size=2, shortlist=36, seed=1, progress=False).to_frame()
    value = dict(zip(truth["responses"], truth["criterion"], strict=True))
    chosen = gc.select_responses(model, x, size=2, progress=False).best
    return [
        {
            "bimodal": bool(folded),
            "held": truth["responses"].iloc[0] in passed,
            "close": value[chosen] <= 1.02 * min(value.values()),
        }
    ]


def shortlist(options):
    """The default shortlist, 10 of 36 pairs, against forecasts of all on other random numbers."""
    found = resumable(one_shortlist, [(seed,) for seed in range(100)], options, "shortlist")
    show(
        found.groupby("bimodal").agg(
            problems=("held", "size"),
            holds_best=("held", "sum"),
            choice_within_2pc=("close", "sum"),
        )
    )


def one_closed_loop(seed, truths):
    problem = Problem(2000 + seed, d=1, r=1 + seed % 2, m=6, related=seed % 4 >= 2)
    emulator = gc.fit_emulator(*problem.runs(), progress=False)
    model = gc.CalibrationModel(emulator, noise_sd=problem.noise_sd)
    even = torch.linspace(0, 1, 4).double()[:, None]
    pairs = list(itertools.combinations(model.responses, 2))
    few = {"replicates": 100, "progress": False}
    ours = gc.select_responses(model, even, size=2, shortlist=4, **few).best
    naive = gc.ResponseSubsetAcquisition(model.replace(discrepancy=None), even, method="screen")
    masks = torch.tensor([[[float(name in pair) for name in model.responses]] for pair in pairs])
    optimised = gc.plan_experiment(model, 4, size=2, required=ours, **few).settings
    rows = []
    for truth in range(truths):
        theta, measure = problem.reality(FLAWS[truth % len(FLAWS)], 0.5 * float(problem.uniform()))
        plans = {
            "ours": (ours, even),
            "random": (pairs[problem.integer(0, len(pairs) - 1)], even),
            "Fisher without discrepancy": (pairs[naive(masks).argmax()], even),
            "ours at optimised settings": (ours, optimised),
        }
        state = problem.generator.get_state()
        for name, (pair, x) in plans.items():
            problem.generator.set_state(state)
            y = pd.DataFrame(measure(x).numpy(), columns=model.responses)[list(pair)]
            mean = gc.calibrate(model, x, y, ess=200, progress=False).mean
            rows.append(
                {"plan": name, "truth": truth, "squared": float((mean - theta).square().mean())}
            )
    return rows


def closed_loop(options):
    """Plan, run the true simulator with a discrepancy that is no GP draw, and calibrate."""
    found = resumable(
        one_closed_loop, [(s, 10) for s in range(options.loops)], options, "closed_loop"
    )
    squared = found.pivot_table("squared", "key", "plan")
    gaps = squared.sub(squared["ours"], axis=0)
    rmse = squared.mean() ** 0.5
    print(f"{len(squared)} problems, 10 truths each")
    show(pd.DataFrame({"rmse": rmse, "stderr of gap to ours": gaps.sem() / (rmse + rmse["ours"])}))


def real_data(options):
    """Choose responses on two public data sets, then calibrate on the real measurements."""
    if options.data is None:
        return print("Skipped: give --data.")
    for name, size, parameters in (("al5083", 2, None), ("heavy_ion_vah", 3, ["eta_s"])):
        runs, measured = read_data(options.data, name)
        began = time.perf_counter()
        noise_sd = measured["noise_sd"].iloc[:, 1:].mean() if "noise_sd" in measured else None
        model = gc.CalibrationModel(gc.fit_emulator(*runs), noise_sd=noise_sd)
        ranking = gc.select_responses(model, measured["x"], size=size, parameters=parameters)
        chosen = time.perf_counter()
        posterior = gc.calibrate(model, **(measured | {"y": measured["y"][list(ranking.best)]}))
        print(
            f"{name}: fit and choice {chosen - began:.0f} s, "
            f"calibration {time.perf_counter() - chosen:.0f} s"
        )
        print(ranking)
        forecast = ranking.forecasts[ranking.best].to_frame()[["prior_sd", "sd", "sd_stderr"]]
        show(
            pd.concat(
                {"forecast": forecast, "posterior": posterior.summary()[["mean", "sd", "ess"]]},
                axis=1,
            )
        )


if __name__ == "__main__":
    parts = beam, search, shortlist, closed_loop, real_data
    command_line(
        __doc__, {part.__name__: part for part in parts}, loops=(40, "problems in `closed_loop`")
    )
