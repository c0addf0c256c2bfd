"""Arrange a plan's partitions as a graph: one row each, in the order in which they run.

That order gives every box its rank, so all that is left is to fold repeats and to route the edges
that pass a row.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx_inlay.artifact.flow import Branch, Crossing
from onnx_inlay.artifact.plan import Node, Partition, Plan
from onnx_inlay.report import placement
from onnx_inlay.report.phrases import size, some

_FIT_UNFOLDED = 8
_LONGEST_REPEAT = 24
"""In partitions."""
_MOST_ABREAST = 3
_MOST_OPS, _LONGEST_NAME = 4, 32


class Arrival(NamedTuple):
    """All that a box reads from one place."""

    origin: str
    """Empty for the row above."""
    tensors: str


class Box(NamedTuple):
    ops: str
    nodes: list[str]
    """Of every copy."""
    cause: str | None
    arrivals: list[Arrival]
    outputs: str | None


class Row(NamedTuple):
    copies: list[Partition]
    """It shows the first."""
    boxes: list[Box]

    @property
    def title(self) -> str:
        numbers = [str(part.index) for part in self.copies]
        shown = [*numbers[:2], "…", numbers[-1]] if len(numbers) > 3 else numbers
        return f"{self.copies[0].device.upper()} {', '.join(shown)}"


class Bypass(NamedTuple):
    """An edge that passes other rows, in a lane beside them."""

    start: int
    end: int
    lane: int


class Repeat(NamedTuple):
    start: int
    rows: int
    copies: int


class Drawing(NamedTuple):
    rows: list[Row]
    bypasses: list[Bypass]
    repeats: list[Repeat]

    @property
    def lanes(self) -> int:
        return max((each.lane + 1 for each in self.bypasses), default=0)


def drawing(plan: Plan) -> Drawing:
    nodes = {node.name: node for node in plan.nodes}
    groups, repeats = _folded(plan.partitions, [_likeness(part, nodes) for part in plan.partitions])
    crossings = plan.crossings or list(_in_a_chain(plan.partitions))
    boxes = _Boxes(plan, nodes, crossings)
    rows = [Row(copies, boxes.of(copies)) for copies in groups]
    return Drawing(rows, _bypasses(groups, crossings), repeats)


def _likeness(partition: Partition, nodes: Mapping[str, Node]) -> Hashable:
    own = (nodes[name] for name in partition.nodes if name in nodes)
    ops = Counter((node.op_type, node.next_step) for node in own if not node.folded)
    return partition.device, partition.output_bytes, frozenset(ops.items())


def _folded(
    partitions: Sequence[Partition], kinds: Sequence[Hashable]
) -> tuple[list[list[Partition]], list[Repeat]]:
    """Give the copies of each row. From each place, the repeat that hides most is taken."""
    groups: list[list[Partition]] = []
    repeats, at = [], 0
    longest = _LONGEST_REPEAT if len(partitions) > _FIT_UNFOLDED else 0
    while at < len(partitions):
        runs = ((length, _copies(kinds, at, length)) for length in range(1, longest + 1))
        length, copies = max([(1, 1), *runs], key=lambda run: run[0] * (run[1] - 1))
        if copies > 1:
            repeats.append(Repeat(len(groups), length, copies))
        end = at + length * copies
        groups += (list(partitions[first:end:length]) for first in range(at, at + length))
        at = end
    return groups, repeats


def _copies(kinds: Sequence[Hashable], start: int, length: int) -> int:
    end = start + length
    while end < len(kinds) and kinds[end] == kinds[end - length]:
        end += 1
    return (end - start) // length


def _in_a_chain(partitions: Sequence[Partition]) -> Iterator[Crossing]:
    """A plan from before 0.5 has only each partition's bytes."""
    for part in partitions:
        yield Crossing("", part.input_bytes, part.index - 1 if part.index else None, part.index)


def _bypasses(groups: Sequence[Sequence[Partition]], crossings: Sequence[Crossing]) -> list[Bypass]:
    """The edges from one row share a lane, which is free again after the last of them."""
    row_of = {part.index: row for row, copies in enumerate(groups) for part in copies}
    shown = {copies[0].index for copies in groups}
    ends: dict[int, set[int]] = {}
    for each in crossings:
        if each.source is not None and each.target in shown and each.target > each.source + 1:
            ends.setdefault(row_of[each.source], set()).add(row_of[each.target])
    busy_until: dict[int, int] = {}
    found = []
    for start, own in sorted(ends.items()):
        lane = next((n for n, last in busy_until.items() if last <= start), len(busy_until))
        busy_until[lane] = max(own)
        found += [Bypass(start, end, lane) for end in sorted(own)]
    return found


