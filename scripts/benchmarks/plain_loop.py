"""The paper's recipe on the beam, twice: as a plain NumPy and SciPy loop, and through gpcalib.

The loop shares no numerical code with gpcalib. It is the speed baseline and an independent check.
"""

import time

import numpy as np
import torch
from scipy import linalg, optimize

import gpcalib as gc

BEAM = gc.problems.Beam()
VARIANCE, ROUGHNESS = 1.11e-7, 2.0  # the paper's discrepancy, in each response's own units
NUGGET, NODES = 1e-8, 128


def recipe_model(responses):
    """One RBF emulator for just these responses, with the paper's beliefs about the discrepancy."""
    runs, responses = BEAM.runs, list(responses)
    options = {
        "kernel": "rbf",
        "groups": "shared",
        "nugget": NUGGET,
        "stochastic": True,
        "plain": True,
    }
    emulator = gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[responses], **options)
    discrepancy = gc.Discrepancy(
        sd=VARIANCE**0.5, correlation=0, lengthscale=(2 * ROUGHNESS) ** -0.5, mean="constant"
    )
    noise_sd = {name: BEAM.noise_sd[name] for name in responses}
    return gc.CalibrationModel(emulator, discrepancy=discrepancy, noise_sd=noise_sd)


def gaussian(left, right, roughness):
    return np.exp(-np.square(left[:, None, :] - right[None, :, :]) @ np.atleast_1d(roughness))


class Loop:
    """One pair of responses, standardised, with force and modulus on the unit scale."""

    def __init__(self, pair):
        runs = BEAM.runs[list(pair)]
        self.sites = ((BEAM.runs[["force", "modulus"]] - [1300, 150]) / [1000, 150]).to_numpy()
        self.centre, self.spread = runs.mean().to_numpy(), runs.std().to_numpy()
        self.outputs = ((runs - self.centre) / self.spread).to_numpy()
        self.forces = np.linspace(0, 1, 11)[:, None]
        self.log_noise = np.log([BEAM.noise_sd[name] for name in pair] / self.spread)
        tries = [
            optimize.minimize(self.module_1, [s, s], bounds=[(-6, 4)] * 2) for s in (-2, 0, 1.5)
        ]
        self.module_1(min(tries, key=lambda found: found.fun).x)

        abscissae, weights = np.polynomial.legendre.leggauss(NODES)
        self.grid, self.grid_weights = 0.5 + abscissae / 2, weights / 2
        at_nodes = [self.emulate(theta) for theta in self.grid]
        offsets = 100 * np.kron(np.eye(2), np.ones((11, 11)))
        self.node_means = np.array([mean for mean, _ in at_nodes])
        self.node_covariances = np.array([covariance + offsets for _, covariance in at_nodes])
        self.average_mean = np.average(self.node_means, 0, self.grid_weights)
        self.average_covariance = np.average(self.node_covariances, 0, self.grid_weights)

    def module_1(self, log_roughness):
        """Restricted maximum likelihood, through the bordered kriging system."""
        self.roughness, count = np.exp(log_roughness), len(self.sites)
        system = np.ones((count + 1, count + 1))
        system[:count, :count] = gaussian(self.sites, self.sites, self.roughness) + NUGGET * np.eye(
            count
        )
        system[count, count] = 0
        self.system = linalg.lu_factor(system)
        self.dual = linalg.lu_solve(self.system, np.vstack([self.outputs, [0, 0]]))
        self.sigma = self.outputs.T @ self.dual[:count] / (count - 1)
        return (count - 1) / 2 * np.linalg.slogdet(self.sigma)[1] + np.linalg.slogdet(system)[1]

    def emulate(self, theta):
        points = np.insert(self.forces, 1, theta, axis=1)
        border = np.insert(gaussian(points, self.sites, self.roughness), len(self.sites), 1, axis=1)
        left = gaussian(points, points, self.roughness) - border @ linalg.lu_solve(
            self.system, border.T
        )
        return (border @ self.dual).ravel("F"), np.kron(self.sigma, left + 1e-9 * np.eye(11))

    def errors(self, hyperparameters):
        """From two log sds, the correlation's atanh, log ω, and two log noise sds."""
        first, second, angle, log_roughness = hyperparameters[:4]
        shared = np.exp(first + second) * np.tanh(angle)
        sigma = [[np.exp(2 * first), shared], [shared, np.exp(2 * second)]]
        smooth = np.kron(sigma, gaussian(self.forces, self.forces, np.exp(log_roughness)))
        return smooth + np.diag(np.repeat(np.exp(2 * hyperparameters[4:]), 11))

    def modules_2_and_3(self, y):
        """The posterior mean and variance of θ."""
        misfit = y - self.average_mean

        def loss(hyperparameters):
            factor = linalg.cho_factor(self.average_covariance + self.errors(hyperparameters))
            return (
                np.log(factor[0].diagonal()).sum() + misfit @ linalg.cho_solve(factor, misfit) / 2
            )

        start = np.r_[np.log([0.1, 0.1]), 0, np.log(2), self.log_noise]
        limits = [(-9, 2.5), (-9, 2.5), (-4, 4), (-4, 6), (-9, 1), (-9, 1)]
        estimate = optimize.minimize(loss, start, bounds=limits, options={"eps": 1e-5}).x
        covariances, misfits = self.node_covariances + self.errors(estimate), y - self.node_means
        solved = np.linalg.solve(covariances, misfits[:, :, None])[:, :, 0]
        deviance = np.einsum("ij,ij->i", misfits, solved) + np.linalg.slogdet(covariances)[1]
        weights = self.grid_weights * np.exp((deviance.min() - deviance) / 2)
        mean = np.average(self.grid, weights=weights)
        return mean, np.average((self.grid - mean) ** 2, weights=weights)

    def posterior_sd(self, measured):
        return (
            150
            * self.modules_2_and_3(((measured - self.centre) / self.spread).ravel("F"))[1] ** 0.5
        )

    def run(self, replicates, seed=0):
        """Each replicate's posterior variance in GPa², and the seconds that they all took."""
        rng, variances, began = np.random.default_rng(seed), [], time.perf_counter()
        stated = np.r_[np.log(VARIANCE**0.5 / self.spread), 0, np.log(ROUGHNESS), self.log_noise]
        for _ in range(replicates):
            mean, covariance = self.emulate(rng.random())
            y = mean + np.linalg.cholesky(covariance + self.errors(stated)) @ rng.standard_normal(
                22
            )
            variances.append(150**2 * self.modules_2_and_3(y)[1])
        return torch.tensor(variances), time.perf_counter() - began
