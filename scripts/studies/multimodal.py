"""Posteriors with many modes, whose weights are known without gpcalib's sampler.

Each problem lists where its modes are. Importance sampling about those, in plain NumPy, gives the
reference. `python -m scripts.studies.multimodal` compares every marginal distribution with it.
"""

import itertools
import time
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from pyro.distributions import LogNormal, Normal
from scipy import optimize, special, stats

import gpcalib as gc
from scripts.studies.runner import command_line, resumable, show

NOISE_LOG_SD = 1.5  # of the prior, where the noise is unknown


@dataclass
class Problem:
    """`curve` maps settings `... x 1` and parameters `... x r` to one response, measured at `x`."""

    curve: object
    x: np.ndarray
    ranges: list
    modes: np.ndarray  # the first is the truth
    noise: float
    prior: dict = field(default_factory=dict)  # mean and sd by position; the others are uniform
    unknown_noise: bool = False

    def at(self, theta):
        x, theta = torch.tensor(self.x)[:, None], torch.tensor(theta)[..., None, :]
        return self.curve(x, theta.expand(*theta.shape[:-2], len(x), -1)).numpy()

    def measure(self, rng):
        exact = self.at(self.modes[0])
        return exact + self.noise * rng.standard_normal(len(exact))

    def calibrate(self, y, **options):
        emulator = gc.as_emulator(
            self.curve,
            inputs={"x": (self.x.min(), max(self.x.max(), 0.1))},
            parameters={f"t{i}": ends for i, ends in enumerate(self.ranges)},
            responses=["y"],
        )
        model = gc.CalibrationModel(
            emulator,
            prior={f"t{i}": Normal(*torch.tensor(p).double()) for i, p in self.prior.items()},
            discrepancy=None,
            noise_sd=LogNormal(np.log(self.noise), NOISE_LOG_SD)
            if self.unknown_noise
            else self.noise,
        )
        return gc.calibrate(model, self.x[:, None], y[:, None], **options)

    def log_density(self, theta, y):
        squares = ((self.at(theta) - y) ** 2).sum(-1)[:, None]
        scores = np.linspace(-8, 8, 161) if self.unknown_noise else np.zeros(1)
        sd = self.noise * np.exp(NOISE_LOG_SD * scores)
        total = special.logsumexp(-squares / 2 / sd**2 - len(y) * np.log(sd) - scores**2 / 2, 1)
        for i, (low, high) in enumerate(self.ranges):
            prior = (
                stats.norm(*self.prior[i]) if i in self.prior else stats.uniform(low, high - low)
            )
            total += prior.logpdf(theta[:, i])
        return total

    def reference(self, y, rng, count=120_000):
        """Draws with their weights, and how many modes hold a thousandth of the mass or more."""
        laplace = []
        for mode in self.modes:
            fit = optimize.least_squares(lambda t: (self.at(t) - y) / self.noise, mode, method="lm")
            shape = 1.5 * np.linalg.inv(fit.jac.T @ fit.jac)
            laplace.append(stats.multivariate_t(fit.x, shape, 4, allow_singular=True))
        each = count // len(laplace)
        draws = np.concatenate([t.rvs(each, rng).reshape(each, -1) for t in laplace])
        proposal = np.logaddexp.reduce([t.logpdf(draws) for t in laplace])
        weight = special.softmax(self.log_density(draws, y) - proposal)
        assert 1 / (weight**2).sum() > 3000, "the reference is too rough"
        return draws, weight, int((weight.reshape(-1, each).sum(1) > 1e-3).sum())


def worst_probability(samples, draws, weight):
    """The largest error in the probability of any interval of any one parameter."""
    worst = 0.0
    for ours, theirs in zip(np.sort(samples, 0).T, draws.T, strict=True):
        order = theirs.argsort()
        gap = np.searchsorted(ours, theirs[order], "right") / len(ours) - weight[order].cumsum()
        worst = max(worst, gap.max() - gap.min())
    return worst


def product(*choices):
    return np.array(list(itertools.product(*choices)))


def orderings(*members):
    return np.array([np.ravel(each) for each in itertools.permutations(members)])


def in_turn(function, r):
    """A curve and its settings, which read each of a function's r values once."""

    def curve(x, t):
        return function(t).gather(-1, x.round().long().expand(*t.shape[:-1], 1))[..., 0]

    return curve, np.arange(float(r))


