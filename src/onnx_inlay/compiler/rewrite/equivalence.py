"""Check each replacement alone, on the CPU, against the nodes that it replaces.

A check of the whole model would miss a wrong one on a branch that adds little to the result.
"""

import contextlib
from collections.abc import Sequence
from itertools import islice

from onnx_inlay.compiler.compare import metrics
from onnx_inlay.compiler.compare.comparer import Comparer
from onnx_inlay.compiler.compare.judge import score
from onnx_inlay.compiler.compare.marks import CLOSE_FORM, FLOAT32_ROUNDING, SAME_FORM, USABLE
from onnx_inlay.compiler.compare.metrics import Score
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.edits import Edit, edited
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece, cut_out, giving
from onnx_inlay.feeds.seeded import UnseedableError, candidate_feeds
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Arithmetic

_MOST_GROWTH, _SPARE_MACS = 8, 1 << 30


def compare(
    graph: Graph,
    edits: Sequence[tuple[Edit, bool]],
    reference: Reference | None,
    cpu: Cpu,
    arithmetic: Arithmetic,
) -> list[Score | str]:
    """Each edit's score, or what is wrong with it. Each comes with whether it is exact."""
    after = edited(graph, [edit for edit, _ in edits])
    found: list[Score | str] = []
    if reference:
        reference.fetch(
            name for edit, _ in edits for name in graph.boundary(graph.named(edit.removed))[0]
        )
    for edit, exact in edits:
        old = cut_out(graph, graph.named(edit.removed))
        new = cut_out(after, after.named(edit.stands_for))
        cost = total_macs(after, new.nodes)
        if cost > _MOST_GROWTH * total_macs(graph, old.nodes) + _SPARE_MACS:
            found.append(f"it would take {cost:,} multiply-accumulates")
            continue
        try:
            feeds = _inputs(old, new, reference, cpu)
            found.append(_difference(graph, edit, exact, (old, new), feeds, cpu, arithmetic))
        except (ChildError, UnseedableError) as error:
            found.append(f"the CPU cannot check it: {plain_message(error)}")
    return found


def _inputs(old: Piece, new: Piece, reference: Reference | None, cpu: Cpu) -> list[Feed]:
    """The real values, or seeded ones where the whole model does not run on the CPU."""
    if reference:
        with contextlib.suppress(ChildError):
            return reference.values({*old.inputs, *new.inputs}, eager=False)
    seeded = [feed for _, feed in islice(candidate_feeds(schema.parse(old.skeleton.model), {}), 4)]
    for feed in seeded:
        with contextlib.suppress(ChildError):
            cpu.run(old.skeleton, [feed])
            return [feed]
    return seeded[:1]


def _difference(
    graph: Graph,
    edit: Edit,
    exact: bool,
    pieces: tuple[Piece, Piece],
    feeds: list[Feed],
    cpu: Cpu,
    arithmetic: Arithmetic,
) -> Score | str:
    old, new = pieces
    comparer = Comparer(graph, [old.nodes], arithmetic)
    model = schema.parse(new.skeleton.model)
    known = [tensor for tensor in edit.constants if tensor.name in old.outputs]
    model.graph.initializer.extend(
        tensor for tensor in known if tensor not in model.graph.initializer
    )
    given = {name for node in edit.added for name in node.output} | {t.name for t in known}
    names = [name for name in old.outputs if name in given]
    wanted = giving(
        graph, schema.parse(old.skeleton.model), [*names, *comparer.deciding_values(names)]
    )
    expected, actual = cpu.run(wanted, feeds), cpu.run(giving(graph, model, names), feeds)
    found = metrics.worst(score(comparer, name, expected, actual) for name in names)
    in_float32 = all(graph.values[name].dtype != "float16" for name in names)
    is_strict = exact and in_float32 and found.overall < FLOAT32_ROUNDING
    marks = SAME_FORM if is_strict else CLOSE_FORM
    if not exact and any(graph.nodes[n].op_type.startswith("DynamicQuantize") for n in old.nodes):
        marks = USABLE  # the difference is the source's own rounding to 8 bits
    return found if marks.met_by(found) else f"on the CPU it differs from the original: {found}"
