"""Write down a cut as a `Plan`, in the names of the user's own model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx_inlay._version import __version__
from onnx_inlay.artifact import plan as record
from onnx_inlay.compiler.emit import flow
from onnx_inlay.compiler.emit.blockers import Causes
from onnx_inlay.compiler.emit.edges import as_shipped, edge_notes, interface_of, left_out
from onnx_inlay.compiler.emit.node_rows import NodeRows, RuleAdvice
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.scheduling import solve
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.request import Job
from onnx_inlay.solver import Turn
from onnx_inlay.targets.protocol import Group, Target


class Outcome(NamedTuple):
    """What building and verifying added to a cut."""

    fusions: Sequence[Group]
    scores: Sequence[float | None]


def build_plan(
    job: Job,
    target: Target,
    cut: Cut,
    repairs: list[record.Repair],
    warnings: Sequence[str],
    rules: RuleAdvice,
    outcome: Outcome | None = None,
) -> record.Plan:
    cut = as_shipped(cut)
    rows = NodeRows(cut, rules)
    tables = _Tables(cut, rows)
    fusions = tables.fusions(outcome)
    whole = {n: g.fusion for g, f in fusions if f.status in ("planned", "built") for n in g.nodes}
    nodes = rows.rows(whole)
    causes = Causes(cut, rows, nodes)
    blockers = causes.blockers()
    # The rule that would keep one node of a blocker on the NPU would keep the others too.
    steps = {
        n: b.next_step
        for b in blockers
        if rules.left_off and "--no-rewrite" in b.next_step
        for n in b.nodes
    }
    nodes = [replace(node, next_step=steps.get(node.name, node.next_step)) for node in nodes]
    in_float = (node for node in sorted(cut.placement.in_float) if node not in cut.on_cpu)
    partitions = tables.partitions(nodes, outcome)
    return record.Plan(
        record.FORMAT,
        Path(job.source.name).name,
        record.TargetRecord(target.name, target.soc, target.sdk_version, dict(target.options)),
        job.sizes.named,
        partitions,
        nodes,
        [fusion for _, fusion in fusions],
        blockers,
        repairs,
        None,
        [*job.notes, *cut.prepared.notes, *edge_notes(cut), *warnings],
        rewrite_rows(cut.prepared),
        {name: array.tolist() for name, array in job.constants.items()},
        left_on_cpu=causes.others(),
        release=__version__,
        bounds=dict(job.sizes.bounds),
        kept_outputs=list(job.kept_outputs),
        in_float=cut.prepared.user_nodes(in_float),
        interface=interface_of(cut, job.conversion),
        crossings=list(flow.crossings(cut)),
        branches=list(flow.branches(cut, partitions)),
        output_nodes=flow.output_nodes(cut.prepared),
    )


def rewrite_rows(prepared: Prepared) -> list[record.Rewrite]:
    """One row for each rule and cause, however many places it has."""
    rows: dict[tuple[str, str, bool], dict[str, None]] = {}
    for rewrite in prepared.edits:
        nodes = rows.setdefault((rewrite.rule, rewrite.why, rewrite.exact), {})
        nodes |= dict.fromkeys(prepared.provenance.names(rewrite.nodes))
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
            entering, leaving = graph.boundary(set(members) - left_out(self._cut))
            written = (name for node in members for name in graph.writes[node])
            leaving += (name for name in written if on_npu and name in self._placement.exposed)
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
        fusions = []
        for group, status, why in sorted(rows, key=lambda row: row[0].nodes[-1]):
            split = status != "demoted" and len({turn_of[node] for node in group.nodes}) > 1
            names = self._prepared.user_nodes(group.nodes)
            fusions.append((group, record.Fusion(group.fusion or "", names, status, why, split)))
        return fusions

    def _why_dropped(self, nodes: Sequence[int]) -> str:
        graph = self._graph
        near = {graph.producer.get(name) for node in nodes for name in graph.reads[node]}
        near.update(reader for node in nodes for reader in graph.successors(node))
        here = self._rows.partition_of[nodes[0]]
        at_edge = any(node is not None and self._rows.partition_of[node] != here for node in near)
        return "the plugin claimed it in the survey, but built its nodes one by one" + (
            "; it may need a neighbour that is in another partition" if at_edge else ""
        )
