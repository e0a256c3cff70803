"""The default discrepancy and noise."""

import numpy as np
import pytest
import torch
from pyro.distributions import LKJCholesky, Uniform
from scipy import stats

import gpcalib as gc
from tests.reference import close, function_model, spatial, within

X = (np.arange(16)[:, None] + 0.5) / 16
DEFAULT = {"discrepancy": gc.Discrepancy()}


def three(x, t):
    first, second = t.split(1, -1)
    return torch.cat([first * (1 + x) + second, (3 * x * second).sin(), first * x + 2], -1)


def model_of(noise_sd=0.01, **beliefs):
    ranges, discrepancy = {"s": (1, 3), "t": (0.5, 1)}, gc.Discrepancy(**beliefs)
    options = {"discrepancy": discrepancy, "noise_sd": noise_sd}
    return function_model(three, ranges, list("abc"), {"x": (0, 1)}, **options)


def prior_covariance(model, seed=0):
    """Of δ at `X` for one draw of the unknowns, as `response x setting x response x setting`."""
    values = {name: value[0] for name, value in model.draw(1, seed).items()}
    likelihood = gc.calibration_program(model, X, np.ones((16, 3))).likelihood
    covariance = likelihood.gaussian(values).covariance
    whole, scale = torch.block_diag(*covariance).numpy(), model.emulator.scale.numpy().repeat(16)
    whole = whole * np.outer(scale, scale) - 0.01**2 * np.eye(48)
    return whole.reshape(3, 16, 3, 16), {name: value.numpy() for name, value in values.items()}


def test_against_a_dense_gaussian_of_every_measurement():
    rng, model = np.random.default_rng(0), model_of(noise_sd={"c": 0.02})
    x = np.array([0.1, 0.5, 0.5, 0.9, 0.3, 0.5])[:, None]
    y = three(torch.tensor(x), torch.tensor([[2, 0.7]] * 6).double()).numpy()
    y += 0.03 * rng.normal(size=y.shape)
    y[[0, 3], [0, 1]] = np.nan
    program, seen = gc.calibration_program(model, x, y), np.isfinite(y.ravel())
    found, expected = [], []
    for seed in range(4):
        values = {name: value[0] for name, value in model.draw(1, seed).items()}
        values["theta"] = torch.tensor([2, 0.7]).double() + 0.01 * seed
        found.append(program.log_likelihood(values))
        v = {name.removeprefix("discrepancy_"): value.numpy() for name, value in values.items()}
        (s, t), sizes = v["theta"], model.local.sizes_at(values["theta"], torch.arange(3))
        spread, level = (size[:, 0].numpy() * model.emulator.scale.numpy() for size in sizes[::2])
        mean = np.c_[s * (1 + x) + t, np.sin(3 * x * t), s * x + 2]
        by_s, by_t = (
            np.c_[1 + x, 0 * x, x] * 2,
            np.c_[1 + 0 * x, 3 * x * np.cos(3 * x * t), 0 * x] / 2,
        )
        sizes = v["amplitude"] * np.r_[1, v["own_share"] * v["factor"]]
        drift, *own = sizes / np.cbrt(1 + sizes**2)
        alike = model.local.correlation.numpy() + v["independence"] * np.eye(3)
        sigma = alike / (1 + v["independence"]) * np.outer(own * spread, own * spread)
        smooth = spatial("matern52", x, x, v["lengthscale"])
        covariance = np.kron(smooth, sigma) + np.kron(
            (2 + smooth) / 3, np.ones((3, 3))
        ) * drift**2 * sum(np.outer(slope.ravel(), slope.ravel()) for slope in (by_s, by_t))
        share = 1 / (1 + np.exp(-v["noise_proportion"]))
        noise = (spread * v["noise_level"]) ** 2 * (1 - share + share * (mean / level) ** 2)
        covariance += np.diag(np.where([0, 0, 1], 0.02**2, noise).ravel())
        normal = stats.multivariate_normal(mean.ravel()[seen], covariance[np.ix_(seen, seen)])
        expected.append(normal.logpdf(y.ravel()[seen]))
    close(torch.stack(found).diff(), np.diff(expected), 1e-3)


