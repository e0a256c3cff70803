"""Populations of specimens, against dense Gaussians and quadrature."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.distributions import LogNormal, Normal
from scipy import stats
from scipy.special import logsumexp

import gpcalib as gc
from gpcalib.model.specimens.marginal import Effort
from tests.reference import Linear, close, function_model, spatial, within


def test_the_marginal_likelihood_of_a_linear_model_is_the_dense_gaussians():
    """Specimens of unequal sizes, with an empty cell, a shared parameter and a shared δ."""
    problem, rng = Linear(r=3, m=2), np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [2, 9, 3])
    x, y = rng.choice(problem.x[:, 0], 14)[:, None], rng.normal(size=(14, 2))
    y[4, 1] = np.nan
    program = gc.calibration_program(
        problem.model.replace(varying=["t2", "t0"]), x, y, specimens=labels
    )
    values = program.unknowns.decode(torch.tensor(rng.normal(size=(4, program.unknowns.size))))[0]
    slopes = np.cos(x[..., None] * problem.frequency + problem.phase).reshape(28, 3)
    same, seen = np.kron(labels[:, None] == labels, np.ones((2, 2))), np.isfinite(y.ravel())
    rest = np.kron(spatial("rbf", x, x, 0.4), problem.sigma) + np.diag(
        np.tile(problem.noise**2, 14)
    )
    expected = []
    for theta, between in zip(
        values["theta"].numpy(), program.model.scatter.between(values).numpy(), strict=True
    ):
        covariance = rest + same * (slopes[:, [2, 0]] @ between @ slopes[:, [2, 0]].T)
        normal = stats.multivariate_normal(
            (slopes @ theta + x.repeat(2))[seen], covariance[seen][:, seen]
        )
        expected.append(normal.logpdf(y.ravel()[seen]))
    close(np.diff(program.log_likelihood(values)), np.diff(expected), 1e-4)


def test_long_series_have_autocorrelated_noise_like_the_dense_gaussians():
    model = function_model(
        lambda x, t: t * x, {"k": (0, 2)}, ["y"], {"x": (0, 1)}, noise_sd=0.1, varying="k"
    )
    x, labels = np.tile(np.linspace(0, 1, 32), 2), np.repeat(["a", "b"], 32)
    y, same = x + 0.1 * np.random.default_rng(0).normal(size=64), labels[:, None] == labels
    program = gc.calibration_program(model, x, y, specimens=labels)
    values, expected = (
        program.unknowns.decode(torch.tensor([[0, 0, -1], [0.3, 1, 0.5]]).double())[0],
        [],
    )
    for k, between, steps in zip(
        values["theta"], model.scatter.between(values), values["noise_memory"], strict=True
    ):
        covariance = between.item() * np.outer(x, x) + 0.01 * np.exp(
            -31 * abs(x[:, None] - x) / steps.item()
        )
        expected.append(stats.multivariate_normal(k.item() * x, same * covariance).logpdf(y))
    close(np.diff(program.log_likelihood(values)), np.diff(expected), 1e-6)


def test_nodes_correct_laplaces_approximation_for_a_log_normal_population():
    prior = {"k": LogNormal(0.0, 0.5)}
    model = function_model(
        lambda x, t: (-2 * t).exp(), {"k": (0.1, 6)}, ["y"], prior=prior, noise_sd=0.08, varying="k"
    )
    y = np.array([0.02, 0.3, 0.11, -0.03, 0.45, 0.2])
    program = gc.calibration_program(model, None, y, specimens=range(6))
    values = program.unknowns.decode(torch.tensor([[0, 1], [0.5, 1.3], [-0.4, 0.6]]).double())[0]
    scores, expected = np.linspace(-7, 7, 2001), []
    for mean, variance in zip(
        values["theta"].numpy(), model.scatter.between(values).numpy(), strict=True
    ):
        square = np.log1p(variance[0] / mean**2)
        k = mean * np.exp(square**0.5 * scores - square / 2)
        expected.append(
            logsumexp(stats.norm.logpdf(y[:, None], np.exp(-2 * k), 0.08) - scores**2 / 2, 1).sum()
        )
    errors = [
        np.ptp(program.marginal.log_prob(values, Effort(6, nodes)).numpy() - expected)
        for nodes in (1, 512)
    ]
    assert errors[1] < 0.02 < errors[0] / 2


@pytest.fixture(scope="module")
def batch():
    """One reading of each of 12 specimens: the textbook's normal hierarchy."""
    model = function_model(
        lambda x, t: t,
        {"mass": (-10, 10)},
        ["y"],
        prior=Normal(0.0, 3.0),
        noise_sd=0.5,
        varying="mass",
    )
    y = 1 + np.random.default_rng(0).normal(size=12)
    table = pd.DataFrame({"y": y, "piece": [f"p{i}" for i in range(12)]})
    return y, gc.calibrate(model, table, specimens="piece", ess=800)


