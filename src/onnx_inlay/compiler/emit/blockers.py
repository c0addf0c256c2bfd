"""Group the CPU's nodes by the cause that put them there. Each is in exactly one group."""

import re
from collections import Counter, deque
from collections.abc import Hashable, Sequence

from onnx_inlay.artifact import plan as record
from onnx_inlay.compiler.emit.node_rows import NodeRows
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.scheduling import partition_count
from onnx_inlay.compiler.recipe import Reason

_WORTH_OF_ALL_CUTS = 0.5
"""For ranking, as a share of the model's compute."""


def _way_out(reason: Reason) -> Hashable:
    return reason.next_step, reason.remedies


class Causes:
    def __init__(self, cut: Cut, rows: NodeRows, nodes: Sequence[record.Node]) -> None:
        self._cut, self._graph, self._rows = cut, cut.prepared.graph, rows
        keys = self._keys()
        self._members: dict[Hashable, list[int]] = {}
        for node in sorted(cut.on_cpu):
            self._members.setdefault(keys[node], []).append(node)
        self._named: dict[Hashable, list[record.Node]] = {}
        for row in nodes:
            if row.name in rows.held_by:
                self._named.setdefault(keys[rows.held_by[row.name]], []).append(row)
        self._removed = [
            row for row in nodes if row.device == "cpu" and row.name not in rows.held_by
        ]
        self._spare = max(len(cut.npu_partitions) - 1, 0)
        self._now = self._partitions_without(()) if self._spare else 0

    def blockers(self) -> list[record.Blocker]:
        """The costliest first."""
        work = total_macs(self._graph, self._graph.live) or 1

        def cost(blocker: record.Blocker) -> tuple[float, int]:
            cuts = _WORTH_OF_ALL_CUTS * blocker.partitions_saved / (self._spare or 1)
            return blocker.macs / work + cuts, len(blocker.nodes)

        found = [self._row(key) for key in self._named if self._blocks(key)]
        return sorted(found, key=cost, reverse=True)

    def others(self) -> list[record.Blocker]:
        """Where the CPU is simply the better place."""
        found = [self._row(key) for key in self._named if not self._blocks(key)]
        for first in self._removed[:1]:
            names, why = [row.name for row in self._removed], str(first.reason)
            found.append(record.Blocker(first.op_type, why, "Nothing to change.", names, 0, 0))
        return found

    def _keys(self) -> dict[int, Hashable]:
        """A node that is on the CPU only because its neighbours are shares their cause."""
        graph, on_cpu = self._graph, self._cut.on_cpu
        keys = {node: self._key(node) for node in sorted(on_cpu) if on_cpu[node].blocks}
        pending = deque(keys)
        while pending:
            node = pending.popleft()
            for other in (*graph.predecessors(node), *graph.successors(node)):
                follows = on_cpu.get(other, reasons.OVER_LIMIT) != reasons.OVER_LIMIT
                follows &= graph.nodes[other].name not in self._cut.prepared.held
                if follows and other not in keys:
                    keys[other] = keys[node]
                    pending.append(other)
        return {node: keys.get(node, reason) for node, reason in on_cpu.items()}

    def _key(self, node: int) -> Hashable:
        reason, blamed = self._cut.on_cpu[node], self._rows.blamed_for(node)
        words = reasons.gist(reason)
        if reason.family == reasons.REPAIRED:  # a wrong value, however it showed, or a failure
            return reason.family, re.findall(r"\w+ it failed|$", words)[0]
        # A refusal's words are often too general to tell one op's trouble from another's.
        return reason.family or (words, reason.refused and self._graph.nodes[blamed].op_type)

    def _blocks(self, key: Hashable) -> bool:
        return any(self._cut.on_cpu[node].blocks for node in self._members[key])

    def _row(self, key: Hashable) -> record.Blocker:
        graph, on_cpu, members = self._graph, self._cut.on_cpu, self._members[key]
        held = [self._rows.blamed_for(n) for n in members if on_cpu[n].blocks] or members
        work: Counter[Reason] = Counter()
        for node in members:
            work[on_cpu[node]] += total_macs(graph, [node])
        held = sorted(held, key=lambda node: -work[on_cpu[node]])
        roots = (node if (root := on_cpu[node].root) is None else root for node in held)
        op_types = [*dict.fromkeys(graph.nodes[node].op_type for node in roots)]
        cause = on_cpu[held[0]].cause
        if others := len({on_cpu[node].cause for node in held}) - 1:
            cause += f" (and {others} more like it)"
        alike = (node for node in held if _way_out(on_cpu[node]) == _way_out(on_cpu[held[0]]))
        steps = [self._rows.next_step(node) for node in alike]
        rules = [*dict.fromkeys(filter(None, map(self._rows.rules.left_off.get, held)))]
        step = self._rows.rules.allowing(rules) if rules else max(steps, key=len)
        named = sorted(self._named[key], key=lambda row: (row.folded, row.op_type not in op_types))
        saved = self._now - self._partitions_without(members) if self._spare else 0
        costs = min(max(saved, 0), self._spare) * self._blocks(key), total_macs(graph, members)
        return record.Blocker(op_types[0], cause, step, [n.name for n in named], *costs, op_types)

    def _partitions_without(self, freed: Sequence[int]) -> int:
        placement = self._cut.placement
        return partition_count(self._graph, placement, {*placement.accepted, *freed})
