"""Read what a target made of a piece."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.formats import schema
from onnx_inlay.targets.protocol import Group, node_position


class Built(NamedTuple):
    model: Path
    fusions: Sequence[Group]
    declined: list[int]
    """Nodes that the target accepted in the survey, but left out of this build."""
    added: list[str]
    """Ops that the target inserted and then left to the CPU."""


def read_built(model: Path, piece: Piece, fusions: Sequence[Group]) -> Built:
    if not model.exists():  # ONNX Runtime writes nothing where a provider takes nothing
        return Built(model, [], piece.nodes, [])
    declined, added = [], []
    for node in schema.parse(model.read_bytes()).graph.node:
        position = node_position(node.name)
        if position is not None:
            declined.append(piece.nodes[position])
        elif node.op_type != "EPContext":
            added.append(node.op_type)
    return Built(model, fusions, declined, added)
