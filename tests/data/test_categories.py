"""Inputs that are categories, and measurements with one row for each value."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import qmc

import gpcalib as gc
from gpcalib.kernels import SpatialKernel
from tests.reference import Linear, close, function_model, spatial

STIFFNESS = {"brass": 1.0, "lead": 3.0, "steel": 0.3}
RUNS = pd.DataFrame(qmc.LatinHypercube(2, seed=0).random(45), columns=["load", "k"])
RUNS["metal"] = [*STIFFNESS] * 15
RUNS["sag"] = RUNS["metal"].map(STIFFNESS) * (RUNS["load"] + 0.2) * RUNS["k"]
X = pd.DataFrame({"metal": [*STIFFNESS], "load": [0.3, 0.5, 0.9]})


def fit(runs=RUNS, **options):
    return gc.fit_emulator(runs[["metal", "load"]], runs[["k"]], runs[["sag"]], **options)


def test_any_two_levels_are_equally_far_apart():
    points, lengthscale = (
        torch.tensor([[0.1, 0.2], [0.3, 0.9], [0.5, 0.4], [0.9, 0.1]]).double(),
        [0.7, 0.4],
    )
    found = SpatialKernel("rbf", levels=[3, 0]).between(
        points, points, points.new_tensor(lengthscale)
    )
    level, rest = np.array([0, 0, 1, 2]), points[:, 1:].numpy()
    close(found, np.exp(-0.5 * (level[:, None] != level) / 0.49) * spatial("rbf", rest, rest, 0.4))


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_the_labels_order_changes_nothing(mean):
    renamed, values = {"brass": 2, "lead": 7, "steel": 5}, {"theta": torch.tensor([0.5]).double()}
    relabelled = RUNS.assign(metal=pd.Categorical(RUNS["metal"].map(renamed)))
    found = []
    for runs, x in ((RUNS, X), (relabelled, X.assign(metal=[2.0, 7.0, 5.0]))):
        discrepancy = gc.Discrepancy(sd=0.1, lengthscale=0.8)
        model = gc.CalibrationModel(fit(runs, mean=mean), discrepancy=discrepancy, noise_sd=0.01)
        program = gc.calibration_program(model, x, [0.2, 1.1, 0.2])
        found.append(
            program.log_likelihood({n: p.typical for n, p in model.priors.items()} | values)
        )
    close(*found, 1e-4)


def test_predictions_and_plans_speak_in_labels(tmp_path):
    model = gc.CalibrationModel(fit(), discrepancy=None, noise_sd=0.01)
    sag = X["metal"].map(STIFFNESS) * (X["load"] + 0.2) * 0.6
    gc.save(gc.calibrate(model, X.assign(sag=sag), ess=100), tmp_path / "metals")
    prediction = gc.load(tmp_path / "metals").predict({"metal": [" lead", "steel"], "load": 0.7})
    close(
        prediction.to_frame().loc["sag", "mean"].droplevel("load")[["lead", "steel"]],
        [1.62, 0.162],
        0.02,
    )
    (ax,) = prediction.plot()
    assert [t.get_text() for t in ax.get_xticklabels()] == [*STIFFNESS]
    (ax,) = gc.load(tmp_path / "metals").predict({"metal": "lead", "load": [0.1, 0.9]}).plot()
    close(ax.lines[-1].get_ydata(), sag[1:2].to_numpy(), 1e-12)  # the others were not asked for

    def sag_of(x, theta):
        return x.new_tensor([0.3, 3, 1])[x[..., 0].long()] * x[..., 1] * theta[..., 0]

    inputs = {"metal": ["steel", "lead", "brass"], "load": (0, 1)}
    exact = function_model(sag_of, {"k": (0, 1)}, ["sag"], inputs, noise_sd=1.0)
    plan = gc.plan_experiment(exact, 7, size=1, replicates=64)
    assert list(plan.to_frame()["metal"]) == ["lead"] * 7
    close(gc.fisher_information(exact, plan.to_frame(), "sag"), [[63]], 1e-3)
    close(gc.fisher_information(exact, plan.settings, "sag"), [[63]], 1e-3)


def test_a_plan_whose_only_input_is_a_category():
    def sag_of(x, theta):
        return x.new_tensor([0.3, 3, 1])[x[..., 0].long()] * theta[..., 0]

    inputs = {"metal": ["steel", "lead", "brass"]}
    exact = function_model(sag_of, {"k": (0, 1)}, ["sag"], inputs, noise_sd=1.0)
    plan = gc.plan_experiment(exact, 5, size=1, replicates=64)
    assert list(plan.to_frame()["metal"]) == ["lead"] * 5


def test_bad_categories():
    with pytest.raises(
        ValueError, match="'metal', row 1: there is no level 'Lead'; did you mean 'lead'"
    ):
        gc.calibrate(
            gc.CalibrationModel(fit()), X.assign(metal=["brass", "Lead", "steel"]), [1, 2, 3]
        )
    with pytest.raises(ValueError, match="'load', row 0 is '3 kN', not a number"):
        fit(RUNS.assign(load="3 kN"))
    other = function_model(
        lambda x, t: t, {"k": (0, 1)}, ["sag"], {"metal": ["steel", "lead", "brass"]}
    )
    with pytest.raises(ValueError, match="must have the emulator's levels of 'metal'"):
        gc.CalibrationModel(fit(), discrepancy=gc.Discrepancy(rivals=[other.emulator]))
    with pytest.raises(ValueError, match="45 different labels"):
        fit(RUNS.assign(metal=[f"run {i}" for i in range(45)]))


def test_one_row_for_each_value_is_the_same_as_the_wide_table():
    problem = Linear()
    y = pd.DataFrame(problem.measure(problem.x), columns=problem.names)
    y.iloc[1, 2], sd = np.nan, 0.1 + y.abs().where(y > 0) / 10
    long = y.assign(x=problem.x).melt("x", var_name="response").assign(sd=sd.melt()["value"])
    values = problem.model.draw(3, 0)
    wide = gc.calibration_program(problem.model, problem.x, y, noise_sd=sd).log_likelihood(values)
    for tables in ([long.sample(frac=1, random_state=0)], [long[["x"]], long.drop(columns="x")]):
        close(gc.calibration_program(problem.model, *tables).log_likelihood(values), wide)
    for bad, words in (
        (long.replace({"y1": "y9"}), "'response', row 5: there is no level 'y9'"),
        (long.assign(response=None), "'response', row 0 is nan"),
        (long.rename(columns={"value": "Value"}), "did you mean 'value'"),
        (long.assign(sd=-1.0), "must be positive"),
    ):
        with pytest.raises(ValueError, match=words):
            gc.calibrate(problem.model, bad)
    with pytest.raises(ValueError, match="y is missing"):
        gc.calibrate(Linear(m=1).model, problem.x)
