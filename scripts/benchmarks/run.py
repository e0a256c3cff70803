"""The figures of docs/benchmarks.md. Every ratio is measured side by side in one run."""

import itertools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import pandas as pd
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import KroneckerMultiTaskGP
from botorch.models.transforms import Standardize
from gpytorch.mlls import ExactMarginalLogLikelihood
from threadpoolctl import threadpool_limits
from torch.utils._python_dispatch import TorchDispatchMode

import gpcalib as gc
from gpcalib.numerics.parallel import run_tasks
from scripts.benchmarks.everyday import JOBS
from scripts.benchmarks.plain_loop import BEAM, Loop, recipe_model
from scripts.benchmarks.workloads import CALLS, GROWTH, LawWorkload, Workload, beam_model
from scripts.studies.runner import command_line, read_data, resumable, show
from scripts.studies.varied import Problem

PAIRS = list(itertools.combinations(BEAM.responses, 2))
law_workload = cache(LawWorkload)
QUIET = {"progress": False}


def timed(call, clock=time.perf_counter):
    began = clock()
    return call(), clock() - began


def beam_study():
    """Fit, choose and calibrate, all with the defaults."""
    model = beam_model()
    best = gc.select_responses(model, BEAM.plan, size=2, **QUIET).best
    return gc.calibrate(model, BEAM.plan, BEAM.measure()[list(best)], **QUIET)


def every_pair(model, replicates=1600, **options):
    return gc.select_responses(
        model, BEAM.plan, size=2, shortlist=15, replicates=replicates, **QUIET, **options
    )


def beam(options):
    """15 pairs of 1600 replicates. The loop's time is scaled up from fewer replicates."""
    with threadpool_limits(1):
        loop = (
            sum(Loop(pair).run(options.loop_replicates)[1] for pair in PAIRS)
            * 1600
            / options.loop_replicates
        )
    default = beam_model()
    fixed = default.replace(
        discrepancy=gc.Discrepancy(sd=0.1 * default.emulator.scale, correlation=0, lengthscale=0.5)
    )
    settings = {"method": "modular", "replicates": 1600} | QUIET
    recipe = [
        partial(gc.preposterior, recipe_model(pair), BEAM.plan, pair, **settings) for pair in PAIRS
    ]
    work = {
        "modular, the loop's own recipe": partial(run_tasks, recipe),
        "modular, select_responses": partial(every_pair, default, method="modular"),
        "fixed hyperparameters": partial(every_pair, fixed),
        "default method": partial(every_pair, default),
        "default method, 128 replicates": partial(every_pair, default, 128),
    }
    every_pair(fixed)
    # Plain replicates would scatter as the weighted ones do, once the weights are taken out.
    plain = [
        f.weights @ (f.variances / f.covariance[0] - 1).square() / f.replicates
        for f in every_pair(default, 256).forecasts.values()
    ]
    print(f"Default method, 1600 plain replicates: worst error {max(plain).sqrt().item() / 80:.3f}")
    rows = {}
    for (name, call), threads in itertools.product(work.items(), (options.workers, 1)):
        torch.set_num_threads(threads)
        result, seconds = timed(call)
        forecasts = result if isinstance(result, list) else result.forecasts.values()
        rows[name, threads] = (
            seconds,
            loop / seconds,
            max(float(f.sd_stderr / f.sd) for f in forecasts),
        )
    torch.set_num_threads(options.workers)
    print(f"The plain loop, on one thread: {loop:.0f} s, or {loop / 24:.1f} ms a replicate")
    show(
        pd.DataFrame(rows, ["seconds", "ratio", "worst error in an sd"]).T.rename_axis(
            ["", "threads"]
        )
    )


def against_the_beam(options):
    beam_study()
    rows = {"default beam study": timed(beam_study)[1]}
    problem = Problem(1, d=1, r=3, m=40)

    def four_of_forty():
        model = gc.CalibrationModel(
            gc.fit_emulator(*problem.runs(), **QUIET), noise_sd=problem.noise_sd
        )
        return gc.select_responses(model, problem.plan, size=4, **QUIET)

    rows["4 of 40"] = timed(four_of_forty)[1]
    listed = LawWorkload("draining_tank")
    choose = partial(gc.select_measurements, listed.model, listed.candidates(5000), **QUIET)
    rows["20 of 5000 measurements"] = timed(partial(choose, size=20))[1]
    print(f"Peak so far: {peak_megabytes():.0f} MB")
    if options.data:
        runs, measured = read_data(options.data, "al5083")
        model, fitting = timed(lambda: gc.CalibrationModel(gc.fit_emulator(*runs, **QUIET)))
        rows["al5083"] = (
            fitting + timed(lambda: gc.calibrate(model, **measured, ess=400, **QUIET))[1]
        )
    table = pd.DataFrame({"seconds": rows})
    show(table.assign(ratio=table["seconds"] / rows["default beam study"]))


