import numpy as np
import pyro.distributions as dist
import pytest
import torch

import gpcalib as gc
from gpcalib.calibration import held
from gpcalib.calibration.modular import Module2
from gpcalib.numerics import batching
from gpcalib.numerics.gaussian import IndependentGaussian
from gpcalib.numerics.random import sobol
from gpcalib.planning.forecast import solve
from gpcalib.planning.forecast.node_sums import NodeSums
from tests.reference import Linear, close, function_model, within


def honest(forecast):
    within(forecast.rmse, forecast.sd, torch.hypot(forecast.rmse_stderr, forecast.sd_stderr))
    within(forecast.coverage, 0.95, np.sqrt(0.95 * 0.05 / forecast.replicates))


@pytest.mark.parametrize("noise", [30, 0.3, 1e-3])
@pytest.mark.parametrize("r", range(1, 7))
def test_linear_gaussian_closed_form(r, noise):
    problem = Linear(r, noise=noise, sd=noise)
    expected = problem.covariance(problem.x, [0, 2])
    forecast = gc.preposterior(problem.model, problem.x, ["y0", "y2"])
    sd = np.sqrt(np.diag(expected))
    # The stated error has few degrees of freedom where the nodes' share dominates it.
    within(forecast.covariance, expected, forecast.stderr.numpy() + 0.004 * np.outer(sd, sd))
    assert (forecast.sd_stderr < 0.02 * forecast.sd).all()
    honest(forecast)
    information = np.linalg.inv(expected) - np.diag(problem.scale**-2.0)
    close(gc.fisher_information(problem.model, problem.x, ["y0", "y2"]), information, 1e-5)


def test_repeated_settings_and_minute_noise():
    problem = Linear(2, noise=1e-8, sd=0)
    x = problem.x[[0, 0, 0, 2, 4, 4]]
    slopes = np.cos(x * problem.frequency[1] + problem.phase[1]) / problem.noise[1]
    forecast = gc.preposterior(problem.model, x, "y1")
    within(forecast.covariance, np.linalg.inv(slopes.T @ slopes), forecast.stderr)


@pytest.mark.parametrize("noise", [0.02, 1e-5])
def test_mirrored_modes_leave_the_prior_variance(noise):
    model = function_model(lambda x, t: t.square(), {"t": (-1, 1)}, ["y"], noise_sd=noise)
    forecast = gc.preposterior(model, None, "y", replicates=400)
    within(forecast.covariance, 1 / 3, forecast.stderr)
    honest(forecast)


def test_unknown_noise_is_learned_from_replicates():
    prior = {"prior": dist.Normal(0.0, 10.0), "noise_sd": dist.LogNormal(-1.0, 0.5)}
    model = function_model(lambda x, t: t + 0 * x, {"t": (-40, 40)}, ["y"], {"x": (0, 1)}, **prior)
    forecast = gc.preposterior(model, [0.5] * 20, "y", replicates=800)
    within(forecast.covariance, np.exp(-2 + 0.5) / 20, forecast.stderr)
    honest(forecast)
    # Without the sums of squares, every replicate would have the same variance.
    assert forecast.variances.log().std() > 0.7


def test_the_beams_forecast_matches_its_audit(beam, beam_model):
    honest(
        gc.preposterior(beam_model, beam.plan, ["angle", "plastic_dissipation"], replicates=1600)
    )


def test_constraints_and_fixed_parameters():
    ranges = {"a": (0, 1), "b": (0, 1), "c": (0, 1)}
    stated = {"prior": {"b": 0.5}, "constraint": lambda p: p["a"] < p["c"], "noise_sd": 1e3}
    forecast = gc.preposterior(
        function_model(lambda x, t: t, ranges, list("uvw"), **stated), None, "u"
    )
    close(forecast.covariance, np.array([[2, 0, 1], [0, 0, 0], [1, 0, 2]]) / 36, 0.03)


def test_fixed_theta_follows_the_local_slope():
    model = function_model(lambda x, t: t.exp(), {"t": (0, 2)}, ["y"], noise_sd=0.02)
    for theta in (0.5, 1.5):
        close(
            gc.preposterior(model, None, "y", theta={"t": theta}).sd, [0.02 / np.exp(theta)], 0.02
        )
        close(
            gc.fisher_information(model, None, "y", theta=[theta]),
            [[np.exp(2 * theta) / 0.02**2]],
            1e-6,
        )


@pytest.mark.parametrize("r", [1, 2])
def test_modular_replicates_match_calibrating_each_data_set(r, monkeypatch):
    problem, seen = Linear(r, m=2, n=7), []
    simulate = solve.simulate
    monkeypatch.setattr(solve, "simulate", lambda *a: seen.append(simulate(*a)) or seen[-1])
    forecast = gc.preposterior(
        problem.model, problem.x, problem.names, method="modular", replicates=8
    )
    tables = seen[0].means.view(8, 2, 7).mT * problem.emulator.scale + problem.emulator.centre
    # Replicates search from the central start alone.
    descend = Module2._descend
    monkeypatch.setattr(
        Module2, "_descend", lambda self, data, starts: descend(self, data, starts[:1].repeat(9, 1))
    )
    options = {"method": "modular", "sampler": "quadrature", "ess": 100}
    expected = torch.stack(
        [gc.calibrate(problem.model, problem.x, y, **options).sd for y in tables]
    )
    within(forecast.variances.sqrt(), expected, expected * (0.005 if r == 1 else 128**-0.5))


