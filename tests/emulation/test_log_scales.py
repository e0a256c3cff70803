"""Columns that span decades, against taking logarithms by hand."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro import poutine
from pyro.distributions import Normal
from scipy import stats

import gpcalib as gc
from gpcalib.numerics.random import seeded
from tests.reference import close, within

Z = stats.qmc.LatinHypercube(2, seed=0).random(40)
X = np.linspace(0.05, 0.95, 8)


def law(x, k):
    return k**0.5 * 10 ** (4 * x) / (1 + 1e3 * k)


RUNS = pd.DataFrame({"x": Z[:, 0], "k": 10 ** (6 * Z[:, 1] - 9)})
RUNS = RUNS.assign(y=law(RUNS["x"], RUNS["k"]), plain=RUNS["x"] * Z[:, 1])


def fit(runs=RUNS, responses=("y",), **options):
    return gc.fit_emulator(runs[["x"]], runs[["k"]], runs[list(responses)], **options)


@pytest.fixture(scope="module")
def chosen():
    return fit()


@pytest.fixture(scope="module")
def by_hand():
    return fit(RUNS.assign(k=np.log(RUNS["k"]), y=np.log(RUNS["y"])), log=[])


def test_the_fit_chooses_and_log_overrules_it():
    assert repr(fit(responses=["y", "plain"])).endswith("log=['k', 'y'])")
    assert repr(fit(log="x")).endswith("log=['x'])")
    assert "log" not in repr(fit(log=[])) + repr(fit(plain=True))


@pytest.mark.parametrize(
    ("levels", "logged"),
    [
        ([1, 10, 100], True),
        ([1, 2, 5, 10, 20], True),
        ([1, 34, 67, 100], False),
        ([1, 2, 4], False),
    ],
)
def test_a_few_levels_show_their_scale(levels, logged):
    runs = pd.DataFrame({"k": levels}).merge(pd.DataFrame({"x": X}), how="cross")
    assert fit(runs.assign(y=runs["x"] + runs["k"] ** 0.3)).parameter_space.log == ("k",) * logged


def test_the_emulator_is_the_one_fitted_by_hand(chosen, by_hand, tmp_path):
    points = torch.tensor([[0.3, 1e-8], [0.35, 2e-8], [0.8, 1e-4]], dtype=torch.float64)
    logs = by_hand.posterior(torch.stack([points[:, 0], points[:, 1].log()], -1))
    gc.save(chosen, tmp_path / "file")
    for emulator in (chosen, gc.load(tmp_path / "file"), chosen.subset_output([0])):
        found = emulator.posterior(points)
        close(found.mean.log(), logs.mean, 1e-6)
        close(found.variance / found.mean**2, logs.variance, 1e-2)
    close(chosen.cross_validate().standardised, by_hand.cross_validate().standardised, 0.02)
    with pytest.raises(RuntimeError, match="other columns on a log scale"):
        fit(log=[]).load_state_dict(chosen.state_dict())


def test_the_prior_is_log_uniform_unless_stated(chosen):
    model, (low, high) = gc.CalibrationModel(chosen), chosen.bounds[:, 1].numpy()
    assert stats.kstest(model.prior_samples[:, 0], stats.loguniform(low, high).cdf).pvalue > 0.1
    stated = model.replace(prior=Normal(1e-4, 1e-4))
    assert gc.calibrate(stated, X, law(X, 1e-4), noise_sd=0.03 * law(X, 1e-4), ess=100).mean > 0


@pytest.mark.parametrize("flaw", [0.0, 0.7])
def test_the_posterior_and_its_bands_are_those_of_logs_taken_by_hand(chosen, by_hand, flaw):
    y = law(X, 3e-7) * np.exp(flaw * X**2 + 0.03 * np.random.default_rng(0).normal(size=8))
    ours = gc.calibrate(gc.CalibrationModel(chosen), X, y, noise_sd=0.03 * y)
    theirs = gc.calibrate(gc.CalibrationModel(by_hand), X, np.log(y), noise_sd=0.03)
    for level in (0.5, 0.9):
        expected = theirs.interval(level)
        within(ours.interval(level).log(), expected, 0.125 * expected.diff(dim=0), 1)
    found, expected = ours.predict([0.0, 0.5]), theirs.predict([0.0, 0.5])
    for end in ("lower", "mean", "upper"):
        within(getattr(found, end).log(), getattr(expected, end), 0.3 * expected.sd, 1)


def decay(x, t):
    return (-t * x).exp()


def decaying(**options):
    names = {"inputs": {"x": (0, 10)}, "parameters": {"t": (0.5, 2)}, "responses": "y"}
    return gc.as_emulator(decay, **names | options)


def test_noise_that_adds_may_drown_a_log_response():
    """The ranks test the likelihood's approximation against exact draws."""
    runs = pd.DataFrame({"x": 10 * Z[:, 0], "k": 0.5 + 1.5 * Z[:, 1]})
    emulator = fit(runs.assign(y=np.exp(-runs["x"] * runs["k"])))
    assert emulator.log_responses == ("y",)
    model, x = gc.CalibrationModel(emulator, noise_sd=0.003), np.linspace(0.5, 9.5, 8)
    program = gc.calibration_program(model, x, np.ones(8))
    with seeded(0, model.device):
        sites = poutine.trace(poutine.uncondition(program)).get_trace().nodes
    y = sites["measurements"]["value"]
    assert y.min() < 0
    posterior = gc.calibrate(model, x, y, ess=400)
    within(posterior.mean, sites["theta"]["value"], posterior.sd)
    assert (posterior.predict(x).lower > 0).all()
    forecast = gc.preposterior(model, x, "y", replicates=200)
    assert stats.kstest(forecast.ranks[:, 0], "uniform").pvalue > 1e-3
    further = gc.preposterior(posterior, x, "y", replicates=50)
    assert further.sd < posterior.sd + 3 * further.sd_stderr


