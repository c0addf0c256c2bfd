"""Make an issue of a failure, shrink it to the groups that are to blame, and find its copies."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from onnx_inlay.compiler.diagnose.piece_runner import Inputs, PieceError, PieceRunner, failure_in
from onnx_inlay.compiler.ir.patterns import copies_of, likeness, shrink
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.batches import batches
from onnx_inlay.compiler.recipe import Kind
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, successors
from onnx_inlay.targets.protocol import Group

Test = Callable[[Evaluation, Sequence[int]], PieceError | None]
"""Shows a failure again, on any nodes that have it."""


def failing(
    found_in: Evaluation,
    nodes: Sequence[int],
    failure: PieceError,
    test: Test,
    inputs: Inputs | None = None,
    weigh: Callable[[Issue], Issue] = lambda issue: issue,
) -> Issue:
    """`weigh` says what the issue is worth, once the guilty nodes are known."""

    def issue(places: Sequence[Sequence[int]], shown: PieceError) -> Issue:
        named = [found_in.graph.names(place) for place in places]

        def severity(other: Evaluation) -> float:
            now = successors(found_in, named[0], other)
            same = other.graph.names(now) == named[0] and _grouped_alike(found_in, other, now)
            reads = other.graph.boundary(now)[0]
            comparable = now and all(name in found_in.graph.values for name in reads)
            with other.devices.npu.expecting_failures():
                return float(bool(same or (comparable and test(other, now))))

        detail = inputs.causing(str(shown)) if inputs else str(shown)
        kind: Kind = "wrong" if shown.step == "comparing" else "crashed"
        kind = "hazardous" if inputs and inputs.condition else kind
        reason = reasons.repaired(detail)
        return Issue(kind, named, detail, severity, reason=reason, failure=shown, inputs=inputs)

    def narrowed() -> Issue:
        found_in.progress(f"finding the cause, to repair it: {whole.evidence}", 0, 1)
        with found_in.devices.npu.expecting_failures():
            culprit = _culprit(found_in, nodes, failure, test)
            shown = failure if culprit == list(nodes) else test(found_in, culprit) or failure
            copies = _guilty_copies(found_in, culprit, shown, test, inputs)
        return weigh(issue([culprit, *copies], shown))

    whole = issue([nodes], failure)
    return replace(whole, narrowed=narrowed)


def _culprit(
    found_in: Evaluation, nodes: Sequence[int], failure: PieceError, test: Test
) -> list[int]:
    def fails(groups: Sequence[Group]) -> bool:
        shown = test(found_in, _live(found_in, groups))
        return shown is not None and shown.step == failure.step

    return _live(found_in, shrink(found_in.cut.placement.groups(nodes), fails))


def _guilty_copies(
    found_in: Evaluation, culprit: list[int], shown: PieceError, test: Test, inputs: Inputs | None
) -> list[list[int]]:
    """Each has its nodes in the order of their counterparts in the culprit."""
    graph, placement = found_in.graph, found_in.cut.placement
    matches = copies_of(graph, culprit, found_in.cut.on_npu)
    copies = [[match[node] for node in culprit] for match in matches]
    copies = [copy for copy in copies if _live(found_in, placement.groups(copy)) == sorted(copy)]
    if inputs and shown.step == "comparing":  # values decide, so each is run
        runner, parts = PieceRunner(found_in.cut, found_in.devices), map(sorted, copies)
        results = chain(*(runner.results(some, inputs) for some in batches(graph, parts, list)))
        pairs = zip(copies, map(failure_in, results), strict=True)
        return [copy for copy, failure in pairs if failure and failure.step == "comparing"]
    guilty: dict[Hashable, bool] = {likeness(graph, culprit): True}
    for copy in copies:
        if likeness(graph, copy) not in guilty:
            guilty[likeness(graph, copy)] = test(found_in, sorted(copy)) is not None
    return [copy for copy in copies if guilty[likeness(graph, copy)]]


def _grouped_alike(before: Evaluation, after: Evaluation, nodes: Sequence[int]) -> bool:
    old, new = before.cut.placement, after.cut.placement
    same_groups = before.graph is after.graph and old.groups(nodes) == new.groups(nodes)
    return same_groups and old.exposed == new.exposed


def _live(found_in: Evaluation, groups: Iterable[Group]) -> list[int]:
    return sorted(found_in.graph.only_live(chain(*(group.nodes for group in groups))))
