"""Each job yields results with their standard errors, and must give the same on any device."""

import io
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from pyro.distributions import LogNormal, Normal

import gpcalib as gc
from gpcalib.numerics.random import sobol, sobol_normal
from tests.reference import close, within

BEAM = gc.problems.Beam()
PAIR = list(BEAM.responses[2:4])
COOLING = {
    "inputs": {"time": (0, 10)},
    "parameters": {"excess": (40, 80), "rate": (0.1, 0.6)},
    "responses": ["temperature"],
}
calibrate = partial(gc.calibrate, ess=400)


def cooling(x, theta):
    return 20 + theta[..., :1] * (-theta[..., 1:] * x[..., :1]).exp()


def cooling_log(points):
    time = torch.linspace(0, 10, points).double()[:, None]
    noise = np.random.default_rng(0).normal(0, 0.3, (points, 1))
    return time, cooling(time, torch.tensor([60, 0.3]).double()) + torch.tensor(noise)


def cooling_runs(count, device):
    unit = sobol(count, 3, 0).to(device)
    points = unit.new_tensor([0, 40, 0.1]) + unit.new_tensor([10, 40, 0.5]) * unit
    return points[:, :1], points[:, 1:]


def beam_model(device, **stated):
    runs = BEAM.runs
    emulator = gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[PAIR]).to(device)
    return gc.CalibrationModel(emulator, noise_sd={n: BEAM.noise_sd[n] for n in PAIR}, **stated)


def exactly(value, share=2e-4):
    return value, share * value.abs().max()


def mean_of(posterior):
    return posterior.mean, posterior.sd / posterior.ess.sqrt()


def sd_of(forecast):
    return forecast.sd, forecast.sd_stderr


def predicted(prediction):
    return prediction.mean, prediction.sd / 8


def shown(*results):
    for result in results:
        assert repr(result)
        assert len(result.to_frame())
        result.plot()
        plt.gcf().savefig(io.BytesIO())
        plt.close("all")


def reloaded(item, device, **code):
    with TemporaryDirectory() as folder:
        gc.save(item, Path(folder, "item"))
        return gc.load(Path(folder, "item"), device=device, **code)


def from_tensors(device):
    runs, measured = (
        torch.tensor(t.to_numpy(), device=device) for t in (BEAM.runs, BEAM.measure())
    )
    emulator = gc.fit_emulator(runs[:, :1], runs[:, 1:2], runs[:, 2:])
    model, x = gc.CalibrationModel(emulator, noise_sd=list(BEAM.noise_sd.values())), measured[:, :1]
    yield exactly(gc.fisher_information(model, x, [2, 3]))
    yield exactly(gc.DesignAcquisition(model, [2, 3])(x))
    yield mean_of(posterior := calibrate(model, x, measured[:, 1:]))
    yield predicted(posterior.predict(x))
    yield sd_of(gc.preposterior(model, x, [2, 3], method="modular", replicates=50))
    ranking = gc.select_responses(model, x, size=2, shortlist=2, replicates=50)
    yield sd_of(ranking.forecasts[min(ranking.forecasts)])


def methods(device):
    model, measured = beam_model(device), BEAM.measure()[["force", *PAIR]]
    yield mean_of(calibrate(model, measured, method="modular"))
    yield mean_of(calibrate(model, measured, method="full"))
    plain = model.replace(discrepancy=None)
    yield exactly(calibrate(plain, measured, sampler="quadrature").mean)
    yield mean_of(calibrate(plain, measured, sampler="nuts", ess=100))


def knowledge(device):
    other, measured = BEAM.rival_runs, BEAM.measure()[["force", *PAIR]]
    rival = gc.fit_emulator(other[["force"]], other[["modulus"]], other[PAIR]).to(device)
    terms = [
        gc.Gain("angle", sd=0.02),
        gc.Offset("angle", sd=1e-4),
        gc.CorrelatedNoise("angle", along="force", sd=5e-5, lengthscale=300.0),
    ]
    for stated in (
        {"discrepancy": gc.Discrepancy(scale=lambda x: x["force"] > BEAM.first_yield)},
        {"discrepancy": gc.Discrepancy(rivals=[rival]), "terms": terms},
        {
            "discrepancy": gc.Discrepancy(sd={"angle": LogNormal(-6.0, 0.7)}, correlation=0.3),
            "prior": {"modulus": Normal(210.0, 25.0)},
            "constraint": lambda theta: theta["modulus"] > 170,
        },
    ):
        model = beam_model(device, **stated)
        assert repr(model)
        yield mean_of(calibrate(model, measured))
        yield sd_of(gc.preposterior(model, BEAM.plan, PAIR, replicates=32))
    shared = 1e-8 * (np.eye(len(measured)) + 1)
    yield mean_of(calibrate(model, measured[["force", "angle"]], noise_covariance=shared))


def results(device):
    model = beam_model(device)
    posterior = reloaded(calibrate(model, BEAM.measure()[["force", *PAIR]]), device)
    yield mean_of(posterior)
    yield predicted(prediction := posterior.predict(BEAM.plan))
    points = torch.tensor(BEAM.plan.to_numpy(), device=device)
    reality = posterior.reality().posterior(points)
    yield reality.mean, reality.variance.sqrt() / 8
    assert gc.check(posterior).verdict("modulus")
    yield sd_of(forecast := gc.preposterior(posterior, BEAM.plan, PAIR, replicates=32))
    emulator = model.emulator
    shown(posterior, prediction, forecast, emulator.cross_validate(), gc.sensitivity(emulator))


