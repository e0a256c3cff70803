"""Known covariances, gains, offsets and correlated noise, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import gpcalib as gc
from tests.reference import Linear, close, condition, function_model, matches, within

X = np.array([0.1, 0.5, 0.5, 0.9])[:, None]


def random_covariance(size, seed=0):
    root = np.random.default_rng(seed).normal(size=(size, size + 2))
    return 0.01 * root @ root.T / size


def posterior_with(problem, x, y, errors, *, instead=False):
    """`errors` is over `y.ravel()`, and comes beside the model's noise or `instead` of it."""
    (mean, covariance), last = problem.joint(x), slice(-y.size, None)
    replaced = np.tile(problem.noise**2, len(x)) * (np.diag(errors) > 0) * instead
    covariance[last, last] += errors - np.diag(replaced)
    seen = np.isfinite(y.ravel())
    mean, covariance = condition(
        mean, covariance, np.arange(len(mean))[last][seen], y.ravel()[seen]
    )
    return mean[: problem.r], covariance[: problem.r, : problem.r]


def test_ten_points_that_share_a_normalisation_error():
    model = function_model(lambda x, t: t + 0 * x, {"t": (0, 2)}, "y", {"x": (0, 1)})
    covariance = 0.1**2 + 0.005**2 * np.eye(10)
    posterior = gc.calibrate(model, np.linspace(0, 1, 10), np.ones(10), noise_covariance=covariance)
    matches(posterior, [1], [[0.1**2 + 0.005**2 / 10]])


WHOLE, ROWS, COLUMNS = random_covariance(12), random_covariance(4), random_covariance(3)
FORMS = {
    "every value": (WHOLE, WHOLE),
    "columns": (COLUMNS, np.kron(np.eye(4), COLUMNS)),
    "named columns": (
        pd.DataFrame(COLUMNS, *[["y0", "y1", "y2"]] * 2).iloc[::-1, [1, 0, 2]],
        np.kron(np.eye(4), COLUMNS),
    ),
    "one response": ({"y1": ROWS}, np.kron(ROWS, np.diag([0, 1, 0]))),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_known_covariance_in_calibration_and_planning(form, tmp_path):
    problem, (stated, errors) = Linear(), FORMS[form]
    y = problem.measure(X)
    expected = posterior_with(problem, X, y, errors, instead=True)[1]
    information = gc.fisher_information(problem.model, X, problem.names, noise_covariance=stated)
    close(information, np.linalg.inv(expected) - np.diag(problem.scale**-2), 1e-6)
    forecast = gc.preposterior(
        problem.model, X, problem.names, noise_covariance=stated, replicates=100
    )
    close(forecast.sd, np.diag(expected) ** 0.5, 0.05)

    y[[0, 2], [1, 2]] = np.nan
    posterior = gc.calibrate(problem.model, X, y, noise_covariance=stated)
    matches(posterior, *posterior_with(problem, X, y, errors, instead=True))
    gc.save(posterior, tmp_path / "file")
    loaded = gc.load(tmp_path / "file", source=problem)
    close(loaded.predict([0.3]).sd, posterior.predict([0.3]).sd)


def test_a_matrix_follows_the_order_of_ys_own_columns_and_its_row_labels():
    problem = Linear()
    y, values = (
        pd.DataFrame(problem.measure(X), [7, 3, 5, 1], problem.names),
        problem.model.draw(3, 0),
    )

    def density(y, stated):
        program = gc.calibration_program(problem.model, X, y, noise_covariance=stated)
        return program.log_likelihood(values)

    order = np.arange(12).reshape(4, 3)[:, ::-1].ravel()
    close(density(y.iloc[:, ::-1], WHOLE[np.ix_(order, order)]), density(y, WHOLE))
    labelled = pd.DataFrame(ROWS, y.index, y.index).sort_index().sort_index(axis=1)
    for each in (labelled, labelled.rename(columns=str)):
        close(density(y[["y1"]], each), density(y[["y1"]], ROWS))
    stacked = pd.DataFrame(WHOLE, *[y.stack().index] * 2)
    turned = stacked.swaplevel().swaplevel(axis=1).sort_index()
    for each in (stacked, turned):
        close(density(y.iloc[:, ::-1], each), density(y, WHOLE))


def test_planning_goes_on_from_a_posterior_with_a_covariance():
    problem = Linear()
    y = problem.measure(X) * [np.nan, 1, np.nan]
    posterior = gc.calibrate(problem.model, X, y, noise_covariance={"y1": ROWS})
    both = np.nan_to_num(y, nan=0) * [1, 1, np.nan]
    expected = posterior_with(problem, X, both, FORMS["one response"][1], instead=True)[1]
    close(gc.preposterior(posterior, X, "y0", replicates=100).sd, np.diag(expected) ** 0.5, 0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"noise_covariance": np.ones((12, 12))}, "noise_covariance is not positive definite"),
        ({"noise_covariance": {"y1": -ROWS}}, r"\['y1'\] is not positive definite"),
        ({"noise_covariance": pd.DataFrame(np.eye(2), *[["y0", "Y1"]] * 2)}, "mean 'y1'"),
        ({"noise_covariance": np.triu(WHOLE)}, "not symmetric"),
        ({"noise_covariance": np.eye(5)}, "is 5 x 5, but needs .* 12 values"),
        ({"noise_covariance": WHOLE, "noise_sd": 0.1}, "covers it too"),
    ],
)
def test_bad_covariances_are_refused(options, words):
    problem = Linear()
    with pytest.raises(ValueError, match=words):
        gc.calibrate(problem.model, X, problem.measure(X), **options)


