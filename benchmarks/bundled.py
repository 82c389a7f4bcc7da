"""Trained models that come with this repository, by name, with data for each."""

from functools import cache

from torch import Tensor, nn

import alma
from alma import demo
from benchmarks import bottlenecks, residual, subjects, unseen

MODELS = {
    "beta_vae": lambda: alma.load(demo.MODEL).module,
    "residual": residual.trained,
    "tokeniser": demo.shown_model,
    "transformer": lambda: unseen.trained("transformer").requires_grad_(),
    "rounding": lambda: bottlenecks.Bottlenecked(bottlenecks.rounded),
    "codebook": lambda: bottlenecks.Bottlenecked(bottlenecks.nearest),
    "saturated": lambda: bottlenecks.Bottlenecked(bottlenecks.SATURATED.spellings["tanh"]),
    "detector": demo.detector,
}


def model(name: str) -> nn.Module:
    return MODELS[name]().eval()


def test_inputs(name: str) -> Tensor:
    """Return 32 inputs that the model was not trained on."""
    if name == "detector":
        return subjects.detector(published=False).inputs[:256:8]
    return unseen.crops(32, 32)


@cache
def training_pictures() -> Tensor:
    return unseen.crops(4000, 32, demo.TRAINING_PHOTOGRAPHS)
