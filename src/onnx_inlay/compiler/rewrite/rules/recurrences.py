"""RNN, GRU and LSTM, one step after another."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import reshape, take
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_USUAL_ACTIVATIONS = {"RNN": "Tanh", "GRU": "Sigmoid Tanh", "LSTM": "Sigmoid Tanh Tanh"}
_Activation = Callable[[Tensor], Tensor]
_State = list[Tensor]
"""The hidden values, and for an LSTM the cell's."""
_Step = Callable[..., _State]


@rule("GRU LSTM RNN")
def unrolled_steps(node: Node, op: Builder) -> Replacement:
    require(not node.get("layout"), "time as the first axis")
    directions = node.required("R").shape[0]
    runs = [_Direction(node, op, index).run() for index in range(directions)]
    # Each step's hidden values have the directions second, and each last state has them first.
    results = zip(node.proto.output, zip(*runs, strict=True), (1, 0, 0), strict=False)
    return {op.tensor(name): _joined(op, parts, axis) for name, parts, axis in results if name}


class _Direction:
    """The names of gates and weights are those of ONNX's specification."""

    def __init__(self, node: Node, op: Builder, index: int) -> None:
        self._node, self._op, self._index = node, op, index
        self._width = node.required("R").shape[2]
        self._activations = _activations(node, op, index)
        self._w, self._r = (op.Transpose(self._own(node.required(name))) for name in "WR")
        bias, gates = node.input("B"), self._r.shape[1]
        both = self._own(bias) if bias else op.constant(np.zeros(2 * gates), node.x.dtype)
        self._w_bias, self._r_bias = self._split(both, gates)

    def run(self) -> list[Tensor]:
        """All the hidden values and the last state, each with an axis of one for the direction."""
        node, op = self._node, self._op
        steps, batch, _ = node.x.shape
        cells: dict[str, _Step] = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}
        zeros = op.constant(np.zeros((batch, self._width)), node.x.dtype)
        given = map(node.input, ["initial_h", "initial_c"][: 1 + (node.op_type == "LSTM")])
        state = [self._own(initial) if initial else zeros for initial in given]
        projected, hidden = node.x @ self._w + self._w_bias, {}
        backwards = self._index or node.get("direction") == "reverse"
        for time in reversed(range(steps)) if backwards else range(steps):
            new = cells[node.op_type](_item(op, projected, time), *state)
            hidden[time] = self._while_it_lasts(time, new[0], zeros)
            state = [self._while_it_lasts(time, *pair) for pair in zip(new, state, strict=True)]
        rows = _joined(op, [hidden[time] for time in range(steps)], 0)
        last = [self._while_it_lasts(0, values, zeros) for values in state]
        return [
            reshape(op, rows, [steps, 1, *zeros.shape]),
            *(reshape(op, values, [1, *zeros.shape]) for values in last),
        ]

    def _rnn(self, x: Tensor, hidden: Tensor) -> _State:
        return [self._gate(0, x + (hidden @ self._r + self._r_bias))]

    def _gru(self, x: Tensor, hidden: Tensor) -> _State:
        x_z, x_r, x_h = self._gates(x)
        (r_z, r_r, r_h), (b_z, b_r, b_h) = self._gates(self._r), self._gates(self._r_bias)
        update = self._gate(0, x_z + (hidden @ r_z + b_z))
        reset = self._gate(0, x_r + (hidden @ r_r + b_r))
        if self._node.get("linear_before_reset"):
            recalled = reset * (hidden @ r_h + b_h)
        else:
            recalled = (reset * hidden) @ r_h + b_h
        return [(1.0 - update) * self._gate(1, x_h + recalled) + update * hidden]

    def _lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> _State:
        i, o, f, c = self._gates(x + (hidden @ self._r + self._r_bias))
        admit = self._gate(0, self._peeping(i, 0, cell))
        is_coupled = self._node.get("input_forget")
        keep = 1.0 - admit if is_coupled else self._gate(0, self._peeping(f, 2, cell))
        cell = keep * cell + admit * self._gate(1, c)
        return [self._gate(0, self._peeping(o, 1, cell)) * self._activations[2](cell), cell]

    def _peeping(self, x: Tensor, gate: int, cell: Tensor) -> Tensor:
        peepholes = self._node.input("P")
        return x + self._gates(self._own(peepholes))[gate] * cell if peepholes else x

    def _gate(self, activation: int, x: Tensor) -> Tensor:
        if limit := self._node.get("clip"):
            x = self._op.Min(self._op.Max(x, -limit), limit)
        return self._activations[activation](x)

    def _while_it_lasts(self, time: int, new: Tensor, otherwise: Tensor) -> Tensor:
        """`new` in the rows whose sequence reaches this step."""
        op, lengths = self._op, self._node.input("sequence_lens")
        if lengths is None:
            return new
        return op.Where(op.Greater(reshape(op, lengths, [lengths.size, 1]), time), new, otherwise)

    def _own(self, x: Tensor) -> Tensor:
        return _item(self._op, x, self._index)

    def _gates(self, x: Tensor) -> list[Tensor]:
        return self._split(x, self._width)

    def _split(self, x: Tensor, width: int) -> list[Tensor]:
        places = np.arange(x.shape[-1]).reshape(-1, width)
        return [take(self._op, x, x.rank - 1, part) for part in places]


def _activations(node: Node, op: Builder, direction: int) -> list[_Activation]:
    """Each function that takes an alpha and a beta uses up the next of the node's."""
    usual = _USUAL_ACTIVATIONS[node.op_type].split()
    alphas, betas = (iter(node.get(f"activation_{name}") or ()) for name in ("alpha", "beta"))
    plain = {"relu": op.Relu, "sigmoid": op.Sigmoid, "tanh": op.Tanh}
    functions = []
    for name in map(str.lower, node.get("activations") or usual * 2):
        require(name in (*plain, "hardsigmoid"), "Relu, Sigmoid, Tanh or HardSigmoid for its gates")
        functions.append(
            plain.get(name)
            or partial(op.HardSigmoid, alpha=next(alphas, 0.2), beta=next(betas, 0.5))
        )
    return functions[direction * len(usual) :][: len(usual)]


def _item(op: Builder, x: Tensor, index: int) -> Tensor:
    return reshape(op, take(op, x, 0, [index]), x.shape[1:])


def _joined(op: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    return op.Concat(*parts, axis=axis) if parts[1:] else parts[0]