@pytest.mark.parametrize("log", [(), "y"])
def test_a_wrapped_response_that_spans_decades_gets_positive_bands(log):
    x = np.array([0.2, 1, 2, 3])
    model = gc.CalibrationModel(decaying(log=log), noise_sd=0.002)
    found = gc.calibrate(model, x, np.exp(-x - 0.03 * x**2), ess=400).predict(
        np.linspace(0, 10, 11)
    )
    assert (found.lower > 0).all()
    assert ((found.lower < found.mean) & (found.mean < found.upper))[:4].all()


def test_values_that_are_not_positive_are_refused():
    broken = RUNS.assign(y=RUNS["y"].where(RUNS.index != 5, -1e-4))
    model = gc.CalibrationModel(decaying(log=["x", "y"], inputs={"x": (0.1, 10)}))
    for call, words in (
        (lambda: fit(broken, log="y"), "y: column 'y', row 5 is -0.0001, but log"),
        (lambda: fit(log="z"), "log: there is no column 'z'"),
        (lambda: decaying(log="x"), "the range of 'x' starts at 0, but log"),
        (
            lambda: gc.as_emulator(
                lambda _, t: t, parameters={"t": (-1, 1)}, responses="y", log="y"
            ),
            "for 'y', but log",
        ),
        (lambda: gc.calibrate(model, [1, 2], [0.3, 0]), "column 'y', row 1 is 0, but log"),
        (lambda: gc.calibrate(model, [0, 2], [1, 0.1]), "column 'x', row 0 is 0, but .* log scale"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


def test_a_source_that_differs_only_in_its_small_values_is_refused(tmp_path):
    gc.save(decaying(log="y"), tmp_path / "file")
    with pytest.raises(ValueError, match="other responses"):
        gc.load(tmp_path / "file", source=lambda x, t: decay(x, t) + 1e-5)
