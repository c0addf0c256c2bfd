"""Each value at its true size, under its old name, and padded. What nothing reads is dropped."""

import math
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Expression, largest
from onnx_inlay.compiler.analysis.sizes import SizeAnalysis
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import cut_out
from onnx_inlay.compiler.padding import extents
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.extents import Padded, extent_of
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.ort.sessions import run_on_cpu

_LARGEST_SETTING = 1 << 12
"""Elements. A larger constant is left for its node to compute."""


class Forms:
    def __init__(self, graph: Graph, draft: Draft, sizes: SizeAnalysis) -> None:
        self._graph, self._draft, self.sizes = graph, draft, sizes
        self.folded: dict[str, Any] = {}
        """The values that follow from the fixed parts of shapes."""
        self.computed: dict[str, Padded] = {}
        """The values that are computed in their padded form."""

    def padded(self, name: str) -> Padded:
        graph, draft, dtype = self._graph, self._draft, self._graph.values[name].dtype
        if name in self.computed:
            return self.computed[name]
        axes = tuple(map(extent_of, self.sizes.shapes[name]))
        if self.is_constant(name) or (name in graph.inputs and graph.values[name].fixed):
            return Padded(name, dtype, axes)
        if (element := self._only_element(name)) is not None:
            bounds = [extent.bound for extent in axes]
            return Padded(draft.operand(np.full(bounds, element, dtype)), dtype, axes)
        zeroed = frozenset(range(len(axes)))
        return Padded(extents.to_bounds(draft, name, dtype, axes), dtype, axes, zeroed)

    def record(self, name: str, result: Padded, first_new_node: int) -> None:
        """Keep a value's padded form, and write the nodes that crop it."""
        draft = self._draft
        for axis in result.padded_among(result.axes):
            # Parts that are never at their longest together would grow with every join.
            if (tight := extent_of(result.extents[axis].size)).bound < result.dims[axis]:
                result = extents.laid_out(draft, result, axis, tight)
        true = result.name
        for axis in (axes := result.padded_among(result.axes)):
            if holes := result.extents[axis].holes:
                true = draft.cpu("Compress", true, holes, axis=axis)
            else:
                true = draft.cpu("Slice", true, [0], draft.size(result.extents[axis].size), [axis])
        if axes:
            draft.writing(name, "Identity", true)
            self.computed[name] = result
            return
        new = draft.nodes[first_new_node:]
        maker = next((n for n in new if true in n.output and n.name not in draft.held), None)
        if maker is None or any(true in node.input for node in new):
            true, maker = draft.npu("Identity", true), draft.nodes[-1]
        maker.output[[*maker.output].index(true)] = name
        self.computed[name] = result._replace(name=name)

    def is_free(self, name: str) -> bool:
        return any(isinstance(size, Expression) for size in self.sizes.shapes[name])

    def is_constant(self, name: str) -> bool:
        return name in self.folded or self._graph.is_constant(name)

    def constant(self, name: str) -> Any:
        """Return a small constant's array, or None."""
        tensor = self._graph.initializers.get(name)
        if tensor is None or tensor.external_data or not self._graph.values[name].is_array:
            return self.folded.get(name)
        return schema.array_of(tensor)

    def fold(self, index: int) -> bool:
        """Make constants of a node's results if they are small, and the same at every size."""
        graph, results = self._graph, self._graph.writes[index]
        contents = [self.sizes.content(name) for name in results]
        if all(
            c is not None and not any(isinstance(e, Expression) for e in c.flat) for c in contents
        ):
            for name, content in zip(results, contents, strict=True):
                elements = np.array(content.tolist()).reshape(content.shape)
                self.folded[name] = elements.astype(graph.values[name].dtype)
            return True
        most = max(math.prod(map(largest, self.sizes.shapes[name])) for name in results)
        if most > _LARGEST_SETTING or not all(map(self.is_constant, graph.reads[index])):
            return False
        (computed,) = run_on_cpu(cut_out(graph, [index], results).skeleton, [self.folded])
        self.folded |= computed
        return True

    def _only_element(self, name: str) -> Any:
        """Return the constant that a value holds throughout, whatever its size, or None."""
        graph = self._graph
        if (array := self.constant(name)) is not None:
            return array.flat[0] if array.size == 1 else None
        if name not in graph.producer or name not in self.sizes.of_sizes:
            return None
        maker = graph.nodes[index := graph.producer[name]]
        if maker.op_type == "ConstantOfShape":
            return schema.array_of(maker.attribute[0].t).flat[0] if maker.attribute else 0.0
        if maker.op_type in ops.REARRANGES:
            return self._only_element(maker.input[0])
        if maker.op_type not in ops.ELEMENTWISE:
            return None
        elements = {read: self._only_element(read) for read in graph.reads[index]}
        if any(element is None for element in elements.values()):
            return None
        alone = schema.parse(cut_out(graph, [index], [name]).skeleton.model)
        for value in (*alone.graph.input, *alone.graph.output):
            value.type.tensor_type.ClearField("shape")
        feed = {n: np.array(element, graph.values[n].dtype) for n, element in elements.items()}
        (computed,) = run_on_cpu(Skeleton(alone.SerializeToString(), graph.folder), [feed])
        return computed[name].flat[0]
