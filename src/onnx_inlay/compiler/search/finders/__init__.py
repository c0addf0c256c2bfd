"""Each finder reads the issues of one sort off an evaluation. The cheapest to find come first."""

from collections.abc import Callable, Iterable

from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.finders import accuracy, faults, placement
from onnx_inlay.compiler.search.issue import Issue

Finder = Callable[[Evaluation], Iterable[Issue]]

SURVEYING: tuple[Finder, ...] = (
    placement.survey_crashes,
    placement.refused_constants,
    placement.refused_nodes,
    placement.strained_ranges,
    placement.futile_rewrites,
)
BUILDING: tuple[Finder, ...] = (faults.declined_nodes, faults.failed_builds)
VERIFYING: tuple[Finder, ...] = (
    accuracy.ruined_edge_cases,
    faults.wrong_groups,
    faults.wrong_partitions,
    accuracy.lost_precision,
    accuracy.coarse_fusions,
    accuracy.coarse_groups,
    faults.spoilt_outputs,
    accuracy.unmet_demand,
)
