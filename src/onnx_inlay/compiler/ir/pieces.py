"""Cut nodes out of the graph as a model of their own."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.order import tidy
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.storage.stamps import digest
from onnx_inlay.targets.protocol import node_name


class Piece(NamedTuple):
    nodes: list[int]
    """The graph's node at each position."""
    inputs: dict[str, str]
    """The graph's value for each input."""
    outputs: list[str]
    skeleton: Skeleton
    digest: str
    """Of all that is in it, wherever its weights lie."""
    labels: Sequence[str] = ()
    """The user's name that each node carries, if any do. They are not in the digest."""


def cut_out(graph: Graph, nodes: Iterable[int], exposed: Collection[str] = ()) -> Piece:
    """Values in `exposed` become outputs, which keeps a target from fusing across them."""
    return side_by_side(graph, [list(nodes)], exposed)


def side_by_side(
    graph: Graph, parts: Sequence[Iterable[int]], exposed: Collection[str] = ()
) -> Piece:
    """One model that holds several parts, none of which feeds another."""
    source = graph.model
    model = ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
    model.graph.name = "piece"
    members = [graph.with_constants(part) for part in parts]
    nodes = [node for part in members for node in part]
    written = dict.fromkeys(name for node in nodes for name in graph.writes[node])
    inputs: dict[str, str] = {}
    outputs = dict.fromkeys(name for name in written if name in exposed)
    for part in members:
        entering, leaving = graph.boundary(part)
        # A target binds inputs by name, so boundary values keep theirs wherever they can.
        aliases = {name: f"{name}/inlay_input" if name in written else name for name in entering}
        inputs |= {alias: name for name, alias in aliases.items()}
        outputs |= dict.fromkeys(leaving)
        for node in part:
            model.graph.node.append(graph.nodes[node])
            copy = model.graph.node[-1]
            copy.name = node_name(len(model.graph.node) - 1)
            copy.input[:] = [aliases.get(name, name) for name in copy.input]
    model.graph.input.extend(graph.info(name, alias) for alias, name in inputs.items())
    model.graph.output.extend(graph.info(name) for name in outputs)
    model.graph.value_info.extend(graph.info(name) for name in written if name not in outputs)
    model.functions.extend(source.functions)
    read = dict.fromkeys(name for node in nodes for name in graph.reads[node])
    weights = [name for name in read if name in graph.initializers]
    content = model.SerializeToString() + "".join(graph.digests[n] for n in weights).encode()
    model.graph.initializer.extend(graph.initializers[name] for name in weights)
    skeleton = Skeleton(model.SerializeToString(), graph.folder)
    return Piece(nodes, inputs, list(outputs), skeleton, digest(content))


def labelled(piece: Piece, labels: Sequence[str]) -> Piece:
    model = ModelProto.FromString(piece.skeleton.model)
    for position, (node, label) in enumerate(zip(model.graph.node, labels, strict=True)):
        node.name = node_name(position, label)
    skeleton = piece.skeleton._replace(model=model.SerializeToString())
    return piece._replace(skeleton=skeleton, labels=labels)


def giving(graph: Graph, model: ModelProto, names: Iterable[str]) -> Skeleton:
    """Change a model so that it computes just these of the graph's values."""
    del model.graph.output[:]
    model.graph.output.extend(graph.info(name) for name in dict.fromkeys(names))
    tidy(model)
    return Skeleton(model.SerializeToString(), graph.folder)
