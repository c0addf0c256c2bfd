"""Read a decoder's graph as an embedding, layers and a head, with one value between each two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.ir.order import execution_order, keep_outputs, tidy
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, byte_size
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.schema import GraphProto, ModelProto, NodeProto, TensorProto
from onnx_inlay.formats.source import Skeleton, Source
from onnx_inlay.llm import plain_forms
from onnx_inlay.llm.config import FILE, Decoder
from onnx_inlay.llm.length_switches import refuse_length_switches
from onnx_inlay.llm.plain_forms import ATTENTION
from onnx_inlay.llm.pruned_head import score_every_token
from onnx_inlay.ort.sessions import run_on_cpu

PAST_KEY, PAST_VALUE, LAST_POSITION, LENGTH, COSINES, SINES = range(3, 9)
"""Inputs of GroupQueryAttention."""
_REBUILD = "Build it with genai's model builder, with `-e cpu`."


class Stage(NamedTuple):
    """Nodes that take one value and give one, apart from their weights and their cache."""

    nodes: list[NodeProto]
    entry: str
    exit: str

    @property
    def attention(self) -> NodeProto:
        return next(node for node in self.nodes if node.op_type == ATTENTION)


class Packed(NamedTuple):
    """A constant of a type that NumPy lacks."""

    element: int
    shape: tuple[int, ...]
    data: Any


@dataclass(frozen=True)
class Network:
    decoder: Decoder
    model: ModelProto
    """The source in plain forms. Its weights are ranges of the files in `folder`."""
    folder: Path
    source_nodes: Mapping[str, str]
    """The op type of each node as the user has it, by name."""
    embedding: Stage
    layers: list[Stage]
    head: Stage
    stream_factor: float = 1.0
    """By which the residual stream is scaled, and the constants at these nodes and slots."""
    scaled_slots: frozenset[tuple[str, int]] = field(default_factory=frozenset)

    @property
    def stages(self) -> list[Stage]:
        return [self.embedding, *self.layers, self.head]

    @property
    def ids_type(self) -> Any:
        inputs = self.model.graph.input
        return numpy_type(next(each for each in inputs if each.name == self.embedding.entry))

    @cached_property
    def variables(self) -> set[str]:
        """The values that depend on the tokens."""
        written = (name for stage in self.stages for node in stage.nodes for name in node.output)
        return {self.embedding.entry, *filter(None, written)}

    @cached_property
    def _initializers(self) -> dict[str, TensorProto]:
        return {tensor.name: tensor for tensor in self.model.graph.initializer}

    def operand(self, node: NodeProto, slot: int) -> Any:
        """Give a node's constant input. Floats come as float32."""
        name = node.input[slot]
        tensor = self._initializers.get(name)
        value = self._computed(name) if tensor is None else _mapped(tensor, self.folder)
        if isinstance(value, Packed) or value.dtype.kind != "f":
            return value
        value = value.astype(np.float32, copy=False)
        is_scaled = (node.name, slot) in self.scaled_slots
        return value * np.float32(self.stream_factor) if is_scaled else value

    def weight_count(self, stage: Stage) -> int:
        """Count the multiply-adds with weights that one token takes."""
        count = 0
        for node in stage.nodes:
            if node.op_type == "MatMulNBits":
                count += schema.attribute(node, "K") * schema.attribute(node, "N")
            elif self.is_product(node):
                tensor = self._initializers.get(node.input[1])
                count += self.operand(node, 1).size if tensor is None else prod(tensor.dims)
        return count

    def is_product(self, node: NodeProto) -> bool:
        """Does it multiply by a matrix of float weights?"""
        return node.op_type == "MatMul" and node.input[1] not in self.variables

    def kind(self, stage: Stage) -> str:
        """Describe a stage, but for its names and the values of its weights."""
        described = []
        for node in stage.nodes:
            tensors = filter(None, map(self._initializers.get, node.input))
            attributes = [each.SerializeToString() for each in node.attribute]
            described.append((node.op_type, attributes, [list(each.dims) for each in tensors]))
        return repr(described)

    def _computed(self, name: str) -> Any:
        """A rotary table may depend on the mask's length, but is the same within the context."""
        model = ModelProto()
        model.CopyFrom(self.model)
        del model.graph.output[:]
        model.graph.output.add(name=name)
        tidy(model)
        read = {each for node in model.graph.node for each in schema.reads(node)}
        masks = [value for value in model.graph.input if value.name in read]
        del model.graph.input[:]
        model.graph.input.extend(masks)
        feed = {each.name: np.ones((1, self.decoder.context), numpy_type(each)) for each in masks}
        return run_on_cpu(Skeleton(model.SerializeToString(), self.folder), [feed])[0][name]


def numpy_type(value: schema.ValueInfoProto) -> Any:
    return np.dtype(ELEMENTS[value.type.tensor_type.elem_type].numpy)


def read_source(decoder: Decoder) -> tuple[ModelProto, Path]:
    """Give the user's graph, with every token scored and no input rounded, and its folder."""
    source = Source.from_file(decoder.model)
    skeleton = source.skeleton()
    model = schema.parse(skeleton.model, source.name)
    graph = model.graph
    name_uniquely(graph)
    _check_names(graph, decoder)
    refuse_length_switches(graph, decoder)
    score_every_token(graph, [node for node in graph.node if node.op_type == ATTENTION])
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        # A layer with a local window then masks its cache, where it would have slid it.
        if attribute.name in ("accuracy_level", "sliding_window_cache"):
            attribute.i = 0
    keep_outputs(graph, [decoder.outputs["logits"]])
    del graph.value_info[:]
    return model, skeleton.folder


