"""The issues in which the target fails to build or to run, or gives wrong values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx_inlay.compiler.compare.end_to_end import shortfall
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.marks import COARSE, UNHARMED, WORTHWHILE
from onnx_inlay.compiler.compare.metrics import MISMATCH, Score
from onnx_inlay.compiler.diagnose.piece_runner import (
    Inputs,
    Parts,
    PieceError,
    PieceRunner,
    failure_in,
)
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.search.bisection import failing
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, Price, unchanged
from onnx_inlay.errors import CompileError, VerificationError
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed


def unrunnable_nodes(evaluation: Evaluation) -> list[Issue]:
    """Raise if the artifact would not load. This needs no build, so it is said before any."""
    graph, on_cpu = evaluation.graph, sorted(evaluation.cut.on_cpu)
    tensors_only = [n for n in on_cpu if all(graph.values[v].element for v in graph.reads[n])]
    if refusal := evaluation.devices.cpu.refusal(graph, tensors_only):
        raise CompileError(
            f"neither the NPU nor the CPU can run part of {evaluation.evaluator.job.source.name}: "
            f"{refusal}. Export that op with another type or opset."
        )
    return []


def declined_nodes(evaluation: Evaluation) -> Iterator[Issue]:
    graph = evaluation.graph
    declined = {graph.owner.get(n, n) for piece in evaluation.built for n in piece.declined}
    places = [graph.names([node]) for node in sorted(declined)]

    def severity(other: Evaluation) -> float:
        return unchanged([p for p in places if other.cut.on_npu & {*other.graph.named(p)}])(other)

    if places:
        yield Issue("refused", places, reasons.DECLINED.cause, severity, reason=reasons.DECLINED)


def failed_builds(evaluation: Evaluation) -> Iterator[Issue]:
    def test(other: Evaluation, nodes: Sequence[int]) -> PieceError | None:
        return PieceRunner(other.cut, other.devices).build_failure(nodes)

    for nodes in evaluation.cut.npu_partitions:
        if failure := test(evaluation, nodes):
            yield failing(evaluation, nodes, failure, test)


def wrong_groups(evaluation: Evaluation) -> Iterator[Issue]:
    for nodes, inputs, result in evaluation.probed.wrong:
        if failure := failure_in(result):
            test = partial(_run, inputs, {})
            yield failing(evaluation, nodes, failure, test, inputs, partial(_confirmed, evaluation))


def wrong_partitions(evaluation: Evaluation) -> Iterator[Issue]:
    """And an artifact that does not run."""
    if not evaluation.runs_large_parts:
        return
    failures = [failure_in(result) for result in evaluation.large_part_results]
    test = partial(_run, evaluation.inputs, evaluation.group_errors)
    for nodes, failure in zip(evaluation.large_parts, failures, strict=True):
        if failure and failure.step != "offering":
            yield failing(evaluation, nodes, failure, test, evaluation.inputs)
    if isinstance(evaluation.outputs, ChildError) and not any(failures):
        raise VerificationError(
            "each partition works, but the whole artifact does not: "
            f"{plain_message(evaluation.outputs)}. "
            "Check the dimensions given, or try a lower --max-partitions."
        )


def in_partitions(evaluation: Evaluation, inputs: Inputs) -> Iterator[Issue]:
    """The partitions that are wrong on unusual inputs. A form that overflows there is no cure."""

    def test(other: Evaluation, nodes: Sequence[int]) -> PieceError | None:
        runner = PieceRunner(other.cut, other.devices, evaluation.group_errors)
        (result,) = runner.results([nodes], inputs)
        if other is not evaluation and isinstance(result, Verdict) and not result.is_right:
            result = result._replace(outcome="wrong")
        failure = failure_in(result)
        return failure if failure and failure.step != "offering" else None

    for nodes in evaluation.cut.npu_partitions:
        if failure := test(evaluation, nodes):
            yield failing(evaluation, nodes, failure, test, inputs, partial(_weighed, evaluation))


def spoilt_outputs(evaluation: Evaluation) -> Iterator[Issue]:
    """Look for the nodes that spoil the answer when they alone are on the NPU."""
    if not (short := shortfall(evaluation.verdicts, "wrong")) or not evaluation.hunts:
        return
    if not evaluation.cut.on_npu:
        flags = "--no-rewrite or --no-verify" if evaluation.recipe.rewrites else "--no-verify"
        raise VerificationError(
            f"the artifact differs from the source even on the CPU alone: {short}. "
            f"Pass {flags}, and report this."
        )

    def spoiling(short: str) -> PieceError:
        return PieceError("comparing", f"its error on the NPU spoils the model's answer: {short}")

    def test(other: Evaluation, nodes: Sequence[int]) -> PieceError | None:
        try:
            outputs = _outputs_with(evaluation, other, [nodes])
        except PieceError as failure:
            return failure
        except ChildError as error:
            return PieceError(
                "comparing", f"its results break a later node: {plain_message(error)}"
            )
        still = shortfall(evaluation.end_to_end.judge(outputs, evaluation.cut.on_npu), "wrong")
        return spoiling(still) if still else None

    guilty = min(evaluation.cut.npu_partitions, key=lambda p: _impact(evaluation, [p]).overall)
    yield failing(evaluation, guilty, spoiling(short), test, evaluation.inputs)


def _run(
    inputs: Inputs, measured: Mapping[str, float], other: Evaluation, nodes: Sequence[int]
) -> PieceError | None:
    (result,) = PieceRunner(other.cut, other.devices, measured).results([nodes], inputs)
    failure = failure_in(result)
    return failure if failure and failure.step != "offering" else None


def _confirmed(evaluation: Evaluation, issue: Issue) -> Issue:
    """Probes are built side by side, and a fault that takes such company is not the model's."""
    assert issue.inputs is not None
    if _run(issue.inputs, {}, evaluation, evaluation.graph.named(issue.places[0])) is None:
        return replace(issue, severity=lambda _: 0)
    return _weighed(evaluation, issue)


