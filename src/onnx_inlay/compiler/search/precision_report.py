"""What the report says of the precisions that were tried."""

from collections.abc import Collection, Iterator

from onnx_inlay.artifact.tradeoffs import KeptWide, Precision, PrecisionTrial
from onnx_inlay.compiler.compare.marks import GOOD
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.quantize.operands import delicate_nodes
from onnx_inlay.compiler.quantize.quantiser import Quantiser
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.compiler.request import Job
from onnx_inlay.compiler.search.precisions import Chooser, Fidelity, Trial


def precision_report(
    chooser: Chooser, chosen: Trial, reached: Fidelity, missed: Collection[str], job: Job
) -> Precision:
    """`missed` names the others that were built."""
    rows = [_row(chooser, trial, trial.name in missed) for trial in chooser.trials]
    wide = []
    if chosen.name != FLOAT:
        wide = [*_kept_wide(chosen, chooser.quantiser, chooser.fit.prepared)]
    demand, feeds = _demand(chooser), (len(job.samples), job.held_out)
    return Precision(chooser.asked, chosen.name, demand, chooser.meets(reached), *feeds, rows, wide)


def _demand(chooser: Chooser) -> str:
    demands, least = chooser.checks.demands, chooser.marks.overall
    if not demands:
        slices = f", with {GOOD.slice:g} dB in every slice" if chooser.marks is GOOD else ""
        return f"the default demand of {least:g} dB{slices}"
    has_a_floor = demands.min_snr is None and chooser.asked == "auto"
    return f"{demands} and {least:g} dB" if has_a_floor else str(demands)


def _row(chooser: Chooser, trial: Trial, was_built: bool) -> PrecisionTrial:
    graph, (score, metric) = trial.planned.graph, trial.fidelity
    halved = {name for name in graph.initializers if graph.values[name].dtype == "float32"}
    meets, time = chooser.meets(trial.fidelity), chooser.device_ms(trial)
    return PrecisionTrial(
        trial.name,
        round(score.snr_db, 1),
        round(score.slice, 1),
        metric,
        len(trial.planned.cut.npu_partitions),
        trial.planned.time,
        sum(graph.values[name].size >> (name in halved) for name in graph.initializers),
        meets_demand=meets,
        missed_when_built=was_built and meets,
        device_ms=time and round(time, 3),
    )


def _kept_wide(chosen: Trial, quantiser: Quantiser, fit: Prepared) -> Iterator[KeptWide]:
    graph, precisions = fit.graph, chosen.precisions
    kinds: dict[tuple[str, str], list[int]] = {}
    for node in quantiser.nodes:
        if (precision := quantiser.precision_of(node, precisions)) != precisions.usual:
            why = "they hold values of very different sizes in one tensor"
            if precision == precisions.of(graph.nodes[node].name):
                why = f"in {precisions.usual} they add the most error for the time that they save"
            kinds.setdefault((precision, why), []).append(node)
    if delicate := [node for node in sorted(delicate_nodes(graph)) if total_macs(graph, [node])]:
        kinds[FLOAT, "they lead to an angle or a whole number, which one step would spoil"] = (
            delicate
        )
    for (precision, why), nodes in kinds.items():
        heaviest_first = sorted(nodes, key=lambda node: -total_macs(graph, [node]))
        yield KeptWide(fit.user_nodes(heaviest_first), precision, why)
