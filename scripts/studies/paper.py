"""Table 2 and Figs. 6–11 of Jiang, Apley and Chen (2015), by the paper's recipe on our beam."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import gpcalib as gc
from scripts.benchmarks.plain_loop import BEAM, Loop, recipe_model
from scripts.studies.runner import command_line, show

# Table 2, by the paper's response numbers: posterior sd and preposterior sd (GPa), and Eq. 12.
PUBLISHED = {
    (4, 5): (3.63, 1.4161, 351.8),
    (4, 6): (3.90, 1.5224, 186.9),
    (5, 6): (4.67, 1.6528, 218.2),
    (3, 6): (4.86, 1.6618, 161.6),
    (3, 4): (5.49, 1.4801, 273.0),
    (3, 5): (6.27, 2.1117, 202.9),
    (1, 4): (9.29, 3.0933, 209.6),
    (1, 3): (10.13, 3.2583, 113.3),
    (2, 3): (10.96, 3.6595, 93.34),
    (2, 5): (15.42, 6.0765, 114.3),
    (1, 5): (15.57, 5.5379, 90.92),
    (2, 4): (18.35, 8.7816, 65.94),
    (1, 6): (24.08, 9.1008, 81.19),
    (2, 6): (26.46, 10.1850, 80.99),
    (1, 2): (27.37, 10.8931, 47.09),
}
ANALYSES = ["posterior sd", "preposterior sd", "Eq. 12"]
LEVELS = np.linspace(150, 300, 16)


def named(numbers):
    return [BEAM.responses[number - 1] for number in numbers]


def measurements(options):
    """The outside beam experiments if given, and otherwise our own noise on the real beam."""
    return (
        BEAM.measure()
        if options.data is None
        else pd.read_csv(options.data / "beam/experiments.csv")
    )


def posterior(numbers, options):
    y = measurements(options)[named(numbers)]
    return gc.calibrate(recipe_model(y), BEAM.plan, y, method="modular", sampler="quadrature")


def save(figure, options, number):
    figure.savefig(options.out / f"paper_figure_{number}.png", dpi=110)


def table_2(options):
    rows = {}
    for numbers in PUBLISHED:
        pair = named(numbers)
        model, loop = recipe_model(pair), Loop(pair)
        forecast = gc.preposterior(model, BEAM.plan, pair, method="modular", replicates=1600)
        variances = loop.run(options.loop_replicates, seed=len(rows))[0]
        error = torch.hypot(variances.std() / len(variances) ** 0.5, forecast.stderr[0, 0])
        information = gc.fisher_information(model, BEAM.plan, pair, kind="observed", theta=LEVELS)
        rows["y{} y{}".format(*numbers)] = {
            "posterior sd": float(posterior(numbers, options).sd),
            "preposterior sd": float(forecast.sd),
            "Eq. 12": float(information),
            "rmse": float(forecast.rmse),
            "coverage": float(forecast.coverage),
            "loop posterior": loop.posterior_sd(measurements(options)[pair].to_numpy()),
            "loop preposterior": float(variances.mean().sqrt()),
            "z": float((forecast.covariance[0, 0] - variances.mean()) / error),
        }
    ours = pd.DataFrame(rows).T
    paper = pd.DataFrame(list(PUBLISHED.values()), ours.index, ANALYSES)
    show(pd.concat({"paper": paper, "gpcalib": ours}, axis=1))
    for name in ANALYSES:
        print(f"Spearman with the paper, {name}: {ours[name].corr(paper[name], 'spearman'):.2f}")

    figure, axes = plt.subplots(2, 2, figsize=(8, 6), layout="constrained")
    for row, (source, table) in zip(axes, {"paper": paper, "gpcalib": ours}.items(), strict=True):
        for ax, name in zip(row, ANALYSES[1:], strict=True):
            ax.plot(table["posterior sd"], table[name], "o")
            agreement = table[name].corr(table["posterior sd"], "spearman")
            ax.set(
                xlabel="posterior sd (GPa)",
                ylabel=name,
                title=f"{source}: Spearman {agreement:.2f}",
            )
    save(figure, options, 9)


def figures(options):
    pair = named((4, 5))
    model = recipe_model(pair)

    force, modulus = np.meshgrid(np.linspace(1300, 2300, 21), LEVELS)
    surface = model.emulator.posterior(torch.tensor(np.stack([force, modulus], -1))).mean.numpy()
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), subplot_kw={"projection": "3d"})
    for j, ax in enumerate(axes):
        ax.plot_surface(force, modulus, surface[..., j], cmap="viridis", alpha=0.7)
        ax.scatter(*BEAM.runs[["force", "modulus", pair[j]]].to_numpy().T, color="black")
        ax.set(xlabel="force (N)", ylabel="modulus (GPa)", title=pair[j])
    save(figure, options, 6)

    forecast = gc.preposterior(model, BEAM.plan, pair, method="modular", replicates=1600)
    figure, ax = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
    ax.hist(forecast.variances[:, 0].numpy(), 50, color="lightsteelblue")
    ax.axvline(
        float(forecast.covariance), color="C0", label=f"mean, {float(forecast.covariance):.0f}"
    )
    ax.axvline(2.0054, color="C3", label="the paper's mean, 2.0054")
    ax.set(xlabel="posterior variance for y4, y5 (GPa²)", ylabel="replicates")
    ax.legend()
    save(figure, options, 7)

    fixed = {"method": "modular", "replicates": 100}
    curves = {
        "mean posterior variance (GPa²)": [
            float(gc.preposterior(model, BEAM.plan, pair, theta=[t], **fixed).covariance)
            for t in LEVELS
        ],
        "curvature of Eq. 12 (GPa⁻²)": [
            float(gc.fisher_information(model, BEAM.plan, pair, kind="observed", theta=[t]))
            for t in LEVELS
        ],
    }
    agreement = pd.DataFrame(curves).corr("spearman").iloc[0, 1]
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for ax, (label, values) in zip(axes, curves.items(), strict=True):
        ax.plot(LEVELS, values, "o-")
        ax.set(xlabel="modulus (GPa)", ylabel=label)
    figure.suptitle(f"Spearman between the two: {agreement:.2f} (the paper reports it negative)")
    print(f"Fig. 8: Spearman between the fixed-θ variance and Eq. 12: {agreement:.2f}")
    save(figure, options, 8)

    for number, cases in ((10, [(4,), (5,)]), (11, [(4, 5), (1, 2)])):
        figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
        for ax, numbers in zip(axes, cases, strict=True):
            found = posterior(numbers, options)
            found.plot(ax)
            ax.axvline(BEAM.truth, color="black", linestyle="--")
            quoted = f" (paper {PUBLISHED[numbers][0]})" if numbers in PUBLISHED else ""
            title = f"{', '.join(named(numbers))}: sd {float(found.sd):.1f}{quoted}"
            ax.set(xlim=(150, 300), title=title)
            print(f"Fig. {number}: {title}, mean {float(found.mean):.1f}")
        save(figure, options, number)


if __name__ == "__main__":
    command_line(
        __doc__,
        {"table_2": table_2, "figures": figures},
        loop_replicates=(400, "for each pair, in the plain loop that checks the forecast"),
    )
