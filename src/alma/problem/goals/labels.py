"""Read the labels that a user gives with a classifier."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alma.errors import AlmaError, first_line
from alma.text import listed


class Labels(NamedTuple):
    truth: Tensor | None
    """The right class of each input, if that was given."""
    classes: tuple[str, ...]
    files: tuple[Path, ...]


def read_labels(given: Any, names: Sequence[str], classes: int, inputs: int) -> Labels:
    """`names` are the classifier's own, if it has any."""
    files = (Path(given),) if isinstance(given, str | os.PathLike) else ()
    known = tuple(names) or tuple(f"class {number}" for number in range(classes))
    if given is None:
        return Labels(None, known, files)
    values = _lines(files[0]) if files else getattr(given, "tolist", lambda: given)()
    words = [str(value).removesuffix(".0") for value in values]
    if not names and not all(map(str.isdecimal, words)):
        if len(words) != classes:
            raise AlmaError(
                f"The classifier has {classes} classes and names none, and there are {len(words)} "
                "labels. Give a name for each class, or the number of each input's class."
            )
        return Labels(None, tuple(words), files)
    if len(words) != inputs:
        raise AlmaError(f"There are {len(words)} labels for {inputs} inputs. Give one for each.")
    numbers = {name: number for number, name in enumerate(known)}
    numbers |= {str(number): number for number in range(classes)}
    if unknown := [word for word in words if word not in numbers]:
        raise AlmaError(
            f"The label {unknown[0]!r} is no class of the classifier. Give a number below "
            f"{classes}, or one of {listed(known)}."
        )
    return Labels(torch.tensor([numbers[word] for word in words]), known, files)


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise AlmaError(
            f"The labels in {path} cannot be read ({first_line(error)}). Give a UTF-8 file with "
            "one on each line."
        ) from error
    return [line.strip() for line in text.splitlines() if line.strip()]
