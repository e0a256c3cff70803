"""Emulators of curves and fields, against the formulas that made the runs."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement
from scipy.interpolate import LinearNDInterpolator
from scipy.stats import qmc

import gpcalib as gc
from gpcalib.emulation.curves.gaps import completed
from gpcalib.emulation.curves.mesh import Mesh
from tests.reference import close

TIME = np.linspace(0, 4, 40)
RUNS = pd.DataFrame(qmc.LatinHypercube(3, seed=0).random(45), columns=["load", "a", "b"])


def ringing(load, time, a, b):
    return (1 + load) * np.exp(-a * time) * np.cos((1 + b) * time), a * time + b * load + 0 * time


def curves_of(runs=RUNS):
    load, a, b = runs.to_numpy().T[..., None]
    return dict(zip(["u", "v"], ringing(load, TIME, a, b), strict=True))


def fit(y, grid=None, **options):
    return gc.fit_emulator(
        RUNS[["load"]], RUNS[["a", "b"]], y, grid=grid or {"time": TIME}, **options
    )


@pytest.fixture(scope="module")
def emulator():
    return fit(curves_of())


@pytest.fixture(scope="module")
def fresh():
    points = qmc.Sobol(4, seed=1).random(512) * [0.9, 4, 0.9, 0.9] + [0.05, 0, 0.05, 0.05]
    return torch.tensor(points), torch.tensor(np.stack(ringing(*points.T), -1))


def test_between_the_points_it_is_accurate_and_honest(emulator, fresh):
    found = emulator.posterior(fresh[0])
    errors = found.mean - fresh[1]
    assert emulator.input_space.names == ("load", "time")
    assert (errors.square().mean(0).sqrt() < 0.03 * emulator.scale).all()
    for scores in (errors / found.variance.sqrt(), emulator.cross_validate().standardised):
        assert 0.3 < scores[:, 0].square().mean().sqrt() < 1.3


def test_a_shuffled_long_table_in_other_units_gives_the_same_emulator(emulator, fresh):
    long = RUNS.loc[RUNS.index.repeat(len(TIME))].assign(time=np.tile(1e3 * TIME, len(RUNS)))
    long = long.assign(**{name: 7 * y.ravel() for name, y in curves_of().items()}).reset_index(
        drop=True
    )
    long = long.sample(frac=1, random_state=0)
    other = gc.fit_emulator(long[["time", "load"]], long[["a", "b"]], long[["u", "v"]])
    found = other.posterior(fresh[0][:, [1, 0, 2, 3]] * torch.tensor([1e3, 1, 1, 1]))
    close(found.mean / 7, emulator.posterior(fresh[0]).mean, 1e-4)
    close(found.variance / 49, emulator.posterior(fresh[0]).variance, 2e-2)


def test_what_the_components_leave_out_stays_in_the_variance():
    """Roughness that no θ predicts has a known variance."""
    rough = 0.05 * np.random.default_rng(0).normal(size=(len(RUNS), len(TIME)))
    emulator = fit({"v": curves_of()["v"] + rough})
    points = torch.tensor([[0.5, time, 0.5, 0.5] for time in TIME])
    assert emulator.posterior(points).variance.mean().sqrt() == pytest.approx(0.05, rel=0.2)


def test_runs_that_stop_early_are_completed_and_used(fresh):
    y, rng = curves_of(), np.random.default_rng(0)
    whole = y["u"].copy()
    for run in np.flatnonzero(RUNS["b"] > 0.5):
        y["u"][run, rng.integers(20, 40) :] = np.nan
    filled, variance = completed(torch.tensor(y["u"]), torch.tensor(RUNS.to_numpy()))
    errors = (filled.numpy() - whole)[np.isnan(y["u"])]
    assert errors.std() < 0.1 * whole[np.isnan(y["u"])].std()
    assert np.mean(errors**2 / variance.expand(45, -1).numpy()[np.isnan(y["u"])]) < 2
    assert not variance[:20].any()
    emulator = fit(y)
    assert ((emulator.posterior(fresh[0]).mean - fresh[1]).std(0) < 0.03 * emulator.scale).all()
    assert emulator.cross_validate().errors.isnan().sum() == np.isnan(y["u"]).sum()


def test_a_lattice_reproduces_cubics_and_a_mesh_agrees_with_scipy():
    rng = np.random.default_rng(0)
    axes = [torch.tensor(np.sort(np.r_[0, 1, rng.random(n)])) for n in (5, 4, 3)]
    at = torch.tensor(rng.uniform(0.2, 0.8, (30, 3)))

    def cubic(p):
        return (p[:, 0] ** 3 * p[:, 1] ** 2 - p[:, 2] ** 3)[:, None]

    lattice = torch.cartesian_prod(*axes)
    close(Mesh(lattice).interpolate(cubic(lattice), at), cubic(at))
    scattered = torch.tensor(rng.random((400, 3))).unique(dim=0)
    expected = LinearNDInterpolator(scattered, cubic(scattered))(at)
    close(Mesh(scattered).interpolate(cubic(scattered), at), expected)


def test_a_field_on_two_axes_and_on_a_log_scale():
    r, z, (_, a, b) = (
        np.linspace(0, 1, 25),
        np.linspace(1, 0, 9),
        RUNS.to_numpy().T[..., None, None],
    )
    field = np.exp(-(6 + 4 * a) * r[:, None] - b * z)
    emulator = gc.fit_emulator(None, RUNS[["a", "b"]], {"c": field}, grid={"r": r, "z": z})
    assert emulator.log_responses == ("c",)
    found = emulator.posterior(torch.tensor([[0.93, 0.31, 0.4, 0.7]]).double()).mean
    close(found, [[np.exp(-7.6 * 0.93 - 0.7 * 0.31)]], 1e-3)


def test_slopes_and_covariance_agree_with_botorchs_view(emulator):
    x, theta = (
        torch.tensor([[0.2, 0.1], [0.2, 0.77], [0.9, 0.4]]).double(),
        torch.full((1, 2), 0.4).double(),
    )
    moves = gc.emulation.base.Moves([0, 1], None)
    moments = emulator.moments(x, theta, [1, 0])
    by_theta = torch.autograd.functional.jacobian(lambda t: emulator.mean(x, t, [1, 0]), theta)
    close(
        emulator.slopes(x, theta, [1, 0], moments.mean, moves),
        by_theta[:, :, 0].movedim(-1, 0),
        1e-6,
    )
    X = torch.cat(
        [
            emulator.input_space.from_unit(x),
            emulator.parameter_space.from_unit(theta).expand(3, -1),
        ],
        -1,
    )
    close(
        emulator.posterior(X).variance.mT[[1, 0]] / emulator.scale[[1, 0], None] ** 2,
        moments.dense.diagonal().view(2, 3),
        1e-5,
    )
    value = qLogExpectedImprovement(emulator.subset_output(["u"]), 0.0)(X[:, None].requires_grad_())
    assert value.isfinite().all()


def test_sensitivity_along_the_curve_against_a_closed_form(emulator):
    along = gc.sensitivity(emulator).along
    time = along.values.numpy()
    expected = time**2 / 12 / (time**2 / 12 + 1 / 9 - 1 / 16)  # v = a·time + b·load
    assert along.columns == ("load", "a", "b")
    close(along.total[1, :, 1], expected, 0.04)
    close(along.first[1, :, 1], expected, 0.05)
    assert len(along.plot()) == len(emulator.cross_validate().plot()) == 2


def test_each_experiment_has_its_own_times_and_the_result_is_saved(emulator, tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"load": np.repeat([0.2, 0.8], 6), "time": rng.uniform(0, 4, 12)})
    u = ringing(x["load"], x["time"], 0.3, 0.6)[0] + 0.01 * rng.normal(size=12)
    model = gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.01)
    posterior = gc.calibrate(model, x, {"u": u}, ess=100)
    assert ((posterior.mean - torch.tensor([0.3, 0.6])).abs() < 3.5 * posterior.sd).all()
    assert (posterior.sd < 0.02).all()
    gc.save(posterior, tmp_path / "curves")
    close(gc.load(tmp_path / "curves").predict(x).sd, posterior.predict(x).sd)
    with pytest.raises(ValueError, match=r"'time', row 0 is 4\.2, beyond the curves' grid"):
        posterior.predict({"load": 0.5, "time": [4.2]})


def test_a_coarse_grid_is_one_process():
    emulator = fit({"u": curves_of()["u"][:, ::8]}, {"time": TIME[::8]})
    assert isinstance(emulator, gc.FittedEmulator)
    assert emulator.input_space.names == ("load", "time")


def with_code():
    y = curves_of()
    y["u"][7, 30:] = -999
    return y


@pytest.mark.parametrize(
    ("y", "grid", "words"),
    [
        (curves_of(), {"time": TIME[1:]}, r"grid has 39 values of 'time', but y\['u'\] has 40"),
        ({"u": curves_of()["u"][1:]}, None, r"theta has 45 rows, but y\['u'\] has 44"),
        (curves_of() | {"w": np.ones((45, 3))}, None, r"y\['w'\] has 3 points"),
        (curves_of(), {"time": TIME.round()}, "grid has the point .* more than once"),
        (curves_of(), {"load": TIME}, "'load' more than once"),
        ({"u": np.zeros((45, 100_001))}, {"time": np.arange(100_001)}, "the limit is 100000"),
        (with_code(), None, r"'u at time=.*', row 7 is -999"),
    ],
)
def test_bad_curves(y, grid, words):
    with pytest.raises(ValueError, match=words):
        fit(y, grid)
