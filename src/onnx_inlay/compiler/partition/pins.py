"""Turn `--cpu` patterns into decisions."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.provenance import Origins
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.recipe import Move
from onnx_inlay.errors import InputError


def pins(graph: Graph, origins: Origins, patterns: Iterable[str]) -> list[Move]:
    moves = []
    for pattern in patterns:
        named = {
            origin.name
            for origin in origins.all
            for text in (origin.name, origin.op_type)
            if text == pattern or fnmatchcase(text, pattern)
        }
        if not named:
            raise InputError(
                f"--cpu {pattern} matches no node's name or op type. "
                "`inlay explain --json` lists them."
            )
        hit = (n for n in range(len(graph.nodes)) if not named.isdisjoint(origins.names([n])))
        live = sorted({graph.owner.get(node, node) for node in hit})
        moves.append(Move(graph.names(live), reasons.pinned(pattern)))
    return moves
