"""The GRU and LSTM cells that torch dispatches on CUDA. Only these rules read their workspaces."""

from ..graph import Value, ops
from ._activations import sigmoid_backward, tanh_backward
from ._arithmetic import sigmoid, tanh
from ._reductions import sum_
from ._table import lowers
from ._views import split

Maybe = Value | None


def _gates(x: Value, bias: Maybe, width: int) -> list[Value]:
    return split(x if bias is None else x + bias, width, 1)


@lowers("_thnn_fused_gru_cell")
def gru_cell(
    inputs: Value, hiddens: Value, h: Value, input_bias: Maybe = None, hidden_bias: Maybe = None
) -> tuple[Value, Value]:
    a, b = _gates(inputs, input_bias, h.shape[1]), _gates(hiddens, hidden_bias, h.shape[1])
    reset, keep = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    new = tanh(a[2] + reset * b[2])
    return new + keep * (h - new), ops.concatenate([reset, keep, new, h, b[2]], 1)


@lowers("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad: Value, workspace: Value, has_bias: bool) -> tuple[Maybe, ...]:
    reset, keep, new, h, recalled = split(workspace, grad.shape[1], 1)
    d_new = tanh_backward(grad * (1 - keep), new)
    shared = [sigmoid_backward(d_new * recalled, reset), sigmoid_backward(grad * (h - new), keep)]
    grads = [ops.concatenate([*shared, last], 1) for last in (d_new, d_new * reset)]
    return *grads, grad * keep, *(sum_(x, 0) if has_bias else None for x in grads)


@lowers("_thnn_fused_lstm_cell")
def lstm_cell(
    inputs: Value, hiddens: Value, c: Value, input_bias: Maybe = None, hidden_bias: Maybe = None
) -> tuple[Value, Value, Value]:
    total = inputs + hiddens if input_bias is None else inputs + input_bias + hiddens
    write, keep, new, show = _gates(total, hidden_bias, c.shape[1])
    write, keep, new, show = sigmoid(write), sigmoid(keep), tanh(new), sigmoid(show)
    c = keep * c + write * new
    return show * tanh(c), c, ops.concatenate([write, keep, new, show], 1)


@lowers("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_h: Maybe, grad_c: Maybe, old_c: Value, c: Value, workspace: Value, has_bias: bool
) -> tuple[Maybe, ...]:
    write, keep, new, show = split(workspace, c.shape[1], 1)
    d_h, d_c = (c.graph.full(c.shape, 0, c.dtype) if x is None else x for x in (grad_h, grad_c))
    d_c = d_c + tanh_backward(d_h * show, tanh(c))
    parts = [
        sigmoid_backward(d_c * new, write),
        sigmoid_backward(d_c * old_c, keep),
        tanh_backward(d_c * write, new),
        sigmoid_backward(d_h * tanh(c), show),
    ]
    gates = ops.concatenate(parts, 1)
    return gates, d_c * keep, sum_(gates, 0) if has_bias else None
