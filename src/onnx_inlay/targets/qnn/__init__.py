"""Qualcomm's Hexagon NPU, through the `onnxruntime-qnn` plugin."""

from onnx_inlay.targets.qnn.target import Qnn

__all__ = ["Qnn"]