def test_observed_information_is_the_curvature_of_the_modular_likelihood(beam, beam_model):
    point = torch.tensor(beam.plan.assign(modulus=230.0).to_numpy())
    y = beam_model.emulator.posterior(point).mean
    y[:, :4] = torch.nan
    program = gc.calibration_program(beam_model, beam.plan, y, method="modular")
    values = {name: prior.typical for name, prior in program.unknowns.priors.items()}
    curve = program.log_likelihood(
        values | {"theta": torch.tensor([[229.5], [230], [230.5]]).double()}
    )
    found = gc.fisher_information(
        beam_model, beam.plan, beam.responses[4:], kind="observed", theta=[230]
    )
    close(found[0], -curve.diff(n=2) / 0.25, 0.01)


@pytest.mark.parametrize("noise", [0.3, 1e-3])
def test_what_next_is_the_closed_form_of_both_experiments(noise):
    problem, later = Linear(noise=noise, sd=noise), np.array([[0.1], [0.5]])
    y = problem.measure(problem.x)
    y[:, 1:] = np.nan
    posterior = gc.calibrate(problem.model, problem.x, y)
    expected = problem.posterior(np.r_[problem.x, later], np.r_[y, [[0, 0, np.nan]] * 2])[1]
    forecast = gc.preposterior(posterior, later, ["y0", "y1"])
    within(forecast.covariance, expected, forecast.stderr)
    honest(forecast)
    gain = np.linalg.inv(expected) - np.linalg.inv(problem.posterior(problem.x, y)[1])
    close(gc.fisher_information(posterior, later, ["y0", "y1"]), gain, 1e-5)


def test_chunks_threads_and_units_change_nothing(two_threads, monkeypatch):
    def forecast(unit=1.0):
        stated = {"prior": dist.Uniform(*torch.tensor([0, unit]).double()), "noise_sd": 1e-3 / unit}
        model = function_model(
            lambda x, t: (t / unit).exp() / unit, {"t": (0, unit)}, ["y"], **stated
        )
        return gc.preposterior(model, None, "y", replicates=60).variances / unit**2

    expected = forecast()
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    close(forecast(), expected, 1e-9)
    close(forecast(1e9), expected, 1e-4)
    monkeypatch.setattr(batching, "_CHUNK_VALUES", 2**9)
    close(forecast(), expected, 1e-4)


def test_a_tight_constraint_with_narrow_posteriors():
    stated = {"constraint": lambda p: (p["a"] < p["b"]) & (p["b"] < p["c"]), "noise_sd": 1e-4}
    model = function_model(lambda x, t: t, dict.fromkeys("abc", (0, 1)), list("uvw"), **stated)
    forecast = gc.preposterior(model, None, list("uvw"), replicates=200)
    within(forecast.covariance, 1e-8 * np.eye(3), forecast.stderr)


@pytest.mark.parametrize(("prior", "misfit", "noise"), [(1.0, 0.3, 2e-5), (0.02, 0.0, 0.005)])
def test_what_next_when_the_past_data_conflict_with_the_model(prior, misfit, noise):
    stated = {"prior": dist.Normal(0.3, prior), "noise_sd": noise}
    model = function_model(lambda x, t: t + 0 * x, {"t": (-3, 3)}, ["y"], {"x": (0, 1)}, **stated)
    posterior = gc.calibrate(model, [0, 1], [0.6 - misfit, 0.6 + misfit])
    forecast = gc.preposterior(posterior, [0.5], "y")
    close(forecast.sd, [(prior**-2 + 3 * noise**-2) ** -0.5], 0.03)


def test_nested_nodes_agree_with_tempering(monkeypatch):
    problem = Linear(1, m=3, n=3, correlation=0)
    model, x = (
        problem.model.replace(discrepancy=gc.Discrepancy(correlation=0), noise_sd=None),
        problem.x[[0, 0, 1, 2]],
    )
    nested = gc.preposterior(model, x, problem.names, replicates=150).variances[:, 0]
    monkeypatch.setattr(NodeSums, "add", lambda *_: False)
    gap = (
        gc.preposterior(model, x, problem.names, replicates=150).variances[:, 0] - nested
    ) / nested.mean()
    within(gap.mean(), 0, gap.std() / 150**0.5)
    assert gap.std() < 0.7


