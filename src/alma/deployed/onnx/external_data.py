"""Read the weights that an ONNX file keeps in other files, but only from its own folder."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from onnx import ModelProto, TensorProto

from alma.deployed.declared import require_size
from alma.deployed.onnx.protos import all_tensors
from alma.errors import AlmaError


@dataclass(frozen=True)
class _Stretch:
    file: Path
    offset: int
    length: int


def load_external_data(model: ModelProto, path: Path) -> list[Path]:
    """Move the weights into `model`, so that nothing else opens a file. Return their files."""
    tensors = [each for each in all_tensors(model) if each.data_location == TensorProto.EXTERNAL]
    stretches = [_stretch(tensor, path) for tensor in tensors]
    require_size(path, path.stat().st_size + sum(stretch.length for stretch in stretches))
    for tensor, stretch in zip(tensors, stretches, strict=True):
        with stretch.file.open("rb") as file:
            file.seek(stretch.offset)
            tensor.raw_data = file.read(stretch.length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return sorted({stretch.file for stretch in stretches})


def _stretch(tensor: TensorProto, path: Path) -> _Stretch:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _inside(path, entries.get("location", ""))
    size = file.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > size:
        raise AlmaError(
            f"{file} has {size:,} bytes, and lacks the weights {tensor.name!r} that {path} looks "
            "for there. It is truncated, or of another export. Copy both files again."
        )
    return _Stretch(file, offset, length)


def _inside(path: Path, location: str) -> Path:
    # Windows' paths know both kinds of slash.
    written = PureWindowsPath(location)
    if written.anchor or ".." in written.parts or "\0" in location:
        raise AlmaError(
            f"{path} names weights at {location!r}, and alma reads them only by a path within the "
            "model's folder. Export it again with its weights beside it, or inside it."
        )
    file = path.parent / location
    if not file.is_file():
        raise AlmaError(
            f"{path} keeps its weights in {location!r}, which is not a file in its folder. "
            "Copy that file there too."
        )
    if not file.resolve().is_relative_to(path.parent.resolve()):
        raise AlmaError(
            f"{path} keeps its weights in {location!r}, which links to outside the model's "
            "folder. If you trust the link, copy the folder with cp -rL, and give that copy."
        )
    return file