def planners(device):
    model, few = beam_model(device), {"replicates": 32}
    target = gc.PredictionVariance({"force": [2200]}, "angle")
    ranking = gc.select_responses(model, BEAM.plan, size=1, criterion=target, **few)
    shown(ranking, gc.cost_front(model, BEAM.plan, **few))
    assert repr(gc.ranking_robustness(model, BEAM.plan, size=1, sd=[0.1], lengthscale=[0.5], **few))
    plan = gc.plan_experiment(model, 3, size=2, **few)
    assert repr(plan)
    yield sd_of(plan.forecast)


def wrapped(device):
    x, theta = cooling_runs(40, device)
    points = torch.cat([x, theta], -1)
    fitted = SingleTaskGP(points, cooling(x, theta), input_transform=Normalize(3))
    for source in (cooling, fitted):
        model = gc.CalibrationModel(gc.as_emulator(source, **COOLING, device=device), noise_sd=0.3)
        yield mean_of(calibrate(model, *cooling_log(8)))
        yield sd_of(gc.preposterior(model, [1.0, 5, 9], "temperature", replicates=16))


def decades(device):
    x, theta = cooling_runs(60, device)
    emulator = gc.fit_emulator(x, theta, cooling(x, theta) - 20, log=["y0", "theta1"])
    time, temperature = cooling_log(6)
    yield mean_of(posterior := calibrate(gc.CalibrationModel(emulator), time, temperature - 20))
    yield predicted(posterior.predict(time))


def curves_and_logs(device):
    theta, time = cooling_runs(30, device)[1], torch.linspace(0, 10, 100).double().to(device)
    curves = cooling(time[:, None], theta[:, None])[..., 0]
    curves[:3, 80:] = torch.nan
    emulator = gc.fit_emulator(None, theta, {"temperature": curves}, grid={"time": time})
    shown(emulator.cross_validate(), gc.sensitivity(emulator))
    model, (x, y) = gc.CalibrationModel(reloaded(emulator, device)), cooling_log(2000)
    yield mean_of(posterior := reloaded(calibrate(model, x, y), device))
    yield predicted(posterior.predict([5.0]))
    yield exactly(gc.fisher_information(model, x, "temperature"), 0.01)
    wide = gc.CalibrationModel(gc.fit_emulator(None, theta[3:], curves[3:]))
    yield mean_of(calibrate(wide, None, cooling_log(100)[1].mT))


def specimens(device):
    emulator = gc.as_emulator(cooling, **COOLING, device=device)
    labels, time = np.arange(8).repeat(4), torch.tensor([[1.0], [3], [6], [10]] * 8).double()
    theta = torch.tensor([60, 0.3]) + torch.tensor([0, 0.03]) * sobol_normal(8, 2, 0)
    y = cooling(time, theta[labels]) + 0.3 * sobol_normal(32, 1, 1)
    model = gc.CalibrationModel(emulator, varying=["rate"], noise_sd=0.3)
    found = reloaded(calibrate(model, time, y, specimens=labels), device, source=cooling)
    assert len(found.specimen_summary()) == 8
    shown(found)
    yield mean_of(found)
    yield predicted(found.predict([5.0], specimen=3))
    yield predicted(found.predict([5.0]))


def categories(device):
    lids, theta = pd.DataFrame({"lid": ["on", "off", "ajar"] * 10}), cooling_runs(30, "cpu")[1]
    y = cooling(torch.tensor([5.0]), theta) + torch.tensor([[6], [0], [2]] * 10)
    model = gc.CalibrationModel(gc.fit_emulator(lids, theta, y).to(device), noise_sd=0.3)
    values = pd.DataFrame({"lid": ["on", "off"], "response": "y0", "value": [39.2, 33.5]})
    yield mean_of(calibrate(model, values))
    plan = gc.plan_experiment(model, 2, size=1, replicates=16)
    assert set(plan.to_frame()["lid"]) <= {"on", "off", "ajar"}


def lists_and_runs(device):
    model = beam_model(device)
    rows = BEAM.plan.merge(pd.DataFrame({"response": PAIR}), how="cross")
    yield sd_of(gc.select_measurements(model, rows, size=3, shortlist=1, replicates=32).forecast)
    runs = BEAM.runs.assign(angle=BEAM.runs["angle"].mask(BEAM.runs.index == 3))
    emulator = gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[["angle"]]).to(device)
    model = gc.CalibrationModel(emulator, noise_sd=1e-4)
    yield exactly(gc.RunAcquisition(model)(torch.tensor([[1700.0, 220]], device=device)), 0.01)
    assert len(gc.next_runs(calibrate(model, BEAM.measure()[["force", "angle"]]), 2)) == 2


def run(job, device):
    found = list(job(device))
    assert all(v.device.type == device and v.dtype == torch.float64 for v, _ in found)
    return [(value.detach().cpu(), error.detach().cpu()) for value, error in found]


def agree(found, expected):
    for (value, error), (other, other_error) in zip(found, expected, strict=True):
        within(value, other, torch.hypot(error, other_error))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "job",
    [
        from_tensors,
        methods,
        knowledge,
        results,
        planners,
        wrapped,
        decades,
        curves_and_logs,
        specimens,
        categories,
        lists_and_runs,
    ],
)
def test_results_follow_the_device_and_agree_with_the_cpus(job):
    agree(run(job, "cuda"), run(job, "cpu"))


def test_the_default_dtype_and_inference_mode_change_nothing():
    expected = run(from_tensors, "cpu")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            found = run(from_tensors, "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    agree(found, expected)
    for information_design_or_modular in (0, 1, 4):
        close(*(each[information_design_or_modular][0] for each in (found, expected)), 1e-4)
