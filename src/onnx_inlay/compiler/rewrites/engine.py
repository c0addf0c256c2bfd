"""Try the rules on troubled nodes. The driver's next round is their trial on the target."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.edits import Edit
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.numerics.comparer import is_quantised
from onnx_inlay.compiler.numerics.evidence import Evidence
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Recipe, Rewrite
from onnx_inlay.compiler.rewrites import library
from onnx_inlay.compiler.rewrites.builder import Builder, Context
from onnx_inlay.compiler.rewrites.equivalence import objections
from onnx_inlay.compiler.rewrites.errors import TooCostlyError, UnfitError
from onnx_inlay.compiler.rewrites.rule import Rule
from onnx_inlay.compiler.rewrites.splice import redefinitions, splice
from onnx_inlay.compiler.rewrites.triggers import Trouble
from onnx_inlay.compiler.rewrites.views import Node

_log = logging.getLogger(__name__)


def rewrite(
    recipe: Recipe,
    prepared: Prepared,
    troubles: Sequence[Trouble],
    context: Context,
    evidence: Evidence,
    cpu: Cpu,
) -> Recipe:
    """Add the first rule that fits each trouble. The same recipe comes back if none does."""
    graph, proposer = prepared.graph, _Proposer(recipe, prepared, context)
    tries = (proposer.propose(rule, trouble) for rule in library.RULES for trouble in troubles)
    proposals = [proposal for proposal in tries if proposal]
    recipe = proposer.recipe
    if not proposals:
        return recipe
    faults = objections(graph, proposals, evidence.reference(graph), cpu, context.target.arithmetic)
    for proposal, objection in zip(proposals, faults, strict=True):
        if objection:
            recipe = recipe.rejecting(proposal.rule, proposal.edit.removed, objection)
        else:
            recipe = replace(recipe, rewrites=(*recipe.rewrites, proposal))
    return recipe


def first_rule(
    recipe: Recipe, prepared: Prepared, trouble: Trouble, context: Context
) -> str | None:
    """The rule that `rewrite` would try first. Nothing is run."""
    proposer = _Proposer(recipe, prepared, context)
    return next((rule.name for rule in library.RULES if proposer.propose(rule, trouble)), None)


def _takes_quantised(graph: Graph, node: int) -> bool:
    """Does it work on integers that stand for real numbers, with no DQ node before it?"""
    names = (*graph.reads[node][:1], *graph.writes[node][:1])
    narrow = all(
        graph.values[n].dtype.kind in "iu" and graph.values[n].dtype.itemsize <= 2 for n in names
    )
    return narrow and any(is_quantised(graph, name) for name in names)


class _Proposer:
    def __init__(self, recipe: Recipe, prepared: Prepared, context: Context) -> None:
        self.recipe, self._prepared, self._context = recipe, prepared, context
        self._makers = recipe.makers()
        self._rejected = {(tried.rule, name) for tried in recipe.rejections for name in tried.nodes}
        self._removed = {name for rewrite in recipe.rewrites for name in rewrite.edit.removed}
        self._read: set[str] = set()
        self._gone: set[str] = set()

    def propose(self, rule: Rule, trouble: Trouble) -> Rewrite | None:
        graph = self._prepared.graph
        if (trouble.kind == "range" and not rule.for_range) or trouble.rule not in (
            None,
            rule.name,
        ):
            return None
        if not self._removed.isdisjoint(graph.names(trouble.nodes)):
            return None
        for node in trouble.nodes:
            fits = graph.nodes[node].op_type in rule.op_types or not rule.op_types
            fits &= rule.for_quantised or not _takes_quantised(graph, node)
            if fits and (found := self._apply(rule, node, trouble)):
                return found
        return None

    def _apply(self, rule: Rule, node: int, trouble: Trouble) -> Rewrite | None:
        graph = self._prepared.graph
        anchor, step = graph.nodes[node].name, (rule.name, graph.nodes[node].op_type)
        lineage = self._makers[anchor].lineage if anchor in self._makers else frozenset()
        for_range = {other.name for other in library.RULES if other.for_range}
        repeats = step in lineage or (rule.for_range and not for_range.isdisjoint(dict(lineage)))
        if (rule.name, anchor) in self._rejected or repeats:
            return None
        op = Builder(
            graph,
            f"{anchor}/{rule.name}",
            self._context._replace(refused=trouble.kind == "refusal"),
        )
        try:
            view = Node(op, node)
            edit = splice(view, redefinitions(view, rule.propose(view, op)), op)
        except TooCostlyError as error:
            self.recipe = self.recipe.rejecting(rule.name, [anchor], str(error))
            return None
        except UnfitError as error:
            _log.debug("rule %s does not fit %s: %s", rule.name, anchor, error)
            return None
        removed = graph.named(edit.removed)
        movable = {*self._context.on_npu, *trouble.nodes}
        if not movable.issuperset(graph.only_live(removed)) or not self._claim(edit, removed):
            return None
        user_nodes = self._prepared.user_nodes(graph.only_live(removed))
        exact = rule.exact and op.exact
        others = frozenset(graph.names(trouble.nodes)).difference(edit.removed)
        return Rewrite(
            rule.name,
            edit,
            user_nodes,
            trouble.why,
            exact,
            lineage | {step},
            others,
            trouble.kind in ("fault", "accuracy"),
        )

    def _claim(self, edit: Edit, removed: list[int]) -> bool:
        """Edits of one round must not remove each other's nodes, or values that the other reads."""
        graph = self._prepared.graph
        written = {name for node in edit.added for name in node.output}
        gone = {name for node in removed for name in graph.writes[node]} - written
        read = {name for node in edit.added for name in node.input}
        if self._removed & set(edit.removed) or self._read & gone or self._gone & read:
            return False
        self._removed.update(edit.removed)
        self._read |= read
        self._gone |= gone
        return True
