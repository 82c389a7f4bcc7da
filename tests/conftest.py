import pytest
import torch
from hypothesis import settings

import alma
from alma import demo
from alma.cli import main
from tests.support import save_pictures

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def vae():
    """The demo's trained β-VAE, as the plain module that a user would have."""
    return alma.load(demo.MODEL).module


@pytest.fixture(scope="session")
def crops():
    """Photographs that `vae` was not trained on."""
    return demo.crops(64).take(range(64))


@pytest.fixture
def images(crops):
    return crops[::16].clone()


@pytest.fixture(scope="session")
def photos(tmp_path_factory, crops):
    """A folder of 16 PNG files."""
    return save_pictures(crops[::4], tmp_path_factory.mktemp("photos"))


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its exit code, output and errors."""

    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
