import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import gpcalib as gc
from gpcalib.samplers import chains
from tests.reference import (
    Linear,
    close,
    function_model,
    grid_moments,
    kriging,
    matches,
    spatial,
    within,
)


def identity_model(r=1, low=0.0, high=1.0, **options):
    ranges = {f"t{i}": (low, high) for i in range(r)}
    return function_model(lambda x, t: t, ranges, [f"y{i}" for i in range(r)], **options)


@pytest.mark.parametrize("noise", [30, 1e-3])
@pytest.mark.parametrize("r", range(1, 7))
def test_linear_gaussian_closed_form(r, noise):
    problem = Linear(r, noise=noise, sd=noise)
    y = problem.measure(problem.x)
    posterior = gc.calibrate(problem.model, problem.x, y)
    matches(posterior, *problem.posterior(problem.x, y))
    assert posterior.ess.min() >= 1600
    assert posterior.r_hat.max() <= 1.01


@pytest.mark.parametrize(
    ("sampler", "r", "noise"), [("nuts", 2, 0.1), ("quadrature", 1, 1e-4), ("quadrature", 2, 0.01)]
)
def test_other_samplers(sampler, r, noise):
    problem = Linear(r, noise=noise, sd=noise)
    y = problem.measure(problem.x)
    posterior = gc.calibrate(
        problem.model, problem.x, y, sampler=sampler, ess=150 if sampler == "nuts" else 1600
    )
    mean, covariance = problem.posterior(problem.x, y)
    matches(posterior, mean, covariance)
    within(
        posterior.samples.std(0),
        np.sqrt(np.diag(covariance)),
        posterior.sd / (2 * posterior.ess).sqrt(),
    )
    if sampler == "quadrature":
        close(posterior.covariance, covariance, 1e-3)


@pytest.mark.parametrize("sampler", ["chains", "quadrature"])
def test_uncertain_hyperparameters_are_integrated_over(sampler):
    x, y = np.array([0.0, 0.5, 0.5, 1]), np.array([0.3, 0.9, 1.0, 1.1])
    stated = {
        "discrepancy": gc.Discrepancy(sd=dist.LogNormal(-2.0, 1.0), lengthscale=0.5),
        "noise_sd": dist.Uniform(0.02, 0.3),
    }
    model = function_model(lambda x, t: t * (1 + x), {"t": (0, 1)}, ["y"], {"x": (0, 1)}, **stated)
    theta, middle = (np.arange(300)[:, None] + 0.5) / 300, (np.arange(40) + 0.5) / 40
    smooth = spatial("rbf", x[:, None], x[:, None], 0.5)
    density = sum(
        stats.multivariate_normal(cov=sd**2 * smooth + noise**2 * np.eye(4)).pdf(
            y - theta * (1 + x)
        )
        for sd in np.exp(stats.norm(-2).ppf(middle))
        for noise in 0.02 + 0.28 * middle
    )
    matches(gc.calibrate(model, x, y, sampler=sampler), *grid_moments(theta, np.log(density)))


@pytest.mark.parametrize("noise", [0.02, 1e-5])
def test_two_modes_get_their_weights(noise):
    prior = {"t": dist.Normal(0.4, 1.0)}
    model = function_model(
        lambda x, t: t.square(), {"t": (-3, 3)}, ["y"], prior=prior, noise_sd=noise
    )
    posterior = gc.calibrate(model, None, [1.0])
    share = 1 / (1 + np.exp(-0.8))
    within(
        (posterior.samples > 0).double().mean(),
        share,
        (share * (1 - share) / posterior.ess[0]) ** 0.5,
    )


def test_a_curved_ridge():
    model = function_model(
        lambda x, t: t.prod(-1, True), {"a": (0.2, 1), "b": (0.2, 1)}, ["y"], noise_sd=0.003
    )
    grid = np.stack(np.meshgrid(*[0.2 + 0.8 * (np.arange(1500) + 0.5) / 1500] * 2), -1).reshape(
        -1, 2
    )
    matches(
        gc.calibrate(model, None, [0.3]),
        *grid_moments(grid, stats.norm.logpdf(0.3, grid.prod(1), 0.003)),
    )


