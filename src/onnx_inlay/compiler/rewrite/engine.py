"""Turn rules into edits, and a recipe's rewrites into a graph."""

import logging
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from itertools import takewhile
from typing import NamedTuple

from onnx_inlay.compiler.compare.baseline import Baseline
from onnx_inlay.compiler.compare.metrics import EXACT
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir.edits import Change, Edit, Editor
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Kind, Rewrite
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.builder import Budget, Builder, Context
from onnx_inlay.compiler.rewrite.equivalence import compare
from onnx_inlay.compiler.rewrite.errors import TooCostlyError, UnfitError
from onnx_inlay.compiler.rewrite.rule import Rule
from onnx_inlay.compiler.rewrite.splice import redefinitions, splice
from onnx_inlay.compiler.rewrite.views import Node
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message

_log = logging.getLogger(__name__)


class _Form(NamedTuple):
    rule: str
    anchor: int
    edit: Edit
    exact: bool
    same_bits: bool = False


_Tries = Sequence[tuple[str, Sequence[Sequence[int]]]]
"""Rules by name, each with its places: the nodes from which one form is sought."""


class Rewriter:
    """It remembers what rules made and what the CPU said of that. It decides nothing."""

    def __init__(self, baseline: Baseline, devices: Devices, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._baseline, self._cpu, self._target = baseline, devices.cpu, devices.npu.target
        self.changes: dict[Rewrite, Change] = {}
        self.objections: dict[tuple[str, str], str] = {}
        """Why a rule's form for a node cannot be used, by their names."""

    def applied(self, plain: Prepared, rewrites: Sequence[Rewrite]) -> Prepared:
        """Those that do not fit the graph, as when an earlier one is taken back, are left out."""
        editor, edits = Editor(plain.graph), dict[Rewrite, Edit]()
        for rewrite in rewrites:
            if rewrite not in self.changes:  # it was decided for another variant
                self._replay(rewrite, plain.after(edits, editor.graph()))
            if rewrite in self.changes and editor.apply(self.changes[rewrite].edit):
                edits[rewrite] = self.changes[rewrite].edit
        return plain.after(edits, editor.graph()) if edits else plain

    def offers(
        self,
        prepared: Prepared,
        rule: Rule,
        places: Iterable[Sequence[int]],
        on_npu: Collection[int],
        cause: tuple[Kind, str],
    ) -> list[Rewrite]:
        """The rule's equivalent form in each place that it fits. Only `on_npu` may change."""
        graph, rewrites = prepared.graph, []
        anchors = [[n for n in place if self._may_try(prepared, rule, n)] for place in places]
        forms = self._forms(prepared, [(rule.name, anchors)], on_npu, cause[0])
        for _, anchor, edit, *facts in self._equivalent(graph, forms):
            node, replaced = graph.nodes[anchor], graph.only_live(graph.named(edit.removed))
            place = graph.names(replaced), rule.name, node.name, node.op_type
            rewrites.append(Rewrite(*place, *cause, *facts))
            self.changes[rewrites[-1]] = Change(graph, edit, on_npu)
        return rewrites

    def matches(
        self, rules: Iterable[Rule], prepared: Prepared, on_npu: Collection[int]
    ) -> list[tuple[str, Change]]:
        """Every form of these rules, with its anchor. None is checked yet."""
        graph = prepared.graph
        tries = [
            (rule.name, [[n] for n in sorted(on_npu) if self._may_try(prepared, rule, n)])
            for rule in rules
        ]
        forms = self._forms(prepared, tries, on_npu, "slow")
        return [(graph.nodes[f.anchor].name, Change(graph, f.edit, on_npu)) for f in forms]

    def _replay(self, rewrite: Rewrite, prepared: Prepared) -> None:
        graph = prepared.graph
        tries, nodes = [(rewrite.rule, [graph.named([rewrite.anchor])])], graph.named(rewrite.nodes)
        for form in self._equivalent(graph, self._forms(prepared, tries, nodes, rewrite.cures)):
            self.changes[rewrite] = Change(graph, form.edit, nodes)

    def _may_try(self, prepared: Prepared, rule: Rule, node: int) -> bool:
        """No rule rewrites its own result, so that rewriting ends."""
        proto = prepared.graph.nodes[node]
        if not rule.takes(prepared.graph, node) or (rule.name, proto.name) in self.objections:
            return False
        return not any(
            (old.rule, old.op_type) == (rule.name, proto.op_type)
            or (old.rule == rule.name and old.cures == "slow")
            or (rule.for_range and library.named(old.rule).for_range and old.cures != "slow")
            for old in prepared.lineage(proto.name)
        )

    def _forms(
        self, prepared: Prepared, tries: _Tries, on_npu: Collection[int], kind: Kind
    ) -> list[_Form]:
        graph, ranges = prepared.graph, self._baseline.known_ranges
        if not (tries := [(rule, places) for rule, places in tries if any(places)]):
            return []
        context = Context(self._target, set(on_npu), ranges, kind == "refused", _budget(prepared))
        try:
            forms, failures = self._cpu.call(_build_forms, graph, tries, context)
        except ChildError as error:
            if tries[1:]:
                return [f for one in tries for f in self._forms(prepared, [one], on_npu, kind)]
            ((rule, places),) = tries
            why = f"it failed: {plain_message(error)}"
            forms, failures = [], {(rule, node): why for place in places for node in place}
        self.objections |= {(rule, graph.nodes[n].name): why for (rule, n), why in failures.items()}
        return forms

    def _equivalent(self, graph: Graph, forms: Sequence[_Form]) -> list[_Form]:
        if not forms:
            return []
        edits, kept = [(form.edit, form.exact) for form in forms], []
        reference = self._baseline.reference(graph)
        results = compare(graph, edits, reference, self._cpu, self._target.arithmetic)
        for form, result in zip(forms, results, strict=True):
            if isinstance(result, str):
                _log.info("rule %s is given up: %s", form.rule, result)
                self.objections[form.rule, graph.nodes[form.anchor].name] = result
            else:
                kept.append(form._replace(same_bits=result.overall == EXACT))
        return kept


def _budget(prepared: Prepared) -> Budget:
    """A model may grow by a fixed amount, and by its own nodes and half of its weights."""
    graph, fixed = prepared.graph, Budget()
    spent = reduce(Budget.less, prepared.edits.values(), Budget(0, 0))
    nodes = len(graph.nodes) + spent.nodes
    weights = sum(graph.values[name].size for name in graph.initializers) + spent.bytes
    return Budget(fixed.nodes + nodes + spent.nodes, fixed.bytes + weights // 2 + spent.bytes)


def _build_forms(
    graph: Graph, tries: _Tries, context: Context
) -> tuple[list[_Form], dict[tuple[str, int], str]]:
    """The first form in each place, and what went wrong. Rules run ORT, so this runs in a child."""
    forms, failures = [], {}
    for name, places in tries:
        rule, editor, replaced, left = library.named(name), Editor(graph), set[str](), context
        for place in places:
            for anchor in takewhile(lambda n: graph.nodes[n].name not in replaced, place):  # noqa: B023
                try:
                    form = _build_form(graph, rule, anchor, left)
                except Exception as error:  # a fault in one rule must not end the compile
                    is_costly = isinstance(error, TooCostlyError)
                    failures[name, anchor] = str(error) if is_costly else f"it failed: {error!r}"
                    continue
                if form and editor.apply(form.edit):
                    forms.append(form)
                    replaced.update(form.edit.removed)
                    left = left._replace(budget=left.budget.less(form.edit))
                    break
    return forms, failures


def _build_form(graph: Graph, rule: Rule, anchor: int, context: Context) -> _Form | None:
    op = Builder(graph, f"{graph.nodes[anchor].name}/{rule.name}", context)
    try:
        node = Node(op, anchor)
        edit = splice(node, redefinitions(node, rule.propose(node, op)), op)
    except UnfitError:
        return None
    if context.budget.less(edit).bytes < 0:
        raise TooCostlyError(f"it would add over {context.budget.bytes:,} bytes of constants")
    is_free = all(n in context.on_npu for n in graph.only_live(graph.named(edit.removed)))
    return _Form(rule.name, anchor, edit, rule.exact and op.exact) if is_free else None
