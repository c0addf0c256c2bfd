"""Where each node may run."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.recipe import Reason
from onnx_inlay.targets.protocol import Group


@dataclass(frozen=True, slots=True)
class Placement:
    """Each live node is in `accepted` or in `on_cpu`."""

    accepted: Mapping[int, Group]
    on_cpu: Mapping[int, Reason]
    exposed: Collection[str] = ()
    """Values that pieces must output, so that the target cannot fuse across them."""
    demoted: Mapping[Group, str] = field(default_factory=dict)
    in_float: Mapping[int, str] = field(default_factory=dict)
    """Why each of these nodes cannot run together with its Q and DQ nodes."""
    refused_constants: Collection[str] = ()
    """Values that keep their accepted readers off the target, until they are baked."""

    def groups(self, nodes: Iterable[int] | None = None) -> list[Group]:
        """The accepted groups that hold any of these nodes, in execution order."""
        return groups_of(self.accepted, self.accepted if nodes is None else nodes)

    def held_as_floats(self, graph: Graph) -> list[str]:
        """The values that the target reads or writes as floats. Those in a fusion never exist."""
        sides = (side for group in self.groups() for side in graph.boundary(group.nodes))
        floats = (name for side in sides for name in side if graph.values[name].is_float)
        return [n for n in dict.fromkeys(floats) if not graph.is_qdq(graph.touching(n)[0])]


def groups_of(accepted: Mapping[int, Group], nodes: Iterable[int]) -> list[Group]:
    found = {accepted[node] for node in nodes if node in accepted}
    return sorted(found, key=lambda group: group.nodes[-1])
