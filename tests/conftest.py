import functools
import os
import re

import pytest
import torch
from hypothesis import settings

import alma
from alma import demo
from alma.cli import main
from tests.support import save_pictures

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    default = os.environ.get("ALMA_DEVICE", "cpu")
    parser.addoption("--device", default=default, help="Where models run: cpu, cuda or simulated.")
    parser.addoption("--skip-missing", action="store_true", help="Skip files that lack a package.")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    missing = report.failed and re.search(r"No module named '(?!alma)(\w+)'", report.longreprtext)
    if missing and collector.config.getoption("skip_missing"):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 1, f"{missing[1]} is not installed")
    return report


def pytest_configure(config):
    if config.getoption("device") == "cpu":  # or the commands would pick a GPU by themselves
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.getoption("device") == "simulated":
        from tests import simulated

        simulated.register()


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture(scope="session", autouse=True)
def models_on_the_device(device):
    """Move each model to the device for the call. Data and results stay where the test has them."""

    def moving(function):
        @functools.wraps(function)
        def call(model, *arguments, **options):
            weights = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
            if {weight.device.type for weight in weights} != {"cpu"}:
                return function(model, *arguments, **options)
            try:
                return function(model.to(device), *arguments, **options)
            finally:
                model.cpu()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("attack", "audit", "conditioning") if device != torch.device("cpu") else ():
            patch.setattr(alma, name, moving(getattr(alma, name)))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def undrawn(monkeypatch):
    """Build each chart, and do not render it. That is most of a small audit's time."""
    monkeypatch.setattr("alma.drawing.embedded", lambda figure: "")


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
