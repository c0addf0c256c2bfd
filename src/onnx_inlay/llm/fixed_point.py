"""A draft with 16-bit activations and an 8-bit cache, as Q and DQ nodes around each op."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.quantize.encodings import Encoding, covering
from onnx_inlay.formats.elements import element_of
from onnx_inlay.formats.schema import AttributeProto, NodeProto, make_attribute
from onnx_inlay.llm import weights
from onnx_inlay.llm.draft import Draft
from onnx_inlay.llm.network import Network

BITS = 16
_OWN_ENCODINGS = {
    "Sigmoid": Encoding(BITS, 2**-16, 0),
    "Softmax": Encoding(BITS, 2**-16, 0),
    "Tanh": Encoding(BITS, 2**-15, 2**15),
}
"""These ops have a range of their own, whatever the samples showed."""
_FAR_COARSER = 4
"""Two bits are worth one more Add."""


class FixedPointDraft(Draft):
    def __init__(
        self,
        network: Network,
        folder: Path,
        pinned: Collection[str],
        encodings: Mapping[str, Encoding],
        rounded: Mapping[str, Path],
    ) -> None:
        """`encodings` are by role, and the files of `rounded` weights by the name of a MatMul."""
        super().__init__(network, folder, pinned)
        self._encodings, self._rounded = encodings, rounded
        self._integers: dict[str, tuple[str, Encoding]] = {}
        """What each dequantised value is made of."""
        self._sums: dict[str, tuple[str, str]] = {}
        """For a sum, its one large term and the sum of the others."""

    def node(
        self,
        op_type: str,
        operands: Sequence[Any],
        roles: Sequence[str],
        attributes: Iterable[AttributeProto] = (),
        domain: str = "",
    ) -> list[str]:
        if op_type == "Add" and roles[0] and all(map(self._is_dequantised, operands)):
            return [self._sum(operands, self._encodings[roles[0]])]
        inputs = [
            self._dequantised_constant(each) if _is_float(each) else each for each in operands
        ]
        results = self.plain_node(op_type, inputs, len(roles), attributes, domain)
        values = []
        for value, role in zip(results, roles, strict=True):
            encoding = _OWN_ENCODINGS.get(op_type) or self._encodings.get(role)
            if self._is_dequantised(inputs[0]) and (not role or op_type in ops.REARRANGES):
                encoding = self._encoding(inputs[0])
            values.append(self._requantised(value, encoding) if encoding else value)
        return values

    def product(self, value: str, source: NodeProto) -> str:
        steps, scales = weights.load(self._rounded[source.name])
        if scales.ndim == 1:
            zeros = np.zeros(len(scales), np.int8)
            matrix = self.plain_op("DequantizeLinear", steps, scales, zeros, axis=1)
            return self.op("MatMul", value, matrix, role=source.output[0])
        # In this form, and with no zero points, the target takes the blocks as they are.
        channels, blocks = scales.shape
        sizes = {"K": blocks * weights.BLOCK, "N": channels, "bits": 4, "block_size": weights.BLOCK}
        attributes = map(make_attribute, sizes, sizes.values())
        (result,) = self.plain_node(
            "MatMulNBits", [value, steps, scales], 1, attributes, "com.microsoft"
        )
        return self.result(result, source.output[0])

    def result(self, value: str, role: str) -> str:
        return self._requantised(value, self._encodings[role])

    def stored_type(self, role: str) -> int:
        return element_of(self._encodings[role].dtype)

    def store(self, value: str, role: str, *, on_host: bool = False) -> str:
        integers, encoding = self._integers.get(value, ("", None))
        if encoding == self._encodings[role]:
            return integers
        parameters = _parameters(self._encodings[role])
        return self.plain_op("QuantizeLinear", value, *parameters, on_host=on_host)

    def load(self, stored: str, role: str, *, on_host: bool = False) -> str:
        return self._dequantised(stored, self._encodings[role], on_host=on_host)

    def _sum(self, terms: Sequence[str], encoding: Encoding) -> str:
        """Keep small terms apart from a large one, or each would be rounded to its coarse steps.

        A first token's huge values make those of the residual stream so, in layer after layer.
        """
        small, large = sorted(terms, key=lambda term: self._encoding(term).scale)
        if large in self._sums:
            large, earlier = self._sums[large]
            ends = np.add(_reach(self._encoding(earlier)), _reach(self._encoding(small)))
            both = self.plain_op("Add", earlier, small)
            small = self._requantised(both, covering(Interval(*ends), BITS))
        total = self._requantised(self.plain_op("Add", large, small), encoding)
        if encoding.scale > _FAR_COARSER * self._encoding(small).scale:
            self._sums[total] = large, small
        return total

    def _is_dequantised(self, operand: Any) -> bool:
        return isinstance(operand, str) and operand in self._integers

    def _encoding(self, value: str) -> Encoding:
        return self._integers[value][1]

    def _requantised(self, value: str, encoding: Encoding) -> str:
        integers = self.plain_op("QuantizeLinear", value, *_parameters(encoding))
        return self._dequantised(integers, encoding)

    def _dequantised(self, integers: Any, encoding: Encoding, *, on_host: bool = False) -> str:
        value = self.plain_op("DequantizeLinear", integers, *_parameters(encoding), on_host=on_host)
        self._integers[value] = integers, encoding
        return value

    def _dequantised_constant(self, array: Any) -> str:
        encoding = covering(Interval(float(array.min()), float(array.max())), BITS)
        return self._dequantised(encoding.quantised(array), encoding)


def _parameters(encoding: Encoding) -> tuple[Any, Any]:
    return np.float32(encoding.scale), np.array(encoding.zero_point, encoding.dtype)


def _reach(encoding: Encoding) -> tuple[float, float]:
    steps_above = 2**encoding.bits - 1 - encoding.zero_point
    return -encoding.zero_point * encoding.scale, steps_above * encoding.scale


def _is_float(operand: Any) -> bool:
    return isinstance(operand, np.ndarray | np.generic) and operand.dtype.kind == "f"
