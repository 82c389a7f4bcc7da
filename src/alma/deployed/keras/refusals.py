"""Why a Keras file is not read, and what to do then."""

from pathlib import Path

from alma.errors import AlmaError

_FACTORY = """Write this as model.py, and give model.py:make as the model:
  import os
  os.environ["KERAS_BACKEND"] = "torch"
  import keras
  def make():
"""


class Unreadable(Exception):
    """Says, as a clause, what part of a file cannot be run with the meaning that it has."""


class Damaged(Exception):
    """Says, as a clause, what is missing from a file or does not fit."""


def unreadable(path: Path, cause: Unreadable, is_old: bool) -> AlmaError:
    load = (
        f"    return keras.saving.load_model({str(path)!r}, compile=False, safe_mode=False,\n"
        "                                   custom_objects={})  # your own layers, by name"
    )
    doubt = ""
    if is_old:
        doubt = (
            "\nKeras 3 does not load every file of Keras 2, and has another hard_sigmoid. If so, "
            "build the model in make, and call its load_weights."
        )
    return AlmaError(
        f"{path} is not read, because {cause}. alma runs no code from a file, and guesses no "
        f"meaning. If you trust the file, load it yourself. {_FACTORY}{load}{doubt}"
    )


def damaged(path: Path, cause: object) -> AlmaError:
    return AlmaError(
        f"{path} is truncated or damaged, as a Keras model ({cause}). Copy it again, or save the "
        "model anew with model.save."
    )


def without_a_model(path: Path) -> AlmaError:
    return AlmaError(
        f"{path} holds no Keras model, but at most its weights, as from save_weights. Save the "
        f"whole model with model.save, or build it yourself. {_FACTORY}"
        "    model = ...  # the layers, as they were trained\n"
        f"    model.load_weights({str(path)!r})\n"
        "    return model"
    )


def not_self_contained(path: Path, name: str) -> AlmaError:
    return AlmaError(
        f"{path} has a link in place of {name!r}, which could lead to any other file. Keras "
        "writes none, and alma follows none. Save the model anew with model.save."
    )
