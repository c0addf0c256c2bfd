"""Write down a cut as a `Plan`, in the names of the user's own model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact import plan as record
from onnx_inlay.compiler.ir.costs import macs, total_macs
from onnx_inlay.compiler.ir.provenance import Origin
from onnx_inlay.compiler.job import Job
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.reasons import describe
from onnx_inlay.compiler.partition.scheduling import partition_count, solve
from onnx_inlay.compiler.recipe import Reason, Recipe
from onnx_inlay.solver import Turn
from onnx_inlay.targets.protocol import Group, Target

_NOTHING_RUNS = "optimisation removed it, so nothing runs for it"


class Outcome(NamedTuple):
    """What building and verifying added to a cut."""

    fusions: Sequence[Group]
    scores: Sequence[float | None]
    verification: record.Verification


def build_plan(
    job: Job,
    target: Target,
    recipe: Recipe,
    cut: Cut,
    outcome: Outcome | None = None,
) -> record.Plan:
    book = _Book(cut)
    fusions = book.fusions(outcome)
    whole = {n: g.fusion for g, f in fusions if f.status in ("planned", "built") for n in g.nodes}
    nodes = book.nodes(whole)
    return record.Plan(
        record.FORMAT,
        Path(job.source.name).name,
        record.TargetRecord(target.name, target.soc, target.sdk_version),
        job.sizes.named,
        book.partitions(nodes, outcome),
        nodes,
        [fusion for _, fusion in fusions],
        book.blockers(),
        [record.Repair(f.fault, f.cure, f.nodes, f.moved, f.copies) for f in recipe.findings],
        outcome and outcome.verification,
        cut.prepared.notes,
    )


class _Book:
    def __init__(self, cut: Cut) -> None:
        self._graph, self._origins = graph, _ = cut.prepared.graph, cut.prepared.origins
        self._placement, self._cut = cut.placement, cut
        self._stages = cut.partitions or [Turn(False, [])]
        self._partition_of = {
            node: index
            for index, stage in enumerate(self._stages)
            for node in graph.with_constants(stage.nodes)
        }
        # A Q or DQ node is on the CPU for the same reason as its unit's centre.
        self._centre = {n: graph.centre(unit) for unit in graph.units(cut.on_cpu) for n in unit}

    def partitions(
        self, nodes: Sequence[record.Node], outcome: Outcome | None
    ) -> list[record.Partition]:
        graph, partitions = self._graph, []
        names: list[list[str]] = [[] for _ in self._stages]
        scores = iter(outcome.scores if outcome else ())
        for node in nodes:
            names[node.partition].append(node.name)
        for index, stage in enumerate(self._stages):
            members = stage.nodes
            entering, leaving = (
                sum(graph.values[name].size for name in side) for side in graph.boundary(members)
            )
            score = next(scores) if outcome and stage.accelerated else None
            device: record.Device = "npu" if stage.accelerated else "cpu"
            work, snr_db = total_macs(graph, members), score and round(score, 1)
            partitions.append(
                record.Partition(index, device, names[index], entering, leaving, work, snr_db)
            )
        return partitions

    def nodes(self, fusion_of: Mapping[int, str | None]) -> list[record.Node]:
        # A prepared node's work is counted once, on the first of the nodes that it stands for.
        first = {o.host: o.name for o in reversed(self._origins.all) if o.fate != "removed"}
        return [self._node(origin, first, fusion_of) for origin in self._origins.all]

    def _node(
        self, origin: Origin, first: Mapping[int | None, str], fusion_of: Mapping[int, str | None]
    ) -> record.Node:
        graph, (name, op_type, host, fate) = self._graph, origin
        if host is None:
            return record.Node(name, op_type, "cpu", 0, None, _NOTHING_RUNS, None, 0, None)
        partition, note = self._partition_of[host], None
        if fate == "merged":
            others = [other for other in self._origins.names([host]) if other != name]
            note = f"merged into one {graph.nodes[host].op_type}"
            note += f", with {', '.join(others[:3])}" if others else ""
        elif fate == "removed":
            note = f"folded away, and listed with {first.get(host, 'its reader')}"
        work = macs(graph, host) if first.get(host) == name else 0
        if self._stages[partition].accelerated:
            if fate != "removed" and host in self._placement.in_float:
                note = f"runs in float. In its quantised form, {self._placement.in_float[host]}"
            fusion = fusion_of.get(host) if fate != "removed" else None
            return record.Node(name, op_type, "npu", partition, fusion, None, None, work, note)
        live = graph.owner.get(host, host)
        reason, centre = self._cut.on_cpu[live], self._centre[live]
        if self._cut.on_cpu[centre] != reason:
            centre = live
        why = f"{reason.cause} [{describe(graph, centre)}]"
        if centre != host or fate == "removed":
            why = f"it goes with {first.get(centre, graph.nodes[centre].op_type)}: {why}"
        return record.Node(name, op_type, "cpu", partition, None, why, reason.next_step, work, note)

    def fusions(self, outcome: Outcome | None) -> list[tuple[Group, record.Fusion]]:
        graph, placement, on_cpu = self._graph, self._placement, self._cut.on_cpu
        planned = [group for group in placement.groups() if group.fusion]
        built = (
            {node: group for group in outcome.fusions for node in group.nodes} if outcome else {}
        )
        rows: list[tuple[Group, record.FusionStatus, str | None]] = []
        for group in planned:
            live = graph.only_live(group.nodes)
            if live[0] in on_cpu:
                rows.append((group, "demoted", on_cpu[live[0]].cause))
            elif outcome is None:
                rows.append((group, "planned", None))
            elif any(node in built and built[node].fusion == group.fusion for node in live):
                rows.append((group, "built", None))
            else:
                rows.append((group, "dropped", self._why_dropped(live)))
        rows += ((group, "demoted", why) for group, why in placement.demoted.items())
        listed = {
            (n, group.fusion) for group, status, _ in rows if status == "built" for n in group.nodes
        }
        for group in dict.fromkeys(built.values()):
            if all((node, group.fusion) not in listed for node in group.nodes):
                rows.append((group, "built", None))
        accepted = set(graph.with_constants(placement.accepted))
        by_unit = solve(graph, accepted, graph.units(accepted), few_bytes=False, constants_too=True)
        turn_of = {node: index for index, turn in enumerate(by_unit.turns) for node in turn.nodes}
        return [
            (
                group,
                record.Fusion(
                    group.fusion or "",
                    self._origins.names(group.nodes),
                    status,
                    why,
                    status != "demoted" and len({turn_of[node] for node in group.nodes}) > 1,
                ),
            )
            for group, status, why in sorted(rows, key=lambda row: row[0].nodes[-1])
        ]

    def _why_dropped(self, nodes: Sequence[int]) -> str:
        graph = self._graph
        near = {graph.producer.get(name) for node in nodes for name in graph.reads[node]}
        near.update(reader for node in nodes for reader in graph.successors(node))
        here = self._partition_of[nodes[0]]
        at_edge = any(node is not None and self._partition_of[node] != here for node in near)
        return "the plugin claimed it in the survey, but built its nodes one by one" + (
            "; it may need a neighbour that is in another partition" if at_edge else ""
        )

    def _blocking_names(self, nodes: Sequence[int], op_type: str | None) -> list[str]:
        """Q and DQ nodes only follow, and so do nodes that optimisation merged in."""
        chosen = (n for n in nodes if op_type in (None, self._graph.nodes[n].op_type))
        behind = [origin for node in chosen for origin in self._origins.behind(node)]
        kept = [origin for origin in behind if op_type in (None, origin.op_type)]
        return list({origin.name: None for origin in kept or behind})

    def blockers(self) -> list[record.Blocker]:
        graph, on_cpu = self._graph, self._cut.on_cpu
        kinds: dict[tuple[str, Reason], list[int]] = {}
        for node, reason in sorted(on_cpu.items()):
            centre = self._centre[node] if on_cpu[self._centre[node]] == reason else node
            if reason.blocks:
                named_after = graph.nodes[centre if reason.root is None else reason.root]
                kinds.setdefault((named_after.op_type, reason), []).append(node)

        def count(freed: Sequence[int]) -> int:
            on_npu = {*self._placement.accepted, *freed}
            return partition_count(graph, self._placement, on_npu)

        spare = max(len(self._cut.npu_partitions) - 1, 0)
        now = count(()) if spare else 0
        blockers = [
            record.Blocker(
                op_type,
                reason.cause,
                reason.next_step,
                self._blocking_names(nodes, op_type if reason.root is None else None),
                spare and min(max(now - count(nodes), 0), spare),
                total_macs(graph, nodes),
            )
            for (op_type, reason), nodes in kinds.items()
        ]
        return sorted(blockers, key=lambda b: (-b.partitions_saved, -b.macs, -len(b.nodes)))