def signs(rng, r, noise, rotate=False):
    """Only squares are measured: 2ʳ modes, weighted by an off-centre prior."""
    rotation = stats.ortho_group.rvs(r, random_state=rng) if rotate else np.eye(r)
    modes = product(*[(size, -size) for size in rng.uniform(0.5, 1.2, r)]) @ rotation
    prior = {i: (rng.uniform(-0.3, 0.3), 1.0) for i in range(r)}
    turn = torch.tensor(rotation.T)
    return Problem(*in_turn(lambda t: (t @ turn).square(), r), [(-3, 3)] * r, modes, noise, prior)


def uneven(rng, r, noise, **options):
    """One root of each parameter is several times steeper, and so narrower and lighter."""
    steep, size = rng.uniform(2, 8, r), rng.uniform(0.4, 0.9, r)
    slope = torch.tensor(steep)
    modes = product(*zip(size, -size / steep, strict=True))
    return Problem(
        *in_turn(lambda t: t.maximum(-slope * t), r), [(-1, 1)] * r, modes, noise, **options
    )


def mirrored(rng, steep, noise, **options):
    """A source at ±z from a line of sensors. A negative position counts `steep` times."""
    x, (position, depth) = np.linspace(0, 2, 12), rng.uniform([0.6, 0.4], [1.2, 0.8])

    def curve(x, t):
        along = t[..., 0].maximum(-steep * t[..., 0])
        return 1 / (1 + (x[..., 0] - along).square() + t[..., 1].square())

    modes = product((position, -position / steep), (depth, -depth))
    return Problem(curve, x, [(-2, 2), (-1, 1)], modes, noise, **options)


def phases(rng, r, turns, noise):
    """The cosine of each parameter, over several turns."""
    roots = [
        [2 * np.pi * k + a for k in range(turns) for a in (angle, 2 * np.pi - angle)]
        for angle in rng.uniform(0.8, 2.3, r)
    ]
    return Problem(*in_turn(torch.cos, r), [(0, 2 * np.pi * turns)] * r, product(*roots), noise)


def frequencies(rng, r, top, points, noise, **options):
    """A sum of sines whose labels can be switched."""
    x = np.linspace(0, 1, points)
    truth = top * (np.arange(r) + rng.uniform(0.3, 0.8, r)) / r

    def curve(x, t):
        return (t * x).sin().sum(-1)

    return Problem(curve, x, [(1, top)] * r, orderings(*truth), noise, **options)


def aliases(rng, count, noise, **options):
    """A cosine sampled once a second, under a prior that favours some of its aliases."""
    x, base = np.arange(1.0, 9), rng.uniform(0.8, 2.3)
    roots = [2 * np.pi * k + sign * base for k in range(-count, count + 1) for sign in (1, -1)]
    width = count * np.pi / 5
    prior = {0: (rng.uniform(-1, 1) * width / 2, width)}
    modes = np.array(sorted(roots, key=abs))[:, None]
    return Problem(
        lambda x, t: (t * x).cos()[..., 0],
        x,
        [(-5 * width, 5 * width)],
        modes,
        noise,
        prior,
        **options,
    )


def needle(rng, top, noise, **options):
    """A frequency and phase from irregular times: two narrow modes among hundreds of false ones."""
    x = np.sort(rng.uniform(0, 10, 25))
    frequency, phase = rng.uniform(0.3, 0.9) * top, rng.uniform(0.5, 2.5)
    modes = np.array([[frequency, phase], [-frequency, -phase]])

    def curve(x, t):
        return (t[..., :1] * x + t[..., 1:]).cos()[..., 0]

    return Problem(curve, x, [(-top, top), (-np.pi, np.pi)], modes, noise, **options)


def decays(rng, r, noise, **options):
    """A sum of exponentials, under priors that mildly prefer one ordering."""
    x, truth = np.logspace(-2, 1, 30), 1.6 * np.arange(r) + rng.uniform(-1, -0.6, r)
    prior = {i: (truth.mean() + 0.3 * (i - r / 2), 1.5) for i in range(r)}

    def curve(x, t):
        return (-t.exp() * x).exp().sum(-1)

    return Problem(curve, x, [(-6, 9)] * r, orderings(*truth), noise, prior, **options)


