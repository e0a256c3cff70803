"""Our programs under Pyro's algorithms, and Pyro's models under our sampler."""

import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.infer.inspect import get_dependencies, get_model_relations
from pyro.infer.mcmc.util import initialize_model
from scipy import stats

import gpcalib as gc
from tests.contracts.emulators import emulator_of
from tests.reference import close, function_model, grid_moments, within

X = np.array([0.1, 0.5, 0.9])
PRIORS = {
    "uniform": (dist.Uniform(0.1, 0.9), stats.uniform(0.1, 0.8)),
    "normal": (dist.Normal(0.5, 0.2), stats.norm(0.5, 0.2)),
    "log-normal": (dist.LogNormal(-1.0, 0.4), stats.lognorm(0.4, scale=np.exp(-1))),
    "beta": (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "gamma": (dist.Gamma(3.0, 8.0), stats.gamma(3, scale=1 / 8)),
    "half-normal": (dist.HalfNormal(0.4), stats.halfnorm(scale=0.4)),
    "student": (dist.StudentT(5.0, 0.5, 0.1), stats.t(5, 0.5, 0.1)),
    "weibull": (dist.Weibull(0.5, 2.0), stats.weibull_min(2, scale=0.5)),
}


def run_nuts(model, draws=120, warm_up=50):
    mcmc = MCMC(NUTS(model, max_tree_depth=4), draws, warm_up, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()["theta"].double(), mcmc.diagnostics()["theta"]["n_eff"]


def laplace(program, steps=120):
    guide = autoguide.AutoLaplaceApproximation(program)
    svi = SVI(program, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.97}), Trace_ELBO())
    for _ in range(steps):
        svi.step()
    low, middle, high = guide.laplace_approximation().quantiles([0.1587, 0.5, 0.8413])["theta"]
    return middle.detach(), (high - low).detach() / 2


def program_of(emulator, **options):
    y = emulator.posterior(torch.tensor(np.c_[X, np.full(3, 0.4)])).mean
    stated = {"discrepancy": None, "noise_sd": 0.2 * emulator.scale} | options
    return gc.calibration_program(gc.CalibrationModel(emulator, **stated), X, y)


def moments_on_a_grid(program, log_prior=np.zeros_like):
    grid = torch.linspace(0.0005, 0.9995, 1000).double()[:, None]
    typical = {name: prior.typical for name, prior in program.unknowns.priors.items()}
    log_density = program.log_likelihood(typical | {"theta": grid}).numpy()
    mean, covariance = grid_moments(grid.numpy(), log_density + log_prior(grid[:, 0].numpy()))
    return mean, covariance[0] ** 0.5


@pytest.mark.parametrize("name", PRIORS)
def test_stock_nuts_and_an_autoguide_with_every_prior(name):
    prior, reference = PRIORS[name]
    model = function_model(lambda x, t: t, {"t": (0, 1)}, ["y"], prior=prior, noise_sd=0.05)
    program = gc.calibration_program(model, None, [0.4])
    mean, sd = moments_on_a_grid(program, reference.logpdf)
    draws, ess = run_nuts(program)
    within(draws.mean(0), mean, sd / ess.numpy() ** 0.5)
    middle, width = laplace(program)
    within(middle, mean, sd, 0.3)
    close(width, sd, 0.1)


def test_stock_nuts_and_an_autoguide_with_every_emulator(emulator):
    program = program_of(emulator)
    mean, sd = moments_on_a_grid(program)
    draws, ess = run_nuts(program, 40, 25)
    within(draws.mean(0), mean, sd / ess.clamp(4, 40).numpy() ** 0.5)
    guide = autoguide.AutoNormal(program, init_scale=0.2)
    svi = SVI(program, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.96}), Trace_ELBO())
    for _ in range(60):
        svi.step()
    within(guide.median()["theta"], mean, sd, 1)