def test_weights_and_the_control_against_a_closed_form_with_a_long_tail():
    """One reading of θ itself tells nothing about δ, so its posterior has a plain integral."""
    model = function_model(
        lambda x, t: t, {"t": (-9, 9)}, ["y"], prior=dist.Normal(0.0, 1.0), noise_sd=0.02
    ).replace(discrepancy=gc.Discrepancy())
    forecast = gc.preposterior(model, None, "y")
    score, other = (each.ravel() for each in np.meshgrid(*[np.linspace(-5, 6, 80)] * 2))
    weight, ranges = np.exp(-(score**2 + other**2) / 2), 2 * 1.96 / 0.95
    drift = 0.007 * np.exp(2 * score)
    drift, own = (a / np.cbrt(1 + a**2) for a in (drift, drift * 0.4 * np.exp(1.5 * other)))
    total = 1 + 0.02**2 + ranges**2 * (drift**2 + own**2 / 12)
    y = np.sinh(np.linspace(-7, 7, 1401))[:, None]
    joint = weight / weight.sum() * np.exp(-(y**2) / total / 2) / np.sqrt(2 * np.pi * total)
    explained = (joint * y / total).sum(1) ** 2 / joint.sum(1).clip(1e-300)
    within(forecast.covariance, 1 - np.trapezoid(explained, y[:, 0]), forecast.stderr, 3)
    assert forecast.weights.std() > 0.3
    assert forecast.sd_stderr < 0.02 * forecast.sd
    honest(forecast)


def test_many_independent_readings_need_no_matrix(monkeypatch):
    problem = Linear(3, m=4, n=400, sd=0)
    model = problem.model.replace(discrepancy=None)
    monkeypatch.setattr(IndependentGaussian, "covariance", None)
    ranking = gc.select_responses(model, problem.x, size=2, shortlist=1)
    slopes = (
        np.cos(problem.x[..., None] * problem.frequency + problem.phase) / problem.noise[:, None]
    )
    slopes = slopes[:, [problem.names.index(name) for name in ranking.best]].reshape(-1, 3)
    forecast = ranking.forecasts[ranking.best]
    expected = np.linalg.inv(slopes.T @ slopes + np.diag(problem.scale**-2.0))
    within(forecast.covariance, expected, forecast.stderr)


def test_a_plan_in_two_inputs_is_condensed_with_little_loss():
    law = gc.problems.LAWS["heat_exchanger"]
    model = gc.CalibrationModel(law.emulator(), noise_sd=0.01 * law.spread)
    x = model.emulator.input_space.from_unit(sobol(100, 2, 1))
    exact = {
        n: sd**2 * torch.eye(100) for n, sd in zip(law.responses, 0.01 * law.spread, strict=True)
    }
    condensed, whole = (
        gc.ResponseSubsetAcquisition(model, x, noise_covariance=known) for known in (None, exact)
    )
    assert len(condensed.experiment.settings) <= 50
    close(*(each.screen([0, 1], 8).local([(0,), (0, 1)]) for each in (condensed, whole)), 0.01)


def test_a_logs_scatter_is_no_evidence_about_theta():
    """δ hides θ completely here, however well proportional noise would trace the simulator."""
    hiding = gc.Discrepancy(sd=30.0, lengthscale=0.5)
    model = function_model(
        lambda x, t: (t * x).exp(), {"k": (0, 2)}, ["y"], {"x": (0, 1)}, discrepancy=hiding
    )
    forecast = gc.preposterior(model, np.linspace(0, 1, 5000), "y", replicates=64)
    assert forecast.sd > 0.95 * forecast.prior_sd
    noise, x = dist.LogNormal(-2.0, 0.7), np.linspace(0, 1, 5000)
    model = function_model(lambda x, t: t * x, {"k": (0, 2)}, ["y"], {"x": (0, 1)}, noise_sd=noise)
    forecast = gc.preposterior(model, x, "y")
    close(forecast.sd, [(np.exp(-4 + 2 * 0.7**2) / (x @ x)) ** 0.5], 0.02)


@pytest.mark.parametrize(("runs", "is_held"), [(60, True), (8, False)])
def test_only_a_negligible_emulator_is_held_throughout(monkeypatch, runs, is_held):
    table = gc.design_runs(inputs={"x": (0, 1)}, parameters={"k": (0, 2)}, runs=runs)
    emulator = gc.fit_emulator(
        table[["x"]],
        table[["k"]],
        np.sin(table["k"] + table["x"] ** 2).to_numpy() + table["k"].to_numpy(),
    )
    model, seen, solve_fully = (
        gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.02),
        [],
        solve._solve_fully,
    )
    monkeypatch.setattr(
        solve,
        "_solve_fully",
        lambda batch, *a: seen.append(batch.likelihood.is_holding) or solve_fully(batch, *a),
    )
    found = gc.preposterior(model, [0.1, 0.5, 0.9], "y0", replicates=256)
    monkeypatch.setattr(held, "_NO_ERROR", 0)
    close(found.sd, gc.preposterior(model, [0.1, 0.5, 0.9], "y0", replicates=256).sd, 0.005)
    assert seen == [is_held, False]