def test_many_dimensions_use_trajectories(monkeypatch):
    problem = Linear(20, m=6, n=8, correlation=0)
    y = problem.measure(problem.x)
    kernel = gc.ManyChains(gc.calibration_program(problem.model, problem.x, y), copies=8)
    monkeypatch.setattr(chains, "_AMPLE_RATE", 2)
    mcmc = pyro.infer.MCMC(kernel, 30, 10, disable_progbar=True)
    mcmc.run()
    assert kernel.chains.steering
    mean, covariance = problem.posterior(problem.x, y)
    white = (mcmc.get_samples()["theta"].numpy() - mean) / np.sqrt(np.diag(covariance))
    for moment, expected in ((white.mean(0), 0), ((white**2).mean(0), 1)):
        within(moment.mean(0), expected, moment.std(0) / 128**0.5)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_truth_at_a_bound_in_any_units(unit):
    posterior = gc.calibrate(identity_model(high=unit, noise_sd=0.01 * unit), None, [1.005 * unit])
    expected = stats.truncnorm(-100.5, -0.5, 1.005 * unit, 0.01 * unit)
    matches(posterior, [expected.mean()], [[expected.var()]])


def test_minute_noise_with_eight_runs():
    z, x = stats.qmc.LatinHypercube(2, seed=0).random(8), np.linspace(0.1, 0.9, 5)
    emulator = gc.fit_emulator(z[:, :1], z[:, 1:], np.sin(z[:, 0] + 2 * z[:, 1]) + 2 * z[:, 1])
    y = np.sin(x + 0.8) + 0.8
    for discrepancy in (None, gc.Discrepancy()):
        model = gc.CalibrationModel(emulator, discrepancy=discrepancy, noise_sd=1e-8)
        posterior = gc.calibrate(model, x, y)
        within(posterior.mean, 0.4, posterior.sd, 3)
        assert posterior.sd < 0.1
    exact = gc.calibrate(identity_model(noise_sd=1e-8), None, [0.4])
    matches(exact, [0.4], [[1e-16]])