JOINT = {
    "prior": dist.Dirichlet(torch.tensor([2.0, 3.0])),
    "noise_sd": dist.HalfNormal(0.1),
    "discrepancy": gc.Discrepancy(sd=dist.Gamma(2.0, 20.0), correlation=dist.LKJCholesky(2)),
}


def test_pyros_potential_is_ours_for_joint_and_hyperparameter_priors():
    model = function_model(
        lambda x, t: t * (1 + x), {"s": (0, 1), "t": (0, 1)}, ["a", "b"], {"x": (0, 1)}, **JOINT
    )
    program = gc.calibration_program(model, X, np.outer(1 + X, [0.4, 0.6]))
    start, potential, *_ = initialize_model(program)
    values, log_prior = program.unknowns.decode(
        torch.cat([start[n] for n in program.unknowns.priors])
    )
    jacobian = 3 * model.emulator.scale.log().sum()  # the site is in the user's units
    close(-potential(start), log_prior + program.log_likelihood(values) - jacobian)


@pytest.mark.parametrize("name", ["AutoGaussian", "AutoStructured", "AutoNormalMessenger"])
@pytest.mark.parametrize("emulator_kind", ["matern52", "crossed"])
def test_guides_that_trace_dependencies(name, emulator_kind, request):
    if name != "AutoNormalMessenger":  # these two build their own tensors in the default dtype
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
    program = program_of(emulator_of(emulator_kind), noise_sd=None, discrepancy=gc.Discrepancy())
    assert "theta" in get_model_relations(program)["sample_sample"]["measurements"]
    assert "theta" in get_dependencies(program)["prior_dependencies"]["measurements"]
    svi = SVI(
        program, getattr(autoguide, name)(program), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()
    )
    losses = [svi.step() for _ in range(40)]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])


PROGRAM = gc.calibration_program(
    function_model(
        lambda x, t: t, {"t": (-5, 5)}, ["y"], prior=dist.Normal(0.0, 1.0), noise_sd=1.0
    ),
    None,
    [1.0],
)
DATA = torch.tensor([0.5, 1.5, 2.5, 1.5])


def first_entry():
    pyro.sample("gauge", dist.Normal(PROGRAM()["theta"][0], 1.0), obs=torch.tensor(2.0))


def summed_factor():
    pyro.factor("gauge", dist.Normal(PROGRAM()["theta"], 1.0).log_prob(DATA).sum())


def observed_plate():
    theta = PROGRAM()["theta"][..., 0]
    with pyro.plate("readings", 4):
        pyro.sample("gauge", dist.Normal(theta, 1.0), obs=DATA)


def latent_plate():
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    with pyro.plate("laboratories", 4):
        own = pyro.sample("own", dist.Normal(theta, 1.0))
        pyro.deterministic("bias", own - theta)
        pyro.sample("gauge", dist.Normal(own, 1.0), obs=DATA)


def scaled():
    with poutine.scale(scale=3.0):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    pyro.sample("gauge", dist.Normal(theta, 1.0), obs=torch.tensor(2.0))


def masked():
    with poutine.mask(mask=False):
        theta = PROGRAM()["theta"][..., 0]
    with pyro.plate("readings", 4), poutine.mask(mask=DATA > 1):
        pyro.sample("gauge", dist.Normal(theta, 1.0), obs=DATA)


def improper():
    theta = pyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), ()))
    pyro.sample("gauge", dist.Normal(theta, 2.0), obs=torch.tensor(30.0))


def single_precision():
    theta = pyro.sample("theta", dist.Normal(torch.zeros(1), 1.0).to_event(1))
    pyro.sample("gauge", dist.Normal(theta @ torch.ones(1, 4), 1.0).to_event(1), obs=DATA)


def latent_bound():
    pyro.sample("below", dist.Uniform(0.0, pyro.sample("theta", dist.Uniform(1.0, 3.0))))


def branching():
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    pyro.factor("gauge", -theta.square() / 2 if theta > 0 else -(theta**2) / 2)