def everyday(options):
    """CPU seconds on one thread, beside another version's if `--other_python` has one."""
    if options.data is None:
        return print("Skipped: give --data.")
    script, rows = Path(__file__).with_name("everyday.py"), {}
    versions = {"this": sys.executable, "other": options.other_python}
    for job, (version, python) in itertools.product(JOBS, versions.items()):
        try:
            command = [python, script, job, options.data]
            run = python and subprocess.run(command, capture_output=True, check=True, timeout=240)
        except subprocess.TimeoutExpired:
            print(f"{job}: {version} version had not finished after four minutes")
        else:
            rows |= {(job, version): json.loads(run.stdout)} if run else {}
    show(pd.DataFrame(rows).T)


def choose_ten(fixed):
    problem = Problem(1, d=1, r=3, m=200)
    emulator = gc.fit_emulator(*problem.runs(), **QUIET)
    stated = {"sd": 0.1 * emulator.scale, "correlation": 0, "lengthscale": 0.5} if fixed else {}
    model = gc.CalibrationModel(
        emulator, discrepancy=gc.Discrepancy(**stated), noise_sd=problem.noise_sd
    )
    return partial(gc.select_responses, model, problem.plan, size=10, **QUIET)


def ten_of_200(options):
    for name, fixed in (("fixed hyperparameters", True), ("default discrepancy", False)):
        seconds = timed(choose_ten(fixed))[1]
        print(f"{name}: {seconds:.0f} s, peak {peak_megabytes():.0f} MB", flush=True)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def samplers(options):
    """Effective samples of the slowest θ for each CPU second, with fitting and warm-up included."""
    if options.data is None:
        return print("Skipped: give --data.")
    rows = {}
    torch.set_num_threads(1)
    for name in ("small", "medium"):
        # The peer is held to one core, so that idle threads do not count against it.
        command = [options.peer_python, Path(__file__).with_name("peer.py"), options.data / name]
        run = subprocess.run(["taskset", "-c", "0", *command], capture_output=True, check=True)
        peer = json.loads(run.stdout)
        rows[name, "kohgpjax"] = peer["seconds"], peer["ess"], peer["mean"][0], peer["sd"][0]
        (x, theta, y), measured = read_data(options.data, name)
        for method in ("full", "bayes"):
            began = time.process_time()
            model = gc.CalibrationModel(gc.fit_emulator(x, theta, y[["y1"]], **QUIET))
            found = gc.calibrate(model, **measured, method=method, **QUIET)
            rows[name, method] = (
                time.process_time() - began,
                *map(float, (found.ess.min(), found.mean[0], found.sd[0])),
            )
    torch.set_num_threads(options.workers)
    table = pd.DataFrame(rows, ["seconds", "ess", "first mean", "first sd"]).T
    rate = table["ess"] / table["seconds"]
    show(table.assign(rate=rate, ratio=rate.div(rate.xs("kohgpjax", level=1), level=0)), 4)


def fitting(options):
    """Both fit 120 of `medium`'s runs and predict the other 30."""
    if options.data is None:
        return print("Skipped: give --data.")
    x, theta, y = (torch.tensor(table.to_numpy()) for table in read_data(options.data, "medium")[0])
    points = torch.cat([x, theta], -1)

    def botorchs():
        model = KroneckerMultiTaskGP(points[:120], y[:120], outcome_transform=Standardize(3))
        with warnings.catch_warnings(action="ignore"):
            return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model

    rows = {}
    torch.manual_seed(0)
    for name, fit in (
        ("BoTorch", botorchs),
        ("gpcalib", lambda: gc.fit_emulator(x[:120], theta[:120], y[:120])),
    ):
        model, seconds = timed(fit)
        error = ((model.posterior(points[120:]).mean - y[120:]) / y.std(0)).square().mean().sqrt()
        rows[name] = seconds, error.item(), rows.get("BoTorch", [seconds])[0] / seconds
    show(pd.DataFrame(rows, ["seconds", "held-out rmse / spread", "ratio"]).T)


def measure(name, sizes):
    """In a fresh process: the call's seconds, and the process's peak memory."""
    call = CALLS[name](Workload(**sizes))
    torch.manual_seed(0)  # BoTorch starts its optimisers at random
    with warnings.catch_warnings(action="ignore"):
        return timed(call)[1], peak_megabytes()


