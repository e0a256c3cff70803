from pathlib import Path

import matplotlib
import pytest
import torch

import gpcalib as gc

matplotlib.use("Agg")
# The test command runs one process on each core.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="the folder of data sets in docs/validation.md")


@pytest.fixture(scope="session")
def data_folder(request):
    folder = request.config.getoption("--data")
    if folder is None or not folder.is_dir():
        pytest.skip("needs the outside data sets: pass --data=FOLDER")
    return folder


@pytest.fixture(scope="session")
def beam():
    return gc.problems.Beam()


@pytest.fixture(scope="session")
def beam_emulator(beam):
    return gc.fit_emulator(
        beam.runs[["force"]], beam.runs[["modulus"]], beam.runs[list(beam.responses)]
    )


@pytest.fixture(scope="session")
def beam_model(beam, beam_emulator):
    return gc.CalibrationModel(beam_emulator, noise_sd=beam.noise_sd)


@pytest.fixture(scope="session")
def beam_posterior(beam, beam_model):
    return gc.calibrate(beam_model, beam.plan, beam.measure()[["strain", "angle"]])


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
