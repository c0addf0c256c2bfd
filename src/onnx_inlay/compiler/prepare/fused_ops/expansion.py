"""Put each fused node's plain form in its place. This asks ONNX Runtime, so it runs in a child."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxruntime.capi import _pybind_state as native

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Value
from onnx_inlay.compiler.ir.order import keep_nodes
from onnx_inlay.compiler.prepare.fused_ops import attention, norms, products
from onnx_inlay.compiler.prepare.fused_ops.writer import CONTRIB, NoPlainFormError, Writer
from onnx_inlay.compiler.prepare.shapes import infer_values
from onnx_inlay.compiler.request import Job
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto, NodeProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError

PLAIN_FORMS: Mapping[str, Callable[[Writer], Sequence[str]]] = {
    "Attention": attention.attention,
    "BiasAdd": products.bias_add,
    "BiasSoftmax": products.bias_softmax,
    "BiasSplitGelu": products.bias_split_gelu,
    "DynamicQuantizeMatMul": products.dynamic_quantise_matmul,
    "EmbedLayerNormalization": norms.embed_layer_norm,
    "FusedConv": products.fused_conv,
    "FusedGemm": products.fused_gemm,
    "FusedMatMul": products.fused_matmul,
    "GemmFastGelu": products.gemm_fast_gelu,
    "GroupNorm": norms.group_norm,
    "MatMulIntegerToFloat": products.matmul_integer_to_float,
    "MultiHeadAttention": attention.multi_head_attention,
    "NhwcConv": products.nhwc_conv,
    "QAttention": attention.quantised_attention,
    "QEmbedLayerNormalization": norms.quantised_embed_layer_norm,
    "QuickGelu": products.quick_gelu,
    "RelativePositionBias": attention.relative_position_bias,
    "SkipGroupNorm": norms.skip_group_norm,
    "TransposeMatMul": products.fused_matmul,
}
"""Each gives the names of its results."""


def spell_out(model: ModelProto, folder: Path, *, every: bool) -> list[str]:
    """Expand every fused node, or else only those that the CPU cannot run. Give their op types."""
    if not any(map(_is_fused, model.graph.node)):
        return []
    values = infer_values(model, folder)
    nodes, expanded = list[NodeProto](), set[str]()
    for node in model.graph.node:
        parts = _parts(model, node, values, every) if _is_fused(node) else []
        nodes += parts or [node]
        if parts:
            expanded.add(node.op_type)
    keep_nodes(model.graph, nodes)
    return sorted(expanded)


def runnable(job: Job, cpu: Cpu) -> Job:
    """Give the job a reference, where the CPU has no kernel for some of its ops."""
    if not any(map(_is_fused, job.model.graph.node)):
        return job
    try:
        skeleton, op_types = cpu.call(_for_the_cpu, job.skeleton)
        unconverted = job.unconverted and cpu.call(_for_the_cpu, job.unconverted)[0]
    except ChildError:  # preparing says why a model cannot be typed
        return job
    if not op_types:
        return job
    note = (
        f"The CPU cannot run this model's {' or '.join(op_types)}, so the reference has "
        "onnx-inlay's own plain form in its place."
    )
    job = replace(job, model=schema.parse(skeleton.model), notes=[*job.notes, note])
    return replace(job, skeleton=skeleton, unconverted=unconverted)


def _for_the_cpu(skeleton: Skeleton) -> tuple[Skeleton, list[str]]:
    model = schema.parse(skeleton.model)
    op_types = spell_out(model, skeleton.folder, every=False)
    return skeleton._replace(model=model.SerializeToString()), op_types


def _is_fused(node: NodeProto) -> bool:
    return node.domain == CONTRIB and node.op_type in PLAIN_FORMS


def _parts(
    model: ModelProto, node: NodeProto, values: Mapping[str, Value], every: bool
) -> list[NodeProto]:
    """Give none for a node that is to stay."""
    writer = Writer(model, node, values)
    with contextlib.suppress(NoPlainFormError):
        if every or _lacks_a_kernel(writer):
            results = PLAIN_FORMS[node.op_type](writer)
            if any(node.output[len(results) :]):
                return []
            for result, name in zip(results, node.output, strict=False):
                if name:
                    writer.op("Identity", result, output=name)
            return writer.nodes
    return []


def _lacks_a_kernel(writer: Writer) -> bool:
    if writer.node.op_type == "MultiHeadAttention":
        return attention.has_packed_heads(writer)
    return writer.node.op_type not in _on_the_cpu()


@cache
def _on_the_cpu() -> set[str]:
    kernels = (k for k in native.get_all_opkernel_def() if k.provider == "CPUExecutionProvider")
    return {kernel.op_name for kernel in kernels if kernel.domain == CONTRIB}
