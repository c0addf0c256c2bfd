"""The source's own scores for a text, worked out a layer at a time so that memory stays flat."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.execution.devices import Progress
from onnx_inlay.compiler.ir.order import drop_unused, keep_nodes, tidy
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import element_of
from onnx_inlay.formats.schema import ModelProto, NodeProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.network import numpy_type, read_source
from onnx_inlay.llm.plain_forms import ATTENTION
from onnx_inlay.ort.sessions import Feed


def source_logits(decoder: Decoder, ids: Sequence[int], cpu: Cpu, progress: Progress) -> Any:
    """Give them as [tokens, vocabulary], from the user's nodes and one pass over the whole text."""
    model, folder = read_source(decoder)
    tidy(model)
    nodes, logits = list(model.graph.node), decoder.outputs["logits"]
    values = _feed(decoder, model, ids)
    ends = [place for place, node in enumerate(nodes, 1) if node.op_type == ATTENTION]
    for done, (start, end) in enumerate(pairwise([0, *ends, len(nodes)])):
        progress("running the source on the CPU", done, len(ends) + 1)
        later = {logits, *(name for node in nodes[end:] for name in schema.reads(node))}
        part = _part(model, nodes[start:end], values, later)
        values |= cpu.run(Skeleton(part.SerializeToString(), folder), [values], prepack=True)[0]
        values = {name: value for name, value in values.items() if name in later}
    return values[logits][0].astype(np.float32, copy=False)


def _feed(decoder: Decoder, model: ModelProto, ids: Sequence[int]) -> Feed:
    batch, heads, _, size = decoder.cache_shape
    given: Feed = dict.fromkeys(decoder.caches, np.zeros((batch, heads, 0, size)))
    given[decoder.inputs["input_ids"]] = [ids]
    given[decoder.mask] = [[1] * len(ids)]
    given[decoder.positions] = [range(len(ids))]
    taken = (value for value in model.graph.input if value.name in given)
    return {value.name: np.asarray(given[value.name], numpy_type(value)) for value in taken}


def _part(
    model: ModelProto, nodes: Sequence[NodeProto], values: Feed, wanted: set[str]
) -> ModelProto:
    part = ModelProto()
    part.CopyFrom(model)
    graph, read = part.graph, {name for node in nodes for name in schema.reads(node)}
    keep_nodes(graph, nodes)
    del graph.input[:], graph.output[:]
    for name in sorted(read & values.keys()):
        element = element_of(values[name].dtype.name)
        graph.input.append(schema.tensor_info(name, element, values[name].shape))
    for name in (name for node in nodes for name in node.output if name in wanted):
        graph.output.add(name=name)
    drop_unused(graph)
    return part
