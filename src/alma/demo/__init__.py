"""A small trained VAE and photographs that it has not seen, for a first run with no downloads."""

from importlib.resources import files
from pathlib import Path

from alma.data import Reading, Samples
from alma.data.pictures import open_pictures
from alma.progress import silent

MODEL = Path(__file__).parent / "model"
# Their licences are in model/README.md.
TRAINING_PHOTOGRAPHS = (
    "astronaut.png", "rocket.jpg", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "camera.png",
    "brick.png", "grass.png",
)  # fmt: skip
AUDITED_PHOTOGRAPHS = ("chelsea.png", "coffee.png")


def photograph_folder() -> Path:
    return Path(str(files("skimage"))) / "data"


def crops(count: int = 32) -> Samples:
    folder = photograph_folder()
    paths = [folder / name for name in AUDITED_PHOTOGRAPHS]
    return open_pictures(paths, folder, Reading(size=(32, 32), crops=count), silent)
