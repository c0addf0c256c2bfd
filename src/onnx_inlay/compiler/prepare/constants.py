"""Settle the parts of a graph that are the same on every run."""

import ctypes
from collections.abc import Collection
from pathlib import Path

from onnx_inlay.compiler.ir.graph import QUANTISE, constant_nodes
from onnx_inlay.compiler.ir.order import keep_nodes, tidy
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import byte_size
from onnx_inlay.formats.outline import worth_mapping
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto, TensorProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import open_literally

_FOLDED = "folded"
_LONGEST_CHAIN = 64


def fold(model: ModelProto, folder: Path, also: Collection[str] = ()) -> None:
    """Replace each constant QuantizeLinear, and each value in `also`, by an initializer.

    ONNX Runtime leaves these Q nodes, and they strand a weight's scale outside its fusion.
    """
    graph, constant = model.graph, constant_nodes(model)
    producer = _producers(graph, constant)
    quantised = (name for name, node in producer.items() if node.op_type == QUANTISE)
    wanted = [name for name in sorted({*quantised, *also}) if name in producer]
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for name in wanted:
        alone = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        alone.graph.node.extend(_chain(name, producer))
        read = {name for node in alone.graph.node for name in schema.reads(node)}
        alone.graph.initializer.extend(tensors[name] for name in sorted(read & tensors.keys()))
        alone.graph.output.add(name=name)
        graph.initializer.append(_evaluate(alone, folder))
    for name in wanted:
        producer[name].output[:] = ["" if out == name else out for out in producer[name].output]
    tidy(model)


def densify(model: ModelProto, folder: Path) -> None:
    """ONNX Runtime does the same at every load."""
    for sparse in model.graph.sparse_initializer:
        alone = ModelProto(ir_version=model.ir_version, opset_import=[{"version": 19}])
        alone.graph.sparse_initializer.append(sparse)
        alone.graph.node.append(schema.make_node("Identity", [sparse.values.name], ["inlay_dense"]))
        alone.graph.output.add(name="inlay_dense")
        model.graph.initializer.append(_evaluate(alone, folder))
        model.graph.initializer[-1].name = sparse.values.name
    del model.graph.sparse_initializer[:]


def give_each_reader_a_chain(model: ModelProto) -> None:
    """Copy shared chains of constant nodes, over the same initializers.

    A chain can then follow its reader to any partition, and belong to that reader's fusion.
    """
    graph, constant = model.graph, constant_nodes(model)
    producer = _producers(graph, constant)
    # Subgraphs and the model's outputs need the original names, so those stay where they are.
    pinned = {value.name for value in graph.output}
    pinned.update(name for node in graph.node for name in {*schema.reads(node)} - {*node.input})
    taken = {out for name in pinned & producer.keys() for out in _outputs(_chain(name, producer))}
    nodes: list[NodeProto] = []
    for index, node in enumerate(graph.node):
        for slot, name in enumerate(() if index in constant else node.input):
            if name not in producer:
                continue
            chain = _chain(name, producer)
            if taken.isdisjoint(outputs := _outputs(chain)):
                taken.update(outputs)
            elif len(chain) <= _LONGEST_CHAIN:
                renamed = {old: f"{old}/inlay_copy_{len(nodes)}" for old in outputs}
                nodes += (_renamed(link, renamed) for link in chain)
                node.input[slot] = renamed[name]
        nodes.append(node)
    keep_nodes(graph, nodes)
    tidy(model)


def _producers(graph: GraphProto, indices: Collection[int]) -> dict[str, NodeProto]:
    nodes = [graph.node[index] for index in indices]
    return {name: node for node in nodes for name in node.output if name}


def _chain(name: str, producer: dict[str, NodeProto]) -> list[NodeProto]:
    found: dict[int, NodeProto] = {}
    pending = [name]
    while pending:
        if (node := producer.get(pending.pop())) and id(node) not in found:
            found[id(node)] = node
            pending += schema.reads(node)
    return list(found.values())


def _outputs(nodes: list[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def _renamed(node: NodeProto, names: dict[str, str]) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.name += "/copy"
    copy.input[:] = [names.get(name, name) for name in node.input]
    copy.output[:] = [names.get(name, name) for name in node.output]
    return copy


def _evaluate(model: ModelProto, folder: Path) -> TensorProto:
    """The model's one output. It is read by address, because NumPy has no 4-bit types."""
    session = open_literally(Skeleton(model.SerializeToString(), folder))
    (value,) = session.run_with_ort_values(None, {})
    element, dims = value.element_type(), value.shape()
    data = ctypes.string_at(value.data_ptr(), byte_size(element, dims))
    tensor = TensorProto(name=model.graph.output[0].name, data_type=element, dims=dims)
    if not worth_mapping(element, len(dims), len(data)):
        tensor.raw_data = data
        return tensor
    with (folder / _FOLDED).open("ab") as file:
        file.write(bytes(-file.tell() % 64))
        for key, entry in (("location", _FOLDED), ("offset", file.tell()), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(entry))
        file.write(data)
    tensor.data_location = TensorProto.EXTERNAL
    return tensor
