"""Accelerators. Each has a folder, and nothing outside that folder knows its maker."""

from collections.abc import Mapping

from onnx_inlay.errors import TargetError
from onnx_inlay.targets.protocol import Target


def target_named(name: str, soc: str, options: Mapping[str, str] | None = None) -> Target:
    """The target that an artifact records."""
    if name == "qnn":
        from onnx_inlay.targets.qnn import Qnn

        return Qnn(soc, options=options)
    raise TargetError(
        f"this release has no target named {name!r}. Upgrade onnx-inlay, or add the target's "
        "provider to the SessionOptions yourself."
    )
