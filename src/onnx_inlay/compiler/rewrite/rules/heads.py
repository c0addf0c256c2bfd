"""Attention that is spelt out, with its heads arranged for less copying and less spilling."""

from itertools import permutations
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.rule import Replacement, rule
from onnx_inlay.compiler.rewrite.shapes import reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_FEWEST_SCORES = 1 << 20
"""For each head. Fewer fit in the NPU's own memory together."""


@rule("MatMul", for_speed=True)
def grouped_queries(node: Node, op: Builder) -> Tensor:
    """Where keys or values are repeated for each head of a group, stack the group's queries."""
    a, b = node.inputs
    require(a.rank == b.rank == 4 and a.shape[:2] == b.shape[:2], "a product for each head")
    source, steps, factors = _before_repeating(b)
    batch, heads, rows, inner = a.shape
    repeats = b.size // source.size
    require(source.rank == 4 and not heads % repeats, "whole heads to be repeated")
    places = np.arange(source.size, dtype=np.int32).reshape(source.shape)
    moved = places
    for step in steps:
        moved = _moved(step, moved)
    by_group = moved.reshape(batch, heads // repeats, repeats, *b.shape[2:])
    require((by_group == by_group[:, :, :1]).all(), "neighbouring heads to share")
    orders = (
        o for o in permutations(range(4)) if np.array_equal(places.transpose(o), by_group[:, :, 0])
    )
    if (order := next(orders, None)) is None:
        raise UnfitError("it needs the heads in their order")
    stacked = reshape(op, a, [batch, heads // repeats, repeats * rows, inner])
    for factor in factors:
        stacked = stacked * factor
    shared = source if order == (0, 1, 2, 3) else op.Transpose(source, perm=order)
    return reshape(op, stacked @ shared, node.y.shape)


def _before_repeating(b: Tensor) -> tuple[Tensor, list[Node], list[float]]:
    """The smaller value of four axes, the nodes that move it, and the numbers that scale it."""
    x, steps, factors = b, list[Node](), []
    while x.size == b.size or x.rank != 4:
        if (maker := x.producer) is None:
            raise UnfitError("it needs repeated heads")
        numbers = [each.number for each in maker.inputs if each.is_constant]
        if maker.op_type == "Mul" and numbers and numbers[0] is not None:
            factors.append(numbers[0])
            x = next(each for each in maker.inputs if not each.is_constant)
        else:
            require(
                maker.op_type in {*ops.RESHAPES, "Expand", "Gather", "Tile", "Transpose"}, "moves"
            )
            steps.insert(0, maker)
            x = maker.x
    require(x.size < b.size, "repeated heads")
    return x, steps, factors


def _moved(node: Node, array: Any) -> Any:
    if node.op_type == "Transpose":
        return array.transpose(node.get("perm"))
    if node.op_type == "Expand":
        return np.broadcast_to(array, node.y.shape)
    if node.op_type == "Tile":
        return np.tile(array, node.get("repeats"))
    if node.op_type == "Gather":
        return array.take(node.inputs[1].value, node.get("axis"))
    return array.reshape(node.y.shape)


@rule("MatMul", for_speed=True)
def transpose_the_smaller(node: Node, op: Builder) -> Tensor:
    """A few queries against many keys: the keys then stay as they lie."""
    a, b = node.inputs
    maker, swapped = b.producer, [*range(b.rank - 2), b.rank - 1, b.rank - 2]
    require(maker and maker.op_type == "Transpose" and maker.get("perm") == swapped, "a Transpose")
    require(a.rank == b.rank and a.size + node.y.size < b.size, "less to transpose the other way")
    assert maker is not None
    return transpose(op, maker.x @ transpose(op, a, swapped), swapped)


@rule("Softmax", for_speed=True)
def attention_by_head(node: Node, op: Builder) -> Replacement:
    x = node.x
    require(x.rank >= 3 and x.axis(node.get("axis")) == x.rank - 1, "scores for each head")
    require(x.shape[-3] > 1 and x.size >= x.shape[-3] * _FEWEST_SCORES, "long sequences")
    nodes = [node]
    while nodes[0].op_type != "MatMul":
        makers = [each.producer for each in nodes[0].inputs if each.shape == x.shape]
        nodes.insert(0, _link(makers[:1]))
    while nodes[-1].op_type != "MatMul":
        nodes.append(_link(list(nodes[-1].y.readers)))
    heads = []
    for head in range(x.shape[-3]):
        new: dict[Tensor, Tensor] = {}
        for old in nodes:
            op.standing_for = old
            split = (t for t in old.inputs if t not in new and t.rank > 2 and t.shape[-3] > 1)
            new |= {t: take(op, t, t.rank - 3, [head]) for t in split}
            (new[old.y],) = op.copy(old, new)
        heads.append(new[nodes[-1].y])
    return {nodes[-1].y: op.Concat(*heads, axis=-3)}


def _link(nodes: list[Node | None]) -> Node:
    if len(nodes) != 1 or nodes[0] is None or nodes[0].op_type not in {*ops.ELEMENTWISE, "MatMul"}:
        raise UnfitError("it needs one chain of elementwise nodes between two products")
    return nodes[0]
