"""One node, as a rule for padding sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx_inlay.compiler.analysis.size_view import Sizes, View
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.extents import Extent, Padded, UnfollowedError
from onnx_inlay.compiler.padding.forms import Forms
from onnx_inlay.formats.schema import NodeProto


class Site(NamedTuple):
    graph: Graph
    draft: Draft
    view: View
    """Its attributes, and the true sizes of its inputs."""
    forms: Forms

    @property
    def node(self) -> NodeProto:
        return self.view.node

    def input(self, slot: int) -> Padded:
        return self.forms.padded(self.node.input[slot])

    def constant(self, slot: int) -> Any:
        """Return a small input's array, or None if it varies."""
        return self.forms.constant(self.node.input[slot])

    @property
    def result_shape(self) -> Sizes:
        return self.forms.sizes.shapes[next(filter(None, self.node.output))]

    def again(
        self, inputs: Mapping[int, Padded | Any], *extents: Sequence[Extent], **attributes: Any
    ) -> list[Padded]:
        """Write the same node on these inputs. The last `extents` serve for any further results."""
        others = {slot: self.input(slot) for slot in self.view.slots if slot not in inputs}
        if any(other.padded_among(other.axes) for other in others.values()):
            raise UnfollowedError("more than its data has a free size")
        operands = {
            slot: x.name if isinstance(x, Padded) else x for slot, x in {**others, **inputs}.items()
        }
        names = self.draft.again(operands, **attributes)
        return [
            Padded(new, self.graph.values[old].dtype, tuple(extents[min(n, len(extents) - 1)]))
            for n, (old, new) in enumerate(zip(self.node.output, names, strict=True))
            if old
        ]


Rule = Callable[[Site], Sequence[Padded]]
