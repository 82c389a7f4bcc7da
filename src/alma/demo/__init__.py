"""Small trained models and data that they have not seen, for a first run with no downloads."""

from importlib.resources import files
from pathlib import Path

from safetensors.torch import load_file
from torch import device, nn

from alma.data import DataOptions, Samples
from alma.data.image.pictures import open_pictures
from alma.demo.networks import Detector, SlidingDetector, Tokeniser
from alma.progress import silent

MODEL = Path(__file__).parent / "model"
# Their licences are in model/README.md.
TRAINING_PHOTOGRAPHS = (
    "astronaut.png", "rocket.jpg", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "camera.png",
    "brick.png", "grass.png",
)  # fmt: skip
AUDITED_PHOTOGRAPHS = ("chelsea.png", "coffee.png")

READINGS = MODEL / "detector-readings.csv"
COLUMNS = MODEL / "detector-columns.csv"
DETECTOR_THRESHOLD = 0.0041
"""The mean squared error, on scaled rows, that one normal row in a thousand passes."""
LOG = MODEL / "sliding-log.csv"
WINDOW, SLIDING_THRESHOLD = 6, 0.0048
"""The rows that `sliding_detector` reads, and the error that one window in a thousand passes."""


def photograph_folder() -> Path:
    return Path(str(files("skimage"))) / "data"


def crops(count: int = 32) -> Samples:
    """Return 32×32 pictures for `MODEL`, a blurry β-VAE that is quick enough for tests."""
    return _unseen_squares(32, count)


def shown_model() -> nn.Module:
    """Return the picture model of `alma demo`. It reads sides that are multiples of 4."""
    return _trained(Tokeniser, "pictures.safetensors")


def shown_crops(count: int = 6) -> Samples:
    """Return 128×128 pictures for `shown_model`."""
    return _unseen_squares(128, count)


def detector() -> nn.Module:
    """Return the anomaly detector of a simulated pumping station. It reads scaled rows."""
    return _trained(Detector, "detector.safetensors")


def sliding_detector() -> nn.Module:
    """Return that station's detector for windows of its `LOG`."""
    return _trained(SlidingDetector, "sliding.safetensors")


def _trained(network: type[nn.Module], weights: str) -> nn.Module:
    with device("meta"):  # real initial weights would use up the caller's random numbers
        model = network()
    model.load_state_dict(load_file(MODEL / weights), assign=True)
    return model.eval()


def _unseen_squares(side: int, count: int) -> Samples:
    folder = photograph_folder()
    paths = [folder / name for name in AUDITED_PHOTOGRAPHS]
    return open_pictures(paths, folder, DataOptions(size=(side, side), crops=count), silent)
