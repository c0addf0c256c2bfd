"""Turn rules into edits, and a recipe's rewrites into a graph."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.check.baseline import Baseline
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir.edits import Edit, Editor
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Kind, Rewrite
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.builder import Builder, Context
from onnx_inlay.compiler.rewrite.equivalence import objections
from onnx_inlay.compiler.rewrite.errors import TooCostlyError, UnfitError
from onnx_inlay.compiler.rewrite.rule import Rule
from onnx_inlay.compiler.rewrite.splice import redefinitions, splice
from onnx_inlay.compiler.rewrite.views import Node
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message

_log = logging.getLogger(__name__)


class _Form(NamedTuple):
    anchor: int
    edit: Edit
    exact: bool


class Rewriter:
    """It remembers what rules made and what the CPU said of that. It decides nothing."""

    def __init__(self, baseline: Baseline, devices: Devices) -> None:
        self._baseline, self._cpu, self._target = baseline, devices.cpu, devices.npu.target
        self._edits: dict[Rewrite, Edit] = {}
        self.objections: dict[tuple[str, str], str] = {}
        """Why a rule's form for a node cannot be used, by their names."""

    def applied(self, plain: Prepared, rewrites: Sequence[Rewrite]) -> Prepared:
        """Those that do not fit the graph, as when an earlier one is taken back, are left out."""
        editor, edits = Editor(plain.graph), {}
        for rewrite in rewrites:
            if rewrite not in self._edits:  # it was decided for another variant
                self._replay(rewrite, editor.graph())
            if rewrite in self._edits and editor.apply(self._edits[rewrite]):
                edits[rewrite] = self._edits[rewrite]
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
        graph, (kind, why) = prepared.graph, cause
        anchors = [[n for n in place if self._may_try(prepared, rule, n)] for place in places]
        forms = self._equivalent(graph, rule, self._forms(graph, rule, anchors, on_npu, kind))
        rewrites = []
        for anchor, edit, exact in forms:
            node, replaced = graph.nodes[anchor], graph.only_live(graph.named(edit.removed))
            rewrites.append(
                Rewrite(graph.names(replaced), rule.name, node.name, node.op_type, kind, why, exact)
            )
            self._edits[rewrites[-1]] = edit
        return rewrites

    def _replay(self, rewrite: Rewrite, graph: Graph) -> None:
        rule, anchors = library.named(rewrite.rule), [graph.named([rewrite.anchor])]
        forms = self._forms(graph, rule, anchors, graph.named(rewrite.nodes), rewrite.cures)
        for form in self._equivalent(graph, rule, forms):
            self._edits[rewrite] = form.edit

    def _may_try(self, prepared: Prepared, rule: Rule, node: int) -> bool:
        """No rule rewrites its own result, so that rewriting ends."""
        proto = prepared.graph.nodes[node]
        if not rule.takes(prepared.graph, node) or (rule.name, proto.name) in self.objections:
            return False
        return not any(
            (old.rule, old.op_type) == (rule.name, proto.op_type)
            or (rule.for_range and library.named(old.rule).for_range)
            for old in prepared.lineage(proto.name)
        )

    def _forms(
        self,
        graph: Graph,
        rule: Rule,
        places: Sequence[Sequence[int]],
        on_npu: Collection[int],
        kind: Kind,
    ) -> list[_Form]:
        if not (places := [place for place in places if place]):
            return []
        ranges = self._baseline.known_ranges
        context = Context(self._target, set(on_npu), ranges, refused=kind == "refused")
        try:
            forms, failures = self._cpu.call(_build_forms, graph, rule.name, places, context)
        except ChildError as error:
            forms = []
            failures = {n: f"it failed: {plain_message(error)}" for place in places for n in place}
        self.objections |= {(rule.name, graph.nodes[n].name): why for n, why in failures.items()}
        return forms

    def _equivalent(self, graph: Graph, rule: Rule, forms: Sequence[_Form]) -> list[_Form]:
        if not forms:
            return []
        edits = [(form.edit, form.exact) for form in forms]
        reference = self._baseline.reference(graph)
        found = objections(graph, edits, reference, self._cpu, self._target.arithmetic)
        for form, objection in zip(forms, found, strict=True):
            if objection:
                _log.info("rule %s is given up: %s", rule.name, objection)
                self.objections[rule.name, graph.nodes[form.anchor].name] = objection
        return [form for form, objection in zip(forms, found, strict=True) if not objection]


def _build_forms(
    graph: Graph, rule_name: str, places: Sequence[Sequence[int]], context: Context
) -> tuple[list[_Form], dict[int, str]]:
    """The first form in each place, and what went wrong. Rules run ORT, so this runs in a child."""
    rule, editor = library.named(rule_name), Editor(graph)
    forms, failures, replaced = [], {}, set[str]()
    for place in places:
        for anchor in place:
            if graph.nodes[anchor].name in replaced:
                break
            op = Builder(graph, f"{graph.nodes[anchor].name}/{rule.name}", context)
            try:
                node = Node(op, anchor)
                edit = splice(node, redefinitions(node, rule.propose(node, op)), op)
            except TooCostlyError as error:
                failures[anchor] = str(error)
            except UnfitError:
                continue
            except Exception as error:  # a fault in one rule must not end the compile
                failures[anchor] = f"it failed: {error!r}"
            else:
                removed = graph.only_live(graph.named(edit.removed))
                if all(n in context.on_npu for n in removed) and editor.apply(edit):
                    forms.append(_Form(anchor, edit, rule.exact and op.exact))
                    replaced.update(edit.removed)
                    break
    return forms, failures
