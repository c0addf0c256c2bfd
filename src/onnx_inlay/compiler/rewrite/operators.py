"""Ask ONNX Runtime about one op: its schema, its result's type, or its result.

It knows the contrib ops too, and is loaded already, which `onnx` is not.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.capi import _pybind_state as native

from onnx_inlay.compiler.ir.graph import Value
from onnx_inlay.compiler.rewrite.errors import UnfitError
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import AttributeProto, ModelProto
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import literal_options


def schema_of(domain: str, op_type: str, opsets: Mapping[str, int]) -> Any:
    versions = _schemas().get((domain, op_type), ())
    known = [found for found in versions if found.since_version <= opsets.get(domain, 0)]
    if not known:
        raise UnfitError(f"the model's opset has no {op_type}")
    return max(known, key=lambda found: found.since_version)


def default_value(op_schema: Any, name: str) -> Any:
    if name not in op_schema.attributes:
        return None
    stored = AttributeProto.FromString(op_schema.attributes[name]._default_value)
    return schema.attribute_value(stored)


@lru_cache(maxsize=4096)  # the copies of a pattern ask the same questions
def result_types(model: bytes) -> Sequence[Value]:
    with _objections():
        results = _session(model, Path()).outputs_meta
    values = [Value(result.type, tuple(result.shape)) for result in results]
    if not all(value.fixed and value.element for value in values):
        raise UnfitError("the shape of a new value is unknown")
    return values


def compiled(model: ModelProto, folder: Path) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from the model's inputs to its outputs."""
    with _objections():
        session = _session(model.SerializeToString(), folder)
        session.initialize_session([], [], set())

    def run(feed: Mapping[str, Any]) -> list[Any]:
        with _objections():
            results = session.run([value.name for value in model.graph.output], feed, None)
        return [np.asarray(result) for result in results]

    return run


def evaluate(model: ModelProto, folder: Path) -> list[Any]:
    return compiled(model, folder)({})


@contextlib.contextmanager
def _objections() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise UnfitError(plain_message(error)) from None


def blank_model(like: ModelProto) -> ModelProto:
    model = schema.ModelProto(ir_version=like.ir_version, opset_import=like.opset_import)
    model.graph.name = "rewrite"
    return model


def _session(model: bytes, folder: Path) -> Any:
    options = literal_options(folder)
    options.intra_op_num_threads = 1
    return native.InferenceSession(options, model, False, False)


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for op_schema in native.get_all_operator_schema():
        found.setdefault((op_schema.domain, op_schema.name), []).append(op_schema)
    return found
