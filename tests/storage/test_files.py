import json
import re
from pathlib import Path

import gpytorch
import numpy as np
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch

import gpcalib as gc
from gpcalib.storage import files
from scripts.studies.earlier import earlier_model
from tests.reference import Linear, close, within

STORED = Path(__file__).parent / "version_1"


def again(item, folder, **supplied):
    gc.save(item, folder / "item.gpc")
    return gc.load(folder / "item.gpc", **supplied)


def test_a_posterior_with_its_model_and_emulator(beam, beam_posterior, tmp_path):
    loaded = again(beam_posterior, tmp_path)
    assert repr(loaded) == repr(beam_posterior)
    close(loaded.predict(beam.plan).upper, beam_posterior.predict(beam.plan).upper)
    close(
        gc.calibrate(loaded.model, beam.plan, beam.measure()[["strain", "angle"]]).samples,
        beam_posterior.samples,
    )
    assert list(tmp_path.iterdir()) == [tmp_path / "item.gpc"]


@pytest.mark.parametrize(
    "correlation", [0.2, [[1, -0.5], [-0.5, 1]], dist.Uniform(0.0, 1.0), dist.LKJCholesky(2)]
)
def test_code_is_handed_back_and_beliefs_are_kept(correlation, tmp_path):
    z = np.random.default_rng(0).random((12, 2))
    code = {
        "kernel": gpytorch.kernels.RQKernel(),
        "discrepancy_kernel": gpytorch.kernels.MaternKernel(1.5),
    }
    code["constraint"] = lambda p: p["theta0"] < 0.8
    emulator = gc.fit_emulator(z[:, :1], z[:, 1:], np.sin(3 * z.cumsum(1)), kernel=code["kernel"])
    discrepancy = gc.Discrepancy(
        sd={"y0": dist.HalfNormal(0.1)}, correlation=correlation, kernel=code["discrepancy_kernel"]
    )
    model = gc.CalibrationModel(emulator, discrepancy=discrepancy, constraint=code["constraint"])
    found = (
        gc.fisher_information(m, [0.2, 0.7], ["y0", "y1"], nodes=16)
        for m in (again(model, tmp_path, **code), model)
    )
    close(*found)
    for name in code:
        with pytest.raises(ValueError, match=f"pass {name}= to load"):
            gc.load(tmp_path / "item.gpc", **(code | {name: None}))


def test_another_simulator_is_refused(tmp_path):
    with pytest.raises(ValueError, match="other responses"):
        again(Linear().emulator, tmp_path, source=Linear(seed=1))


def test_files_of_version_1_open_whole():
    expected = json.loads((STORED / "expected.json").read_text())
    for name in ("ranking", "front", "plan", "robustness", "posterior"):
        table = gc.load(STORED / f"{name}.gpc").to_frame().select_dtypes("number")
        close(table.to_numpy()[:3], expected[name], 1e-9)
    posterior = gc.load(STORED / "posterior.gpc")
    close(posterior.predict([1750.0]).sd, expected["prediction"], 1e-6)
    wrapped = gc.load(STORED / "wrapped.gpc", source=gc.problems.Beam.simulate)
    close(wrapped.scale, expected["wrapped"])


@pytest.mark.parametrize("name", ["modular", "full", "lkj", "offset"])
def test_posteriors_of_version_1_predict_as_they_did_also_when_saved_again(name, tmp_path):
    posterior = gc.load(STORED / f"{name}.gpc")
    assert posterior.record is None
    for each in (posterior, again(posterior, tmp_path)):
        for quantity, expected in json.loads((STORED / "predictions.json").read_text())[
            name
        ].items():
            found = each.predict([1750.0], quantity=quantity)
            within(torch.cat([found.mean, found.sd]), expected, 1e-6 * np.array(expected[1]))


