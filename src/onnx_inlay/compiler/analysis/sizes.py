"""Work out each axis of each value as an expression of the bounded dimensions."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx_inlay.compiler.analysis.size_contents import (
    MOST_ELEMENTS,
    content_of_tensor,
    contents_of,
    objects,
    tensor_of_constant,
)
from onnx_inlay.compiler.analysis.size_expressions import Domain, Size, apply, at_most
from onnx_inlay.compiler.analysis.size_positions import Positions
from onnx_inlay.compiler.analysis.size_rules import RULES
from onnx_inlay.compiler.analysis.size_sampling import Observed, fitted
from onnx_inlay.compiler.analysis.size_view import Sizes, UnknownSizeError, View
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import is_random
from onnx_inlay.compiler.ir.order import execution_order
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import ModelProto, NodeProto, Shape, TensorProto

_FIRST_SETTING = dict.fromkeys(("ConstantOfShape", "Range"), 0) | dict.fromkeys(
    ops.family("Expand OneHot Pad Reshape Resize Slice Split Tile TopK Upsample"), 1
)
"""From this input on, their contents decide the result's shape."""
CHOOSING = ops.SELECTIONS - {"TopK"}
"""The data decide how many elements these give."""
_KEEP_OTHER_AXES = ops.family("Compress Pad Slice Tile TopK Unique")
_OPERATOR_SETS = ("", "ai.onnx", "com.microsoft")


class Decided(NamedTuple):
    """A size that the data decide, at the first value that carries it."""

    dimension: str
    value: str
    sample: Any
    axis: int | None
    """None where the value is the size itself."""
    bound: int


class Known(NamedTuple):
    """What the analysis starts from."""

    shapes: Mapping[str, Shape | None]
    """Of the inputs, and of any other values that are known to be fixed."""
    decided: Sequence[Decided] = ()
    observe: Callable[[str], Observed] | None = None
    """Runs the model, for a value that no rule gives a shape."""


class SizeAnalysis:
    """One forward pass over a model, for the points of one domain."""

    def __init__(self, model: ModelProto, domain: Domain, known: Known) -> None:
        self.domain, self._known = domain, known
        self.shapes: dict[str, Sizes] = {}
        """A value is absent if its shape has no bound."""
        self.sampled: set[str] = set()
        """The values whose shapes are guessed from runs, and not proved."""
        self.of_sizes: set[str] = set()
        """The values that follow from constants and bounded sizes alone, such as positions."""
        self._contents: dict[str, Any] = {}
        self._positions = Positions()
        self._opset = next(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0
        )
        graph = model.graph
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            self.shapes[tensor.name] = tuple(tensor.dims)
            if tensor.name not in inputs or model.ir_version < 4:
                self._constant(tensor.name, tensor)
        for name in inputs:
            self._declare(name)
        for index in execution_order(graph):
            self._visit(graph.node[index])

    def content(self, name: str) -> Any:
        """Return a small value's elements as an array of expressions and numbers, or None."""
        return self._contents.get(name)

    def view(self, node: NodeProto) -> View:
        return View(node, self._opset, self.domain, self.shapes.get, self.content)

    def _constant(self, name: str, tensor: TensorProto) -> None:
        self.shapes[name], self._contents[name] = tuple(tensor.dims), content_of_tensor(tensor)
        self.of_sizes.add(name)

    def _declare(self, name: str) -> None:
        shape, dimensions = self._known.shapes.get(name), self.domain.dimensions
        if shape is not None and all(isinstance(s, int) or s in dimensions for s in shape):
            self.shapes[name] = tuple(
                s if isinstance(s, int) else dimensions[str(s)] for s in shape
            )

    def _visit(self, node: NodeProto) -> None:
        view, results = self.view(node), [name for name in node.output if name]
        if node.op_type == "Constant":
            if tensor := tensor_of_constant(node):
                self._constant(node.output[0], tensor)
            return
        with contextlib.suppress(UnknownSizeError):
            self._apply_rules(view)
        for name in (name for name in results if name not in self.shapes):
            self._declare(name)
            if name not in self.shapes:
                self._sample(node, name)
        reads_a_shape = node.op_type in ("Shape", "Size") and node.input[0] in self.shapes
        is_repeatable = self.of_sizes.issuperset(schema.reads(node)) and not is_random(node)
        if reads_a_shape or is_repeatable:
            self.of_sizes.update(results)
        for each in (each for each in self._known.decided if each.value in results):
            self._decide(node, each)

    def _apply_rules(self, view: View) -> None:
        node = view.node
        if node.op_type not in RULES or node.domain not in _OPERATOR_SETS:
            raise UnknownSizeError
        try:
            found = RULES[node.op_type](view)
        except (IndexError, ValueError, ZeroDivisionError):  # ranks that ONNX Runtime refuses too
            raise UnknownSizeError from None
        shapes: list[Any] = [tuple(found[min(n, len(found) - 1)]) for n in range(len(node.output))]
        sizes = [size for shape in shapes for size in shape]
        for size in dict.fromkeys(sizes):
            view.require(at_most(0, size))
        self.shapes.update(pair for pair in zip(node.output, shapes, strict=True) if pair[0])
        with contextlib.suppress(UnknownSizeError):
            self._positions.visit(view)
        is_fixed = all(isinstance(size, int) and size >= 0 for size in sizes)
        if is_fixed and max(map(math.prod, shapes)) <= MOST_ELEMENTS:
            self._contents.update(zip(node.output, contents_of(view, shapes), strict=True))

    def _sample(self, node: NodeProto, name: str) -> None:
        reads = schema.reads(node)
        settings = node.input[_FIRST_SETTING.get(node.op_type, len(node.input)) :]
        if node.op_type in CHOOSING or any(schema.subgraphs(node)):
            settings = node.input[: 2 if node.op_type in ("If", "Loop") else None]
        follows_sizes = self.of_sizes.issuperset(filter(None, settings))
        if self._known.observe and follows_sizes and all(n in self.shapes for n in reads):
            related: list[Size] = [size for read in reads for size in self.shapes[read]]
            related += self.domain.dimensions.values()
            if (shape := fitted(self._known.observe(name), related)) is not None:
                self.shapes[name] = shape
                self.sampled.add(name)

    def _decide(self, node: NodeProto, decided: Decided) -> None:
        name, size, sample = (
            decided.value,
            self.domain.dimensions[decided.dimension],
            decided.sample,
        )
        if decided.axis is None:
            casts = {"float32": "ToFloat", "float64": "ToDouble"}
            element = apply(casts.get(sample.dtype.name, "ToInteger"), size)
            self.shapes[name], self._contents[name] = sample.shape, objects([element], sample.shape)
            self.of_sizes.add(name)
        else:
            shape = self.shapes.get(node.input[0], ()) if node.op_type in _KEEP_OTHER_AXES else ()
            shape = self.shapes.get(name, shape if len(shape) == sample.ndim else sample.shape)
            self.shapes[name] = (*shape[: decided.axis], size, *shape[decided.axis + 1 :])


def analyse_sizes(model: ModelProto, domain: Domain, known: Known) -> SizeAnalysis:
    """Analyse a model at those points of a domain that it takes, if there are any."""
    while True:
        found = SizeAnalysis(model, domain, known)
        if domain.valid.all() or not domain.valid.any():
            return found
        domain = domain.narrowed()
