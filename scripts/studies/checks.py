"""Does `check` flag the right results for the right cause, and is its advice the best?"""

import itertools

import numpy as np
import pandas as pd
import torch

import gpcalib as gc
from gpcalib.numerics.random import evenly_spread
from gpcalib.problems import LAWS
from scripts.studies.physics import judged
from scripts.studies.runner import command_line, resumable, show

QUICK = {"ess": 400, "progress": False}
KINDS = "emulator", "edge", "unidentified", "responses", "noise", "scatter"


class Case:
    """A law's experiment, with 1% noise and omitted physics of 0, 1% or 3%, and its simulator."""

    def __init__(self, name, seed, size=None):
        self.law, self.seed, self.rng = (
            LAWS[name],
            seed,
            np.random.default_rng([seed, *name.encode()]),
        )
        law, self.space = self.law, self.law.emulator().input_space
        self.size = self.rng.choice([0, 0.01, 0.03]) if size is None else size
        self.truth, self.noise_sd = law.trial(0, seed=seed).truth, 0.01 * law.spread
        self.effect, d = law.strength(self.truth, self.size), len(law.inputs)
        self.x = self.space.from_unit(evenly_spread(5 * (1 + d), d, seed))

    def normal(self, *shape):
        return torch.tensor(self.rng.normal(size=shape))

    def measure(self, theta=None):
        y = self.law.respond(self.x, self.truth if theta is None else theta, self.effect)
        return y + self.noise_sd * self.normal(*y.shape)

    def wrap(self, function, parameters):
        law = self.law
        return gc.as_emulator(
            function, inputs=law.inputs, parameters=parameters, responses=law.responses
        )

    def design(self, for_each_column):
        law = self.law
        count = max(8, for_each_column * (len(law.inputs) + len(law.parameters)))
        return gc.design_runs(
            inputs=law.inputs, parameters=law.parameters, runs=count, seed=self.seed
        )

    def fit(self, runs, spoil=lambda y: y):
        x, theta = runs[list(self.law.inputs)], runs[list(self.law.parameters)]
        y = spoil(self.law.respond(torch.tensor(x.to_numpy()), torch.tensor(theta.to_numpy())))
        y = pd.DataFrame(y.numpy(), columns=list(self.law.responses))
        return gc.fit_emulator(x, theta, y, check_runs=False, progress=False)


def calibrated(name, kind, seed):
    """A posterior with that kind of failure, or with none, and whether its intervals are good."""
    case = Case(name, seed)
    law, rng, spread = case.law, case.rng, case.law.spread
    emulator = case.fit(case.design(15)) if rng.random() < 0.5 else law.emulator()
    x, y, ranges = case.x, case.measure(), dict(law.parameters)
    noise_sd = case.noise_sd if rng.random() < 0.5 or kind == "noise" else None
    if kind == "emulator":  # runs that are chaotic, or whose rows were mixed up
        chaotic = rng.random() < 0.5
        emulator = case.fit(
            case.design(15),
            lambda y: (
                y + 0.3 * spread * case.normal(*y.shape) if chaotic else y[rng.permutation(len(y))]
            ),
        )
    elif kind == "edge":  # the best known parameter lies a fifth of the range beyond it
        model = gc.CalibrationModel(law.emulator(), discrepancy=None, noise_sd=case.noise_sd)
        i = int(
            (gc.fisher_information(model, x, law.responses).diagonal() * model.free_sd**2).argmax()
        )
        (low, high), true = ranges[model.parameters[i]], float(case.truth[i])
        far = low if true - low > high - true else high
        ranges[model.parameters[i]] = tuple(sorted([far, far + (true - far) / 1.2]))
        emulator = case.wrap(law.respond, ranges)
    elif kind == "unidentified":  # only the mean of two parameters matters

        def merged(x, theta):
            first = (theta[..., :1] + theta[..., -1:]) / 2
            return law.respond(x, torch.cat([first, theta[..., 1:-1]], -1))

        emulator = case.wrap(merged, ranges | {"twin": next(iter(ranges.values()))})
    elif kind == "responses":  # one sensor's gain is off, by 30% of its spread
        j = rng.integers(len(spread))
        y[:, j] *= 1 + rng.choice([-0.3, 0.3]) * spread[j] / y[:, j].square().mean().sqrt()
    elif kind == "noise":  # five times what is stated
        y = y + 24**0.5 * case.noise_sd * case.normal(*y.shape)
    elif kind == "scatter" or rng.random() < 0.3:  # four specimens, 5% of the ranges apart or alike
        bounds = law.emulator().parameter_space.bounds
        steps = 0.05 * (kind == "scatter") * bounds.diff(dim=0) * case.normal(4, len(ranges))
        x, y = (
            x.repeat(4, 1),
            torch.cat([case.measure(t) for t in (case.truth + steps).clamp(*bounds)]),
        )
    posterior = gc.calibrate(gc.CalibrationModel(emulator, noise_sd=noise_sd), x, y, **QUICK)
    rows = judged(posterior, case.truth) if kind == "none" else []
    return posterior, all(row["covered"] and row["width"] < 0.5 for row in rows)


