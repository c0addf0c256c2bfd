"""Each finder reads the issues of one sort off an evaluation."""

from collections.abc import Callable, Iterable

from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.compiler.search.finders import (
    accuracy,
    faults,
    hazards,
    placement,
    speed,
    spellings,
)
from onnx_inlay.compiler.search.issue import Issue

Finder = Callable[[Evaluation], Iterable[Issue]]

SURVEYING: tuple[Finder, ...] = (
    placement.survey_crashes,
    placement.refused_constants,
    placement.refused_nodes,
    hazards.strained_ranges,
    hazards.lacking_floats,
    placement.futile_rewrites,
    speed.unprofitable_forms,
)


def finders_for(evaluator: Evaluator, *, builds: bool) -> list[Finder]:
    """The cheapest come first. Tuning takes no run, so the forms are settled before any."""
    tunes, verifies = evaluator.tunes, builds and not evaluator.unverifiable
    wanted: dict[Finder, bool] = {
        faults.unrunnable_nodes: builds and not verifies,
        speed.slow_forms: tunes,
        faults.declined_nodes: builds,
        faults.failed_builds: builds,
        faults.wrong_groups: verifies,
        faults.wrong_partitions: verifies,
        accuracy.lost_precision: verifies,
        speed.costly_tuning: verifies,
        accuracy.coarse_fusions: verifies,
        accuracy.coarse_groups: verifies,
        faults.spoilt_outputs: verifies,
        accuracy.ruined_outputs: verifies,
        accuracy.still_ruined: verifies,
        hazards.ruinous_inputs: verifies,
        hazards.near_overflows: True,
        accuracy.unmet_demand: verifies,
        speed.vain_tuning: tunes,
    }
    return [*SURVEYING, *(finder for finder, is_wanted in wanted.items() if is_wanted)]


def for_fitting(evaluator: Evaluator) -> list[Finder]:
    """For a graph that is to be quantised, to which the range of floats is nothing."""
    floats_only = hazards.strained_ranges, hazards.lacking_floats
    surveying = [finder for finder in SURVEYING if finder not in floats_only]
    tuning = [speed.slow_forms, speed.vain_tuning] if evaluator.tunes else []
    return [*surveying, hazards.lost_infinities, spellings.spelt_out, *tuning]
