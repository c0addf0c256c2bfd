"""Scales in a model that arrives quantised, which ruin it on any device. This takes no run."""

import math
from collections.abc import Iterator

from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import DEQUANTISE, QUANTISE, Graph
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.feeds.roles import scalar

_ABSURD = 2.0**16
"""One step is then beyond all that fp16 holds."""
_COARSE_SCORE = 2.0
"""One step then changes a weight of Softmax sevenfold."""
_FEWEST_STEPS = 4
"""That a part of a Concat must keep."""
_CURE = "Compile the float model with --quantize auto"


def ruinous_scales(prepared: Prepared) -> list[str]:
    """The first of each kind, with its cure."""
    graph = prepared.graph
    kinds = _of_masks(graph), _of_joins(graph), _of_settings(graph)
    firsts = filter(None, (next(kind, None) for kind in kinds))
    return [
        text.replace("{}", f"{graph.nodes[node].op_type} {prepared.label(node)!r}", 1)
        for node, text in firsts
    ]


def _of_masks(graph: Graph) -> Iterator[tuple[int, str]]:
    for node in graph.live:
        if graph.nodes[node].op_type != QUANTISE or (scale := _scale(graph, node)) is None:
            continue
        readers = (later for reader in graph.successors(node) for later in graph.successors(reader))
        is_scores = any(graph.nodes[reader].op_type == "Softmax" for reader in readers)
        if not abs(scale) < (_COARSE_SCORE if is_scores else _ABSURD):
            yield (
                graph.producer.get(graph.reads[node][0], node),
                f"the result of {{}} has the scale {scale:.3g} ({graph.nodes[node].input[1]!r}), "
                "which leaves nothing of ordinary values. A mask of huge or infinite values does "
                f"that. {_CURE}, or set its mask to -100 and quantise it again",
            )


def _of_joins(graph: Graph) -> Iterator[tuple[int, str]]:
    """A product that follows may weigh the small part lightly, so only an output's counts."""

    def readers(node: int) -> list[int]:
        return [reader for reader in graph.successors(node) if not contracts(graph, reader)]

    for node in (node for node in graph.live if graph.nodes[node].op_type == "Concat"):
        written = (name for each in graph.reach([node], readers) for name in graph.writes[each])
        if graph.outputs.isdisjoint(written):
            continue
        quantising = (n for n in graph.successors(node) if graph.nodes[n].op_type == QUANTISE)
        shared = max((_scale(graph, n) or 0 for n in quantising), default=0)
        for part in graph.only_live(graph.predecessors(node)):
            span = _span(graph, part) if graph.nodes[part].op_type == DEQUANTISE else None
            if span and span < _FEWEST_STEPS * shared < math.inf:
                yield (
                    node,
                    f"{{}} has one scale of {shared:.3g} for all of its parts, which wipes out one "
                    f"whose whole range is {span:.3g}. {_CURE}, or give each part its own output",
                )


def _of_settings(graph: Graph) -> Iterator[tuple[int, str]]:
    for node in (node for node in graph.live if graph.nodes[node].op_type == "Resize"):
        makers = (graph.producer.get(name) for name in graph.nodes[node].input[1:])
        if any(maker is not None and graph.is_qdq(maker) for maker in makers):
            yield (
                node,
                "the scales of {} were quantised as if they were data, which rounds them. "
                f"{_CURE}, or make them an initializer and quantise it again",
            )


def _scale(graph: Graph, node: int) -> float | None:
    number = scalar(graph.initializers.get(graph.nodes[node].input[1]))
    return None if number is None else float(number)


def _span(graph: Graph, node: int) -> float | None:
    scale, integers = _scale(graph, node), graph.values[graph.nodes[node].input[0]]
    return scale and scale * 2.0 ** (8 * integers.dtype.itemsize)
