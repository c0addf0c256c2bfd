"""The scratch buffer that a model's contexts share. Each one's `max_size` says how much it needs.

The emulator refuses several contexts if any `max_size` is not zero. A device needs those sizes.
"""

from collections.abc import Sequence

from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import AttributeProto, NodeProto
from onnx_inlay.targets.qnn.provider_options import SPILL_FILL


def join(contexts: Sequence[NodeProto]) -> str | None:
    """Sizes are kept only where there is something to share."""
    sizes = _sizes(contexts)
    if len(sizes) > 1:
        return (
            f"{len(sizes)} partitions share one spill-fill buffer. Stock ONNX Runtime loads that "
            f"on a device, but on the emulator only with --option {SPILL_FILL}=0."
        )
    for size in sizes:
        size.i = 0
    return None


def without_sharing(artifact: bytes) -> bytes:
    model = schema.parse(artifact)
    sizes = _sizes([node for node in model.graph.node if node.op_type == "EPContext"])
    for size in sizes:
        size.i = 0
    return model.SerializeToString() if sizes else artifact


def _sizes(contexts: Sequence[NodeProto]) -> list[AttributeProto]:
    return [a for node in contexts for a in node.attribute if a.name == "max_size" and a.i]