def discrete():
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    shifted = pyro.sample("shifted", dist.Bernoulli(0.5))
    pyro.sample("gauge", dist.Normal(theta + 2 * shifted, 1.0), obs=torch.tensor(1.0))


@pytest.mark.parametrize(
    ("model", "mean", "variance"),
    [
        (first_entry, 1, 1 / 3),
        (summed_factor, 7 / 6, 1 / 6),
        (observed_plate, 7 / 6, 1 / 6),
        (latent_plate, 1, 1 / 3),
        (scaled, 1 / 2, 1 / 4),
        (masked, 5.5 / 3, 1 / 3),
        (improper, 30, 4),
        (single_precision, 6 / 5, 1 / 5),
        (latent_bound, 2, 1 / 3),
        (branching, 0, 1 / 2),
        (discrete, 0, 3 / 4),
    ],
)
def test_ordinary_models_get_their_closed_form(model, mean, variance):
    chains = gc.sample(model, ess=600)
    theta, ess = chains.draws["theta"], chains.ess["theta"]
    within(theta.mean(), mean, (variance / ess) ** 0.5)
    within(theta.var(), variance, variance * (2 / ess) ** 0.5)
    broadcasts = model not in (first_entry, summed_factor, branching, discrete)
    assert (chains.record.chains > 16) == broadcasts


def test_densities_that_are_random_are_refused():
    def noisy():
        pyro.factor("f", -(pyro.sample("theta", dist.Normal(0.0, 1.0)) - torch.randn(())).square())

    def subsampled():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        with pyro.plate("readings", 4, subsample_size=2) as rows:
            pyro.sample("gauge", dist.Normal(theta, 1.0), obs=DATA[rows])

    for model, message in ((noisy, "different density each time"), (subsampled, "subsamples")):
        with pytest.raises(ValueError, match=message):
            gc.sample(model)


def test_the_chunk_size_changes_no_draw():
    for model in (PROGRAM, latent_plate):
        one, other = (gc.sample(model, ess=200, chunk=size).draws["theta"] for size in (50, 999))
        close(one, other, 1e-5)


def test_each_run_of_the_kernel_uses_its_own_arguments():
    def model(y):
        pyro.sample("gauge", dist.Normal(pyro.sample("theta", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    mcmc = MCMC(gc.ManyChains(model, copies=8), 20, 2, disable_progbar=True)
    for y in (4.0, -4.0):
        mcmc.run(torch.tensor(y))
        each = mcmc.get_samples()["theta"].mean(0)
        within(each.mean(), y / 2, each.std() / len(each) ** 0.5)


def test_thousands_of_chains_on_two_modes():
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        pyro.sample("gauge", dist.Normal(theta**2, 0.01), obs=torch.tensor(1.0))

    mcmc = MCMC(gc.ManyChains(model, copies=128), 1, 6, disable_progbar=True)
    mcmc.run()
    within((mcmc.get_samples()["theta"] > 0).double().mean(), 0.5, 0.5 / 2048**0.5)


def test_another_thread_keeps_its_own_random_numbers():
    drawn = []

    def model():
        latent_plate()
        thread = threading.Thread(target=lambda: drawn.append(torch.rand((), dtype=torch.float64)))
        thread.start()
        thread.join()

    torch.manual_seed(1)
    gc.sample(model, ess=100)
    torch.manual_seed(1)
    assert drawn == [torch.rand((), dtype=torch.float64) for _ in drawn]


def test_a_prior_in_plain_numbers_does_not_round_the_draws():
    def oscillator():
        theta = pyro.sample("theta", dist.Normal(1e7, 100.0))
        pyro.sample(
            "gauge", dist.Normal(theta, 0.1), obs=torch.tensor(1e7 + 0.2, dtype=torch.float64)
        )

    theta = gc.sample(oscillator).draws["theta"]
    within([theta.mean() - 1e7, theta.std()], [0.2, 0.1], 0.1 / 40)
