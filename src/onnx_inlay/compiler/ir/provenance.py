"""Trace each of the user's nodes to the prepared node that stands for it."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from onnx_inlay.compiler.ir.costs import macs
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.order import execution_order
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import unique_names
from onnx_inlay.formats.schema import GraphProto

_INTERNAL = re.compile(r"inlay_source_(\d+)_")


class Origin(NamedTuple):
    name: str
    op_type: str
    host: int | None
    """None only where no node at all is left."""
    fate: Literal["kept", "merged", "removed"]


def internal_name(index: int) -> str:
    return f"inlay_source_{index}_"


class Origins:
    def __init__(self, source: GraphProto, graph: Graph) -> None:
        self._graph = graph
        self._kin: dict[int, list[int]] = {}
        nodes = source.node
        self._source_values = {name for node in nodes for name in node.output}
        fates = self._trace(source)
        self.all = [
            Origin(name, nodes[index].op_type, *fates[index])
            for index, name in enumerate(unique_names(nodes))
        ]

    def behind(self, node: int) -> list[Origin]:
        """The user's nodes whose work this prepared node does, or shares."""
        return [self.all[index] for index in sorted(self._kin.get(node, ()))]

    def names(self, nodes: Iterable[int]) -> list[str]:
        return list({origin.name: None for node in nodes for origin in self.behind(node)})

    def _trace(
        self, source: GraphProto
    ) -> dict[int, tuple[int | None, Literal["kept", "merged", "removed"]]]:
        graph, nodes = self._graph, source.node
        fates: dict[int, tuple[int | None, Literal["kept", "merged", "removed"]]] = {}
        for host, node in enumerate(graph.nodes):
            found = _INTERNAL.match(node.name)
            if found and node.op_type == nodes[index := int(found[1])].op_type:
                self._kin[host] = [index]
                if index not in fates or node.name == found[0]:  # rather than a copy of it
                    fates[index] = host, "kept"
        self._survivors = set(self._kin)
        order = execution_order(source)
        folded = schema.initializer_names(source)
        for index in order:
            if nodes[index].op_type == "Shape" or folded.issuperset(schema.reads(nodes[index])):
                folded.update(nodes[index].output)
        reader_host: dict[str, int] = {}
        for index in reversed(order):
            outputs = nodes[index].output
            anchors = [graph.producer[name] for name in outputs if name in graph.producer]
            readers = [reader_host[name] for name in outputs if name in reader_host]
            if index not in fates and (anchors or readers):
                host = (anchors or readers)[0]
                absorbed = host not in self._survivors and not folded.issuperset(outputs)
                if anchors or absorbed:
                    fates[index] = self._merge(index, host), "merged"
                else:
                    fates[index] = host, "removed"
            if (known := fates.get(index, (None,))[0]) is not None:
                reader_host |= dict.fromkeys(schema.reads(nodes[index]), known)
        self._adopt_strays()
        last = len(graph.nodes) - 1 if graph.nodes else None
        return {index: fates.get(index, (last, "removed")) for index in range(len(nodes))}

    def _merge(self, index: int, last: int) -> int:
        """One node can become several, linked by new values. The heaviest stands for it."""
        graph, region, pending = self._graph, {last}, [last]
        while pending and last not in self._survivors:
            for name in graph.reads[pending.pop()]:
                maker = graph.producer.get(name)
                is_new = name not in self._source_values and maker not in self._survivors
                if maker is not None and is_new and maker not in region:
                    region.add(maker)
                    pending.append(maker)
        for node in region:
            self._kin.setdefault(node, []).append(index)
        return max(region, key=lambda node: (macs(graph, node), node))

    def _adopt_strays(self) -> None:
        """A node that optimisation inserted is named after a neighbour."""
        graph = self._graph
        for node in reversed(range(len(graph.nodes))):
            if node not in self._kin:
                near = (*graph.successors(node), *map(graph.producer.get, graph.reads[node]))
                self._kin[node] = next((self._kin[n] for n in near if n in self._kin), [])[:1]
