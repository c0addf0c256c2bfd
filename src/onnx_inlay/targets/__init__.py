"""Accelerators. Each has a folder, and the compiler and the loader know only the protocols."""

from collections.abc import Mapping

from onnx_inlay.errors import TargetError
from onnx_inlay.targets.abilities import Loads


def target_named(name: str, soc: str, options: Mapping[str, str] | None = None) -> Loads:
    """The target that an artifact records. Several chips have commas between them."""
    if name == "qnn":
        from onnx_inlay.targets.qnn import Qnn

        return Qnn.recorded(soc, options or {})
    raise TargetError(
        f"this release has no target named {name!r}. Upgrade onnx-inlay, or add the target's "
        "provider to the SessionOptions yourself."
    )
