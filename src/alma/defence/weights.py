"""A model's weights on disk, under the names that its own class gives them."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from alma.atomic import write_bytes
from alma.auditing.store.contents import WEIGHTS_FILE
from alma.auditing.store.run_store import RunStore
from alma.errors import AlmaError, first_line
from alma.model import Autoencoder
from alma.tensor_files import read_tensors, write_tensors


def holder(model: Autoencoder) -> nn.Module:
    """Return the user's own module, without the adapters that alma has put around it."""
    module = model.module
    while type(module).__module__.startswith("alma."):
        count = len(module.state_dict())
        whole = [child for child in module.children() if len(child.state_dict()) == count]
        if len(whole) != 1:
            break
        (module,) = whole
    return module


def write(model: Autoencoder, store: RunStore) -> None:
    write_tensors(store.output(WEIGHTS_FILE), _state(model), {"format": "pt"})
    if callable(save_pretrained := getattr(holder(model), "save_pretrained", None)):
        with TemporaryDirectory(prefix="alma-") as scratch:
            save_pretrained(scratch)
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                name = path.relative_to(scratch).as_posix()
                write_bytes(store.output(name), path.read_bytes())


def write_file(model: Autoencoder, path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise AlmaError(f"{path} exists. Choose another name, or give overwrite=True.")
    write_tensors(path, _state(model), {"format": "pt"})


def read(model: Autoencoder, path: Path, refusal: str) -> None:
    stored = read_tensors(path)
    try:
        holder(model).load_state_dict(stored)
    except (RuntimeError, KeyError) as error:
        raise AlmaError(f"{refusal} ({first_line(error)})") from error


def require_storable(model: Autoencoder) -> None:
    _state(model)


def _state(model: Autoencoder) -> dict[str, Tensor]:
    state = holder(model).state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_quantized or value.layout != torch.strided:
            raise AlmaError(
                f"The model's state has {name!r}, which safetensors cannot hold. Call alma.defend "
                "without out=, and keep the result with torch.save(result.module.state_dict(), …)."
            )
    return state