def peaks(rng, count, noise, heights=True, **options):
    """A spectrum of interchangeable peaks, each with a position and perhaps a height."""
    x = np.linspace(0, 1, 40)
    positions = (np.arange(count) + rng.uniform(0.3, 0.7, count)) / count
    members = list(zip(positions, rng.uniform(0.7, 1.7, count), strict=True))

    def curve(x, t):
        position, height = (t[..., ::2], t[..., 1::2]) if heights else (t, 1.0)
        return (height * (-(((x - position) / 0.05) ** 2) / 2).exp()).sum(-1)

    ranges = [(0, 1), (0.3, 2)] * count if heights else [(0, 1)] * count
    return Problem(
        curve, x, ranges, orderings(*(members if heights else positions)), noise, **options
    )


UNKNOWN = {"unknown_noise": True}
PROBLEMS = [
    *[
        (signs, (r, noise), {})
        for r, noise in zip(range(1, 7), (1e-5, 0.02, 1e-4) * 2, strict=True)
    ],
    *[(signs, (r, 1e-3, True), {}) for r in (2, 3, 4, 6)],
    *[(uneven, (r, 2e-3), {}) for r in (1, 2, 3, 5, 6)],
    *[(phases, each, {}) for each in ((1, 4, 0.01), (1, 32, 0.01), (2, 2, 0.02), (2, 4, 1e-3))],
    (phases, (3, 2, 0.01), {}),
    *[
        (frequencies, each, {})
        for each in ((2, 40, 30, 0.05), (3, 40, 30, 0.05), (4, 60, 40, 0.05))
    ],
    *[(frequencies, each, {}) for each in ((2, 200, 100, 0.1), (3, 100, 60, 0.01))],
    *[(frequencies, (r, 40, 30, 0.05), UNKNOWN) for r in (2, 3)],
    *[(aliases, (count, 0.05), {}) for count in (4, 12, 30)],
    (aliases, (8, 0.1), UNKNOWN),
    *[(needle, (top, 0.1), {}) for top in (10, 40, 150)],
    *[(needle, (top, 0.1), UNKNOWN) for top in (10, 40)],
    *[(decays, each, {}) for each in ((2, 0.01), (3, 0.003), (4, 1e-3))],
    (decays, (3, 0.003), UNKNOWN),
    *[(peaks, (count, 0.03), {}) for count in (2, 3)],
    *[(peaks, (count, 0.03, False), {}) for count in (2, 3, 4)],
    *[(peaks, (count, 0.05), UNKNOWN) for count in (2, 3)],
    *[(mirrored, (steep, 0.003), UNKNOWN) for steep in (2, 4, 8)],
]


def one_problem(number, seed, sampler="chains"):
    family, arguments, options = PROBLEMS[number]
    rng = np.random.default_rng([number, seed])
    problem = family(rng, *arguments, **options)
    if sampler == "quadrature" and len(problem.ranges) > 3:
        return []
    y = problem.measure(rng)
    draws, weight, modes = problem.reference(y, rng)
    name = f"{family.__name__}{arguments}" + ", unknown noise" * bool(options)
    row, began = {"problem": name, "modes": modes, "refused": True}, time.perf_counter()
    try:
        posterior = problem.calibrate(y, sampler=sampler, seed=seed, progress=False)
    except gc.ConvergenceError:
        return [row | {"time": time.perf_counter() - began}]
    row |= {"refused": False, "time": time.perf_counter() - began}
    row["particles"] = getattr(getattr(posterior, "record", None), "particles", None)
    return [row | {"error": worst_probability(posterior.samples.numpy(), draws, weight)}]


def weights(options):
    """Every problem under every seed, which sets its truth, its data and the sampler's draws."""
    seeds = range(options.first, options.first + options.seeds)
    keys = [(n, seed, options.sampler) for seed in seeds for n in range(len(PROBLEMS))]
    found = resumable(one_problem, keys, options, "multimodal")
    figures = {"modes": "max", "refused": "sum", "error": "max", "particles": "max", "time": "mean"}
    show(found.groupby("problem", sort=False).agg(figures))
    summary = {
        "runs": len(found),
        "refused": found["refused"].sum(),
        "off by over 0.1": (found["error"] > 0.1).sum(),
        "worst error": found["error"].max(),
        "median seconds": found["time"].median(),
        "most seconds": found["time"].max(),
    }
    show(pd.Series(summary))


if __name__ == "__main__":
    command_line(
        __doc__,
        {"weights": weights},
        first=(200, "the first seed; the sampler's constants were chosen on those below 200"),
        seeds=(3, "for each problem"),
        sampler=("chains", "as in `calibrate`"),
    )
