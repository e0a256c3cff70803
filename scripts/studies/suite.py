"""The study of Loeppky, Welch and Williams (2007), and how well `check` sees failures."""

import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpcalib as gc
from gpcalib.problems import Cell, suite_cells, suite_problem
from scripts.studies.earlier import earlier_model
from scripts.studies.runner import command_line, resumable, show

FACTORS = list(Cell._fields)
ANGLES = (0.0, 30.0, 60.0, 90.0)
EXAMPLES = {1: (0.5, False, False), 2: (0.5, True, True), 3: (2.0, True, True)}
# The thresholds of `check` were set without the realisations from here on.
EDGES = np.linspace(0, 1, 51)


def calibrated(cell, seed, method="bayes"):
    problem = suite_problem(cell, seed=seed)
    runs, field = problem.runs, problem.experiments
    emulator = gc.fit_emulator(runs[["x"]], runs[["theta"]], runs[["y"]], progress=False)
    # The slides' δ is a stationary Gaussian process. "default" is gpcalib's own model instead.
    model = gc.CalibrationModel(emulator) if method == "default" else earlier_model(emulator)
    method = "bayes" if method == "default" else method
    try:
        return problem, gc.calibrate(model, field, field, method=method, seed=seed, progress=False)
    except ValueError as error:
        # At 0° a nearly constant δ, scaled to its variance, can be an offset of many spreads.
        if "check its units" not in str(error):
            raise
        return problem, None


def outcome(problem, posterior):
    low, high = posterior.interval()[:, 0].tolist()
    error = float(posterior.mean) - problem.truth
    return {"error": error, "width": high - low, "covered": low <= problem.truth <= high}


def one_realisation(method, seed, *factors):
    problem, posterior = calibrated(Cell(*factors), seed, method)
    if posterior is None:
        return []
    row = dict(zip(FACTORS, factors, strict=True)) | {"seed": seed} | outcome(problem, posterior)
    predictor, emulator = posterior.predictor(200), posterior.model.emulator
    for name in ("from posterior", "from true θ"):
        mean = predictor.components(problem.grid[:, None], [0], "reality").mean.mean(0)[:, 0]
        row[name] = float(
            (emulator.centre + emulator.scale * mean - problem.reality).square().mean().sqrt()
        )
        predictor.draws["theta"].fill_(problem.truth)
    return [
        row | {"density": np.histogram(posterior.samples, EDGES, density=True)[0].round(3).tolist()}
    ]


def summarised(found, by):
    return found.groupby(by).agg(
        bias=("error", "mean"),
        rmse=("error", lambda errors: np.sqrt(np.mean(errors**2))),
        width=("width", "mean"),
        coverage=("covered", "mean"),
        from_posterior=("from posterior", "mean"),
        from_true_theta=("from true θ", "mean"),
    )


def run(method, cells, count, options):
    began = time.perf_counter()
    keys = [(method, seed, *cell) for seed in range(count) for cell in cells]
    found = resumable(one_realisation, keys, options, f"suite_{method}")
    print(
        f"{len(keys)} realisations: {(time.perf_counter() - began) / 60:.1f} minutes in this run "
        f"on {options.workers} workers; {found['seconds'].sum() / 60:.1f} minutes of work in all"
    )
    print(f"{len(keys) - len(found)} were refused as beyond the model, and are left out")
    show(summarised(found, FACTORS))
    return found


def study(options):
    """All 32 cells with a stationary δ, and the slides' figures."""
    found = run("bayes", suite_cells(), options.realisations, options)
    for by in (["angle"], ["interaction"], ["regression"], ["roughness"], ["interaction", "angle"]):
        show(summarised(found, by))
    turns = {
        (cell.interaction, cell.angle): np.mean(
            [(suite_problem(cell, seed=s).delta.diff().sign().diff() != 0).sum() for s in range(20)]
        )
        for cell in suite_cells()
        if cell.roughness == 0.5 and not cell.regression
    }
    print("Turning points of δ, by interaction and angle:")
    show(pd.Series(turns).unstack())
    for number, factors in EXAMPLES.items():
        draw_example(number, factors, found, options)


def draw_example(number, factors, found, options):
    figure, axes = plt.subplots(4, 4, figsize=(12, 10), layout="constrained")
    for (curves, single, many, prediction), angle in zip(axes.T, ANGLES, strict=True):
        cell = Cell(*factors, angle)
        problem, posterior = calibrated(cell, 0)
        curves.plot(problem.grid, problem.curves[:, ::5], color="lightgrey")
        curves.plot(problem.grid, problem.curves[:, 12], color="grey", label="simulator at 0.48")
        posterior.predict(problem.grid).plot(curves)
        curves.set_title(f"{angle:.0f}°")
        posterior.plot(single)
        own = found[(found[FACTORS] == list(cell)).all(axis=1)]
        many.plot(
            (EDGES[1:] + EDGES[:-1]) / 2, np.array(list(own["density"][:20])).T, linewidth=0.8
        )
        for ax in (single, many):
            ax.axvline(problem.truth, color="black", linestyle="--")
            ax.set(xlim=(0, 1), xlabel="theta")
        prediction.plot(own["from true θ"], own["from posterior"], ".")
        prediction.axline((0.2, 0.2), slope=1, color="grey")
        prediction.set(xlabel="error in reality, from the true θ", ylabel="from the posterior")
    axes[2, 0].set_ylabel("posteriors of 20 realisations")
    figure.suptitle(
        f"Example {number}: β = {factors[0]}, interaction {factors[1]}, regression {factors[2]}"
    )
    figure.savefig(options.out / f"suite_example_{number}.png", dpi=80)


def full(options):
    """The slides' three examples with every hyperparameter sampled, beside the default method."""
    cells = [Cell(*factors, angle) for factors in EXAMPLES.values() for angle in ANGLES]
    for method in ("full", "bayes"):
        print(f"method={method!r}")
        show(summarised(run(method, cells, options.full_realisations, options), FACTORS[:3]))


def default(options):
    """The default discrepancy beside the stationary one, on the same realisations."""
    for method in ("default", "bayes"):
        found = run(method, suite_cells(), options.default_realisations, options)
        show(summarised(found.assign(model=method), "model"))


if __name__ == "__main__":
    command_line(
        __doc__,
        {"study": study, "default": default, "full": full},
        realisations=(100, "for each cell"),
        default_realisations=(2, "for each cell, in `default`"),
        full_realisations=(20, "for each cell, with method='full'"),
    )
