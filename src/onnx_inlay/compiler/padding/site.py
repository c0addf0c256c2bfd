"""One node, as a rule for padding sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.extents import Extent, Padded, UnfollowedError
from onnx_inlay.compiler.padding.forms import Forms
from onnx_inlay.compiler.padding.observation import Seen
from onnx_inlay.formats.schema import NodeProto


class Site(NamedTuple):
    graph: Graph
    draft: Draft
    node: NodeProto
    forms: Forms

    def input(self, slot: int) -> Padded:
        return self.forms.padded(self.node.input[slot])

    def constant(self, slot: int) -> Any:
        """A small input's array, or None if it varies."""
        return self.forms.constant(self.node.input[slot])

    def seen(self, slot: int) -> tuple[Seen, ...]:
        return self.forms.seen[self.node.input[slot]]

    def has(self, slot: int) -> bool:
        return any(self.node.input[slot : slot + 1])

    @property
    def slots(self) -> list[int]:
        return [slot for slot, name in enumerate(self.node.input) if name]

    @property
    def result_seen(self) -> tuple[Seen, ...]:
        return self.forms.seen[self.node.output[0]]

    def attribute(self, name: str, default: Any = None) -> Any:
        for each in self.node.attribute:
            if each.name == name:
                return list(each.ints) or each.s.decode() or each.f or each.i
        return default

    def setting(self, name: str, slot: int, default: Any = None) -> Any:
        """An attribute or a constant input: opsets differ in which of the two it is."""
        if not self.has(slot):
            return self.attribute(name, default)
        if (array := self.constant(slot)) is None:
            raise UnfollowedError(f"its {name} are computed")
        return array.tolist()

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default)) % len(self.input(0).extents)

    def again(self, inputs: Mapping[int, Padded], *extents: Sequence[Extent]) -> list[Padded]:
        """The same node on these inputs. The last `extents` serve for any further results."""
        others = {slot: self.input(slot) for slot in self.slots if slot not in inputs}
        if any(extent.size for other in others.values() for extent in other.extents):
            raise UnfollowedError("more than its data has a free size")
        names = self.draft.again({slot: x.name for slot, x in {**others, **inputs}.items()})
        return [
            Padded(new, self.graph.values[old].dtype, tuple(extents[min(n, len(extents) - 1)]))
            for n, (old, new) in enumerate(zip(self.node.output, names, strict=True))
            if old
        ]


Rule = Callable[[Site], Sequence[Padded]]
