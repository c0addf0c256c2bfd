"""Turn `--cpu` patterns into decisions."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Move
from onnx_inlay.errors import InputError
from onnx_inlay.shell import flag


def pins(prepared: Prepared, patterns: Iterable[str]) -> list[Move]:
    """A pin on a call or an If holds for all that came out of it."""
    graph, provenance = prepared.graph, prepared.provenance
    moves = []
    for pattern in patterns:
        named = matching(pattern, [(node.name, node.op_type) for node in provenance.source])
        hit = {
            graph.owner.get(index, index)
            for index, node in enumerate(graph.nodes)
            for origin in provenance.origins[node.name]
            if not named.isdisjoint(provenance.lineage(origin))
        }
        moves.append(Move(graph.names(sorted(hit)), reasons.pinned(pattern)))
    return moves


def matching(pattern: str, nodes: Sequence[tuple[str, str]]) -> set[int]:
    """Find these names and op types' positions. A pattern that is one of them is no glob."""
    exact = {index for index, texts in enumerate(nodes) if pattern in texts}
    found = exact or {
        index
        for index, texts in enumerate(nodes)
        if any(fnmatchcase(text, pattern) for text in texts)
    }
    if not found:
        raise InputError(
            f"{flag('--cpu', pattern)} matches no node's name or op type. "
            "`inlay explain --json` lists them."
        )
    return found