def _weighed(evaluation: Evaluation, issue: Issue) -> Issue:
    """A fault that the caller's ranges rule out, or that barely shows, is not worth a partition."""
    graph, score = evaluation.graph, issue.failure and issue.failure.score
    places = [graph.named(place) for place in issue.places]
    if issue.inputs and not issue.inputs.admitted:
        return replace(issue, worth=Price.NOTHING, is_listed=True, reason=None)
    if issue.condition:
        return replace(issue, reason=reasons.hazardous(issue.evidence))
    if not (score and COARSE.met_by(score)):
        return issue
    if not _barely_shows(evaluation, [sorted(place) for place in places]):
        return replace(issue, kind="imprecise")
    where = f"In {', '.join(evaluation.prepared.user_nodes(places[0]))}, {issue.evidence}."
    note = f"{where} That barely shows in the outputs and would cost a partition, so it stays."
    return replace(issue, kind="imprecise", worth=Price.CPU_NODES, note=note)


def _barely_shows(evaluation: Evaluation, parts: Parts) -> bool:
    impact, end = _impact(evaluation, parts), evaluation.end_to_end
    if UNHARMED.met_by(impact):
        return True
    if isinstance(outputs := evaluation.outputs, ChildError) or impact.agreement < 1:
        return False
    now = end.worst_against(end.expected, outputs)
    other_errors = 1 - 10 ** ((now.overall - impact.overall) / 10)
    return other_errors > 10 ** (-WORTHWHILE / 10)


def _impact(evaluation: Evaluation, parts: Parts) -> Score:
    """The model's score, were just these parts on the NPU."""
    end = evaluation.end_to_end
    try:
        outputs = _outputs_with(evaluation, evaluation, parts)
    except (PieceError, ChildError):
        return MISMATCH
    return end.worst_against(end.reference.values(end.names), outputs)


def _outputs_with(evaluation: Evaluation, other: Evaluation, parts: Parts) -> list[Feed]:
    """The model's outputs, with these parts of another evaluation alone on the NPU."""
    runner, end = PieceRunner(other.cut, other.devices), evaluation.end_to_end
    piece = runner.piece(parts)
    results = runner.run(piece, end.reference.feeds_for(piece))
    known = [{n: v for n, v in feed.items() if n in evaluation.graph.producer} for feed in results]
    return end.reference.replacing(known, end.names)