def test_the_local_spread_is_what_it_says():
    model = function_model(lambda x, t: x + 3 * t, {"t": (0, 2)}, "y", {"x": (0, 4)}, **DEFAULT)
    sizes = model.local.sizes_at(torch.tensor([0.3]).double(), torch.arange(1))
    close(sizes.spread[0] * model.emulator.scale, [np.hypot(4, 6) / 12**0.5], 5e-3)
    close(sizes.drift[0] * model.emulator.scale, [6], 1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_a_stated_sd_is_the_root_mean_square_and_the_drift_stays(seed):
    covariance, _ = prior_covariance(model_of(sd={"a": 0.3, "c": 0.05}), seed)
    variance = np.einsum("aiai->ai", covariance)
    close(variance.mean(-1)[[0, 2]], [0.3**2, 0.05**2])
    assert variance[2, -1] > variance[2, 0]  # as the slope in s does
    assert covariance[0, -1, 2, -1] > 0


@pytest.mark.parametrize(
    "stated", [0.0, 0.6, [[1, -0.5, 0], [-0.5, 1, 0.3], [0, 0.3, 1]], LKJCholesky(3, 2.0)]
)
def test_a_stated_correlation_holds_at_every_setting(stated):
    covariance, values = prior_covariance(model_of(correlation=stated), seed=3)
    if isinstance(stated, LKJCholesky):
        root = values["discrepancy_correlation"].reshape(3, 3)
        stated = root @ root.T
    expected = np.where(np.eye(3), 1, stated)
    for each in np.einsum("aibi->iab", covariance):
        close(each / np.sqrt(np.outer(np.diag(each), np.diag(each))), expected, 1e-6)
    assert np.linalg.eigvalsh(covariance.reshape(48, 48))[0] > -1e-12


def test_stating_everything_gives_the_papers_model_and_nothing_else():
    model, sd = model_of(sd=[0.1, 0.2, 0.3], correlation=0.4, lengthscale=0.3), [0.1, 0.2, 0.3]
    sigma = np.outer(sd, sd) * np.where(np.eye(3), 1, 0.4)
    close(prior_covariance(model)[0].reshape(48, 48), np.kron(sigma, spatial("rbf", X, X, 0.3)))
    assert [name for name, prior in model.priors.items() if prior.size] == ["theta"]


def test_the_declared_range_changes_nothing():
    x, found = np.linspace(0, 1, 6), []
    y = np.c_[1 + x, 1 + x] + 0.005 * np.random.default_rng(0).normal(size=(6, 2))
    for declared in ((0.8, 1.2), (0.1, 5)):
        model = function_model(
            lambda x, t: torch.cat([t * (1 + x), t**5 * (1 + x)], -1),
            {"t": declared},
            ["a", "b"],
            {"x": (0, 1)},
            prior=Uniform(0.8, 1.2),
            noise_sd={"a": 0.005},
            **DEFAULT,
        )
        program, values = gc.calibration_program(model, x, y), model.draw(8, 0)
        information = [gc.fisher_information(model, x, name, nodes=16) for name in "ab"]
        found.append((program.log_likelihood(values).diff(), torch.stack(information)))
    for narrow, wide in zip(*found, strict=True):
        close(narrow, wide, 1e-4)


def test_wide_bounds_do_not_swamp_good_data():
    t = np.linspace(0, 7, 16)
    y = -0.5 * t + 0.1 * np.random.default_rng(0).normal(size=16)
    model = function_model(lambda x, k: -(10**k) * x, {"k": (-5, 5)}, "y", {"t": (0, 7)}, **DEFAULT)
    low, high = 10 ** gc.calibrate(model, t, y).interval()
    assert 0.2 < low < 0.5 < high < 1


def holds(model, x, y, truth):
    low, high = gc.calibrate(model, x, y, ess=100).interval().numpy()
    return (low < truth) & (truth < high)


def test_noise_that_grows_with_the_signal():
    def decay(x, t):
        return t[..., :1] * (-t[..., 1:] * x).exp()

    rng, t = np.random.default_rng(0), np.linspace(0, 7, 15)
    model = function_model(decay, {"a": (5, 15), "k": (0.5, 1.5)}, "y", {"t": (0, 7)})
    exact = 10 * np.exp(-t)
    data = exact + (0.002 + 0.2 * exact) * rng.normal(size=(30, 15))
    held = sum(holds(model, t, y, [10, 1]) for y in data)
    assert held.min() >= stats.binom(30, 0.95).ppf(1e-3)  # a constant noise holds half


def test_a_curve_held_as_columns():
    rng, t = np.random.default_rng(0), torch.linspace(0, 1, 10).double()
    names, options = [f"y{i}" for i in range(10)], DEFAULT | {"noise_sd": 0.01}
    model = function_model(lambda _, s: (4 * t * s).sin() + s, {"s": (0, 1)}, names, **options)
    held = 0
    for truth in rng.uniform(0.1, 0.9, 16):
        flaw = 0.1 * rng.normal() + 0.1 * rng.normal() * (2 * t.numpy() - 1)
        y = np.sin(4 * t.numpy() * truth) + truth + flaw + 0.01 * rng.normal(size=10)
        held += holds(model, None, y[None], truth)
    assert held >= stats.binom(16, 0.95).ppf(1e-3)


def test_a_sensor_listed_four_times_is_no_fresh_evidence():
    x, found = np.linspace(0, 1, 6), []
    y = np.sin(2.4 * x) + 0.6 + 0.1 + 0.15 * x**2
    for copies in (1, 4):
        model = function_model(
            lambda x, t, copies=copies: ((4 * x * t).sin() + t).expand(*x.shape[:-1], copies),
            {"t": (0, 1)},
            list("abcd")[:copies],
            {"x": (0, 1)},
            noise_sd=0.005 * copies**0.5,
            **DEFAULT,
        )
        found.append(gc.calibrate(model, x, np.tile(y[:, None], copies)))
    within(found[1].mean, found[0].mean, 0.5 * found[0].sd, 1)
    assert 0.75 < found[1].sd / found[0].sd < 1.33  # fresh evidence would halve it


def test_the_simple_machine_is_covered_and_a_right_simulator_is_sharp():
    x = np.linspace(0.2, 4, 11)
    noise = 0.01 * np.random.default_rng(0).normal(size=11)
    model = gc.CalibrationModel(gc.problems.LAWS["simple_machine"].emulator(), noise_sd=0.01)
    wrong, right = (gc.calibrate(model, x, 0.65 * x / (1 + f * x) + noise) for f in (1 / 20, 0))
    assert wrong.interval()[0] < 0.65 < wrong.interval()[1]
    assert right.interval().diff(dim=0) < 0.25 * wrong.interval().diff(dim=0)
    assert right.draws["discrepancy_sd"].median() < 0.1 * wrong.draws["discrepancy_sd"].median()


def test_the_learned_noise_is_reported_in_the_users_units():
    x = np.linspace(0, 1, 200)
    y = 500 + 40 * x + 3 * np.random.default_rng(0).normal(size=200)
    model = function_model(lambda x, t: 500 + t * x, {"t": (0, 100)}, "y", {"x": (0, 1)})
    within(gc.calibrate(model, x, y).draws["noise_sd"].mean(), 3, 3 / 400**0.5)


def test_sampling_the_emulator_does_not_pass_for_a_steep_slope(beam, beam_model):
    """Differences between the fitted mean and a sampled one would swell the drift."""
    program = gc.calibration_program(
        beam_model, beam.plan, beam.measure()[["angle"]], method="full"
    )
    values = program.unknowns.decode(torch.ones(1, program.unknowns.size).double())[0]
    likelihood, slopes = program.likelihood, program.model.local.slopes
    sampled = likelihood.emulate(values["theta"], program.sampled.at(values)[0])
    close(slopes(sampled), slopes(likelihood.emulate(values["theta"])), 0.02)


def test_two_thirds_of_the_drift_is_the_same_at_every_setting():
    """The simulator is θ itself, and the two settings are far too distant for R to link them."""
    model = function_model(lambda x, t: t + 0 * x, {"t": (0, 1)}, "y", {"x": (0, 1)}, **DEFAULT)
    likelihood = gc.calibration_program(model.replace(noise_sd=1e-9), [0, 1], [0.5, 0.5]).likelihood
    values = {name: prior.typical for name, prior in likelihood.model.priors.items()}
    values["discrepancy_lengthscale"] = torch.tensor([0.01]).double()
    values["discrepancy_own_share"] = torch.tensor([0.0]).double()
    covariance = likelihood.gaussian(values).covariance[0]
    close(covariance / covariance[0, 0], [[1, 2 / 3], [2 / 3, 1]], 1e-6)
