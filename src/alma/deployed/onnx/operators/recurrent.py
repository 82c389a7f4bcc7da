"""Recurrent layers: RNN, GRU and LSTM, in one direction or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alma.deployed.onnx.operators.activations import OPERATORS as ACTIVATIONS
from alma.deployed.onnx.operators.levels import as_dynamic_bytes, dequantise
from alma.deployed.onnx.tensors import Unsupported

State = tuple[Tensor, ...]
Curve = Callable[[Tensor], Tensor]

_CURVES: dict[str, Callable[..., Tensor]] = {name.lower(): f for name, f in ACTIVATIONS.items()}
_CURVES["affine"] = lambda x, alpha=1.0, beta=0.0: alpha * x + beta
_CURVES["scaledtanh"] = lambda x, alpha=1.0, beta=1.0: alpha * torch.tanh(beta * x)
_WITH_BETA = ("affine", "scaledtanh", "hardsigmoid")
_WITH_ALPHA = (*_WITH_BETA, "leakyrelu", "thresholdedrelu", "elu")


@dataclass
class _Cell:
    """One direction of a layer."""

    weight: Tensor
    recurrence: Tensor
    input_bias: Tensor
    state_bias: Tensor
    peepholes: Tensor | None
    curves: Sequence[Curve]
    clip: float | None
    rounded: Curve | None
    """What dynamic quantisation leaves of the state before its product."""

    def gate(self, curve: int, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = x.clamp(-self.clip, self.clip)
        return self.curves[curve](x)

    def fed_back(self, hidden: Tensor) -> Tensor:
        if self.rounded:
            hidden = self.rounded(hidden)
        return hidden @ self.recurrence.T + self.state_bias


def _rnn_step(cell: _Cell, given: Tensor, state: State) -> State:
    return (cell.gate(0, given + cell.fed_back(state[0])),)


def _gru_step(cell: _Cell, given: Tensor, state: State, resets_after: int) -> State:
    [hidden] = state
    given_update, given_reset, given_new = given.chunk(3, -1)
    back_update, back_reset, back_new = cell.fed_back(hidden).chunk(3, -1)
    update = cell.gate(0, given_update + back_update)
    reset = cell.gate(0, given_reset + back_reset)
    if resets_after:
        back_new = reset * back_new
    else:
        _, _, back_new = cell.fed_back(reset * hidden).chunk(3, -1)
    return ((1 - update) * cell.gate(1, given_new + back_new) + update * hidden,)


def _lstm_step(cell: _Cell, given: Tensor, state: State, input_forget: int) -> State:
    hidden, memory = state
    entry, output, forget, new = (given + cell.fed_back(hidden)).chunk(4, -1)
    if cell.peepholes is not None:
        entry = entry + cell.peepholes.chunk(3)[0] * memory
        forget = forget + cell.peepholes.chunk(3)[2] * memory
    entry = cell.gate(0, entry)
    forget = 1 - entry if input_forget else cell.gate(0, forget)
    memory = forget * memory + entry * cell.gate(1, new)
    if cell.peepholes is not None:
        output = output + cell.peepholes.chunk(3)[1] * memory
    return cell.gate(0, output) * cell.curves[2](memory), memory


def _fused_lstm(cell: _Cell, x: Tensor, state: State) -> tuple[Tensor, State]:
    """PyTorch's own kernel, which is several times as fast as a loop."""
    weights = []
    for part in (cell.weight, cell.recurrence, cell.input_bias, cell.state_bias):
        entry, output, forget, new = part.chunk(4)
        weights.append(torch.cat([entry, forget, new, output]))
    start = [part.unsqueeze(0) for part in state]
    outputs, hidden, memory = torch.lstm(x, start, weights, True, 1, 0.0, False, False, False)
    return outputs, (hidden[0], memory[0])


