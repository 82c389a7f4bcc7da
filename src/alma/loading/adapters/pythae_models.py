"""pythae's autoencoders, whose `forward` takes a mapping and also computes a training loss."""

from torch import Tensor, nn

from alma.model import Autoencoder


class _Reconstructing(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model({"data": inputs})["recon_x"].reshape(inputs.shape)


def wrap(model: nn.Module) -> Autoencoder:
    shape = getattr(model, "input_dim", None) or ()
    note = f"It is pythae's {type(model).__name__}."
    if len(shape) != 3:
        return Autoencoder(_Reconstructing(model), value_range=None).described(note)
    return Autoencoder(_Reconstructing(model)).described(note, input_shape=tuple(shape))