def one_check(name, kind, seed):
    try:
        posterior, is_good = calibrated(name, kind, seed)
    except gc.ConvergenceError:
        return [{"case": "refused", "flagged": True, "named": False}]
    found = {flag.kind for flag in gc.check(posterior).flags}
    case = kind if kind != "none" else "good" if is_good else "vague or wrong"
    return [{"case": case, "flagged": bool(found), "named": kind in found}]


def laws(options):
    """Small ones with inputs: those that set the thresholds, or those that were set aside."""
    chosen = (law for law in LAWS.values() if law.set_aside != bool(options.tuning))
    return [
        law.name
        for law in chosen
        if law.inputs and len(law.parameters) <= 4 and len(law.responses) <= 4
    ]


def flag_keys(options):
    keys = [(name, "none", seed) for seed in range(3 * options.seeds) for name in laws(options)]
    for kind, name in itertools.product(KINDS, laws(options)):
        repeats = 2 * (len(LAWS[name].responses) > 1) if kind == "responses" else 1
        keys += [(name, kind, seed) for seed in range(repeats * options.seeds)]
    return keys


def flags(options):
    """A good result's intervals all cover, and are narrower than half the range."""
    found = resumable(one_check, flag_keys(options), options, "flags")
    show(found.groupby("case").agg({"key": "size", "flagged": "mean", "named": "mean"}))


def outcomes(name, seed):
    """A posterior, and the widths after each source of its uncertainty has really been halved."""
    rng = np.random.default_rng([seed, len(name), *name.encode()])
    case, noise = (
        Case(name, seed, rng.choice([0, 0.01, 0.03, 0.1])),
        rng.choice([0.003, 0.01, 0.03, 0.1]),
    )
    law, x, runs = case.law, case.x, case.design(rng.choice([4, 8, 16]))
    errors = noise * law.spread * case.normal(4, len(x), len(law.responses))
    model = gc.CalibrationModel(case.fit(runs), noise_sd=noise * law.spread)

    def calibrate(model, size=case.size, repeats=1):
        y = law.respond(x, case.truth, law.strength(case.truth, size)) + errors[:repeats]
        return gc.calibrate(model, x.repeat(repeats, 1), y.flatten(0, 1), progress=False)

    posterior = calibrate(model)
    more = pd.concat([runs, gc.next_runs(posterior, len(runs), progress=False)], ignore_index=True)
    after = {
        "noise": calibrate(model, repeats=4),
        "emulator": calibrate(model.replace(emulator=case.fit(more))),
        "discrepancy": calibrate(
            model.replace(discrepancy=gc.Discrepancy(scale=0.5)), case.size / 2
        ),
    }
    before = posterior.interval().diff(dim=0)[0]
    return posterior, {
        action: (p.interval().diff(dim=0)[0] / before).tolist() for action, p in after.items()
    }


def one_advice(name, seed):
    posterior, widths = outcomes(name, seed)
    table = pd.DataFrame(widths).assign(advice=list(gc.check(posterior).limited_by.values()))
    return table.to_dict("records")


def advice(options):
    """Four readings in place of one; twice the runs; or half of the omitted physics mended."""
    keys = [(name, seed) for seed in range(2, 2 + 2 * options.seeds) for name in laws(options)]
    found = resumable(one_advice, keys, options, "advice")
    widths = found[["noise", "emulator", "discrepancy"]]
    followed = pd.Series([row[row["advice"]] for _, row in found.iterrows()])
    show(pd.crosstab(found["advice"], widths.idxmin(axis=1).rename("best")))
    for slack in (0, 0.05):
        share = (followed <= (1 + slack) * widths.min(axis=1)).mean()
        print(f"Best, to within {slack:.0%}: {share:.0%} of {len(found)} parameters")
    show(
        np.exp(
            np.log(widths.assign(advice=followed, hindsight=widths.min(axis=1))).mean()
        ).to_frame("width")
    )


if __name__ == "__main__":
    command_line(
        __doc__,
        {"flags": flags, "advice": advice},
        seeds=(1, "for each law"),
        tuning=(0, "1 for the laws on which the thresholds were set"),
    )