def test_the_population_a_specimen_and_a_new_one_against_quadrature(batch):
    y, posterior = batch
    mean, score = (t.ravel() for t in np.meshgrid(np.linspace(-2, 4, 200), np.linspace(-5, 3, 200)))
    sd = 0.08 * posterior.model.local.range.item() * np.exp(1.5 * score)
    log_weight = (
        stats.norm.logpdf(y[:, None], mean, np.hypot(sd, 0.5)).sum(0) - mean**2 / 18 - score**2 / 2
    )
    weight, pull = np.exp(log_weight - logsumexp(log_weight)), sd**2 / (sd**2 + 0.25)
    own, new = posterior.predict(specimen="p3"), posterior.predict()
    for found, centre, variance in (
        ((posterior.mean, posterior.sd), mean, 0),
        (posterior.scatter_summary().iloc[0, :2], sd, 0),
        (
            posterior.specimen_summary().loc["p3", "mass"][:2],
            mean + pull * (y[3] - mean),
            0.25 * pull,
        ),
        ((own.mean, own.sd), mean + pull * (y[3] - mean), 0.25 * pull),
        ((new.mean, new.sd), mean, sd**2),
    ):
        spread = (weight @ (variance + (centre - weight @ centre) ** 2)) ** 0.5
        within([float(each) for each in found], [weight @ centre, spread], spread / 600**0.5)
    assert posterior.between.shape == (len(posterior.samples), 1, 1)


def test_it_is_saved_exported_and_forecast(batch, tmp_path):
    y, posterior = batch
    gc.save(posterior, tmp_path / "batch")
    loaded = gc.load(tmp_path / "batch", source=posterior.model.emulator.source)
    assert loaded.specimens == posterior.specimens
    close(loaded.predict(specimen="p1").mean, posterior.predict(specimen="p1").mean)
    exported = posterior.to_arviz()
    close(exported.observed_data["measurements"], y)
    expected = stats.norm.logpdf(y, posterior.specimen_samples[..., 0], 0.5)
    close(exported.log_likelihood["measurements"].to_numpy().reshape(-1, 12), expected, 1e-4)
    forecast = gc.preposterior(posterior, None, "y", specimens=36, replicates=4)
    assert 0.3 < forecast.sd / posterior.sd < 0.65  # four times as many, and a better known scatter


def test_the_default_discrepancy_does_not_average_out_over_specimens():
    rng, time = np.random.default_rng(0), np.tile(np.linspace(0.2, 1, 5), 30)
    labels, slopes = np.arange(30).repeat(5), 1 + 0.01 * rng.normal(size=30)
    y = slopes[labels] * time - 0.1 * time**2 + 0.003 * rng.normal(size=150)
    model = function_model(
        lambda x, t: t * x,
        {"k": (0, 2)},
        ["y"],
        {"x": (0, 1)},
        varying="k",
        discrepancy=gc.Discrepancy(),
    )
    posterior = gc.calibrate(model, time, y, specimens=labels, ess=100)
    assert posterior.interval()[0] < 1 < posterior.interval()[1]
    assert posterior.between.sqrt().median() == pytest.approx(slopes.std(), rel=0.2)
    parts = {
        q: posterior.predict([0.7], quantity=q, specimen=4)
        for q in ("reality", "simulator", "discrepancy")
    }
    assert parts["reality"].sd < 0.003
    within(parts["reality"].mean, 0.7 * slopes[4] - 0.049, parts["reality"].sd)
    close(parts["simulator"].mean + parts["discrepancy"].mean, parts["reality"].mean, 1e-6)


@pytest.mark.parametrize(
    ("specimens", "words"),
    [
        (None, "specimens and the model's varying go together"),
        (["a", None, "b"], "row 1 has measurements, but no label"),
        (["a", "a", "a"], "a single specimen shows no scatter"),
        (["a", "b"], "y has 3 rows, but specimens has 2"),
        ("piece", "x has no such column"),
    ],
)
def test_bad_labels(batch, specimens, words):
    with pytest.raises(ValueError, match=words):
        gc.calibrate(batch[1].model, None, [1.0, 2, 3], specimens=specimens)


def test_other_misuse(batch):
    with pytest.raises(ValueError, match="there is no specimen 'p99'"):
        batch[1].predict(specimen="p99")
    with pytest.raises(ValueError, match="varying: there is no parameter 'mas'"):
        batch[1].model.replace(varying="mas")
    with pytest.raises(ValueError, match=r"preposterior\(..., specimens=count\)"):
        gc.select_responses(batch[1], None, size=1)
