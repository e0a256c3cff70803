import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpcalib as gc
from tests.reference import close, within

Z = stats.qmc.LatinHypercube(2, seed=0).random(60)
RUNS = pd.DataFrame({"x": Z[:, 0], "k": 0.5 + 1.5 * Z[:, 1]}, index=range(100, 160))
RUNS = RUNS.assign(a=np.exp(-RUNS["k"] * RUNS["x"]) + 2, b=RUNS["k"] * (1 + RUNS["x"]))


def fit(runs, responses=("a", "b"), **options):
    return gc.fit_emulator(runs[["x"]], runs[["k"]], runs[list(responses)], **options)


def changed(column, value, rows=(117,)):
    runs = RUNS.copy()
    runs.loc[list(rows), column] = value
    return runs


@pytest.mark.parametrize("rows", [(117,), (117, 120, 131, 140, 155)])
@pytest.mark.parametrize("code", [-999, 1e30, 0, -1, 9999, 1.797e308, 7.3421e11])
def test_a_failure_code_is_refused_with_its_place_and_the_remedy(code, rows):
    with pytest.raises(ValueError, match=r"y: column 'b', row 117 is .* make it NaN"):
        fit(changed("b", code, rows))


def test_the_remedy_gives_the_clean_answer():
    x = np.linspace(0.1, 0.9, 6)
    model = gc.CalibrationModel(fit(changed("b", np.nan)), discrepancy=None, noise_sd=0.02)
    posterior = gc.calibrate(model, x, {"b": 1.3 * (1 + x)}, ess=400)
    sd = 0.02 / np.linalg.norm(1 + x)
    within(posterior.mean, 1.3, sd / 20)
    close(posterior.sd, [sd], 0.16)
    assert fit(changed("b", -999), check_runs=False).scale[1] > 100


def test_a_slip_of_units_in_one_run_and_a_code_among_the_parameters():
    with pytest.raises(ValueError, match="column 'a', row 117"):
        fit(changed("a", RUNS.loc[117, "a"] * 1000))
    with pytest.raises(ValueError, match="theta: column 'k', row 117 is -999"):
        fit(changed("k", -999))


AWKWARD = {
    "log-normal": np.exp(4 * stats.norm.ppf(Z[:, 1]) + Z[:, 0]),
    "log-normal noise": np.random.default_rng(0).lognormal(Z[:, 1], 2),
    "power law": (1 + Z[:, 0]) / Z[:, 1] ** 3,
    "pole": 1 / (Z.sum(1) - 1),
    "clamped at zero": np.maximum(Z.sum(1) - 0.7, 0) ** 0.5,
    "two regimes": Z[:, 0] + 20 * (Z[:, 1] > 0.85),
    "switched off": (5 + Z.sum(1)) * (Z[:, 1] > 0.15 + 0.2 * Z[:, 0]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_but_real_responses_are_accepted_whole(name):
    close(fit(RUNS.assign(a=AWKWARD[name]), ["a"]).scale, [AWKWARD[name].std(ddof=1)])


def crossed(runs=200, settings=50):
    theta = pd.DataFrame({"k": np.linspace(0.5, 2, runs)})
    table = theta.merge(pd.DataFrame({"x": np.linspace(0, 1, settings)}), how="cross")
    return table.assign(a=(300 + table["k"] * table["x"]) * (table["x"] > 0))


def test_a_starting_value_that_every_run_shares_is_no_failure():
    assert fit(crossed(12, 6), ["a"]).cross_validate().rmse < 1e-2


@pytest.mark.parametrize("rounded", [np.float32, lambda x: x.map("{:g}".format).astype(float)])
def test_rounded_settings_leave_the_runs_crossed(rounded):
    clean = crossed().assign(a=lambda t: np.sin(t["k"] * t["x"]))
    mixed = clean.assign(x=np.where(clean.index < 5000, rounded(clean["x"]), clean["x"]))
    close(fit(mixed, ["a"], groups="shared").runs.x, clean[["x"]].to_numpy(), 1e-6)
    assert len(fit(mixed, ["a"]).curves.points) == clean["x"].nunique()


def test_an_empty_response_is_named():
    with pytest.raises(ValueError, match=r"column 'b' is empty \(NaN\) in every run"):
        fit(RUNS.assign(b=np.nan))


def test_labels_that_contradict_the_order_of_the_rows():
    x, rest = RUNS[["x"]].iloc[1:], RUNS.iloc[:-1]
    with pytest.raises(ValueError, match="row 101 of x would be paired with row 100 of theta"):
        gc.fit_emulator(x, rest[["k"]], rest[["a"]])
    model = gc.CalibrationModel(fit(RUNS))
    for y in (rest[["a"]], rest["a"], {"a": rest["a"]}):
        with pytest.raises(ValueError, match="row 101 of x would be paired with row 100 of y"):
            gc.calibration_program(model, x, y)
    with pytest.raises(ValueError, match="row 100 of y would be paired with row 101 of noise_sd"):
        gc.calibration_program(model, rest, rest, noise_sd=RUNS[["a"]].iloc[1:])
    # Labels with nothing in common say nothing about the pairing.
    apart = gc.calibration_program(model, rest.reset_index(drop=True), rest)
    assert apart.data.means.equal(gc.calibration_program(model, rest, rest).data.means)
