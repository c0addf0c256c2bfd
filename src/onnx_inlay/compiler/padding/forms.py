"""Each value at its true size, under its old name, and padded. What nothing reads is dropped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.padding import extents
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.extents import Extent, Padded
from onnx_inlay.compiler.padding.guards import guarded
from onnx_inlay.compiler.padding.observation import Observation, varies
from onnx_inlay.formats import schema
from onnx_inlay.formats.schema import NodeProto

_LARGEST_SETTING = 1 << 12
"""Elements. A larger constant is left for its node to compute."""


class Forms:
    def __init__(
        self, graph: Graph, draft: Draft, observed: Observation, bounds: Mapping[str, int]
    ) -> None:
        self._graph, self._draft, self._bounds = graph, draft, bounds
        self.seen, self._contents = observed
        self.folded: dict[str, Any] = {}
        """The values that follow from the fixed parts of shapes."""
        self.computed: dict[str, Padded] = {}
        """The values that are computed in their padded form."""
        self._of_dims: dict[object, Extent] = {}

    def padded(self, name: str) -> Padded:
        graph, draft, dtype = self._graph, self._draft, self._graph.values[name].dtype
        if name in self.computed:
            return self.computed[name]
        axes = tuple(self._extent(name, axis) for axis in range(len(self.seen[name])))
        if self.is_constant(name) or (name in graph.inputs and graph.values[name].fixed):
            return Padded(name, dtype, axes)
        if name in self._contents and self._is_uniform(name):
            bounds = [extent.bound for extent in axes]
            return Padded(draft.operand(np.resize(self._contents[name], bounds)), dtype, axes)
        zeroed = frozenset(range(len(axes)))
        return Padded(extents.to_bounds(draft, name, dtype, axes), dtype, axes, zeroed)

    def record(self, name: str, result: Padded, fresh: Sequence[NodeProto]) -> None:
        """`fresh` are the nodes that were written for it."""
        draft, true = self._draft, result.name
        for axis in (axes := result.padded_among(range(len(result.extents)))):
            if holes := result.extents[axis].holes:
                true = draft.cpu("Compress", true, holes, axis=axis)
            else:
                true = draft.cpu("Slice", true, [0], result.extents[axis].size, [axis])
        if axes:
            draft.writing(name, "Identity", true)
            self.computed[name] = result
            return
        maker = next((n for n in fresh if true in n.output and n.name not in draft.held), None)
        if maker is None:
            true, maker = draft.npu("Identity", true), draft.nodes[-1]
        maker.output[[*maker.output].index(true)] = name
        self.computed[name] = result._replace(name=name)

    def shape_of(self, name: str) -> str:
        """The true one, without waiting for the value."""
        sizes = [extents.size_of(self._draft, each) for each in self.computed[name].extents]
        return self._draft.cpu("Concat", *sizes, axis=0) if sizes else self._draft.operand([])

    def is_constant(self, name: str) -> bool:
        return name in self.folded or self._graph.is_constant(name)

    def constant(self, name: str) -> Any:
        """A small constant's array, or None."""
        tensor = self._graph.initializers.get(name)
        if tensor is None or tensor.external_data or not self._graph.values[name].is_array:
            return self.folded.get(name)
        return schema.array_of(tensor)

    def fold(self, node: NodeProto) -> bool:
        """Is this node, which works on sizes, the same at all of them?"""
        results = {name: self._contents[name] for name in node.output if name}
        if any(array.size > _LARGEST_SETTING for array in results.values()):
            return False
        if node.op_type in ("Shape", "Size"):
            is_fixed = not any(map(varies, self.seen[node.input[0]]))
        else:
            is_fixed = all(map(self.is_constant, schema.reads(node))) or self._picks_fixed(node)
        self.folded |= results if is_fixed else {}
        return is_fixed

    def _picks_fixed(self, node: NodeProto) -> bool:
        shape = self._maker(node.input[0])
        if node.op_type not in ("Gather", "Slice") or shape.op_type != "Shape" or shape.attribute:
            return False
        settings = [self.constant(name) for name in node.input[1:] if name]
        if any(setting is None for setting in settings):
            return False
        is_free = np.array([*map(varies, self.seen[shape.input[0]])])
        if node.op_type == "Gather":
            return not is_free[settings[0]].any()
        steps = settings[-1:] if any(node.input[4:]) else []
        return not is_free[slice(*(int(each[0]) for each in (*settings[:2], *steps)))].any()

    def _is_uniform(self, name: str) -> bool:
        """Does it hold one constant throughout, whatever its size?"""
        maker = self._maker(name)
        if maker.op_type in ops.ELEMENTWISE and name in self._contents:
            return all(map(self._is_uniform, filter(None, maker.input)))
        return maker.op_type == "ConstantOfShape" or (
            self.is_constant(name)
            and self._graph.values[name].elements == 1
            and self._graph.values[name].fixed
        )

    def _maker(self, name: str) -> NodeProto:
        graph = self._graph
        return graph.nodes[graph.producer[name]] if name in graph.producer else NodeProto()

    def _extent(self, name: str, axis: int) -> Extent:
        """Inputs that name one dimension share its size, and so their masks."""
        graph, draft, seen = self._graph, self._draft, self.seen[name][axis]
        if not varies(seen):
            return Extent(seen[0])
        size = draft.cpu("Gather", draft.cpu("Shape", name), [axis])
        dim = (graph.values[name].shape or ())[axis] if name in graph.inputs else None
        if dim not in self._bounds:
            return Extent(max(seen), size)
        if dim not in self._of_dims:
            self._of_dims[dim] = Extent(max(seen), guarded(draft, size, str(dim), max(seen)))
        return self._of_dims[dim]