PRIORS = {
    "beta": (dist.Beta(2.0, 5.0), stats.beta(2, 5).logpdf),
    "gamma": (torch.distributions.Gamma(3.0, 8.0), stats.gamma(3, scale=1 / 8).logpdf),
    "student": (dist.StudentT(3.0, 0.5, 0.1), stats.t(3, 0.5, 0.1).logpdf),
    "one-element batch": (dist.Normal(torch.tensor([0.5]), 0.2), stats.norm(0.5, 0.2).logpdf),
    "transformed": (
        dist.TransformedDistribution(
            dist.Beta(1.0, 1.0), [dist.transforms.AffineTransform(0.2, 0.5)]
        ),
        stats.uniform(0.2, 0.5).logpdf,
    ),
    "mixture": (
        dist.MixtureSameFamily(
            dist.Categorical(torch.tensor([0.3, 0.7])), dist.Normal(torch.tensor([0.2, 0.8]), 0.05)
        ),
        lambda t: np.log(
            0.3 * stats.norm.pdf(t, 0.2, 0.05) + 0.7 * stats.norm.pdf(t, 0.8, 0.05) + 1e-300
        ),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_any_prior_also_after_saving(name, tmp_path):
    prior, log_density = PRIORS[name]
    model = identity_model(prior={"t0": prior}, noise_sd=0.2)
    gc.save(model, tmp_path / "model")
    model = gc.load(tmp_path / "model", source=model.emulator.source)
    grid = np.linspace(-1, 2, 30_000)
    expected = grid_moments(grid[:, None], log_density(grid) + stats.norm.logpdf(0.4, grid, 0.2))
    matches(gc.calibrate(model, None, [0.4]), *expected)


def test_joint_priors_constraints_and_fixed_parameters():
    grid = np.stack(np.meshgrid(*[(np.arange(600) + 0.5) / 600] * 2), -1).reshape(-1, 2)
    fit = stats.norm.logpdf([0.55, 0.45], grid, 0.1).sum(1)
    covariance = torch.tensor([[0.01, 0.008], [0.008, 0.01]])
    joint = identity_model(
        2, prior=dist.MultivariateNormal(torch.full((2,), 0.5), covariance), noise_sd=0.1
    )
    expected = grid_moments(
        grid, fit + stats.multivariate_normal([0.5, 0.5], covariance).logpdf(grid)
    )
    matches(gc.calibrate(joint, None, [0.55, 0.45]), *expected)

    ordered = identity_model(2, noise_sd=0.1, constraint=lambda p: p["t0"] < p["t1"])
    posterior = gc.calibrate(ordered, None, [0.55, 0.45])
    matches(posterior, *grid_moments(grid, np.where(grid[:, 0] < grid[:, 1], fit, -np.inf)))
    assert (posterior.samples.diff() > 0).all()

    fixed = gc.calibrate(identity_model(2, prior={"t0": 0.3}, noise_sd=0.1), None, [0.55, 0.45])
    matches(fixed, [0.3, 0.45], np.diag([0, 0.01]))

    simplex = identity_model(3, prior=dist.Dirichlet(torch.tensor([2.0, 3, 5])), noise_sd=1e3)
    matches(
        gc.calibrate(simplex, None, [0.3] * 3),
        stats.dirichlet([2, 3, 5]).mean(),
        stats.dirichlet([2, 3, 5]).cov(),
    )


def test_full_method_against_a_grid_over_the_joint_likelihood():
    z = np.linspace(0, 1, 7)[:, None]
    runs, y, noise = np.sin(2.5 * z) + 2 * z, 1.5, 0.01
    emulator = gc.fit_emulator(None, z, runs, nugget=1e-6)
    posterior = gc.calibrate(
        gc.CalibrationModel(emulator, discrepancy=None, noise_sd=noise), None, [y], method="full"
    )
    theta, density = np.linspace(0.28, 0.42, 300)[:, None], 0
    variance_levels = stats.chi2(6).ppf((np.arange(60) + 0.5) / 60)
    for raw in np.linspace(-3, 5, 60):

        def correlate(a, b, raw=raw):
            return spatial("matern52", a, b, np.exp(raw))

        mean, covariance, scatter = kriging(correlate, np.ones_like, z, runs, 1e-6, theta)
        matrix = correlate(z, z) + 1e-6 * np.eye(7)
        evidence = scatter**-3 / np.sqrt(np.linalg.det(matrix) * np.linalg.inv(matrix).sum())
        sd = np.sqrt((np.diag(covariance)[:, None] + 1e-6) * scatter / variance_levels + noise**2)
        density += (
            stats.norm.pdf(raw, np.log(0.7), 1.5)
            * evidence[0, 0]
            * stats.norm.pdf(y, mean, sd).mean(1)
        )
    matches(posterior, *grid_moments(theta, np.log(density)))
    assert posterior.draws["emulator0_correlation"][..., 0].std() > 0.2
    within(posterior.predict().mean, y, noise)


def test_full_method_predicts_an_unmeasured_group(beam, beam_model):
    y = beam.measure()[["angle"]]
    full, fitted = (
        gc.calibrate(beam_model, beam.plan, y, method=m, ess=200).predict([2000.0])
        for m in ("full", "bayes")
    )
    within(full.mean, fitted.mean, fitted.sd, 1)


def test_extending_the_program_under_our_sampler_and_pyros():
    program = gc.calibration_program(
        identity_model(1, -4, 4, prior=dist.Normal(0.0, 1.0), noise_sd=1.0), None, [1.0]
    )

    def extended():
        theta = program()["theta"][..., 0]
        bias = pyro.sample("bias", dist.Normal(torch.tensor(0.0).double(), 1.0))
        pyro.sample("gauge", dist.Normal(theta + bias, 1.0), obs=torch.tensor(3.0))

    chains = gc.sample(extended)
    within(chains.draws["theta"].mean(), 1, (0.4 / chains.ess["theta"]) ** 0.5)
    within(chains.draws["theta"].var(), 0.4, 0.4 * (2 / chains.ess["theta"]) ** 0.5)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        mcmc = pyro.infer.MCMC(pyro.infer.NUTS(extended), 250, 60, disable_progbar=True)
        mcmc.run()
    within(
        mcmc.get_samples()["theta"].mean(), 1, (0.4 / mcmc.diagnostics()["theta"]["n_eff"]) ** 0.5
    )


def test_ranks_are_uniform_for_data_from_the_model():
    stated = {
        "discrepancy": gc.Discrepancy(sd=dist.LogNormal(-2.0, 0.7), lengthscale=0.5),
        "noise_sd": 0.03,
    }
    model = function_model(
        lambda x, t: (3 * t * x).sin() + t, {"t": (0, 1)}, ["y"], {"x": (0, 1)}, **stated
    )
    x, rng, ranks = np.linspace(0, 1, 5)[:, None], np.random.default_rng(0), []
    for seed in range(60):
        theta, sd = rng.random(), rng.lognormal(-2, 0.7)
        covariance = sd**2 * spatial("rbf", x, x, 0.5) + 0.03**2 * np.eye(5)
        y = rng.multivariate_normal(np.sin(3 * theta * x[:, 0]) + theta, covariance)
        ranks.append(
            (gc.calibrate(model, x, y, ess=200, seed=seed).samples < theta).double().mean()
        )
    assert stats.kstest(ranks, "uniform").pvalue > 1e-3
    within(np.mean(stats.norm.ppf(np.clip(ranks, 1e-3, 1 - 1e-3)) ** 2), 1, np.sqrt(2 / 60))


def test_seeds_repeat_and_global_state_is_untouched(beam, beam_model):
    def state():
        generators = (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )
        settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
        return (
            generators,
            settings,
            torch.distributions.Distribution._validate_args,
            list(pyro.get_param_store()),
        )

    before = state()
    model = beam_model.replace(prior={"modulus": dist.Gamma(50.0, 0.23)})
    runs = [
        gc.calibrate(model, beam.plan, beam.measure()[["angle"]], ess=200, seed=s).samples
        for s in (1, 1, 2)
    ]
    gc.preposterior(model, beam.plan, "angle", replicates=20, seed=None)
    assert runs[0].equal(runs[1])
    assert not runs[0][:50].equal(runs[2][:50])
    assert state() == before


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (
            "prior of 'modulus' has 100% of its mass outside",
            {"prior": {"modulus": dist.Uniform(150e9, 300e9)}},
        ),
        ("no parameter 'Modulus'; did you mean", {"prior": {"Modulus": 200}}),
        ("every parameter fixed", {"prior": {"modulus": 200}}),
        ("continuous", {"prior": {"modulus": dist.Poisson(200.0)}}),
        ("noise_sd of 'angle' must be positive", {"noise_sd": {"angle": -1}}),
        (
            "sd of 'strain' must be positive",
            {"discrepancy": gc.Discrepancy(sd=dist.Normal(0.0, 1.0))},
        ),
        ("finite number", {"noise_sd": float("nan")}),
        (r"must lie in \[-0.2, 1\]", {"discrepancy": gc.Discrepancy(correlation=-0.5)}),
        ("constraint holds for under", {"constraint": lambda p: p["modulus"] < 0}),
    ],
)
def test_bad_models_are_refused(beam_emulator, message, options):
    with pytest.raises(ValueError, match=message):
        gc.CalibrationModel(beam_emulator, **options)


def test_a_prior_a_little_past_the_runs_is_ordinary(beam_emulator):
    model = gc.CalibrationModel(beam_emulator, prior={"modulus": dist.Uniform(140.0, 310.0)})
    close(model.prior_covariance, [[170**2 / 12]], 1e-6)


@pytest.mark.parametrize(("m", "words"), [(40, "the limit is 3000"), (13, "for sampling is 1000")])
def test_oversized_experiments_are_refused_at_once(m, words):
    problem = Linear(1, m=m, n=80)
    with pytest.raises(ValueError, match=f"{80 * m} distinct measurements .* {words}"):
        gc.calibrate(problem.model, problem.x, np.zeros((80, m)))
