"""Choose the integers for each role in a decoder, from what calibration saw."""

import math
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.quantize.encodings import Encoding, covering
from onnx_inlay.errors import ModelError
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto
from onnx_inlay.llm.attention import ANGLES, BELOW_ALL, MASK, UNIT, query_scale, role
from onnx_inlay.llm.calibration import Calibration
from onnx_inlay.llm.draft import CACHE
from onnx_inlay.llm.fixed_point import BITS
from onnx_inlay.llm.models import Quantisation
from onnx_inlay.llm.network import Network

_HEADROOM = 2
"""For texts that pass the samples' range. It costs one bit, which 16 can spare."""
_CACHE_HEADROOM = 1.25
"""Eight bits can spare less, and each channel has a scale of its own."""
_QUIETEST_CHANNEL = 1 / 64
"""Of the loudest. One that the samples left silent may speak later."""
_OWN = {
    CACHE: Encoding(8, 2**-7, 2**7),
    UNIT: Encoding(BITS, 2**-15, 2**15),
    MASK: Encoding(BITS, 1.0, 0),
}


def quantisation(network: Network, found: Calibration) -> Quantisation:
    if not all(math.isfinite(end) for ends in found.ranges.values() for end in ends):
        raise ModelError(
            f"{network.decoder.model} gives NaN or infinity on the CPU. Build the folder again."
        )
    ranges = {
        name: Interval(_HEADROOM * low, _HEADROOM * high)
        for name, (low, high) in found.ranges.items()
    }
    if ANGLES in ranges:  # a sine that is small at the samples' positions is not so at later ones
        ranges[ANGLES] = Interval(-ranges[ANGLES].high, ranges[ANGLES].high)
    cache_scales: dict[str, Any] = {}
    for node in (layer.attention for layer in network.layers):
        if role(node, "key") in found.peaks:
            keys, values = (_scales(found.peaks[role(node, part)]) for part in ("key", "value"))
            cache_scales |= {role(node, "key"): keys, role(node, "value"): values}
            ranges |= _of_attention(node, found, keys, values, ranges)
    encodings = {name: covering(interval, BITS) for name, interval in ranges.items()}
    return Quantisation(encodings | _OWN, cache_scales, found.weights)


def _scales(peaks: Any) -> Any:
    scales = _CACHE_HEADROOM * np.maximum(peaks, _QUIETEST_CHANNEL * peaks.max() or 1)
    return scales.astype(np.float32)[None, :, None]


def _of_attention(
    node: NodeProto, found: Calibration, keys: Any, values: Any, ranges: dict[str, Interval]
) -> dict[str, Interval]:
    """Give the ranges that follow from others, as the float graph does not show them."""
    queries = _HEADROOM * found.peaks[role(node, "query")]
    groups, size = keys.shape[1], keys.shape[3]
    scaled = queries.reshape(groups, -1, size) * keys[0] * query_scale(node, size)
    peaks = {"query": queries.max(), "key": keys.max(), "scaled query": scaled.max()}
    by_role = {role(node, part): float(peak) for part, peak in peaks.items()}
    by_role[node.output[0]] = float(values.max())
    scores = ranges[role(node, "scores" if schema.attribute(node, "softcap") else "products")]
    masked = Interval(scores.low - BELOW_ALL, scores.high)
    symmetric = {name: Interval(-peak, peak) for name, peak in by_role.items()}
    return symmetric | {role(node, "masked"): masked}
