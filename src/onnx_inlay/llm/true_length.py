"""Have a compiled decoder count its own tokens, so that it is right in every turn.

genai pads a prompt to whole chunks, and the position that it passes counts that padding from the
second turn on. The only state that it carries for a model is the cache. So the count goes into a
layer of cache of its own, and a few nodes on the CPU turn it into the position.
"""

from pathlib import Path

import numpy as np

from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT, INT32
from onnx_inlay.formats.schema import NodeProto, make_node, make_tensor, tensor_info
from onnx_inlay.llm.config import LAST_POSITION, Decoder
from onnx_inlay.ort.sessions import Feed

_DIGITS = 2048
"""The count is stored as two digits, since a cache may be fp16."""


def count_tokens(decoder: Decoder, path: Path, tokens: int, padding: int) -> None:
    """Change the model at `path`, which takes so many `tokens` in a pass."""
    model = schema.parse(path.read_bytes(), path.name)
    graph, types = model.graph, {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
    element, ids = types[next(iter(decoder.caches))], decoder.inputs["input_ids"]
    constants = {
        "flat": np.array([-1], np.int64),
        "shape": np.array(decoder.cache_shape, np.int64),
        "first": np.array([[0]], np.int64),
        "base": np.int32(_DIGITS),
        "padding": np.int32(padding if tokens > 1 else -1),  # a step has none
        "ahead": np.int32(tokens - 1),
        "places": np.arange(decoder.context, dtype=np.int32),
        "ones": np.ones((tokens, 1), np.float32),
    }
    (past_high, present_high), (past_low, present_low) = decoder.counter.items()
    nodes = [
        *_read(past_high, "high"),
        *_read(past_low, "low"),
        _node("Mul", "high base", "raised"),
        _node("Add", "raised low", "before"),
        _node("Add", "before ahead", "end"),
        _node("Gather", "places end", "last"),  # past the context, this is an error
        make_node("Cast", [ids], [_own("ids")], to=INT32),
        _node("Equal", "ids padding", "is_padding"),
        _node("Not", "is_padding", "is_token"),
        _node("Cast", "is_token", "flags", to=FLOAT),
        _node("MatMul", "flags ones", "sum"),
        _node("Cast", "sum", "added", to=INT32),
        _node("Add", "before added", "after"),
        *_written("Div", present_high, element),
        *_written("Mod", present_low, element),
    ]
    for node in nodes:
        node.name = node.name or f"{node.output[0]}/{node.op_type}"
    for node in graph.node:
        node.input[:] = [_own("last") if name == LAST_POSITION else name for name in node.input]
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(make_tensor(_own(n), np.asarray(v)) for n, v in constants.items())
    for past, present in decoder.counter.items():
        graph.input.append(tensor_info(past, element, decoder.cache_shape))
        graph.output.append(tensor_info(present, element, decoder.cache_shape))
    path.write_bytes(model.SerializeToString())


def counted(decoder: Decoder, tokens: int) -> Feed:
    """Give the layer of cache that says there have been so many tokens."""
    digits = zip(decoder.counter, divmod(tokens, _DIGITS), strict=True)
    return {name: np.full(decoder.cache_shape, digit, np.float32) for name, digit in digits}


def _read(cache: str, digit: str) -> list[NodeProto]:
    return [
        make_node("Reshape", [cache, _own("flat")], [_own(f"{digit}/all")]),
        _node("Gather", f"{digit}/all first", f"{digit}/stored"),
        _node("Cast", f"{digit}/stored", digit, to=INT32),
    ]


def _written(op_type: str, cache: str, element: int) -> list[NodeProto]:
    return [
        _node(op_type, "after base", f"{op_type}/digit"),
        _node("Cast", f"{op_type}/digit", f"{op_type}/stored", to=element),
        make_node("Expand", [_own(f"{op_type}/stored"), _own("shape")], [cache]),
    ]


def _node(op_type: str, inputs: str, output: str, **attributes: int) -> NodeProto:
    return make_node(op_type, [*map(_own, inputs.split())], [_own(output)], **attributes)


def _own(name: str) -> str:
    return f"inlay/length/{name}"
