"""Store a table that variants share in the target's own floats, as their contexts would have."""

import numpy as np

from onnx_inlay.compiler.ir.order import keep_nodes
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.prepare.shared_tables import SHARED_TABLE
from onnx_inlay.compiler.quantize.operands import constant
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.targets.protocol import Arithmetic

_LARGEST_TABLE = 1 << 31
"""Bytes. Halved, it passes through a protobuf message."""


def narrow_shared_tables(model: ModelProto, cut: Cut, arithmetic: Arithmetic) -> None:
    """Each lookup then gives narrow rows, which a Cast widens."""
    graph, narrowed = cut.prepared.graph, set[str]()
    lookups = (node for node, reason in cut.on_cpu.items() if reason == SHARED_TABLE)
    tables = {graph.nodes[n].input[0] for n in lookups if graph.nodes[n].op_type == "Gather"}
    for tensor in (each for each in model.graph.initializer if each.name in tables):
        is_shared = all(cut.on_cpu.get(n) == SHARED_TABLE for n in graph.consumers[tensor.name])
        if not is_shared or tensor.data_type != FLOAT or not tensor.external_data:
            continue
        table = constant(graph, tensor.name)
        if table.nbytes <= _LARGEST_TABLE and _keeps_its_digits(table, arithmetic):
            tensor.CopyFrom(schema.make_tensor(tensor.name, table.astype(arithmetic.dtype)))
            narrowed.add(tensor.name)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "Gather" and node.input[0] in narrowed:
            rows, node.output[0] = node.output[0], f"{node.output[0]}/inlay_narrow"
            nodes.append(schema.make_node("Cast", node.output, [rows], to=FLOAT))
    keep_nodes(model.graph, nodes)


def _keeps_its_digits(table: np.ndarray, arithmetic: Arithmetic) -> bool:
    """No check would see a row that no feed looks up, so each must fit by its own size."""
    rows = table.reshape(len(table), -1)
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    fits = (peaks == 0) | ((peaks >= arithmetic.smallest_normal) & (peaks <= arithmetic.largest))
    return bool(fits.all())
