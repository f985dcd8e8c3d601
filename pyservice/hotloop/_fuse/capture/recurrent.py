"""Records `nn.LSTM`, `nn.GRU` and `nn.RNN` as a scan for each layer and direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hotloop._fuse.capture import packing
from hotloop._fuse.capture.dispatch_mode import Recorder
from hotloop._fuse.capture.scans import can_loop, scan
from hotloop._fuse.lowering import Cell, Operands


class _Weights(NamedTuple):
    """One layer's parameters in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _gates(x: Tensor, h: Tensor, w: _Weights) -> Tensor:
    return linear(x, w.input, w.input_bias) + linear(h, w.hidden, w.hidden_bias)


def _lstm(x: Tensor, w: _Weights, h: Tensor, c: Tensor) -> list[Tensor]:
    write, keep, new, show = _gates(x, h, w).chunk(4, 1)
    c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
    h = show.sigmoid() * c.tanh()
    return [h if w.projection is None else linear(h, w.projection), c]


def _gru(x: Tensor, w: _Weights, h: Tensor) -> list[Tensor]:
    seen = linear(x, w.input, w.input_bias).chunk(3, 1)
    recalled = linear(h, w.hidden, w.hidden_bias).chunk(3, 1)
    reset, keep = (seen[0] + recalled[0]).sigmoid(), (seen[1] + recalled[1]).sigmoid()
    new = (seen[2] + reset * recalled[2]).tanh()
    return [new + keep * (h - new)]


class _Kind(NamedTuple):
    step: Callable[..., list[Tensor]]
    gates: int
    adds_biases: bool  # whether only the sum of the two biases matters


_KINDS = {
    torch.lstm: _Kind(_lstm, 4, True),
    torch.gru: _Kind(_gru, 3, False),
    torch.rnn_tanh: _Kind(lambda x, w, h: [_gates(x, h, w).tanh()], 1, True),
    torch.rnn_relu: _Kind(lambda x, w, h: [_gates(x, h, w).relu()], 1, True),
}
_SHARED = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
_DENSE, _PACKED = ("input", *_SHARED, "batch_first"), ("data", "batch_sizes", *_SHARED)
NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class _Options(NamedTuple):
    """The arguments that follow the states, in torch's order."""

    params: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    def weights(self) -> list[_Weights]:
        """Those of each layer and direction."""
        each = len(self.params) // (self.layers * (1 + self.bidirectional))
        names = [x for x in _Weights._fields if self.has_biases or "bias" not in x]
        groups = (self.params[i : i + each] for i in range(0, len(self.params), each))
        return [_Weights(**dict(zip(names, group, strict=False))) for group in groups]


def layers(
    recorder: Recorder, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tensor, ...] | None:
    """Return the result of `torch.lstm` or its like, or None to have torch unroll it."""
    if func not in _KINDS:
        return None
    if kwargs:
        names = _DENSE if "batch_first" in kwargs else _PACKED
        args = [*args, *(kwargs[name] for name in names[len(args) :])]
    kind, is_packed = _KINDS[func], not isinstance(args[3], bool)
    if is_packed:
        if type(args[1]) is Tensor and recorder.may_read(args[1]):  # it never changes
            return None
        x, lengths = packing.unpacked(recorder, args[0], args[1])
        rest, masks = args[2:], [packing.mask_of(lengths, x)]
    elif args[0].dim() != 3 or not args[0].numel():
        return None
    else:
        x, rest, masks = args[0].transpose(0, 1) if args[8] else args[0], args[1:8], []
    states, options = [rest[0]] if isinstance(rest[0], Tensor) else rest[0], _Options(*rest[1:])
    if not is_packed and not can_loop(len(x)):
        return None
    _require_fit(kind, x, states, options)
    x, *states = _stack_of_layers(recorder, kind, x, masks, states, options)
    if is_packed:
        return packing.PackedData(recorder, x, lengths), *states
    return x.transpose(0, 1) if args[8] else x, *states


def _require_fit(kind: _Kind, x: Tensor, states: Sequence[Tensor], options: _Options) -> None:
    """The cell would broadcast a state of the wrong size."""
    weights = options.weights()
    rows, width = weights[0].hidden.shape
    for state, size in zip(states, (width, rows // kind.gates), strict=False):
        if state.shape != (expected := (len(weights), x.size(1), size)):
            raise RuntimeError(f"Expected hidden size {expected}, got {list(state.shape)}")


def _stack_of_layers(
    recorder: Recorder,
    kind: _Kind,
    x: Tensor,
    masks: list[Tensor],
    states: Sequence[Tensor],
    options: _Options,
) -> list[Tensor]:
    """Return the last layer's outputs, and then every layer's last states. Time comes first."""
    directions, weights, finals = 1 + options.bidirectional, options.weights(), []
    for layer in range(options.layers):
        if layer and options.train and options.dropout:
            x = torch.dropout(x, options.dropout, True)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            cell, shared = _cell_for(kind, weights[index])
            operands = Operands([state[index] for state in states], [x, *masks], shared)
            output, *final = scan(recorder, cell, operands, reverse=direction == 1)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return [x, *map(torch.stack, zip(*finals, strict=True))]


def _cell_for(kind: _Kind, weights: _Weights) -> tuple[Cell, list[Tensor]]:
    if kind.adds_biases and weights.input_bias is not None and weights.hidden_bias is not None:
        weights = weights._replace(
            input_bias=weights.input_bias + weights.hidden_bias, hidden_bias=None
        )
    given = {name: x for name, x in weights._asdict().items() if x is not None}
    return functools.partial(_cell, kind, list(given)), list(given.values())


def _cell(kind: _Kind, names: list[str], operands: Operands[Tensor]) -> list[Tensor]:
    """One step. Where there is a mask, a sequence that has ended keeps its states."""
    (x, *masks), weights = operands.rows, dict(zip(names, operands.weights, strict=True))
    states = kind.step(x, _Weights(**weights), *operands.states)
    for mask in masks:
        states = [torch.where(mask, *pair) for pair in zip(states, operands.states, strict=True)]
    return states
