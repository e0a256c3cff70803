import pyro
import pytest
import torch

from tests.contracts.emulators import OURS, SOURCES, emulator_of


@pytest.fixture(params=[*OURS, *SOURCES])
def kind(request):
    return request.param


@pytest.fixture
def emulator(kind):
    return emulator_of(kind)


@pytest.fixture(autouse=True)
def seeded_globally():
    """The libraries' own algorithms use the global generator and Pyro's store."""
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield
