"""Everyday jobs under default settings, for timing one version of gpcalib against another.

    python everyday.py JOB FOLDER

prints one line of JSON. It uses only calls that every version has, and nothing else of `scripts`.
"""

import json
import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.integrate import solve_ivp
from scipy.stats import qmc

import gpcalib as gc

QUIET = {"progress": False}
KINETICS = {
    "rate_1": (0.2, 0.6),
    "energy_1": (40, 70),
    "rate_2": (0.05, 0.25),
    "energy_2": (50, 90),
    "heating": (5, 25),
}
MINUTES = (1, 3, 6, 10)


def react(jacket, rate_1, energy_1, rate_2, energy_2, heating):
    """A → B → C in a cooled batch reactor, where the first step gives off heat."""

    def change(_, state):
        a, b, _, kelvin = state
        coldness = (1 / kelvin - 1 / 350) / 8.314e-3
        made = rate_1 * np.exp(-energy_1 * coldness) * a
        used = rate_2 * np.exp(-energy_2 * coldness) * b
        return [-made, made - used, used, heating * made - 0.8 * (kelvin - jacket)]

    states = solve_ivp(change, (0, 10), [1, 0, 0, jacket], t_eval=MINUTES, rtol=1e-8, atol=1e-10).y
    return (states - [[0], [0], [0], [jacket]]).ravel()


def reactor_model():
    """With the planned settings, and each response's cost: an assay is thrice a thermometer."""
    ranges = {"jacket": (330, 360)} | KINETICS
    design = qmc.scale(qmc.LatinHypercube(6, seed=0).random(200), *np.array([*ranges.values()]).T)
    runs = pd.DataFrame(design, columns=list(ranges))
    names = [f"{what} at {minute}" for what in ("A", "B", "C", "warming") for minute in MINUTES]
    y = pd.DataFrame([react(*run) for run in design], columns=names)
    emulator = gc.fit_emulator(runs[["jacket"]], runs[list(KINETICS)], y, **QUIET)
    noise = {name: 0.1 if name.startswith("warming") else 0.01 for name in names}
    costs = {name: 1 if name.startswith("warming") else 3 for name in names}
    plan = pd.DataFrame({"jacket": np.linspace(330, 360, 6)})
    return gc.CalibrationModel(emulator, noise_sd=noise), plan, costs


def reactor(folder):
    model, plan, costs = reactor_model()
    return partial(gc.select_responses, model, plan, costs=costs, budget=8, **QUIET)


def linear_model():
    """Four decaying modes of a rod, seen by nine thermocouples."""
    modes, places = torch.arange(1.0, 5).double(), torch.arange(1.0, 10).double() / 10.3
    shapes = (torch.pi * modes[:, None] * places).sin()
    emulator = gc.as_emulator(
        lambda x, theta: (theta * (-modes.square() * x).exp()) @ shapes,
        inputs={"time": (0, 1)},
        parameters={f"mode_{k}": (-1, 1) for k in range(1, 5)},
        responses=[f"sensor_{j}" for j in range(1, 10)],
    )
    plan = pd.DataFrame({"time": np.linspace(0, 1, 110)})
    return gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.02), plan


def linear(folder):
    return partial(gc.select_responses, *linear_model(), size=3, **QUIET)


def read(folder, name, inputs):
    """The model's runs, then the measurements' settings, values and any known sds."""
    runs, measured = (
        pd.read_csv(folder / name / f"{f}.csv") for f in ("simulations", "experiments")
    )
    responses, known = measured.columns.drop(inputs), None
    if (errors := folder / name / "experiment_errors.csv").exists():
        known = pd.read_csv(errors).rename(columns=lambda c: c.removesuffix("_sd"))[responses]
    x, settings = (table[inputs] if inputs else None for table in (runs, measured))
    simulated = x, runs.drop(columns=[*inputs, *responses]), runs[responses]
    return simulated, settings, measured[responses], known


def choose_heavy_ion(folder):
    simulated, x, _, known = read(folder, "heavy_ion_vah", ["centrality"])
    emulator = gc.fit_emulator(*simulated, **QUIET)
    model = gc.CalibrationModel(emulator, noise_sd=known.mean().to_dict())
    return partial(gc.select_responses, model, x, size=3, **QUIET)


def calibration(name, inputs, folder):
    simulated, x, y, known = read(folder, name, inputs)
    model = gc.CalibrationModel(gc.fit_emulator(*simulated, **QUIET))
    return partial(gc.calibrate, model, x, y, noise_sd=known, **QUIET)


# Each prepares its model, untimed, and returns the call.
JOBS = {
    "choose within a budget: reactor": reactor,
    "choose 3 of 10: heavy_ion_vah": choose_heavy_ion,
    "choose 3 of 9: linear, 110 times": linear,
    "calibrate al5083": partial(calibration, "al5083", []),
    "calibrate heavy_ion_vah": partial(calibration, "heavy_ion_vah", ["centrality"]),
    "calibrate the beam's six": partial(calibration, "beam", ["force"]),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    call = JOBS[sys.argv[1]](Path(sys.argv[2]))
    began = time.process_time()
    found = call()
    figures = {"seconds": time.process_time() - began}
    figures["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    if hasattr(found, "best"):
        best = found.to_frame().iloc[0]
        figures |= {"error": best["stderr"] / best["criterion"], "tied": len(found.tied)}
        print(found.to_frame().iloc[:, :5].to_string(), file=sys.stderr)
    else:
        figures["ess"] = float(found.ess.min())
    print(json.dumps(figures))
