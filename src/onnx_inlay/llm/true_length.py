"""Have a compiled decoder count its own tokens, so that it is right in every turn.

genai pads a prompt to whole chunks, and the position that it passes counts that padding from the
second turn on. The only state that it carries for a model is the cache. So the count goes into a
layer of cache of its own, and a few nodes on the CPU turn it into the position.
"""

from pathlib import Path

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT, INT32
from onnx_inlay.formats.node_writer import NodeWriter
from onnx_inlay.formats.schema import tensor_info
from onnx_inlay.llm.config import LAST_POSITION, Decoder
from onnx_inlay.ort.sessions import Feed

_DIGITS = 2048
"""The count is stored as two digits, since a cache may be fp16."""


def count_tokens(decoder: Decoder, path: Path, tokens: int, padding: int) -> None:
    """Change the model at `path`, which takes so many `tokens` in a pass."""
    model = schema.parse(path.read_bytes(), path.name)
    graph, types = model.graph, {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
    element, ids = types[next(iter(decoder.caches))], decoder.inputs["input_ids"]
    writer = NodeWriter(graph, "inlay/length/", np.int32)
    op = writer.op
    high, low = (_digit(writer, past) for past in decoder.counter)
    before = op("Add", op("Mul", high, _DIGITS), low)
    places = np.arange(decoder.context, dtype=np.int32)
    last = op("Gather", places, op("Add", before, tokens - 1))  # past the context, this is an error
    unused = padding if tokens > 1 else -1  # a step has no padding
    is_token = op("Not", op("Equal", op("Cast", ids, to=INT32), unused))
    count = op("MatMul", op("Cast", is_token, to=FLOAT), np.ones((tokens, 1), np.float32))
    after = op("Add", before, op("Cast", count, to=INT32))
    for op_type, present in zip(("Div", "Mod"), decoder.counter.values(), strict=True):
        digit = op("Cast", op(op_type, after, _DIGITS), to=element)
        op("Expand", digit, np.array(decoder.cache_shape, np.int64), output=present)
    for node in graph.node:
        node.input[:] = [last if name == LAST_POSITION else name for name in node.input]
    nodes = [*writer.nodes, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    for past, present in decoder.counter.items():
        graph.input.append(tensor_info(past, element, decoder.cache_shape))
        graph.output.append(tensor_info(present, element, decoder.cache_shape))
    path.write_bytes(model.SerializeToString())


def counted(decoder: Decoder, tokens: int) -> Feed:
    """Give the layer of cache that says there have been so many tokens."""
    digits = zip(decoder.counter, divmod(tokens, _DIGITS), strict=True)
    return {name: np.full(decoder.cache_shape, digit, np.float32) for name, digit in digits}


def _digit(writer: NodeWriter, cache: str) -> str:
    flat = writer.op("Reshape", cache, np.array([-1], np.int64))
    return writer.op("Cast", writer.op("Gather", flat, np.array([[0]], np.int64)), to=INT32)
