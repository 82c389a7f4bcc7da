"""Read the small files that describe a Hugging Face model, from a folder or from the Hub."""

import importlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alma.errors import AlmaError, first_line

_HUB_NAME = re.compile(
    r"(?P<name>\w[\w.-]+/\w[\w.-]*)(?P<before>(/\w[\w.-]*)*)"
    r"(@(?P<revision>(refs/\w+/)?\w[\w.-]*)(?P<after>(/\w[\w.-]*)*))?/?",
    re.ASCII,
)
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".py", ".json", ".onnx", ".pkl")
_REFUSALS = (401, 403)


@dataclass
class Repository:
    name: str
    """A folder's path, or owner/model."""
    is_folder: bool
    subfolder: str = ""
    revision: str | None = None
    unreachable: bool = False
    """Whether the Hub has failed to answer, so that only its cache is worth asking."""

    @classmethod
    def named(cls, text: str) -> "Repository":
        """Read a folder's path, or owner/model with a /subfolder and an @revision in any order."""
        path = Path(text).expanduser()
        if text and path.is_dir():
            return cls(str(path), is_folder=True)
        match = _HUB_NAME.fullmatch(text)
        # A mistyped path should neither wait for the network nor be sent over it.
        if not match or path.suffix in _FILE_SUFFIXES or Path(path.parts[0]).is_dir():
            raise AlmaError(
                f"The model {text} does not exist. Give file.py:factory, a checkpoint, a model's "
                "folder, or a Hugging Face name such as facebook/vit-mae-base."
            )
        before, revision, after = match["before"], match["revision"], match["after"] or ""
        if before and after:  # a branch with a slash in its name
            revision, after = revision + after, ""
        return cls(match["name"], False, (before or after).strip("/"), revision)

    def read(self, *parts: str) -> dict[str, Any] | None:
        """Return the object in a JSON file, or None where there is no such file."""
        file = "/".join(filter(None, parts))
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
        options = {"revision": self.revision, "local_files_only": self.unreachable}
        try:
            return Path(hub.hf_hub_download(self.name, file, **options))
        except Exception as error:
            self.raise_if_refused(error)
            if isinstance(error, errors.LocalEntryNotFoundError) and not _statuses(error):
                self.unreachable = True
            elif isinstance(error, errors.LocalEntryNotFoundError | errors.RevisionNotFoundError):
                raise self._not_served(error.__cause__ or error) from error
            elif not isinstance(error, errors.EntryNotFoundError):
                raise self._not_served(error) from error
        return None

    def _not_served(self, error: BaseException) -> AlmaError:
        what = "name and the revision" if self.revision else "name"
        return AlmaError(
            f"{self.name} is not a path here, and Hugging Face did not serve it "
            f"({first_line(error)}). Check the {what}, or give a folder that holds the model."
        )

    def raise_if_refused(self, error: BaseException) -> None:
        """The Hub's client reports a refusal as if there were no connection."""
        if status := next((s for s in _statuses(error) if s in _REFUSALS), None):
            raise AlmaError(
                f"The Hub refused {self.name} (HTTP {status}). Check the name. If the model is "
                "private or gated, log in as someone who may read it, with `hf auth login`."
            ) from error


def _statuses(error: BaseException | None) -> list[int]:
    """Return the HTTP status of each answer behind an error."""
    found = []
    while error is not None:
        found.append(getattr(getattr(error, "response", None), "status_code", 0))
        error = error.__cause__ or error.__context__
    return list(filter(None, found))
