"""Random calibration problems whose simulators and discrepancies are no Gaussian process draws."""

import torch
from scipy.stats import qmc

import gpcalib as gc

SHAPES = {
    "linear": lambda u: u,
    "decay": lambda u: torch.exp(-1.5 * u),
    "saturating": lambda u: torch.tanh(2.5 * u),
    "wave": lambda u: torch.sin(2.5 * u),
    "power": lambda u: (1.6 + u).abs() ** 2.5,
    "reciprocal": lambda u: 1 / (2.2 + u),
    "yielding": lambda u: 0.5 * u + torch.nn.functional.softplus(u, beta=12),
}
FLAWS = ("offset", "trend", "kink", "omitted physics", "drift")


class Problem:
    """Each response is a sum of two nonlinear terms in x and θ, which both lie in the unit cube.

    Sizes that are not given are drawn. A share `folded` of the responses cannot tell θ's first
    parameter from its mirror image, which makes posteriors bimodal. `related` responses depend
    on much the same combinations of x and θ, as those of one physical system do.
    """

    def __init__(self, seed, *, d=None, r=None, m=None, folded=0.0, related=False):
        self.seed, self.generator = seed, torch.Generator().manual_seed(seed)
        self.d, self.r = d or self.integer(1, 2), r or self.integer(1, 3)
        self.m = m or self.integer(1, 4)
        names = list(SHAPES)
        self.shapes = [[names[self.integer(0, 6)] for _ in range(2)] for _ in range(self.m)]
        self.by_x = self.normal(self.m, 2, self.d)
        self.by_theta = self.normal(self.m, 2, self.r) * self.uniform(self.m, 2, self.r)
        total = self.by_x.abs().sum(-1, True) + self.by_theta.abs().sum(-1, True)
        self.by_x, self.by_theta = 2.6 * self.by_x / total, 2.6 * self.by_theta / total
        if related:
            for weights in (self.by_x, self.by_theta):
                weights[1:] = 0.7 * weights[0] + 0.3 * weights[1:]
        self.folded = (self.uniform(self.m) < folded).tolist()
        self.gains = torch.ones(self.m, 2, dtype=torch.float64)
        probe = self.uniform(2000, self.d), self.uniform(2000, self.r)
        self.gains = self.normal(self.m, 2).sign() * (0.3 + self.uniform(self.m, 2))
        self.gains /= self.terms(*probe).std(0)
        self.spread = self.simulate(*probe).std(0)
        self.responses = [f"y{j}" for j in range(self.m)]
        self.noise_sd = self.spread * 0.01 * 5 ** self.uniform(self.m)
        self.plan = self.design(self.integer(5, 12) * self.d, self.d)

    def integer(self, low, high):
        return int(torch.randint(low, high + 1, (), generator=self.generator))

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def design(self, count, dimension):
        return torch.tensor(
            qmc.LatinHypercube(dimension, seed=self.integer(0, 2**30)).random(count)
        )

    def terms(self, x, theta):
        """`... x m x 2`."""
        x, theta = x - 0.5, theta - 0.5
        mirror = torch.cat([4 * theta[..., :1].square() - 0.5, theta[..., 1:]], -1)
        slopes = self.by_theta.flatten(0, 1).mT
        u = theta @ slopes
        if any(self.folded):
            u = torch.where(torch.tensor(self.folded).repeat_interleave(2), mirror @ slopes, u)
        u = (u + x @ self.by_x.flatten(0, 1).mT).movedim(-1, 0).contiguous()
        names = [name for pair in self.shapes for name in pair]
        columns = [SHAPES[name](column) for name, column in zip(names, u, strict=True)]
        return torch.stack(columns, -1).unflatten(-1, (self.m, 2))

    def simulate(self, x, theta):
        terms = self.terms(x, theta) * self.gains
        return terms[..., 0] + terms[..., 1]

    def exact_emulator(self):
        return gc.as_emulator(
            self.simulate,
            inputs={f"x{i}": (0, 1) for i in range(self.d)},
            parameters={f"theta{i}": (0, 1) for i in range(self.r)},
            responses=self.responses,
        )

    def runs(self):
        """From 8 to 15 Latin hypercube runs for each column."""
        points = self.design(self.integer(8, 15) * (self.d + self.r), self.d + self.r)
        x, theta = points.split([self.d, self.r], -1)
        return x, theta, self.simulate(x, theta)

    def reality(self, flaw, size):
        """A true θ, and a noisy experiment. δ's root mean square is `size` of each spread.

        Omitted physics is one shape in x that multiplies every response, so it is correlated
        between them. Drift makes θ itself change past some setting, as when a material yields.
        The other flaws are drawn afresh for each response.
        """
        theta = 0.05 + 0.9 * self.uniform(self.r)
        count = 1 if flaw in ("omitted physics", "drift") else self.m
        direction = torch.nn.functional.normalize(self.normal(self.d, count), dim=0)
        knot, sign = 0.5 * self.uniform(count) - 0.25, self.normal(count).sign()

        heading = 0.3 * self.normal(self.r).tanh()

        def simulated(x):
            return self.simulate(x, theta.expand(len(x), -1))

        def shape(x):
            u = (x - 0.5) @ direction - knot
            if flaw == "drift":
                return self.simulate(x, theta + u.clamp_min(0) * heading) - simulated(x)
            if flaw == "omitted physics":
                return sign * torch.exp(2 * u) * (simulated(x) - floor)
            return sign * {"offset": 1 + 0 * u, "trend": u, "kink": u.clamp_min(0)}[flaw]

        probe = self.uniform(1000, self.d)
        floor = simulated(probe).amin(0)
        scale = size * self.spread / shape(probe).square().mean(0).sqrt()

        def measure(x):
            return simulated(x) + scale * shape(x) + self.noise_sd * self.normal(len(x), self.m)

        return theta, measure
