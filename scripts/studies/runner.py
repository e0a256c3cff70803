"""What the long studies share: a command line, and runs that resume where they stopped."""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from tqdm.auto import tqdm

from gpcalib.numerics.parallel import run_tasks

# The number of inputs and of parameters, which are the leading columns of simulations.csv.
DATA_SETS = {
    "beam": (1, 1),
    "small": (1, 1),
    "medium": (2, 3),
    "spotweld": (3, 1),
    "wiffle_ball": (1, 1),
    "tower_ball_drop": (3, 2),
    "al5083": (0, 11),
    "heavy_ion_vah": (1, 15),
}


def command_line(description, parts, **extra):
    """Run the parts named on the command line, or all of them, each given the options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for figures and records")
    parser.add_argument("--data", type=Path, help="the folder of data sets; see docs/validation.md")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    for name, (default, words) in extra.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=words)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        print(f"\n## {name}\n", flush=True)
        parts[name](options)


def _record(function, key, path):
    began = time.perf_counter()
    rows = function(*key)
    line = {"key": key, "seconds": time.perf_counter() - began, "rows": rows}
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def _read(path):
    """A run that was killed may have left half a line."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = [
        json.loads(line) for line in lines if line.endswith("]}") and line.count('"key"') == 1
    ]
    return {tuple(record["key"]): record for record in records}


def resumable(function, keys, options, name):
    """The rows that `function(*key)` returns for every key, with the seconds that each key took.

    Finished keys are kept in `name`.jsonl under `--out`; delete that file to start again.
    """
    path = options.out / f"{name}.jsonl"
    done = _read(path)
    if path.exists():
        path.write_text("".join(json.dumps(record) + "\n" for record in done.values()))
    tasks = [partial(_record, function, key, path) for key in keys if key not in done]
    context = multiprocessing.get_context("spawn")
    with (
        tqdm(desc=name, total=len(keys), initial=len(keys) - len(tasks), disable=None) as bar,
        ProcessPoolExecutor(options.workers, context, torch.set_num_threads, (1,)) as pool,
    ):
        run_tasks(tasks, executor=pool, on_done=bar.update)
    done = _read(path)
    return pd.DataFrame(
        [
            row | {"key": key, "seconds": done[key]["seconds"]}
            for key in keys
            for row in done[key]["rows"]
        ]
    )


def show(table, digits=3):
    print(table.to_string(float_format=lambda value: f"{value:.{digits}g}"), "\n", flush=True)


def read_data(folder, name):
    """The arguments of `fit_emulator`, and the keywords of `calibrate`, for one data set."""
    d, r = DATA_SETS[name]
    runs, field = (
        pd.read_csv(folder / name / f"{file}.csv") for file in ("simulations", "experiments")
    )
    measured = {"x": field.iloc[:, :d] if d else None, "y": field.iloc[:, d:]}
    if (errors := folder / name / "experiment_errors.csv").exists():
        measured["noise_sd"] = pd.read_csv(errors).rename(columns=lambda c: c.removesuffix("_sd"))
    return (
        runs.iloc[:, :d] if d else None,
        runs.iloc[:, d : d + r],
        runs.iloc[:, d + r :],
    ), measured