def each_in_its_own_process(cases):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["scripts.benchmarks.workloads"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = {key: pool.submit(measure, *case).result() for key, case in cases.items()}
    show(pd.DataFrame(rows, ["seconds", "peak MB"]).T.unstack(sort=False))


def calls(options):
    """Every public call, on a small and a large problem."""
    sizes = {"small": {}, "large": {"runs": 150, "parameters": 3, "responses": 12, "settings": 12}}
    each_in_its_own_process({(name, size): (name, sizes[size]) for name in CALLS for size in sizes})


def one_law(name, times, call):
    workload = law_workload(name, times)
    prepared = CALLS[call](workload)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return [
            {
                "law": name,
                "times": times,
                "call": call,
                "cpu": timed(prepared, time.process_time)[1],
            }
        ]


def laws(options):
    """Every public call on the laws that were set aside: the median CPU seconds, and the worst."""
    names = [name for name, law in gc.problems.LAWS.items() if law.set_aside and law.inputs]
    keys = [(name, options.times, call) for name in names[: options.laws] for call in CALLS]
    found = resumable(one_law, keys, options, "laws").pivot_table("cpu", "call", "law", sort=False)
    show(found.agg(["median", "max", "idxmax"], axis=1))


def growth(options):
    """One size at a time, at its usual value and at ten times that."""
    each_in_its_own_process(
        {
            (f"{name}, {axis} = {usual}", f"× {times}"): (name, {axis: usual * times})
            for name, axis, usual in GROWTH
            for times in (1, 10)
        }
    )


def limits(options):
    """The most dependent measurements that are accepted. A known covariance stops condensing."""
    for settings, name in ((500, "calibrate"), (250, "preposterior")):
        w = Workload(settings=settings)
        data = w.y if name == "calibrate" else w.pair
        sd = torch.as_tensor(w.noise_sd, dtype=torch.float64).expand(4)[:2]
        known = {n: s**2 * torch.eye(settings).double() for n, s in zip(w.pair, sd, strict=True)}
        call = partial(getattr(gc, name), w.model, w.x, data, noise_covariance=known)
        seconds = timed(call, time.process_time)[1]
        print(f"{name}: {seconds:.0f} CPU seconds, peak {peak_megabytes():.0f} MB", flush=True)


def hot_loops(options):
    """The share of time in factorisations, solves and products, and their rate."""
    torch.set_num_threads(1)
    model, large = beam_model(), Workload(runs=500, parameters=3)
    forecast = partial(
        gc.preposterior, model, BEAM.plan, BEAM.responses[2:4], replicates=1600, **QUIET
    )
    work = {
        "forecast, default": forecast,
        "forecast, modular": partial(forecast, method="modular"),
        "fit, 500 runs": CALLS["fit_emulator"](large),
        "calibrate, 500 runs": CALLS["calibrate"](large),
    }
    rows = {}
    for name, call in work.items():
        seconds = timed(call)[1]
        with AlgebraClock() as clock:
            call()
        rows[name] = seconds, clock.seconds / seconds, clock.operations / clock.seconds / 1e9
    show(pd.DataFrame(rows, ["seconds", "share in the algebra", "its GFLOP/s"]).T)
    for side, count in ((11, 2000), (22, 500), (500, 2)):
        matrices = torch.eye(side, dtype=torch.float64).repeat(count, 1, 1) + 0.5
        best = min(timed(partial(torch.linalg.cholesky_ex, matrices))[1] for _ in range(20))
        print(f"Batched Cholesky of side {side}: {count * side**3 / 3 / best / 1e9:.1f} GFLOP/s")
    square = torch.ones(1000, 1000, dtype=torch.float64)
    best = min(timed(partial(torch.mm, square, square))[1] for _ in range(5))
    print(f"Large float64 product: {2 / best:.0f} GFLOP/s")
    torch.set_num_threads(options.workers)


class AlgebraClock(TorchDispatchMode):
    """Times torch's products, solves and factorisations, and counts their operations."""

    seconds = operations = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result, seconds = timed(partial(function, *arguments, **keywords or {}))
        kind = function.overloadpacket.__name__
        shares = {"mm": 2, "bmm": 2, "linalg_solve_triangular": 1, "linalg_cholesky_ex": 1 / 3}
        if share := (shares | {"cholesky_inverse": 2 / 3}).get(kind):
            output = result[0] if isinstance(result, tuple) else result
            self.operations += share * output.numel() * arguments[0].shape[-1]
            self.seconds += seconds
        return result


def start_up(options):
    for statement in (
        "import torch",
        "import torch, gpcalib",
        "import gpcalib; gpcalib.select_responses",
    ):
        run = partial(subprocess.run, [sys.executable, "-c", statement], check=True)
        print(f"{statement}: {min(timed(run)[1] for _ in range(3)):.2f} s")


if __name__ == "__main__":
    parts = (
        ten_of_200,
        beam,
        against_the_beam,
        everyday,
        samplers,
        fitting,
        calls,
        laws,
        growth,
        limits,
        hot_loops,
        start_up,
    )
    print(f"{os.cpu_count()} cores, torch {torch.__version__}")
    command_line(
        __doc__,
        {part.__name__: part for part in parts},
        loop_replicates=(100, "for each pair, in the plain loop"),
        laws=(12, "how many, in `laws`"),
        times=(1, "their runs and settings, as a multiple of the usual"),
        other_python=("", "a Python that has another version of gpcalib"),
        peer_python=(sys.executable, "a Python that has kohgpjax"),
    )
