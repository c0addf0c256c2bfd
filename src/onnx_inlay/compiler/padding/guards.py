"""Nodes that fail at a size that the artifact must not take.

ONNX Runtime's error quotes a node's name, so each is named after what is wrong. A guard gives
zero, and whatever must wait for it adds that.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from onnx_inlay.artifact.bounds import over_its_bound
from onnx_inlay.compiler.analysis.size_expressions import Domain
from onnx_inlay.compiler.analysis.size_view import Sizes
from onnx_inlay.compiler.analysis.sizes import Decided
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.padding.draft import CHECKED, Draft, dimension_value
from onnx_inlay.formats.elements import BOOL, DOUBLE, INT64, element_of
from onnx_inlay.formats.schema import NodeProto

_GIVEN = "given"
_MARK = " (guard "


def is_from_a_guard(error: Exception) -> bool:
    return _MARK in str(error)


def guard_dimensions(draft: Draft, graph: Graph, bounds: Mapping[str, int], domain: Domain) -> None:
    """Read each dimension from the inputs, and pass it through the guards of each domain in turn.

    A narrower domain's expressions only make sense where the wider one's conditions hold.
    """
    stage, waiting = _GIVEN, _read_dimensions(draft, graph, bounds)
    domains = [domain]
    while domains[0].wider:
        domains.insert(0, domains[0].wider)
    for number, each in enumerate(domains):
        by_failure: dict[str, list[str]] = {}
        for holds, failure in each.conditions.values():
            by_failure.setdefault(failure, []).append(draft.size(holds, stage))
        for failure, truths in by_failure.items():
            waiting.append(
                _guard(draft, failure, reduce(lambda a, b: draft.cpu("And", a, b), truths))
            )
        if waiting or each is domain:
            following = CHECKED if each is domain else f"stage{number}"
            for name in each.dimensions:
                _after(
                    draft, dimension_value(name, following), dimension_value(name, stage), waiting
                )
            stage, waiting = following, []


def guard_decided(draft: Draft, maker: NodeProto, decided: Decided) -> None:
    """Make whatever reads a value wait until the size that it carries is within its bound."""
    name, unguarded = decided.value, _rename_result(maker, decided.value)
    if decided.axis is None:
        size = draft.cpu("Cast", draft.cpu("Reshape", unguarded, [1]), to=INT64)
    else:
        size = draft.cpu("Gather", draft.cpu("Shape", unguarded), [decided.axis])
    guards = [_within(draft, size, decided.dimension, decided.bound)]
    if decided.axis is None and decided.sample.dtype.kind == "f":
        whole = draft.cpu("Cast", size, to=element_of(decided.sample.dtype.name))
        is_whole = draft.cpu(
            "Equal", *(draft.cpu("Cast", v, to=DOUBLE) for v in (whole, unguarded))
        )
        failure = f"the size at {decided.dimension} is not a whole number, as the sample's was"
        guards.append(_guard(draft, failure, is_whole))
    _after(draft, dimension_value(decided.dimension, _GIVEN), size, guards)
    draft.writing(name, "Reshape", unguarded, _added(draft, draft.cpu("Shape", unguarded), guards))


def guard_sampled(draft: Draft, maker: NodeProto, name: str, shape: Sizes, *, late: bool) -> None:
    """Check that a value has the shape that was guessed for it. Its readers wait, unless `late`."""
    unguarded = name if late else _rename_result(maker, name)
    actual = draft.cpu("Shape", unguarded)
    failure = (
        f"the result of {maker.op_type} has a size that the compile did not foresee. "
        "List the sizes that you need with --dim"
    )
    guard = _guard(draft, failure, draft.cpu("Equal", actual, draft.shape(shape)))
    if late:
        draft.late_guards.append(guard)
    else:
        draft.writing(name, "Reshape", unguarded, _added(draft, actual, [guard]))


def attach_late_guards(draft: Draft, graph: Graph) -> None:
    """Pass one output through a node that waits for them, so that none is dropped as unused."""
    written = {name: node for node in draft.nodes for name in node.output}
    outputs = [graph.values[v.name].is_array and v.name for v in graph.model.graph.output]
    name = next((name for name in outputs if name and name in written), None)
    if not draft.late_guards or name is None:
        return
    unguarded = _rename_result(written[name], name)
    for node in draft.nodes:
        node.input[:] = [unguarded if read == name else read for read in node.input]
    zero = _added(draft, draft.late_guards[0], draft.late_guards[1:])
    never = draft.cpu("Cast", draft.cpu("Reshape", zero, []), to=BOOL)
    value = graph.values[name]
    if value.dtype.kind == "b":
        draft.writing(name, "Or", unguarded, never)
    else:  # ONNX Runtime can add few of the narrow types
        wide = value.element if value.dtype.itemsize >= 4 else DOUBLE
        total = draft.cpu("Add", *(draft.cpu("Cast", v, to=wide) for v in (unguarded, never)))
        draft.writing(name, "Cast", total, to=value.element)


def _read_dimensions(draft: Draft, graph: Graph, bounds: Mapping[str, int]) -> list[str]:
    """Write each dimension's given size. Return a guard if several inputs must agree on one."""
    inputs = [name for name in graph.inputs if bounds.keys() & (graph.values[name].shape or ())]
    if not inputs:
        return []
    axes = [size for name in inputs for size in graph.values[name].shape or ()]
    sizes = draft.cpu("Concat", *(draft.cpu("Shape", name) for name in inputs), axis=0)
    for name, bound in bounds.items():
        size = draft.cpu("Gather", sizes, [axes.index(name)])
        _after(draft, dimension_value(name, _GIVEN), size, [_within(draft, size, name, bound)])
    firsts = [axes.index(size) if size in bounds else place for place, size in enumerate(axes)]
    if firsts == list(range(len(axes))):
        return []
    agree = draft.cpu("Equal", sizes, draft.cpu("Gather", sizes, firsts))
    return [_guard(draft, "inputs that name one dimension differ in its size", agree)]


def _within(draft: Draft, size: str, name: str, bound: int) -> str:
    return _guard(draft, over_its_bound(name, bound), draft.cpu("Less", size, bound + 1))


def _guard(draft: Draft, failure: str, holds: str) -> str:
    """Return an int64[1] of zero, from a node that fails unless all of `holds` is true."""
    indices = draft.cpu("Cast", draft.cpu("Not", holds), to=INT64)
    indices = draft.cpu("Concat", [0], draft.cpu("Reshape", indices, [-1]), axis=0)
    zeros = draft.writing(
        f"{failure}{_MARK}{len(draft.nodes)})", "Gather", np.zeros(1, np.int64), indices
    )
    return draft.cpu("Gather", zeros, [0])


def _added(draft: Draft, value: str, guards: Sequence[str]) -> str:
    return reduce(lambda total, guard: draft.cpu("Add", total, guard), guards, value)


def _after(draft: Draft, result: str, value: str, guards: Sequence[str]) -> None:
    draft.writing(result, "Identity", _added(draft, value, guards))


def _rename_result(maker: NodeProto, name: str) -> str:
    renamed = maker.output[[*maker.output].index(name)] = f"{name}/unguarded"
    return renamed
