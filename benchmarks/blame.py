"""Does blame name a planted fault, and keep still when units are rescaled?

python -m benchmarks.blame
"""

import torch
from torch import Tensor, nn

import alma
from alma.blame.attribution import blame
from alma.blame.blame_results import Blame
from alma.model import traced
from benchmarks import bundled

PLACES = {
    "beta_vae": (
        "encoder.0 encoder.1 encoder.3 encoder.4 fc3 decoder.1 decoder.2 decoder.3 decoder.5"
    ),
    "residual": "encoder.0 encoder.2 encoder.3.first decoder.0 decoder.3",
    "transformer": "embed narrow widen pixels",
    "detector": "encoder.0 encoder.2 decoder.0 decoder.2",
    "rounding": "",
    "codebook": "",
    "saturated": "",
}


class Ripple(nn.Module):
    def __init__(self, deviation: float) -> None:
        super().__init__()
        self.deviation = deviation

    def forward(self, h: Tensor) -> Tensor:
        return h + 0.3 * self.deviation * torch.sin(h / (0.05 * self.deviation))


@torch.no_grad()
def planted(model: nn.Module, place: str, inputs: Tensor) -> nn.Module:
    module, seen = model.get_submodule(place), list[float]()
    with module.register_forward_hook(lambda *passed: seen.append(float(passed[-1].std()))):
        model(inputs)
    model.set_submodule(place, nn.Sequential(module, Ripple(seen[0])))
    return model


def rescaled(vae: nn.Module) -> nn.Module:
    """Scale a ReLU layer's units by 0.1 to 10, and undo that in the next layer."""
    first, second = (vae.get_parameter(f"encoder.{i}.weight").data for i in (2, 4))
    scales = torch.logspace(-1, 1, len(first))
    first *= scales[:, None, None, None]
    vae.get_parameter("encoder.2.bias").data *= scales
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
        inputs = bundled.test_inputs(name)
        audited(name, bundled.model(name), inputs)
        hits = 0
        for place in places.split():
            model = planted(bundled.model(name), place, inputs)
            hits += audited(f"  behind {place}", model, inputs)[0].name == f"{place}.1"
        if places:
            print(f"  The planted layer is first in {hits} of {len(places.split())} places.")
    inputs = bundled.test_inputs("beta_vae")
    audited("beta_vae, rescaled", rescaled(bundled.model("beta_vae")), inputs)
    for model in (bundled.model("beta_vae"), rescaled(bundled.model("beta_vae"))):
        layers = alma.conditioning(model, inputs).layers
        print("κ of encoder.2:", next(x.kappa for x in layers if x.name == "encoder.2"))


if __name__ == "__main__":
    main()
