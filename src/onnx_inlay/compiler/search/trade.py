"""What the report says of the precisions that were tried."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx_inlay.artifact.tradeoffs import KeptWide, Precision, PrecisionTrial
from onnx_inlay.compiler.compare.fidelity import Fidelity
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.quantize.operands import delicate_nodes
from onnx_inlay.compiler.quantize.quantiser import Quantiser
from onnx_inlay.compiler.recipe import FLOAT
from onnx_inlay.compiler.request import Checks
from onnx_inlay.compiler.search.precisions import USUAL_DB, USUAL_SLICE_DB, Trial, meets
from onnx_inlay.compiler.speed.summary import workload
from onnx_inlay.isolation import ChildError
from onnx_inlay.targets.abilities import Estimates
from onnx_inlay.targets.protocol import Target


def trade_of(
    asked: str,
    trials: Sequence[Trial],
    chosen: Trial,
    reached: Fidelity,
    quantiser: Quantiser,
    fit: Prepared,
    checks: Checks,
    feeds: tuple[int, int],
) -> Precision:
    """`feeds` counts those that were calibrated on, and those that were held out."""
    rows = [_row(trial, checks, chosen.planned.target) for trial in trials]
    wide = [] if chosen.name == FLOAT else [*_kept_wide(chosen, quantiser, fit)]
    demand, is_met = _demand(checks), meets(reached, checks)
    return Precision(asked, chosen.name, demand, is_met, *feeds, rows, wide)


def with_misses(trade: Precision, ranked: Sequence[Trial]) -> Precision:
    """Those that rank above the chosen one were built first."""
    names = [trial.name for trial in ranked]
    missed = names[: names.index(trade.chosen)]
    rows = [replace(row, missed_when_built=row.name in missed) for row in trade.trials]
    return replace(trade, trials=rows)


def _demand(checks: Checks) -> str:
    usual = f"the default demand of {USUAL_DB:g} dB, with {USUAL_SLICE_DB:g} dB in every slice"
    return checks.demands or usual


def _row(trial: Trial, checks: Checks, target: Target) -> PrecisionTrial:
    graph, found = trial.planned.graph, trial.fidelity
    halved = {name for name in graph.initializers if graph.values[name].dtype == "float32"}
    size = sum(graph.values[name].size >> (name in halved) for name in graph.initializers)
    scores = round(found.snr_db, 1), round(found.slice_db, 1), found.metric
    placing = len(trial.planned.cut.npu_partitions), trial.planned.time
    row = PrecisionTrial(trial.name, *scores, *placing, size, meets(found, checks))
    if not isinstance(target, Estimates) or isinstance(trial.planned.estimates, ChildError):
        return row
    time = target.device_time(workload(trial.planned.cut, trial.planned.estimates))
    return replace(row, device_ms=time and round(time.typical, 3))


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
