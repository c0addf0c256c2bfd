"""Put a graph's nodes in execution order, and drop what no output needs."""

from collections.abc import Collection, Iterable, Mapping

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto


def execution_order(graph: GraphProto) -> list[int]:
    """The nodes that outputs need, depth first, so that neighbours stay close. No cycles."""
    producer = {name: index for index, node in enumerate(graph.node) for name in node.output}
    order: list[int] = []
    seen: set[int] = set()
    pending = [(producer.get(value.name), False) for value in reversed(graph.output)]
    while pending:
        index, ready = pending.pop()
        if index is not None and ready:
            order.append(index)
        elif index is not None and index not in seen:
            seen.add(index)
            pending.append((index, True))
            reads = schema.reads(graph.node[index])
            pending += ((producer.get(name), False) for name in reversed(reads))
    return order


def tidy(model: ModelProto) -> None:
    graph = model.graph
    keep_nodes(graph, [graph.node[index] for index in execution_order(graph)])
    drop_unused(graph)


def drop_unused(graph: GraphProto) -> None:
    used = {name for node in graph.node for name in schema.reads(node)}
    used.update(value.name for value in (*graph.input, *graph.output))
    tensors = [tensor for tensor in graph.initializer if tensor.name in used]
    del graph.initializer[:]
    graph.initializer.extend(tensors)
    sparse = [tensor for tensor in graph.sparse_initializer if tensor.values.name in used]
    del graph.sparse_initializer[:]
    graph.sparse_initializer.extend(sparse)
    written = {name for node in graph.node for name in node.output}
    described = [value for value in graph.value_info if value.name in written]
    del graph.value_info[:]
    graph.value_info.extend(described)


def keep_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    kept = list(nodes)
    del graph.node[:]
    graph.node.extend(kept)


def keep_outputs(graph: GraphProto, names: Collection[str]) -> None:
    for index in reversed(range(len(graph.output))):
        if graph.output[index].name not in names:
            del graph.output[index]


def rename_values(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename values wherever a node reads or writes them. The graph's own edges stay."""
    for body in schema.all_graphs(graph):
        for node in body.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for value in (*body.value_info, *(() if body is graph else body.output)):
            value.name = names.get(value.name, value.name)
