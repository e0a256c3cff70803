"""How many runs of the simulator `next_runs` saves, and whether intervals still cover."""

import math

import numpy as np
import pandas as pd
import torch

import gpcalib as gc
from gpcalib.problems import LAWS
from gpcalib.problems.law import Law
from scripts.studies.multimodal import worst_probability
from scripts.studies.physics import judged
from scripts.studies.runner import command_line, resumable, show
from scripts.studies.varied import Problem

ACCURACY = 0.15  # in the probability of any interval; the draws' own error makes about 0.06
GROWTH, MOST_RUNS = 1.25, 800
MOST_TIMES, DRAWS_TIMES = 5, 2  # the runs of `next_runs`, at which the other strategies give up
EIGHT = Problem(8, d=1, r=8, m=16)


def synthetic(r, m, folded=0.0):
    problem = Problem(r, d=1, r=r, m=m, folded=folded)

    def formula(x, *rest):
        return problem.simulate(x[..., None], torch.stack(rest[:-1], -1)).unbind(-1)

    ranges = {f"t{i}": (0, 1) for i in range(r)}
    return Law(formula, "", "", {"x": (0, 1)}, ranges, problem.responses)


def sixteen_responses(*columns):
    """Of eight parameters, at one setting."""
    theta = torch.stack(columns[:-1], -1)
    return EIGHT.simulate(0.5 + 0 * theta[..., :1], theta).unbind(-1)


def himmelblau(a, b, _):
    return (a**2 + b, a + b**2)


NAMED = "pyrometer", "capacitor", "culture", "adsorption", "wing", "battery", "predator_prey"
PROBLEMS = {name: LAWS[name] for name in NAMED} | {
    "Himmelblau, up to four modes": Law(
        himmelblau, "", "", {}, {"a": (-5, 5), "b": (-5, 5)}, ["u", "v"]
    ),
    "mirrored, two modes": synthetic(3, 3, folded=1),
    "eight parameters": Law(
        sixteen_responses, "", "", {}, {f"t{i}": (0, 1) for i in range(8)}, EIGHT.responses
    ),
}


def one_problem(name, seed):
    """The runs that each strategy needs to match the posterior of the simulator itself."""
    law, rng = PROBLEMS[name], np.random.default_rng(seed)
    trial, inputs, names = law.trial(0, seed=seed), list(law.inputs), list(law.parameters)
    exact = gc.CalibrationModel(law.emulator(), discrepancy=None, noise_sd=trial.noise_sd)
    reference = gc.calibrate(exact, trial.x, trial.y, ess=3200, progress=False).samples.numpy()
    prior, weight = exact.priors["theta"].beliefs, np.full(len(reference), 1 / len(reference))

    def design(count):
        return gc.design_runs(inputs=law.inputs, parameters=law.parameters, runs=count, seed=seed)

    def at_draws(posterior, table, count):
        drawn = posterior.to_frame().sample(count, random_state=rng, ignore_index=True)
        x = inputs and trial.x.sample(count, replace=True, random_state=rng, ignore_index=True)
        return pd.concat([table, drawn.join(x) if inputs else drawn], ignore_index=True)

    def adaptively(posterior, table, count):
        return pd.concat([table, gc.next_runs(posterior, count, seed=seed)], ignore_index=True)

    def afresh(_, table, count):
        return design(len(table) + count)

    def needed(grow, most, first=None):
        table = design(first or max(10, 4 * len(inputs + names)))
        while len(table) <= most:
            x, theta = table[inputs], table[names]
            y = law.respond(torch.tensor(x.to_numpy(float)), torch.tensor(theta.to_numpy()))
            y = pd.DataFrame(y.numpy(), columns=list(law.responses))
            emulator = gc.fit_emulator(x if inputs else None, theta, y, progress=False)
            model = exact.replace(emulator=emulator, prior=prior)
            try:
                posterior = gc.calibrate(model, trial.x, trial.y, ess=800, progress=False)
            except gc.ConvergenceError:
                break
            if worst_probability(posterior.samples.numpy(), reference, weight) < ACCURACY:
                return len(table)
            table = grow(posterior, table, max(4, math.ceil((GROWTH - 1) * len(table))))
        return math.inf

    ours = needed(adaptively, MOST_RUNS)
    cube = needed(afresh, min(MOST_RUNS, MOST_TIMES * ours), min(ours, MOST_RUNS))
    found = {"next_runs": ours, "draws": needed(at_draws, min(MOST_RUNS, DRAWS_TIMES * ours))}
    found["hypercube"] = needed(afresh, ours) if cube == ours else cube
    return [{"problem": name, "parameters": len(names)} | found]


def savings(options):
    """Without δ. A strategy that gives up counts as needing the most runs that it was allowed."""
    keys = [(name, seed) for seed in range(options.seeds) for name in PROBLEMS]
    found = resumable(one_problem, keys, options, "savings").drop(columns="key")
    show(found)
    for name, times in (("draws", DRAWS_TIMES), ("hypercube", MOST_TIMES)):
        ratio = (found[name].clip(upper=MOST_RUNS) / found["next_runs"]).clip(upper=times)
        print(f"{name}: at least {np.exp(np.log(ratio).mean()):.2f} times, in the geometric mean")


def one_loop(name, seed):
    law = LAWS[name]
    trial = law.trial((0.03, 0)[seed % 2], seed=seed)
    found = gc.run_and_calibrate(
        lambda x, theta: law.respond(torch.tensor(x), torch.tensor(theta)),
        trial.x,
        trial.y,
        inputs=law.inputs,
        parameters=law.parameters,
        responses=law.responses,
        runs=100,
        noise_sd=trial.noise_sd,
        seed=seed,
        progress=False,
    )
    exact = found.posterior.model.replace(emulator=law.emulator())
    both = {"loop": found.posterior, "simulator": gc.calibrate(exact, trial.x, trial.y, ess=400)}
    return [
        row | {"by": by, "runs": len(found.runs), "converged": found.converged}
        for by, posterior in both.items()
        for row in judged(posterior, trial.truth)
    ]


def coverage(options):
    """The default loop on the laws that were set aside. Every other seed omits physics of 3%."""
    keys = [(n, s) for s in range(2 * options.seeds) for n, law in LAWS.items() if law.set_aside]
    found = resumable(one_loop, keys, options, "loops")
    averages = {"covered": "mean", "width": "median", "runs": "median", "converged": "mean"}
    show(found.groupby("by").agg(averages | {"key": "size", "seconds": "median"}))


if __name__ == "__main__":
    command_line(__doc__, {"savings": savings, "coverage": coverage}, seeds=(1, "for each problem"))
