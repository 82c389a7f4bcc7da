"""From an ONNX file to an `Autoencoder`, with a gradient if its graph allows one."""

import re
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from alma.deployed.declared import wrapped
from alma.deployed.onnx.draws import Draws
from alma.deployed.onnx.interface import Interface, interface_of
from alma.deployed.onnx.model_file import ModelFile, open_model
from alma.deployed.onnx.onnx_model import Deployment, OnnxModel, by_queries
from alma.deployed.onnx.protos import all_nodes, has_halves, is_quantised, opset_of
from alma.deployed.onnx.runtime import Runtime
from alma.deployed.onnx.tensors import TooLarge, Unsupported
from alma.deployed.onnx.translation import translate
from alma.errors import AlmaError, raise_if_out_of_memory
from alma.model import Autoencoder
from alma.model.served import Closed

_SCORED = "It is an ONNX model, and is scored by ONNX Runtime."


def read(path: Path) -> Autoencoder:
    try:
        file = open_model(path)
        model = _read(file, path)
    except TooLarge as error:
        raise AlmaError(
            f"{path} asks for {error}, and alma reads models whose tensors have up to 2 GiB. "
            "Export it for a smaller batch or input, or give a function that calls it: "
            "alma.Autoencoder(function)."
        ) from error
    return model.described(files=file.external)


def _read(file: ModelFile, path: Path) -> Autoencoder:
    model = file.model
    interface = interface_of(model.graph, path)
    # Before ONNX Runtime, which would make any constant that the graph asks for, however large.
    try:
        program = translate(model.graph, opset_of(model), (*dir(OnnxModel), *OnnxModel.OWN_NAMES))
    except Unsupported as error:
        return _closed(file, interface, path, str(error))
    draws = Draws(model, program)
    runtime = _runtime(model, draws.types)
    if isinstance(runtime, Runtime):
        deployment = Deployment(model, file.digest, interface, runtime)
        notes, warnings = [_SCORED], []
    else:
        deployment = Deployment(model, file.digest, _in_the_weights_type(interface, model), None)
        said = f"ONNX Runtime refuses the model ({runtime}), so it is scored by alma's own form."
        notes, warnings = [], [said]
    module = OnnxModel(deployment, program, draws, _is_exact(model, interface))
    whole = wrapped(module, interface.shape, *notes, *_notes(interface))
    return whole.described(warnings=(*whole.about.warnings, *warnings))


def _closed(file: ModelFile, interface: Interface, path: Path, cause: str) -> Autoencoder:
    runtime = _runtime(file.model, {})
    if isinstance(runtime, str):
        raise _unreadable(path, runtime, cause)
    module = Closed(Deployment(file.model, file.digest, interface, runtime), file.digest)
    model = wrapped(module, interface.shape, _SCORED, *_notes(interface))
    return model.described(warnings=(by_queries(cause),))


def _runtime(model: ModelProto, drawn: dict[str, int]) -> Runtime | str:
    """Return a session, or ONNX Runtime's reason for refusing one."""
    try:
        return Runtime(model, drawn)
    except Exception as error:  # its errors share no narrower class
        raise_if_out_of_memory(error)
        said = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())
        return said.partition("\n")[0][:300].rstrip(".")


def _unreadable(path: Path, refusal: str, cause: str) -> AlmaError:
    return AlmaError(
        f"ONNX Runtime refuses {path} ({refusal}), and alma cannot run it either: it has {cause}. "
        "Export it again. If it needs custom operators, give a function that calls your own "
        "session: alma.Autoencoder(function)."
    )


def _in_the_weights_type(interface: Interface, model: ModelProto) -> Interface:
    """Some exporters declare an input of doubles for weights that are floats, or the reverse."""
    floats = {TensorProto.FLOAT, TensorProto.DOUBLE}
    used = floats & {tensor.data_type for tensor in model.graph.initializer}
    if len(used) != 1 or interface.input.element not in floats:
        return interface
    return replace(interface, input=replace(interface.input, element=used.pop()))


def _is_exact(model: ModelProto, interface: Interface) -> bool:
    rounds = any(is_quantised(node.op_type) for node in all_nodes(model.graph))
    return not (rounds or interface.input.holds_integers or has_halves(model))


def _notes(interface: Interface) -> list[str]:
    notes = []
    ends = [("takes", interface.input), *(("returns", port) for port in interface.outputs)]
    for verb, port in ends:
        if port.scale is not None:
            notes.append(
                f"It {verb} {port.array_type}, by its own scale of {port.scale:.6g} and zero "
                f"point of {port.zero}."
            )
    if interface.input.holds_integers and interface.input.scale is None:
        kind = interface.input.array_type
        notes.append(f"It takes {kind} and has no one scale for it, so inputs are only rounded.")
    if interface.scales_by_batch and interface.batch == 1:
        notes.append("It quantises by the range of each batch, so each input is scored alone.")
    return notes