def test_the_changelog_restores_the_default_model_of_version_1(beam):
    saved = gc.load(STORED / "default.gpc")
    step = re.search(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "CHANGELOG.md").read_text(), re.S
    )
    exec(step[1], made := {"gc": gc, "emulator": saved.emulator})
    x, y = beam.plan, beam.measure()[["strain", "plastic_strain", "angle"]]
    expected = json.loads((STORED / "default.json").read_text())
    for model in (saved, made["model"], earlier_model(saved.emulator)):
        close(
            gc.calibration_program(model, x, y).log_likelihood(model.draw(4, 0)).diff(),
            expected,
            1e-5,
        )


class Gain(gc.Term):
    def priors(self):
        return {"gain": dist.Normal(0.0, 0.02)}

    def mean(self, values, entries):
        return values["gain"] * entries.simulated


def falling(x, theta):
    return theta[0] * x[0] ** 2 / 2, theta[0] * x[0]


def dragged(x, theta):
    return falling(x, theta / (1 + 0.05 * x))


def late(x):
    return x["time"] / 2


VERSION_2 = {
    "log": {},
    "population": {},
    "posterior": {"source": falling, "terms": [Gain()]},
    "knowledge": {"source": falling, "rivals": [dragged], "scale": late},
    "decades": {},
}


@pytest.mark.parametrize("name", VERSION_2)
def test_files_of_version_2_open_whole(name):
    folder = STORED.with_name("version_2")
    expected = json.loads((folder / "expected.json").read_text())[name]
    posterior = gc.load(folder / f"{name}.gpc", **VERSION_2[name])
    found = posterior.predict([1.5], quantity="measurement")
    close(torch.cat([found.mean, found.sd]), expected["prediction"], 1e-6)
    assert vars(posterior.record) == expected["record"]
    np.testing.assert_allclose(posterior.model.to_frame(), expected["beliefs"], 1e-6)


def test_damaged_foreign_and_newer_files(beam_emulator, tmp_path, monkeypatch):
    path = tmp_path / "item.gpc"
    gc.save(beam_emulator, path)
    whole = path.read_bytes()
    foreign = safetensors.torch.save({"a": torch.ones(1)})
    for content in (
        b"",
        whole[:-9],
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole.replace(b"force", b"farce"),
        foreign,
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            gc.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        gc.save(beam_emulator, path)
    with pytest.raises(ValueError, match="from a newer gpcalib"):
        gc.load(path)


def test_a_failed_save_leaves_the_old_file(beam_model, tmp_path, monkeypatch):
    class Own(dist.Normal):
        pass

    def full_disk(_):
        raise OSError("no space")

    path = tmp_path / "item.gpc"
    path.write_text("old")
    with pytest.raises(TypeError, match="cannot save a Own"):
        gc.save(beam_model.replace(prior=Own(200.0, 10.0)), path)
    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        gc.save(beam_model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def mirrored(x, t):
    return x + t[..., :1] * t[..., 1:].square()


@pytest.mark.parametrize("change", [lambda t: 1 - t, lambda t: t.flip(-1)])
def test_a_simulator_with_the_same_spread_is_refused_too(change, tmp_path):
    ranges = {"inputs": {"x": (0, 1)}, "parameters": {"s": (0, 1), "t": (0, 1)}}
    emulator = gc.as_emulator(mirrored, **ranges, responses="y")
    with pytest.raises(ValueError, match="other responses"):
        again(emulator, tmp_path, source=lambda x, t: mirrored(x, change(t)))


def test_a_function_of_one_run_and_the_samplers_record_are_remembered(tmp_path):
    def one_run(x, t):
        return float(t[0])

    emulator = gc.as_emulator(one_run, parameters={"t": (0, 1)}, responses="y", vectorised=False)
    posterior = gc.calibrate(gc.CalibrationModel(emulator), None, [0.5], ess=100, seed=None)
    loaded = again(posterior, tmp_path, source=one_run)
    assert loaded.record == posterior.record
    repeated = gc.calibrate(loaded.model, None, [0.5], ess=100, seed=loaded.record.seed)
    assert repeated.samples.equal(posterior.samples)


def test_home_folders_links_and_permissions(beam_emulator, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    gc.save(beam_emulator, "~/link")
    assert sorted(tmp_path.iterdir()) == [link, target]
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert gc.load("~/target").responses == beam_emulator.responses
