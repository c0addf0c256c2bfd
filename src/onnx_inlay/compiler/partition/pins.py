"""Turn `--cpu` patterns into decisions."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Move
from onnx_inlay.errors import InputError


def pins(prepared: Prepared, patterns: Iterable[str]) -> list[Move]:
    """A pin on a call or an If holds for all that came out of it."""
    graph, provenance = prepared.graph, prepared.provenance
    moves = []
    for pattern in patterns:
        named = {
            index
            for index, node in enumerate(provenance.source)
            for text in (node.name, node.op_type)
            if text == pattern or fnmatchcase(text, pattern)
        }
        if not named:
            raise InputError(
                f"--cpu {pattern} matches no node's name or op type. "
                "`inlay explain --json` lists them."
            )
        hit = {
            graph.owner.get(index, index)
            for index, node in enumerate(graph.nodes)
            for origin in provenance.origins[node.name]
            if not named.isdisjoint(provenance.lineage(origin))
        }
        moves.append(Move(graph.names(sorted(hit)), reasons.pinned(pattern)))
    return moves