class _Boxes:
    def __init__(
        self, plan: Plan, nodes: Mapping[str, Node], crossings: Sequence[Crossing]
    ) -> None:
        self._plan, self._nodes = plan, nodes
        self._entering: dict[int | None, list[Crossing]] = {}
        for crossing in crossings:
            self._entering.setdefault(crossing.target, []).append(crossing)
        self._branches: dict[int, list[Branch]] = {}
        for branch in plan.branches:
            self._branches.setdefault(branch.partition, []).append(branch)

    def of(self, copies: Sequence[Partition]) -> list[Box]:
        """Give one for the NPU. On the CPU, each kind of branch has its own."""
        first = copies[0]
        entering = self._entering.get(first.index, [])
        numbers = {part.index for part in copies}
        outputs = [each for each in self._entering.get(None, []) if each.source in numbers]
        if first.index not in self._branches:
            names = [name for part in copies for name in part.nodes]
            cause = None if names or not first.input_bytes else f"it {placement.upkeep(self._plan)}"
            ops = self._ops(first.nodes)
            return [Box(ops, names, cause, self._arrivals(entering), _tensors(outputs))]
        kinds: dict[Hashable, list[Branch]] = {}
        for branch in (each for part in copies for each in self._branches.get(part.index, ())):
            kinds.setdefault(tuple(branch.op_types) if branch.nodes else None, []).append(branch)
        abreast = sorted(kinds.values(), key=lambda alike: -len(alike[0].nodes))
        if len(abreast) > _MOST_ABREAST:
            rest = abreast[_MOST_ABREAST - 1 :]
            abreast[_MOST_ABREAST - 1 :] = [[each for alike in rest for each in alike]]
        return [self._on_the_cpu(branches, entering, outputs) for branches in abreast]

    def _on_the_cpu(
        self, branches: Sequence[Branch], entering: Sequence[Crossing], outputs: Sequence[Crossing]
    ) -> Box:
        shown = [each for each in branches if each.partition == branches[0].partition]
        own = [name for each in shown for name in each.nodes]
        added = [*dict.fromkeys(op for each in shown for op in each.op_types)]
        touched = {name for each in branches for name in (*each.reads, *each.writes)}
        return Box(
            self._ops(own) or some(added, _MOST_OPS),
            [name for each in branches for name in each.nodes],
            shown[0].cause,
            self._arrivals([each for each in entering if each.tensor in touched]),
            _tensors([each for each in outputs if each.tensor in touched]),
        )

    def _ops(self, names: Sequence[str]) -> str:
        """List the op types with the most compute."""
        nodes = [self._nodes[name] for name in dict.fromkeys(names) if name in self._nodes]
        counts, macs = Counter[str](), Counter[str]()
        for node in (node for node in nodes if not node.folded):
            counts[node.op_type] += 1
            macs[node.op_type] += node.macs
        ranked = sorted(counts, key=lambda op: -macs[op])
        return some([f"{counts[op]:,} {op}" if counts[op] > 1 else op for op in ranked], _MOST_OPS)

    def _arrivals(self, entering: Sequence[Crossing]) -> list[Arrival]:
        by_origin: dict[str, list[Crossing]] = {}
        for each in entering:
            by_origin.setdefault(self._origin(each), []).append(each)
        return [Arrival(origin, str(_tensors(own))) for origin, own in by_origin.items()]

    def _origin(self, crossing: Crossing) -> str:
        if crossing.source is None:
            return "input"
        if crossing.source + 1 == crossing.target:
            return ""
        return f"from {self._plan.partitions[crossing.source].device.upper()} {crossing.source}"


def _tensors(crossings: Sequence[Crossing]) -> str | None:
    if not crossings:
        return None
    names = [_tail(each.tensor) for each in sorted(crossings, key=lambda each: -each.bytes)]
    total = size(sum(each.bytes for each in crossings))
    return f"{some(names, 2)}: {total}" if any(names) else total


def _tail(name: str) -> str:
    """An exporter's names are paths, whose ends tell them apart."""
    return name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"
