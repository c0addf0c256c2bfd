"""Expand the CPU's nodes that have no kernel, as ONNX Runtime would when it loads them.

Left until then, their parts would be offered to the target, which fails on what it did not build.
"""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import NO_OPTIMISATION, literal_options, open_stock


def expanded(nodes: Sequence[Skeleton], folder: Path) -> list[bytes | None]:
    """For each model of one node: its expansion, or None if it needs none."""
    return [None if has_kernels(node) else _expansion(node, folder) for node in nodes]


def has_kernels(model: Skeleton) -> bool:
    options = literal_options(model.folder)
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.function_expansion_node_limit", "1")
    try:
        open_stock(model.model, options)
    except Exception:  # ONNX Runtime's exceptions share no base class
        return False
    return True


def _expansion(model: Skeleton, folder: Path) -> bytes | None:
    saved = folder / "expanded.onnx"
    try:
        compiler = ort.ModelCompiler(
            literal_options(model.folder), model.model, graph_optimization_level=NO_OPTIMISATION
        )
        compiler.compile_to_file(str(saved))
    except Exception:  # it has no function body either, and loading will say so
        return None
    result: ModelProto = schema.parse(saved.read_bytes())
    saved.unlink()
    return result.SerializeToString()
