"""Run surmise or pyBASS on a folder of curves, and print the result as one line of JSON.

    python curve_peers.py JOB FOLDER

It needs the `benchmark` extra and not gpcalib. pyBASS keeps its defaults.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

# By default surmise keeps seven times as many components: much slower, and hardly more accurate.
PCGPWM = {"method": "PCGPwM", "args": {"epsilonPC": 10.0}}
NOISE_SD = 0.12  # K, for `uvic_climate` without a discrepancy
PTLMC = {"sampler": "PTLMC", "theta0": None, "verbose": False, "nSamples": 6400}
PTLMC |= {"nChains": 16, "samplesPerChain": 400, "nTemperatures": 32, "maxTemperature": 30}


def read_curves(folder):
    """Arrays: the runs' θ and curves, the grid, and the measurements' places and values."""
    runs, grid, measured = (
        pd.read_csv(folder / f"{f}.csv") for f in ("simulations", "grid", "experiments")
    )
    tables = runs.drop(columns=grid["column"]), runs[grid["column"]], grid.iloc[:, 1], measured
    return [table.to_numpy(float) for table in tables]


def held_out_split(count):
    order = np.random.default_rng(0).permutation(count)
    return order[count // 5 :], order[: count // 5]


def surmise_emulator(theta, curves, grid):
    import surmise
    from surmise.emulation import emulator

    surmise.set_RNG(np.random.default_rng(0))
    return emulator(x=grid[:, None], theta=theta, f=curves.T, **PCGPWM)


def held_out(job, theta, curves, grid, _):
    import pyBASS
    import surmise.emulation  # noqa: F401 (so that no timing includes an import)

    (kept, held), began = held_out_split(len(theta)), time.process_time()
    if job == "surmise":
        fitted = surmise_emulator(theta[kept], curves[kept], grid)
        seconds, found = time.process_time() - began, fitted.predict(grid[:, None], theta[held])
        mean, variance = found.mean().T, found.var().T
    else:
        fitted = pyBASS.bassPCA(theta[kept], curves[kept], ncores=1)
        seconds = time.process_time() - began
        draws = fitted.predict(
            theta[held], mcmc_use=np.arange(0, 1000, 10), nugget=True, trunc_error=True
        )
        mean, variance = draws.mean(0), draws.var(0)
    squares = (mean - curves[held]) ** 2
    return {
        "seconds": seconds,
        "rmse": squares.mean() ** 0.5,
        "coverage": np.mean(squares < 1.96**2 * variance),
    }


def tempering(theta, curves, grid, measured):
    from numpyro.diagnostics import effective_sample_size
    from surmise.calibration import calibrator

    fitted, low, high = surmise_emulator(theta, curves, grid), theta.min(0), theta.max(0)
    rng = np.random.default_rng(0)

    class Prior:
        def lpdf(t):
            return np.where(((t >= low) & (t <= high)).all(-1, keepdims=True), 0.0, -np.inf)

        def rnd(count):
            return rng.uniform(low, high, (count, len(low)))

    began, variance = time.process_time(), np.full(len(grid), NOISE_SD**2)
    data = {"x": grid[:, None], "y": measured[:, 1], "yvar": variance}
    found = calibrator(
        **data, thetaprior=Prior, args=PTLMC, emu=fitted, method="directbayeswoodbury"
    )
    seconds, draws = time.process_time() - began, found.info["thetarnd"]
    ess = float(effective_sample_size(draws.reshape(PTLMC["nChains"], -1, len(low))).min())
    return {"seconds": seconds, "ess": ess, "CS": draws[:, 1].mean(), "sd": draws[:, 1].std()}


if __name__ == "__main__":
    job, data = sys.argv[1], read_curves(Path(sys.argv[2]))
    print(json.dumps(tempering(*data) if job == "PTLMC" else held_out(job, *data)))
