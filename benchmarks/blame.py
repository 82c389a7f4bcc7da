"""Does blame name a planted fault, and keep still when units are rescaled?

python -m benchmarks.blame
"""

import runpy
from collections.abc import Callable

import pandas as pd
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import alma
from alma.blame.attribution import blame
from alma.blame.blame_results import Blame
from alma.model import traced
from benchmarks.timing import SHARED

PLACES = {
    "photo_vae": (
        "encoder.0.0 encoder.0.1 encoder.0.3 encoder.0.4 encoder.0.6 encoder.1 encoder.3 decoder.0 "
        "decoder.1 decoder.3.0 decoder.3.1 decoder.3.3 decoder.3.5 decoder.3.6"
    ),
    "fashion_vae": "encoder.0.1 encoder.0.4 decoder.0 decoder.3.3",
    "deep": "encoder.0 encoder.4 encoder.3.first decoder.2 decoder.6",
    "codec": "encoder.2 decoder.2",
    "detector": "0 3 6 9",
    "vq": "",
    "saturated": "",
}


class Ripple(nn.Module):
    def __init__(self, deviation: float) -> None:
        super().__init__()
        self.deviation = deviation

    def forward(self, h: Tensor) -> Tensor:
        return h + 0.3 * self.deviation * torch.sin(h / (0.05 * self.deviation))


def subject(name: str) -> tuple[Callable[[], nn.Module], Tensor]:
    """Return a model's factory, and 32 inputs."""
    if name == "detector":
        columns = pd.read_csv(SHARED / "plant/columns.csv", index_col="column")
        rows = pd.read_csv(SHARED / "plant/normal.csv")[columns.index]
        scaled = torch.tensor(((rows - columns["mean"]) / columns["std"]).values).float()
        factory = runpy.run_path(str(SHARED / "plant/detector.py"))[name]
        return factory, scaled[:: len(scaled) // 32][:32]
    images = load_file(SHARED / "arena/images.safetensors")
    factory = runpy.run_path(str(SHARED / "arena/models.py"))[name]
    return factory, images["fashion" if name == "fashion_vae" else "photos"] / 255


@torch.no_grad()
def planted(model: nn.Module, place: str, inputs: Tensor) -> nn.Module:
    module, seen = model.get_submodule(place), list[float]()
    with module.register_forward_hook(lambda *passed: seen.append(float(passed[-1].std()))):
        model(inputs)
    model.set_submodule(place, nn.Sequential(module, Ripple(seen[0])))
    return model


def rescaled(vae: nn.Module) -> nn.Module:
    """Scale a ReLU layer's units by 0.1 to 10, and undo that in the next layer."""
    first, second = (vae.get_parameter(f"encoder.0.{i}.weight").data for i in (2, 4))
    scales = torch.logspace(-1, 1, len(first))
    first *= scales[:, None, None, None]
    vae.get_parameter("encoder.0.2.bias").data *= scales
    second /= scales[:, None, None]
    return vae


def audited(title: str, module: nn.Module, inputs: Tensor) -> tuple[Blame, ...]:
    pictures, clean = inputs.ndim == 4, inputs[::4]
    model = alma.Autoencoder(module, value_range=(0, 1) if pictures else None)
    attacked = alma.attack(model, clean, 8 / 255 if pictures else 0.05, effort="quick").adversarial
    with traced(model, clean) as tracer:
        found = blame(tracer, clean, attacked, range(len(clean)), inputs)
    leaders = ", ".join(f"{one.label} {one.gain:.2f}" for one in found[:3])
    print(f"{title}: {leaders}", flush=True)
    return found


def main() -> None:
    for name, places in PLACES.items():
        factory, inputs = subject(name)
        audited(name, factory(), inputs)
        hits = [
            audited(f"  behind {at}", planted(factory(), at, inputs), inputs)[0].name == f"{at}.1"
            for at in places.split()
        ]
        if hits:
            print(f"  The planted layer is first in {sum(hits)} of {len(hits)} places.")
    factory, inputs = subject("photo_vae")
    audited("photo_vae, rescaled", rescaled(factory()), inputs)
    for model in (factory(), rescaled(factory())):
        layers = alma.conditioning(model, inputs).layers
        print("κ of encoder.0.2:", next(x.kappa for x in layers if x.name == "encoder.0.2"))


if __name__ == "__main__":
    main()
