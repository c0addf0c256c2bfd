"""Quantise a model as its user would, with ONNX Runtime's recipe for the QNN plugin."""

from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quantise(model, path, feeds, bits):
    """With 8-bit weights, and activations of this many bits."""
    kind = {8: quantization.QuantType.QUInt8, 16: quantization.QuantType.QUInt16}[bits]
    quantization.quantize(
        model, path, qnn.get_qnn_qdq_config(model, Feeds(feeds), activation_type=kind)
    )
    return path
