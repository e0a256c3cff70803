"""Curves and specimens beside surmise, pyBASS and Pyro's NUTS, in CPU seconds on one thread."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size

import gpcalib as gc
from scripts.benchmarks.curve_peers import NOISE_SD, held_out_split, read_curves
from scripts.studies.runner import command_line, show

CRACK_RANGES = {"lnC": (-11, -7.5), "m": (2.8, 4.2)}


def timed(call, *arguments, **options):
    began = time.process_time()
    return call(*arguments, **options), time.process_time() - began


def peer(options, job, name):
    script = Path(__file__).with_name("curve_peers.py")
    command = ["taskset", "-c", "0", options.peer_python, script, job, options.data / name]
    return json.loads(
        subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1]
    )


def fit(theta, curves, grid):
    return gc.fit_emulator(None, theta, {"y": curves}, grid={"at": grid}, progress=False)


def emulators(options):
    """Each fits four fifths of the runs, and predicts the rest."""
    rows = {}
    for name in ("uvic_climate", "cu_flyer"):
        theta, curves, grid, _ = read_curves(options.data / name)
        kept, held = held_out_split(len(theta))
        emulator, seconds = timed(fit, theta[kept], curves[kept], grid)
        found = emulator.posterior(
            torch.tensor(np.c_[np.tile(grid, len(held)), theta[held].repeat(len(grid), 0)])
        )
        errors = found.mean[:, 0].numpy() - curves[held].ravel()
        covered = np.mean(errors**2 < 1.96**2 * found.variance[:, 0].numpy())
        rows[name, "gpcalib"] = {
            "seconds": seconds,
            "rmse": np.mean(errors**2) ** 0.5,
            "coverage": covered,
        }
        for job in ("surmise", "pyBASS"):
            rows[name, job] = peer(options, job, name)
    show(pd.DataFrame(rows).T)


def climate(options):
    """Effective samples of the slowest θ for each CPU second, without the fit."""
    theta, curves, grid, measured = read_curves(options.data / "uvic_climate")
    emulator, rows = fit(theta, curves, grid), {"surmise": peer(options, "PTLMC", "uvic_climate")}
    for name, stated in (
        ("default", {}),
        ("no discrepancy", {"discrepancy": None, "noise_sd": NOISE_SD}),
    ):
        found, seconds = timed(gc.calibrate, gc.CalibrationModel(emulator, **stated), *measured.T)
        rows[name] = {
            "seconds": seconds,
            "ess": float(found.ess.min()),
            "CS": float(found.mean[1]),
            "sd": float(found.sd[1]),
        }
    table = pd.DataFrame(rows).T.eval("rate = ess / seconds")
    show(table.assign(ratio=table["rate"] / table.loc["surmise", "rate"]))


def paris(x, theta):
    """The half crack's length in mm, which stops at the plate's edge where the law blows up."""
    rate, m = theta[..., 0].exp(), theta[..., 1]
    power = 1 - m / 2
    return (9**power + power * rate * torch.pi ** (m / 2) * x[..., 0]).clamp_min(100**power) ** (
        1 / power
    )


def stock_model(x, y, specimen):
    """The usual hierarchy, with constant noise and no discrepancy."""
    low, high = torch.tensor(list(CRACK_RANGES.values()), dtype=torch.float64).mT
    mean = pyro.sample("mean", dist.Uniform(low, high).to_event(1))
    sd = pyro.sample("sd", dist.LogNormal((0.08 * (high - low)).log(), 1.5).to_event(1))
    root = pyro.sample("root", dist.LKJCholesky(2, low.new_ones(())))
    noise = pyro.sample("noise", dist.LogNormal(low.new_tensor(-2.0), 1.5))
    with pyro.plate("specimens", int(specimen.max()) + 1):
        theta = pyro.sample("theta", dist.MultivariateNormal(mean, scale_tril=sd[:, None] * root))
    pyro.sample("y", dist.Normal(paris(x, theta[specimen]), noise).to_event(1), obs=y)


def cracks(options):
    """To an effective sample size of 400."""
    table = pd.read_csv(options.data / "crack_growth" / "experiments.csv")
    emulator = gc.as_emulator(
        paris, inputs={"kilocycles": (0, 260)}, parameters=CRACK_RANGES, responses="half_crack_mm"
    )
    for name, stated in (("default", {}), ("no discrepancy", {"discrepancy": None})):
        model = gc.CalibrationModel(emulator, varying=list(CRACK_RANGES), **stated)
        found, seconds = timed(gc.calibrate, model, table, specimens="specimen", ess=400)
        print(f"{name}: {seconds:.1f} s\n{found}\n", flush=True)


def stock_nuts(options):
    """The same without a discrepancy. The time after the warm-up is scaled up to that size."""
    table = pd.read_csv(options.data / "crack_growth" / "experiments.csv")
    data = (
        torch.tensor(c)
        for c in (
            table[["kilocycles"]].to_numpy(float),
            table["half_crack_mm"].to_numpy(),
            pd.factorize(table["specimen"])[0],
        )
    )
    clock, began = [], time.process_time()
    pyro.set_rng_seed(0)
    kernel = NUTS(stock_model, init_strategy=pyro.infer.autoguide.init_to_median)
    mcmc = MCMC(
        kernel,
        options.draws,
        options.draws,
        disable_progbar=True,
        hook_fn=lambda *_: clock.append(time.process_time()),
    )
    mcmc.run(*data)
    draws = mcmc.get_samples()
    reported = torch.cat([draws["mean"], draws["sd"], draws["root"][:, 1, :1]], -1)
    warm_up, sampling = clock[options.draws - 1] - began, clock[-1] - clock[options.draws - 1]
    ess = float(effective_sample_size(reported[None]).min())
    print(f"NUTS: {warm_up:.0f} s to warm up, {sampling:.0f} s for an ESS of {ess:.0f}")
    print(f"So {warm_up + sampling * 400 / ess:.0f} s for 400. Means: {reported.mean(0).numpy()}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    loaded = [getattr(gc, name) for name in gc.__all__]  # so that no timing includes an import
    command_line(
        __doc__ + " All the parts need --data.",
        {part.__name__: part for part in (emulators, climate, cracks, stock_nuts)},
        peer_python=(sys.executable, "a Python that has surmise and pyBASS"),
        draws=(150, "of NUTS, after as many to warm up"),
    )
