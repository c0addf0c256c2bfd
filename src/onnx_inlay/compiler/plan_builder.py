"""Write down a cut as a `Plan`, in the names of the user's own model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact import plan as record
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.job import Job
from onnx_inlay.compiler.node_rows import NodeRows
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.scheduling import partition_count, solve
from onnx_inlay.compiler.recipe import Reason, Recipe
from onnx_inlay.solver import Turn
from onnx_inlay.targets.protocol import Group, Target


class Outcome(NamedTuple):
    """What building and verifying added to a cut."""

    fusions: Sequence[Group]
    scores: Sequence[float | None]
    verification: record.Verification
    notes: Sequence[str]


def build_plan(
    job: Job,
    target: Target,
    recipe: Recipe,
    cut: Cut,
    warnings: Sequence[str],
    outcome: Outcome | None = None,
) -> record.Plan:
    rows = NodeRows(cut, recipe)
    tables = _Tables(cut, rows)
    fusions = tables.fusions(outcome)
    whole = {n: g.fusion for g, f in fusions if f.status in ("planned", "built") for n in g.nodes}
    nodes = rows.rows(whole)
    return record.Plan(
        record.FORMAT,
        Path(job.source.name).name,
        record.TargetRecord(target.name, target.soc, target.sdk_version, dict(target.options)),
        job.sizes.named,
        tables.partitions(nodes, outcome),
        nodes,
        [fusion for _, fusion in fusions],
        tables.blockers(),
        [record.Repair(f.fault, f.cure, f.user_nodes, f.moved, f.copies) for f in recipe.findings],
        outcome and outcome.verification,
        [*job.notes, *cut.prepared.notes, *warnings, *(outcome.notes if outcome else ())],
        _rewrites(recipe),
        {name: array.tolist() for name, array in job.constants.items()},
    )


def _rewrites(recipe: Recipe) -> list[record.Rewrite]:
    """One row for each rule and cause, however many places it has."""
    rows: dict[tuple[str, str, bool], dict[str, None]] = {}
    for rewrite in recipe.rewrites:
        nodes = rows.setdefault((rewrite.rule, rewrite.why, rewrite.exact), {})
        nodes |= dict.fromkeys(rewrite.user_nodes)
    return [
        record.Rewrite(rule, [*nodes], why, exact) for (rule, why, exact), nodes in rows.items()
    ]


class _Tables:
    def __init__(self, cut: Cut, rows: NodeRows) -> None:
        self._cut, self._rows, self._placement = cut, rows, cut.placement
        self._prepared, self._graph = cut.prepared, cut.prepared.graph

    def partitions(
        self, nodes: Sequence[record.Node], outcome: Outcome | None
    ) -> list[record.Partition]:
        graph, turns = self._graph, self._cut.partitions or [Turn(False, [])]
        names: list[list[str]] = [[] for _ in turns]
        for node in nodes:
            for index in node.partitions:
                names[index].append(node.name)
        scores, partitions = iter(outcome.scores if outcome else ()), []
        for index, (on_npu, members) in enumerate(turns):
            entering, leaving = graph.boundary(members)
            leaving += (
                n
                for m in members
                for n in graph.writes[m]
                if on_npu and n in self._placement.exposed
            )
            sizes = [
                sum(graph.values[name].size for name in {*side}) for side in (entering, leaving)
            ]
            score = next(scores, None) if on_npu else None
            device: record.Device = "npu" if on_npu else "cpu"
            work, snr_db = total_macs(graph, members), score and round(score, 1)
            partitions.append(
                record.Partition(index, device, names[index], sizes[0], sizes[1], work, snr_db)
            )
        return partitions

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
                    self._prepared.user_nodes(group.nodes),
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
        here = self._rows.partition_of[nodes[0]]
        at_edge = any(node is not None and self._rows.partition_of[node] != here for node in near)
        return "the plugin claimed it in the survey, but built its nodes one by one" + (
            "; it may need a neighbour that is in another partition" if at_edge else ""
        )

    def _blocking_names(self, nodes: Sequence[int], op_type: str | None) -> list[str]:
        """Q and DQ nodes only follow, and so do nodes that optimisation merged in."""
        chosen = (n for n in nodes if op_type in (None, self._graph.nodes[n].op_type))
        behind = self._prepared.provenance.behind(self._graph.names(chosen))
        kept = [origin for origin in behind if op_type in (None, origin.op_type)]
        return [origin.name for origin in kept or behind]

    def blockers(self) -> list[record.Blocker]:
        graph, on_cpu = self._graph, self._cut.on_cpu
        kinds: dict[tuple[str, Reason], list[int]] = {}
        for node, reason in sorted(on_cpu.items()):
            blamed = self._rows.blamed_for(node)
            if reason.blocks:
                named_after = graph.nodes[blamed if reason.root is None else reason.root]
                advised = reason._replace(next_step=self._rows.next_step(blamed))
                kinds.setdefault((named_after.op_type, advised), []).append(node)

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
