"""Have diffusers or transformers read a checkpoint: quietly, safely and completely."""

import importlib
import logging
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
from torch import nn

from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.loading.adapters.repository import Repository


def build(
    library: str, kind: str, repository: Repository, subfolder: str, variants: Sequence[str | None]
) -> tuple[nn.Module, list[str]]:
    """Return the model in float32, and the names of any stored weights that it has no place for.

    It has the first of the `variants` of weights that exists.
    """
    options: dict[str, Any] = {"subfolder": subfolder or None, "revision": repository.revision}
    if library == "transformers":  # a config may name an attention kernel, which is remote code
        attention = "sdpa" if getattr(exported(library, kind), "_supports_sdpa", 0) else "eager"
        options |= {"attn_implementation": attention, "trust_remote_code": False}
        options["subfolder"] = subfolder
    failures: list[Exception] = []
    for variant in variants:
        try:
            with quiet(library, keep_bars=not repository.is_folder):
                model, report = _read(exported(library, kind), repository, variant, options)
        except Exception as error:
            raise_if_out_of_memory(error)
            failures.append(error)
            if isinstance(error, OSError):  # as for a file that is not there
                continue
            break
        _require_every_weight(repository.name, report)
        return model.float(), sorted(report["unexpected_keys"])
    repository.raise_if_refused(failures[0])
    raise _unreadable(repository.name, failures[0]) from failures[0]


def _read(kind: Any, repository: Repository, variant: str | None, options: dict[str, Any]) -> Any:
    # The class is the library's own, so no code from the checkpoint runs, and both libraries
    # read pickles with weights_only. Wrong shapes are let through to be named by the caller.
    return kind.from_pretrained(
        repository.name,
        variant=variant,
        torch_dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )


def exported(library: str, attribute: str) -> Any:
    """Return what a library has under some name, or None."""
    try:
        return getattr(importlib.import_module(library), attribute, None)
    except (ImportError, RuntimeError) as error:  # their lazy imports fail with RuntimeError
        raise AlmaError(
            f"This model needs {library}, which does not import ({first_line(error)}). Run "
            f'pip install {library}, or pip install ".[{library}]" in a clone of alma.'
        ) from error


@contextmanager
def quiet(library: str, keep_bars: bool) -> Iterator[None]:
    """Silence the library's log. A download keeps its progress bar, on standard error."""
    with ExitStack() as undo:
        undo.enter_context(redirect_stdout(sys.stderr))
        log = exported(library, "logging")
        undo.callback(log.set_verbosity, log.get_verbosity())
        log.set_verbosity(logging.CRITICAL)
        if not keep_bars and log.is_progress_bar_enabled():
            undo.callback(log.enable_progress_bar)
            log.disable_progress_bar()
        yield


def _unreadable(name: str, error: BaseException) -> AlmaError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, pickle.UnpicklingError):
        cause = cause.__context__
    if cause is not None:  # PyTorch's own message would advise loading the file unsafely
        return AlmaError(
            f"The weights of {name} are damaged, or hold pickled objects that are not safe to "
            "load. Save the model again as safetensors."
        )
    return AlmaError(
        f"{name} cannot be loaded ({first_line(error)}). "
        "If its files are truncated or missing, save or download it again."
    )


def _require_every_weight(name: str, report: dict[str, Any]) -> None:
    """Refuse a model that the library has completed with random or uninitialised weights."""
    misfits = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    for keys, fault in ((misfits, "have the wrong shape"), (report["missing_keys"], "are missing")):
        if keys:
            raise AlmaError(
                f"In {name}, {len(keys)} of the model's weights {fault}, such as {min(keys)}. "
                "Give a complete checkpoint that matches its config.json."
            )