@dataclass
class _Layer:
    """A layer's kind, and the attributes that all three kinds have."""

    step: Callable[[_Cell, Tensor, State], State]
    usual_curves: list[str]
    fused: Callable[[_Cell, Tensor, State], tuple[Tensor, State]] | None = None
    rounded: Curve | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int = 0
    layout: int = 0

    def run(
        self,
        x: Tensor,
        weights: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
        lengths: list[int] | None,
        starts: Sequence[Tensor | None],
    ) -> tuple[Tensor, ...]:
        if self.layout:
            x = x.transpose(0, 1)
        if lengths and set(lengths) != {len(x)}:
            raise Unsupported("sequences that end early")
        found = []
        for way, cell in enumerate(self._cells(*weights)):
            state = tuple(self._start(start, way, x, cell) for start in starts)
            if way or self.direction == "reverse":
                outputs, state = self._one_way(cell, x.flip(0), state)
                outputs = outputs.flip(0)
            else:
                outputs, state = self._one_way(cell, x, state)
            found.append((outputs, *state))
        outputs, *states = map(torch.stack, zip(*found, strict=True))
        if self.layout:
            return outputs.permute(2, 1, 0, 3), *(state.transpose(0, 1) for state in states)
        return outputs.transpose(0, 1), *states

    def _cells(
        self, weight: Tensor, recurrence: Tensor, bias: Tensor | None, peepholes: Tensor | None
    ) -> list[_Cell]:
        if bias is None:
            bias = weight.new_zeros(len(weight), 2 * weight.shape[1])
        curves = self._curves(len(weight))
        count = len(self.usual_curves)
        cells = []
        for way in range(len(weight)):
            input_bias, state_bias = bias[way].chunk(2)
            looks = None if peepholes is None else peepholes[way]
            own = curves[way * count : (way + 1) * count]
            parts = (weight[way], recurrence[way], input_bias, state_bias)
            cells.append(_Cell(*parts, looks, own, self.clip, self.rounded))
        return cells

    def _curves(self, ways: int) -> list[Curve]:
        alphas = list(self.activation_alpha)
        betas = list(self.activation_beta)
        curves: list[Curve] = []
        for name in map(str.lower, self.activations or self.usual_curves * ways):
            settings = {}
            if name in _WITH_ALPHA and alphas:
                settings["alpha"] = alphas.pop(0)
            if name in _WITH_BETA and betas:
                settings["beta"] = betas.pop(0)
            curves.append(partial(_CURVES[name], **settings))
        return curves

    def _start(self, start: Tensor | None, way: int, x: Tensor, cell: _Cell) -> Tensor:
        count = x.shape[1]
        if start is None:
            return x.new_zeros(count, cell.recurrence.shape[1])
        own = start.select(self.layout, way)
        # A file with a fixed batch size holds a state for only that many inputs.
        return own.repeat(count // len(own), 1)

    def _one_way(self, cell: _Cell, x: Tensor, state: State) -> tuple[Tensor, State]:
        is_usual = list(self.activations) in ([], self.usual_curves, self.usual_curves * 2)
        # cuDNN's kernel gives no gradient in evaluation mode.
        if self.fused and is_usual and self.clip is None and x.device.type == "cpu":
            return self.fused(cell, x, state)
        outputs = []
        for given in (x @ cell.weight.T + cell.input_bias).unbind():
            state = self.step(cell, given, state)
            outputs.append(state[0])
        return torch.stack(outputs), state


def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: list[int] | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = _Layer(_rnn_step, ["Tanh"], **attributes)
    return layer.run(x, (weight, recurrence, bias, None), lengths, [hidden])


def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: list[int] | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    step = partial(_gru_step, resets_after=linear_before_reset)
    layer = _Layer(step, ["Sigmoid", "Tanh"], **attributes)
    return layer.run(x, (weight, recurrence, bias, None), lengths, [hidden])


def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: list[int] | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    step = partial(_lstm_step, input_forget=input_forget)
    layer = _Layer(step, ["Sigmoid", "Tanh", "Tanh"], **attributes)
    if peepholes is None and not input_forget and layer.rounded is None:
        layer.fused = _fused_lstm
    return layer.run(x, (weight, recurrence, bias, peepholes), lengths, [hidden, memory])


def dynamic_lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: list[int] | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    weight_scale: Tensor,
    weight_zero: Tensor,
    recurrence_scale: Tensor,
    recurrence_zero: Tensor,
    *,
    batch_axis: int | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """An LSTM that quantises its whole input, and its state at each step, as it runs."""
    weight = _dequantised(weight, weight_scale, weight_zero)
    recurrence = _dequantised(recurrence, recurrence_scale, recurrence_zero)
    rounded = partial(as_dynamic_bytes, batch_axis=None if batch_axis is None else 0)
    others = (bias, lengths, hidden, memory, peepholes)
    x = as_dynamic_bytes(x, batch_axis)
    return lstm(x, weight, recurrence, *others, rounded=rounded, **attributes)


def _dequantised(weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    shape = (len(weight), -1, 1)
    return dequantise(weight.transpose(1, 2), scale.reshape(shape), zero.reshape(shape))


OPERATORS: dict[str, Callable[..., Any]] = {
    "GRU": gru,
    "LSTM": lstm,
    "RNN": rnn,
    "com.microsoft.DynamicQuantizeLSTM": dynamic_lstm,
}
