"""How good `select_measurements`' advice is: against enumeration, and in closed loops."""

import itertools

import numpy as np
import pandas as pd
import torch

import gpcalib as gc
from gpcalib.numerics.progress import Progress
from gpcalib.numerics.random import sobol
from gpcalib.planning.choose.measurements import on_offer
from gpcalib.planning.choose.search import SubsetSearch
from gpcalib.planning.choose.sifting import sift
from gpcalib.problems import LAWS
from scripts.studies.planning import planning_problem
from scripts.studies.runner import command_line, resumable, show

QUIET = {"progress": False}
READINGS, TRUTHS = 6, 12
SEVERAL = [n for n, law in LAWS.items() if law.set_aside and law.inputs and len(law.responses) > 1]


def random_list(model, count, seed):
    rng, space = np.random.default_rng(seed), model.emulator.input_space
    x = space.from_unit(torch.tensor(rng.random((count, len(space)))))
    rows = pd.DataFrame(x.numpy(), columns=space.names)
    return rows.assign(response=rng.choice(model.responses, count), cost=rng.uniform(1, 3, count))


def one_enumeration(seed):
    """Every subset is forecast under another seed, and the leaders again with many replicates."""
    model = planning_problem(seed, 3)[0]
    rows, size = random_list(model, 8, seed), (2, 3, None)[seed % 3]
    budget, install = (None, None) if size else (7, 1)
    best = gc.select_measurements(
        model, rows, size=size, budget=budget, install=install, **QUIET
    ).best

    def forecasts(subsets, replicates):
        acquisition = gc.MeasurementAcquisition(model, rows, replicates=replicates, seed=1)
        return dict(zip(subsets, acquisition.evaluate(subsets, Progress()), strict=True))

    offered = on_offer(gc.MeasurementAcquisition(model, rows), install, size, budget, (), (), None)
    rough = forecasts([s for s in offered.walk() if offered.complete(s)], 128)
    leaders = [s for s in sorted(rough, key=rough.get)[:6] if rough[s] < 1.2 * min(rough.values())]
    fine = forecasts(sorted({best, *leaders}), 3200)
    return [{"loss": fine[best] / min(fine.values()) - 1, "subsets": len(rough)}]


def one_sifting(seed):
    """A pair from 260 rows, on the screen's score."""
    model = planning_problem(seed, 3)[0]
    acquisition = gc.MeasurementAcquisition(model, random_list(model, 260, seed))
    offered = on_offer(acquisition, None, 2, None, (), (), None)
    everything = SubsetSearch(offered, acquisition.screen(offered.items, 32).local, 10**6)
    best, pool = everything.run()[0], set(sift(acquisition, offered, Progress())[0].items)
    kept = min(score for subset, score in everything.scores.items() if pool.issuperset(subset))
    return [{"loss": kept / everything.scores[best] - 1}]


def losses(function, count, options):
    keys = [(seed,) for seed in range(count)]
    loss = resumable(function, keys, options, function.__name__)["loss"]
    print(f"Within 2% of the best in {(loss <= 0.02).sum()} of {count}; at worst {loss.max():.1%}")


def one_law(name):
    """Six readings at a cost of 1 each, of a reality that has omitted physics of 3%."""
    law, size = LAWS[name], 0.03
    model = gc.CalibrationModel(law.emulator(), noise_sd=0.01 * law.spread)
    space, names = model.emulator.input_space, pd.DataFrame({"response": law.responses})
    levels = np.linspace(*space.bounds.numpy(), 13 if len(space) == 1 else 5).T
    grid = pd.DataFrame(itertools.product(*levels), columns=space.names)
    rows = pd.concat([grid.merge(names, how="cross")] * 2, ignore_index=True)
    free = gc.select_measurements(model, rows, size=READINGS, **QUIET)
    crossings = [
        gc.plan_experiment(model, READINGS // k, size=k, shortlist=1, **QUIET)
        for k in range(1, min(len(names), 3) + 1)
    ]
    crossed = min(crossings, key=lambda plan: (plan.forecast.sd / model.free_sd).norm())
    target = 1.15 * float(free.forecast.sd[0])
    cheapest = gc.select_measurements(model, rows, target_sd={model.parameters[0]: target}, **QUIET)
    plans = {
        "free list": free.measurements,
        "crossing": crossed.to_frame().merge(
            pd.DataFrame({"response": crossed.responses}), "cross"
        ),
        "cheapest": cheapest.measurements,
    }
    found, truths = (
        [],
        model.emulator.parameter_space.from_unit(sobol(TRUTHS, len(law.parameters), 0)),
    )
    for seed, truth in enumerate(truths):
        for plan, table in plans.items():
            which = [*map(law.responses.index, table["response"])]
            x = torch.tensor(table[list(law.inputs)].to_numpy())
            y = law.respond(x, truth, law.strength(truth, size))[range(len(x)), which]
            y += (
                0.01
                * law.spread[which]
                * torch.tensor(np.random.default_rng(seed).normal(size=len(y)))
            )
            posterior = gc.calibrate(model, table.assign(value=y), ess=100, **QUIET)
            error = posterior.mean - truth
            found.append(
                {"law": name, "plan": plan, "readings": len(table)}
                | {"error": float((error / model.free_sd).square().mean())}
                | {"first error": float(error[0] / target) ** 2}
                | {"first sd": float(posterior.sd[0] / target) ** 2}
            )
    return found


def closed_loop(options):
    """Root mean squares: of θ's error over the prior's sd, and of the first one over its target."""
    found = resumable(one_law, [(name,) for name in SEVERAL], options, "lists")
    each = found.groupby(["plan", "law"])[["error", "first error", "first sd"]].mean() ** 0.5
    show(each["error"].unstack(0))
    show(each.loc["cheapest"].drop(columns="error"))
    show(np.exp(np.log(each).groupby("plan").mean()))


if __name__ == "__main__":
    parts = {
        "enumeration": lambda options: losses(one_enumeration, 100, options),
        "sifting": lambda options: losses(one_sifting, 20, options),
        "closed_loop": closed_loop,
    }
    command_line(__doc__, parts)