def test_offsets_and_correlated_noise(tmp_path):
    problem = Linear()
    terms = [
        gc.Offset(["y0", "y2"], 0.5),
        gc.CorrelatedNoise("y1", along="x", sd=0.3, lengthscale=0.6),
    ]
    model, y = problem.model.replace(terms=terms), problem.measure(X)
    errors = np.kron(np.ones((4, 4)), 0.5**2 * np.outer([1, 0, 1], [1, 0, 1]))
    errors += np.kron(0.3**2 * np.exp(-abs(X - X.T) / 0.6), np.diag([0, 1, 0]))
    mean, covariance = posterior_with(problem, X, y, errors)
    matches(posterior := gc.calibrate(model, X, y), mean, covariance)
    forecast = gc.preposterior(model, X, problem.names, replicates=100)
    close(forecast.sd, np.diag(covariance) ** 0.5, 0.05)
    gc.save(posterior, tmp_path / "file")
    assert repr(gc.load(tmp_path / "file", source=problem)) == repr(posterior)


def test_correlated_noise_is_independent_between_experiments():
    term = gc.CorrelatedNoise("y", along="time", sd=1.0, lengthscale=2.0)
    inputs = {"time": (0, 4), "load": (0, 1)}
    model = function_model(lambda x, t: t, {"t": (0, 1)}, "y", inputs, terms=[term], noise_sd=1e-6)
    program = gc.calibration_program(model, [[0, 0], [0, 1], [2, 0]], [0.5] * 3)
    found = program.likelihood.gaussian(model.draw(1, 0)).covariance * model.emulator.scale**2
    close(found[0, 0], [[1, 0, np.exp(-1)], [0, 1, 0], [np.exp(-1), 0, 1]])


def test_a_gain_is_learned_and_reported():
    options = {"noise_sd": 0.02, "terms": [gc.Gain("b", 0.05)]}
    model = function_model(lambda _, t: torch.cat([t, t], -1), {"t": (1, 3)}, ["a", "b"], **options)
    posterior = gc.calibrate(model, None, [[2.0, 2.12]])
    t, gain = np.meshgrid(np.linspace(1.8, 2.2, 300), np.linspace(0.9, 1.2, 300))
    weight = stats.norm.pdf(
        [t, gain * t, gain], [[[2.0]], [[2.12]], [[1]]], [[[0.02]], [[0.02]], [[0.05]]]
    )
    row = posterior.summary(terms=True).loc["b_gain"]
    within(row["mean"], np.average(gain, weights=weight.prod(0)), row["sd"] / 30)
    assert "b_gain" in repr(posterior)
    assert list(posterior.summary().index) == ["t"]
    close(posterior.predict().mean[0], [float(posterior.mean)] * 2, 1e-2)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gc.Gain("y0", -0.1), "sd must be a positive number"),
        (lambda: gc.Offset("z", 0.1), "Offset: there is no response 'z'"),
        (
            lambda: gc.CorrelatedNoise("y0", along="t", sd=1, lengthscale=1),
            "along: there is no input 't'",
        ),
        (lambda: gc.CorrelatedNoise("y0", along="x", sd=1, lengthscale=0), "must be positive"),
    ],
)
def test_bad_flaws_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        Linear().model.replace(terms=[make()])


def test_a_flaw_of_one_sensor_leaves_the_others_alone():
    emulator = gc.as_emulator(
        lambda x, t: torch.cat([(-t * x).exp(), t * x], -1),
        inputs={"x": (0, 9)},
        parameters={"t": (0.5, 2)},
        responses=["a", "b"],
        log="a",
    )
    model = gc.CalibrationModel(emulator, terms=[gc.Gain("a", 0.02), gc.Offset("b", 0.1)])
    assert model.log_errors.tolist() == [True, False]
    with pytest.raises(ValueError, match="check its units"):
        gc.calibrate(model, [1, 2], {"a": [400, 150]})
