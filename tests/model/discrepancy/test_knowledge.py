"""`scale` and `rivals`."""

import numpy as np
import pytest
import torch

import gpcalib as gc
from tests.reference import Linear, close, condition, function_model, matches, spatial

X = np.linspace(0, 1, 5)[:, None]
PAIR = ["internal_energy", "displacement"]


def ramp(x):
    return (2 * x["x"] - 0.6).clamp_min(0)


def test_scale_against_the_closed_form_in_calibration_and_planning():
    problem = Linear()
    stated = {"sd": problem.sd, "correlation": 0.4, "lengthscale": 0.4}
    model = problem.model.replace(discrepancy=gc.Discrepancy(**stated, scale={"y0": ramp, "y2": 0}))
    slopes = np.cos(X[..., None] * problem.frequency + problem.phase).reshape(15, 2)
    scale = np.c_[(2 * X - 0.6).clip(0), 1 + 0 * X, 0 * X].ravel()
    mapping, y = np.r_[np.eye(2), slopes], problem.measure(X)
    covariance = mapping * problem.scale**2 @ mapping.T
    covariance[2:, 2:] += np.kron(spatial("rbf", X, X, 0.4), problem.sigma) * np.outer(scale, scale)
    covariance[2:, 2:] += np.diag(np.tile(problem.noise**2, 5))
    mean = mapping @ problem.loc + np.r_[0, 0, X.repeat(3)]
    mean, covariance = condition(mean, covariance, np.arange(2, 17), y.ravel())
    posterior = gc.calibrate(model, X, y)
    matches(posterior, mean[:2], covariance[:2, :2])
    assert not posterior.predict([0.2], quantity="discrepancy").sd[0, [0, 2]].any()
    screened = gc.DesignAcquisition(model, problem.names, nodes=2)(torch.tensor(X)[None])
    close(screened.neg().exp(), [(np.diag(covariance)[:2] / problem.scale**2).sum()], 1e-6)


@pytest.fixture(scope="module")
def rival(beam):
    runs = beam.rival_runs
    return gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[list(beam.responses)[::-1]])


@pytest.mark.parametrize("knowledge", ["scale", "rivals"])
def test_knowledge_makes_the_beam_sharp(beam, beam_model, rival, knowledge, tmp_path):
    known = {"scale": lambda x: x["force"] > beam.first_yield, "rivals": [rival]}[knowledge]
    model = beam_model.replace(discrepancy=gc.Discrepancy(**{knowledge: known}))
    posterior = gc.calibrate(model, beam.plan, beam.measure()[PAIR], ess=400)
    assert posterior.sd < 3
    assert posterior.interval()[0] < beam.truth < posterior.interval()[1]
    gc.save(posterior, tmp_path / "file")
    loaded = gc.load(tmp_path / "file", **({"scale": known} if knowledge == "scale" else {}))
    close(loaded.predict([2000.0]).upper, posterior.predict([2000.0]).upper)


def sensors(x, t):
    return torch.cat([2 * t * (1 + x), t * (1 + x)], -1)


def spoiled(x, t):
    return sensors(x, t)[..., [1, 0]] * x.new_tensor([1, 1.3])


def wrapped(source=spoiled, **changes):
    names = {"inputs": {"x": (0, 2)}, "parameters": {"t": (0, 3)}, "responses": ["weak", "strong"]}
    return gc.as_emulator(source, **names | changes)


def two_sensors(**beliefs):
    options = {"discrepancy": gc.Discrepancy(**beliefs), "noise_sd": 0.05}
    return function_model(sensors, {"t": (1, 2)}, ["strong", "weak"], {"x": (0, 1)}, **options)


def test_a_rival_tells_the_advice_which_sensor_is_spoiled():
    choices = [
        gc.select_responses(two_sensors(**beliefs), X, size=1, replicates=200).best
        for beliefs in ({"sd": 0.02}, {"rivals": [wrapped()]})
    ]
    assert choices == [("strong",), ("weak",)]


def test_a_rivals_covariance():
    model = two_sensors(sd=0, correlation=0, lengthscale=0.5, rivals=wrapped())
    values = {name: prior.typical for name, prior in model.priors.items()}
    likelihood = gc.calibration_program(model, X, {"strong": X[:, 0]}).likelihood
    difference = 0.3 * 2 * 1.5 * (1 + X)
    expected = 1.25 * difference * difference.T * spatial("rbf", X, X, 0.5) + 0.05**2 * np.eye(5)
    close(likelihood.gaussian(values).covariance[0] * model.emulator.scale[0] ** 2, expected)


def test_code_is_handed_back_and_checked(tmp_path):
    model, path = two_sensors(rivals=[wrapped()], scale={"weak": ramp}), tmp_path / "file"
    gc.save(model, path)
    code = {"source": sensors, "rivals": [spoiled], "scale": {"weak": ramp}}
    close(*(gc.fisher_information(m, X, "weak", nodes=8) for m in (gc.load(path, **code), model)))
    for change, words in (
        ({"rivals": None}, "pass rivals="),
        ({"rivals": [sensors]}, r"rivals\[0\] gives other responses"),
        ({"scale": ramp}, "scale gives other values"),
    ):
        with pytest.raises(ValueError, match=words):
            gc.load(path, **code | change)


@pytest.mark.parametrize(
    ("beliefs", "words"),
    [
        ({"scale": lambda x: x["x"] - 0.5}, "non-negative, but is -0.5 for 'strong' at x=0"),
        ({"scale": {"weak": -1}}, "non-negative, but is -1 for 'weak'"),
        ({"scale": lambda x: x["load"]}, r"inputs \['x'\].*load"),
        ({"scale": {"wek": ramp}}, "did you mean 'weak'"),
        ({"rivals": [wrapped(responses=["weak", "other"])]}, "no response 'strong'"),
        ({"rivals": [wrapped(parameters={"u": (0, 3)})]}, "the parameter 'u', which"),
    ],
)
def test_bad_knowledge_is_refused(beliefs, words):
    with pytest.raises(ValueError, match=words):
        two_sensors(**beliefs)


def test_other_refusals(beam, beam_model):
    with pytest.raises(TypeError, match="list of emulators"):
        gc.Discrepancy(rivals=[spoiled])
    with pytest.raises(ValueError, match="takes no terms or rivals"):
        gc.calibrate(two_sensors(rivals=[wrapped()]), X, {"weak": X[:, 0]}, method="modular")
    runs = beam.rival_runs.assign(force=beam.rival_runs["force"] / 1000)
    in_kilonewtons = gc.fit_emulator(runs[["force"]], runs[["modulus"]], runs[list(beam.responses)])
    with pytest.raises(ValueError, match=r"simulated for 'force' in \[1.3, 2.3\]"):
        beam_model.replace(discrepancy=gc.Discrepancy(rivals=[in_kilonewtons]))


@pytest.mark.parametrize("log", [(), "x"])
def test_scale_sees_the_settings_exactly(log):
    seen, x = [], [0.1, 0.3, 6.0, 9.0, 10.0]

    def scale(inputs):
        seen.append(inputs["x"].tolist())
        return (10 - inputs["x"]).sqrt()

    emulator = wrapped(inputs={"x": (0.1, 10)}, log=log)
    model = gc.CalibrationModel(emulator, discrepancy=gc.Discrepancy(scale=scale))
    gc.calibration_program(model, x, {"weak": x}).log_likelihood(model.draw(2, 0))
    assert seen[-1] == x