def read_network(decoder: Decoder) -> Network:
    model, folder = read_source(decoder)
    source_nodes = {node.name: node.op_type for node in model.graph.node}
    plain_forms.rewrite(model.graph, decoder.positions)
    ids = decoder.inputs["input_ids"]
    nodes = _depending_on(model.graph, ids)
    _check_attention(model.graph, nodes, decoder)
    cuts = _cuts(nodes, ids)
    attending = [place for place, node in enumerate(nodes) if node.op_type == ATTENTION]
    starts = [max(cut for cut in cuts if cut <= place) for place in attending]
    head = len(nodes)
    while head - 1 in cuts and head - 1 > attending[-1]:
        head -= 1
    ends = [0, *starts, head, len(nodes)]
    if len(set(ends)) < len(ends):
        raise ModelError(
            f"{decoder.model} is no chain of an embedding, layers and a head, with one value "
            f"passing from each to the next. {_REBUILD}"
        )
    embedding, *layers, last = (Stage(nodes[a:b], cuts[a], cuts[b]) for a, b in pairwise(ends))
    return Network(decoder, model, folder, source_nodes, embedding, layers, last)


def _depending_on(graph: GraphProto, name: str) -> list[NodeProto]:
    """List the nodes that lead from this value to the outputs, in order."""
    reached, nodes = {name}, []
    for node in (graph.node[index] for index in execution_order(graph)):
        if not reached.isdisjoint(schema.reads(node)):
            reached.update(filter(None, node.output))
            nodes.append(node)
    return nodes


def _cuts(nodes: Sequence[NodeProto], first: str) -> dict[int, str]:
    """Find the places between nodes that only one value crosses, and that value."""
    last_read = {name: place for place, node in enumerate(nodes) for name in schema.reads(node)}
    cuts, live = {0: first, len(nodes): nodes[-1].output[0]}, {first}
    for place, node in enumerate(nodes, 1):
        live = {name for name in (*live, *node.output) if last_read.get(name, -1) >= place}
        if len(live) == 1:
            (cuts[place],) = live
    return cuts


def _check_names(graph: GraphProto, decoder: Decoder) -> None:
    inputs = {value.name for value in graph.input} - schema.initializer_names(graph)
    named = {
        "inputs.input_ids": (decoder.inputs["input_ids"], inputs),
        "outputs.logits": (decoder.outputs["logits"], {value.name for value in graph.output}),
    }
    for key, (name, present) in named.items():
        if name not in present:
            raise ModelError(
                f"{decoder.folder / FILE} gives {name!r} for model.decoder.{key}, and "
                f"{decoder.model.name} has no such value. Correct it, or build the folder again."
            )
    known = {decoder.inputs["input_ids"], decoder.mask, decoder.positions, *decoder.caches}
    if odd := sorted((inputs - known) | (decoder.caches.keys() - inputs)):
        raise ModelError(
            f"{decoder.model} and its {FILE} disagree on the input {odd[0]!r}. Check "
            f"model.decoder.inputs and model.decoder.num_hidden_layers. {_REBUILD}"
        )


def _check_attention(graph: GraphProto, nodes: Sequence[NodeProto], decoder: Decoder) -> None:
    """Raise unless each cache has one attention, and nothing else asks where the tokens are."""
    attentions = [node for node in nodes if node.op_type == ATTENTION]
    caches = [name for node in attentions for name in node.input[PAST_KEY:LAST_POSITION]]
    if not caches or len(set(caches) & decoder.caches.keys()) < len(caches):
        raise ModelError(
            f"{decoder.model} is not a decoder with one {ATTENTION} and one cache for each layer. "
            + _REBUILD
        )
    for heads in {schema.attribute(node, "kv_num_heads") for node in attentions}:
        if heads != decoder.cache_shape[1]:
            raise ModelError(
                f"{decoder.folder / FILE} gives {decoder.cache_shape[1]} for model.decoder."
                f"num_key_value_heads, and the model has {heads}. Correct it."
            )
    placed = {decoder.mask, decoder.positions, *decoder.caches}
    variables = {name for node in nodes for name in node.output}
    for node in (graph.node[index] for index in execution_order(graph)):
        if variables.isdisjoint(node.output) and not placed.isdisjoint(schema.reads(node)):
            placed.update(filter(None, node.output))
    for node in nodes:
        names = schema.reads(node)
        if node.op_type == ATTENTION:
            names = [*node.input[:PAST_KEY], *node.input[SINES + 1 :]]
        if not placed.isdisjoint(names) or any(schema.subgraphs(node)):
            raise ModelError(
                f"in {decoder.model}, {node.name!r} reads the mask, the positions or a cache "
                f"itself, or branches. Only attention may. {_REBUILD}"
            )


def _mapped(tensor: TensorProto, folder: Path) -> Any:
    dtype, shape = ELEMENTS[tensor.data_type].numpy, tuple(tensor.dims)
    if place := {entry.key: entry.value for entry in tensor.external_data}:
        size = byte_size(tensor.data_type, shape)
        data: Any = np.memmap(folder / place["location"], np.uint8, "r", int(place["offset"]), size)
    elif dtype:
        return schema.array_of(tensor)
    else:
        data = np.frombuffer(tensor.raw_data, np.uint8)
    if dtype is None:
        return Packed(tensor.data_type, shape, data)
    return np.asarray(data).view(dtype).reshape(shape)
