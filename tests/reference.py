"""Plain dense formulas and closed forms. Nothing here uses gpcalib's numerics."""

import numpy as np
import torch
from pyro.distributions import Normal

import gpcalib as gc


def close(found, expected, tolerance=1e-8):
    """Agreement to within a share of the largest expected value."""
    found, expected = (
        np.asarray(t.detach().cpu() if torch.is_tensor(t) else t, float) for t in (found, expected)
    )
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def within(found, expected, stderr, sigmas=4.5):
    found, expected, stderr = (np.asarray(t, float) for t in (found, expected, stderr))
    assert (np.abs(found - expected) <= sigmas * stderr).all(), (found, expected, stderr)


def matches(posterior, mean, covariance):
    """Within the Monte Carlo error that the posterior's own effective sample size implies."""
    sd, ess = np.sqrt(np.diag(covariance)), posterior.ess.numpy()
    within(posterior.mean, mean, sd / np.sqrt(ess))
    within(posterior.covariance, covariance, np.outer(sd, sd) * np.sqrt(2 / ess.min()))


def spatial(family, a, b, lengthscale):
    s = np.sqrt((((a[:, None] - b[None]) / lengthscale) ** 2).sum(-1))
    if family == "rbf":
        return np.exp(-(s**2) / 2)
    return (1 + 5**0.5 * s + 5 * s**2 / 3) * np.exp(-(5**0.5) * s)


def condition(mean, covariance, seen, values):
    """A Gaussian given its entries `seen`."""
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen]).T
    return mean + gain @ (values - mean[seen]), covariance - gain @ covariance[seen]


def kriging(correlate, basis, z, y, nugget, new):
    """Universal kriging: the mean, the covariance that multiplies Σ, and the scatter."""
    inverse = np.linalg.inv(correlate(z, z) + nugget * np.eye(len(z)))
    h, cross = basis(z), correlate(new, z)
    gram = h.T @ inverse @ h
    coefficients = np.linalg.solve(gram, h.T @ inverse @ y)
    residual, doubt = y - h @ coefficients, basis(new) - cross @ inverse @ h
    covariance = (
        correlate(new, new) - cross @ inverse @ cross.T + doubt @ np.linalg.solve(gram, doubt.T)
    )
    return (
        basis(new) @ coefficients + cross @ inverse @ residual,
        covariance,
        residual.T @ inverse @ residual,
    )


class Linear:
    """y = cos(ωx + φ) θ + x, with a normal prior and fixed hyperparameters: all is Gaussian.

    Vectors are stacked setting by setting, like `y.ravel()`.
    """

    def __init__(self, r=2, m=3, n=5, noise=0.1, sd=0.2, correlation=0.4, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        self.r, self.m, self.x = r, m, np.linspace(0, 1, n)[:, None]
        self.frequency, self.phase = rng.uniform(1, 9, (m, r)), rng.uniform(0, 6, (m, r))
        self.loc, self.scale = rng.normal(size=r), rng.uniform(0.5, 2, r)
        self.noise, self.sd = noise * rng.uniform(0.7, 1.4, m), sd * rng.uniform(0.7, 1.4, m)
        self.sigma = np.outer(self.sd, self.sd) * np.where(np.eye(m), 1, correlation)
        self.names = [f"y{j}" for j in range(m)]
        ranges = {
            f"t{i}": (self.loc[i] - 4 * s, self.loc[i] + 4 * s) for i, s in enumerate(self.scale)
        }
        self.emulator = gc.as_emulator(
            self, inputs={"x": (0, 1)}, parameters=ranges, responses=self.names
        )
        self.model = gc.CalibrationModel(
            self.emulator,
            prior={f"t{i}": Normal(*torch.tensor([self.loc[i], self.scale[i]])) for i in range(r)},
            discrepancy=gc.Discrepancy(sd=self.sd, correlation=correlation, lengthscale=0.4),
            noise_sd=self.noise,
        )

    def __call__(self, x, theta):
        slopes = torch.cos(x[..., None] * x.new_tensor(self.frequency) + x.new_tensor(self.phase))
        return (slopes * theta[..., None, :]).sum(-1) + x

    def joint(self, x):
        """The Gaussian of θ, then δ, then reality, then measurements, at `x`."""
        size = len(x) * self.m
        slopes = np.cos(x[..., None] * self.frequency + self.phase).reshape(size, self.r)
        one, none = np.eye(size), np.zeros((size, size))
        mapping = np.block(
            [
                [np.eye(self.r), np.zeros((self.r, 2 * size))],
                [0 * slopes, one, none],
                [slopes, one, none],
                [slopes, one, one],
            ]
        )
        sources = np.diag(np.r_[self.scale**2, np.zeros(size), np.tile(self.noise**2, len(x))])
        smooth = slice(self.r, self.r + size)
        sources[smooth, smooth] = np.kron(spatial("rbf", x, x, 0.4), self.sigma)
        offset = np.r_[np.zeros(self.r + size), np.tile(x.repeat(self.m), 2)]
        return mapping[:, : self.r] @ self.loc + offset, mapping @ sources @ mapping.T

    def given(self, x, y):
        """`joint`, given the entries of `y` that are not NaN."""
        seen = np.isfinite(y.ravel())
        return condition(*self.joint(x), self.r + 2 * y.size + seen.nonzero()[0], y.ravel()[seen])

    def posterior(self, x, y):
        mean, covariance = self.given(x, y)
        return mean[: self.r], covariance[: self.r, : self.r]

    def covariance(self, x, responses):
        y = np.full((len(x), self.m), np.nan)
        y[:, list(responses)] = 0
        return self.posterior(x, y)[1]

    def trace(self, x, responses):
        return (np.diag(self.covariance(x, responses)) / self.scale**2).sum()

    def measure(self, x):
        draw = self.rng.multivariate_normal(*self.joint(x), method="eigh", check_valid="ignore")
        return draw[-len(x) * self.m :].reshape(-1, self.m)


def function_model(function, parameters, responses, inputs=None, **options):
    emulator = gc.as_emulator(function, inputs=inputs, parameters=parameters, responses=responses)
    return gc.CalibrationModel(emulator, **({"discrepancy": None} | options))


def grid_moments(grid, log_density):
    """The mean and covariance of a density on `count x r` evenly spaced points."""
    weight = np.exp(log_density - log_density.max())
    weight /= weight.sum()
    mean = weight @ grid
    return mean, (weight * (grid - mean).T) @ (grid - mean)
