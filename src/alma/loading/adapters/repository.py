"""Read the small files that describe a Hugging Face model, from a folder or from the Hub."""

import importlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alma.errors import AlmaError, first_line

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".py", ".json", ".onnx", ".pkl")


@dataclass
class Repository:
    name: str
    """A folder's path, or owner/model."""
    is_folder: bool
    unreachable: bool = False
    """Whether the Hub has failed to answer, so that only its cache is worth asking."""

    @classmethod
    def named(cls, name: str) -> "Repository":
        path = Path(name).expanduser()
        if name and path.is_dir():
            return cls(str(path), is_folder=True)
        # A mistyped path should neither wait for the network nor be sent over it.
        if not _HUB_NAME.fullmatch(name) or path.suffix in _FILE_SUFFIXES or path.parent.is_dir():
            raise AlmaError(
                f"The model {name} does not exist. Give file.py:factory, a checkpoint, a model's "
                "folder, or a Hugging Face name such as facebook/vit-mae-base."
            )
        return cls(name, is_folder=False)

    def read(self, file: str) -> dict[str, Any] | None:
        """Return the object in a JSON file, or None where there is no such file."""
        path = Path(self.name, file) if self.is_folder else self._download(file)
        if path is None or not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError):
            content = None
        if not isinstance(content, dict):
            raise AlmaError(f"{file} in {self.name} is damaged. Save or download the model again.")
        return content

    def _download(self, file: str) -> Path | None:
        try:
            hub = importlib.import_module("huggingface_hub")
            errors = importlib.import_module("huggingface_hub.errors")
        except ImportError:
            raise AlmaError(
                f"{self.name} is not a path here, and a Hugging Face name needs its library. Run "
                'pip install ".[diffusers]" or ".[transformers]" in a clone of alma.'
            ) from None
        try:
            return Path(hub.hf_hub_download(self.name, file, local_files_only=self.unreachable))
        except errors.LocalEntryNotFoundError:
            self.unreachable = True
        except errors.EntryNotFoundError:
            pass
        except Exception as error:
            raise AlmaError(
                f"{self.name} is not a path here, and Hugging Face did not serve it "
                f"({first_line(error)}). Check the name, and log in if the model is gated."
            ) from error
        return None
