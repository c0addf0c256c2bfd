"""Turn what a rule built into an edit of the graph."""

from collections.abc import Iterable, Mapping, Sequence

from onnx_inlay.compiler.ir.edits import Edit
from onnx_inlay.compiler.ir.graph import Graph, Value
from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.errors import UnfitError, require
from onnx_inlay.compiler.rewrite.quantised import keep_quantised
from onnx_inlay.compiler.rewrite.rule import Replacement
from onnx_inlay.compiler.rewrite.views import Node, Tensor
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto


def redefinitions(anchor: Node, replacement: Replacement) -> dict[Tensor, Tensor]:
    """The new value for each old one that is read."""
    if not isinstance(replacement, Mapping):
        results = [replacement] if isinstance(replacement, Tensor) else replacement
        replacement = dict(zip(anchor.outputs, results, strict=False))
    return {old: new for old, new in replacement.items() if old.is_output or old.readers}


def splice(anchor: Node, redefined: Mapping[Tensor, Tensor], op: Builder) -> Edit:
    graph = op.graph
    keep_quantised(op, redefined)
    renamed: dict[str, str] = {}
    known = {}
    for old, new in redefined.items():
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise UnfitError(f"it gives {new.info} in place of {old.info}")
        if new.is_constant:
            known[old.name] = new.value
            continue
        if new.name in renamed or new.name in graph.values:
            new = op.Identity(new)
        renamed[new.name] = old.name
    require(renamed, "a result that depends on the inputs")
    added = _needed(op.nodes, renamed)
    for node in added:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    removed = _unneeded(graph, {*renamed.values(), *known}, added)
    require(anchor.index in removed, "to be the only reader of what it replaces")
    names = dict.fromkeys(name for node in added for name in (*node.input, *node.output))
    fresh = [op.tensors[name] for name in names if name and name not in graph.values]
    values = {tensor.name: tensor.info for tensor in fresh}
    constants = [op.stored(tensor) for tensor in fresh if tensor.is_constant]
    constants += (schema.make_tensor(name, array) for name, array in known.items())
    stands_for = {}
    for node in added:
        one = op.stands_for.get(node.name)
        stands_for[node.name] = graph.names(
            [one] if one in removed and one is not None else removed
        )
    for node in list(added):
        for link, original in _own_chains(graph, node, values):
            added.append(link)
            stands_for[link.name] = (original,)
    chains = [node for node in graph.with_constants(removed) if node in graph.owner]
    return Edit(graph.names([*removed, *chains]), added, constants, values, stands_for)


def _needed(nodes: Sequence[NodeProto], results: Iterable[str]) -> list[NodeProto]:
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def _unneeded(graph: Graph, redefined: set[str], added: Sequence[NodeProto]) -> list[int]:
    """The old nodes that nothing reads any more."""
    still_read = graph.outputs | {name for node in added for name in node.input}
    makers = {graph.producer[name] for name in redefined}
    removed: set[int] = set()
    pending = set(makers)
    while pending:
        node = max(pending)
        pending.remove(node)
        others = [name for name in graph.writes[node] if name not in redefined]
        readers = {reader for name in others for reader in graph.consumers.get(name, ())}
        if still_read.isdisjoint(others) and readers <= removed:
            removed.add(node)
            pending.update(graph.only_live(graph.predecessors(node)))
    require(makers <= removed, "to give every output that is read")
    return sorted(removed)


def _own_chains(
    graph: Graph, node: NodeProto, values: dict[str, Value]
) -> Iterable[tuple[NodeProto, str]]:
    """Give a new node its own copy of each chain of constants. Yields links, with originals."""
    for slot, name in enumerate(node.input):
        if graph.producer.get(name) not in graph.owner:
            continue
        chain = sorted(graph.reach([graph.producer[name]], graph.predecessors))
        prefix = f"{node.name}/{slot}/"
        renamed = {old: prefix + old for link in chain for old in graph.writes[link]}
        values |= {new: graph.values[old] for old, new in renamed.items()}
        node.input[slot] = renamed[name]
        for link in chain:
            copy = NodeProto.FromString(graph.nodes[link].SerializeToString())
            copy.name = prefix + copy.name
            copy.input[:] = [renamed.get(old, old) for old in copy.input]
            copy.output[:] = [renamed.get(old, old) for old in copy.output]
            yield copy, graph.nodes[link].name
