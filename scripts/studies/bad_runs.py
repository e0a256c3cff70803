"""Does `fit_emulator` refuse failure codes, and accept responses that are merely awkward?"""

import numpy as np
import pandas as pd
from scipy import stats

import gpcalib as gc
from scripts.studies.runner import DATA_SETS, command_line, read_data, resumable, show

CODES = (
    -999,
    -9999,
    9999,
    999999,
    1e30,
    -1e30,
    3.4028235e38,
    9.96921e36,
    -32768,
    0,
    -1,
    "diverged",
)

# Each maps a standardised smooth function of the columns, and the columns, to a response.
AWKWARD = {
    "log-normal": lambda f, z, rng: np.exp(rng.uniform(0.5, 4) * f),
    "log-normal noise": lambda f, z, rng: np.exp(
        f / 2 + rng.uniform(0.3, 2) * rng.normal(size=len(f))
    ),
    "power law": lambda f, z, rng: z[:, -1] ** -rng.uniform(0.5, 4) * (4 + np.tanh(f)),
    "product of powers": lambda f, z, rng: (z ** rng.uniform(-2, 2, z.shape[1])).prod(1),
    "Pareto": lambda f, z, rng: (1 - stats.norm.cdf(f)) ** -rng.uniform(0.3, 2),
    "Pareto noise": lambda f, z, rng: (
        (3 + np.tanh(f)) * (1 + rng.pareto(rng.uniform(0.7, 3), len(f)))
    ),
    "resonance": lambda f, z, rng: 1 / np.hypot(f - rng.uniform(-1, 1), 10 ** rng.uniform(-3, -1)),
    "pole": lambda f, z, rng: 1 / (f - rng.uniform(-1, 1)),
    "negative tail": lambda f, z, rng: 100 - np.exp(rng.uniform(1, 3) * f),
    "clamped": lambda f, z, rng: (
        np.maximum(f - rng.uniform(-1.5, 0.5), 0) ** rng.choice([0.5, 1, 2])
    ),
    "saturated": lambda f, z, rng: np.minimum(70 + 20 * f, 100),
    "two regimes": lambda f, z, rng: f + rng.uniform(3, 30) * (z[:, -1] > rng.uniform(0.5, 0.9)),
    "counts": lambda f, z, rng: rng.poisson(np.exp(2 + f)).astype(float),
    "rounded": lambda f, z, rng: np.round(np.exp(f) * 10 ** rng.uniform(-1, 1), 2),
}


def design(rng):
    """The columns on the unit cube, how many are inputs, and a smooth function of them."""
    inputs, parameters = rng.integers(3), rng.integers(1, 6)
    runs = int(rng.uniform(8, 30) * (inputs + parameters)) + 8
    z = stats.qmc.LatinHypercube(inputs + parameters, seed=rng).random(runs)
    if inputs == 1 and rng.random() < 0.5:
        theta, x = z[: runs // 2, 1:], np.linspace(0.1, 1, rng.integers(4, 9))
        z = np.c_[np.tile(x, len(theta)), theta.repeat(len(x), 0)]

    def smooth():
        waves = rng.normal(size=(z.shape[1], 3)) * 2.5 / z.shape[1] ** 0.5
        f = np.sin(z @ waves + rng.uniform(0, 6, 3)).sum(1) + z @ rng.normal(size=z.shape[1])
        return (f - f.mean()) / f.std()

    return z, inputs, smooth


def refusal(z, inputs, y):
    try:
        gc.fit_emulator(z[:, :inputs] if inputs else None, z[:, inputs:], y, progress=False)
    except ValueError as error:
        return str(error)
    return None


def one_failure(seed):
    """A few runs of an ordinary table fail: at random, or in one corner of the design."""
    rng = np.random.default_rng([0, seed])
    z, inputs, smooth = design(rng)
    shapes = [lambda f: f, lambda f: f + 10, lambda f: np.exp(f / 2), lambda f: np.exp(1.5 * f)]
    y = np.stack([shapes[rng.integers(4)](smooth()) for _ in range(rng.integers(1, 5))], 1)
    y = y * 10 ** rng.uniform(-4, 2, y.shape[1])
    y += rng.choice([0, 0, 0.02]) * y.std(0) * rng.normal(size=y.shape)
    count = rng.choice([1, 1, 2, 3, max(1, len(y) // 10)])
    rows = (-z[:, -1] if rng.random() < 0.25 else rng.random(len(y))).argsort()[:count]
    columns = np.arange(y.shape[1]) if rng.random() < 0.5 else [0]
    code = CODES[seed % len(CODES)]
    clean, bad = y.copy(), np.ix_(rows, columns)
    y[bad] = y[bad] * 10 ** rng.uniform(3, 12, y[bad].shape) if code == "diverged" else code
    message = refusal(z, inputs, y) or ""
    # A code that happens to lie near the true value is harmless, and cannot be seen.
    harm = float((np.abs(y - clean) / clean.std(0)).max())
    named = any(f"row {row} is" in message for row in rows)
    return [{"code": str(code), "harmful": harm > 1, "caught": named, "harm": harm}]


def one_awkward(seed):
    rng, kind = np.random.default_rng([1, seed]), list(AWKWARD)[seed % len(AWKWARD)]
    z, inputs, smooth = design(rng)
    message = refusal(z, inputs, AWKWARD[kind](smooth(), z, rng))
    return [{"kind": kind, "refused": message is not None, "message": message}]


def failures(options):
    keys = [(seed,) for seed in range(options.first, options.first + options.tables)]
    found = resumable(one_failure, keys, options, "failures")
    show(found.pivot_table("caught", "code", "harmful", ["sum", "count"], margins=True))


def awkward(options):
    keys = [(seed,) for seed in range(options.first, options.first + 2 * options.tables)]
    found = resumable(one_awkward, keys, options, "awkward")
    show(found.groupby("kind")["refused"].agg(["sum", "count"]))


def data_sets(options):
    """Every outside table of runs must be accepted."""
    if options.data is None:
        return print("Skipped: give --data.")
    for name in DATA_SETS:
        gc.fit_emulator(*read_data(options.data, name)[0], progress=False)
        print(name, "accepted")
    for name, parameters in {"uvic_climate": 3, "cu_flyer": 12}.items():
        runs = pd.read_csv(options.data / name / "simulations.csv")
        gc.fit_emulator(None, runs.iloc[:, :parameters], runs.iloc[:, parameters:], groups="shared")
        print(name, "accepted")


if __name__ == "__main__":
    command_line(
        __doc__,
        {part.__name__: part for part in (failures, awkward, data_sets)},
        first=(10_000, "the first seed; the rules were chosen on those below 10,000"),
        tables=(600, "with failures; twice as many are awkward"),
    )
