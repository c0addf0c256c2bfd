"""The stages' way into the engine, which is imported only when there is a trouble to cure."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.numerics import ranges
from onnx_inlay.compiler.numerics.evidence import Evidence
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.partition.placement import Placement
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.recipe import Finding, Reason, Recipe
from onnx_inlay.compiler.rewrites import triggers
from onnx_inlay.compiler.rewrites.triggers import Trouble
from onnx_inlay.isolation import ChildError


class Rewriter:
    def __init__(self, enabled: bool, evidence: Evidence, devices: Devices) -> None:
        self._enabled, self._evidence = enabled, evidence
        self._cpu, self._target = devices.cpu, devices.npu.target
        self._ranges: dict[str, ranges.Range] = {}

    def rewrite(
        self, recipe: Recipe, prepared: Prepared, troubles: Sequence[Trouble], on_npu: Sequence[int]
    ) -> Recipe | None:
        """Rewrite what a rule fits. Of the other nodes, only those in `on_npu` may change."""
        if not (self._enabled and troubles):
            return None
        from onnx_inlay.compiler.rewrites import engine
        from onnx_inlay.compiler.rewrites.builder import Context

        context = Context(self._target, set(on_npu), self._ranges)
        revised = engine.rewrite(recipe, prepared, troubles, context, self._evidence, self._cpu)
        return None if revised is recipe else revised

    def cure(
        self,
        recipe: Recipe,
        prepared: Prepared,
        troubles: Sequence[Trouble],
        on_npu: Sequence[int],
        finding: Finding | None,
    ) -> Recipe | None:
        """As `rewrite`. Where no rule fits, undo the rewrites that brought the faulty nodes."""
        makers, names = recipe.makers(), prepared.graph.names
        first = names(troubles[0].nodes)
        in_vain = any(
            makers[name].bystanders.intersection(first) for name in first if name in makers
        )
        revised = None if in_vain else self.rewrite(recipe, prepared, troubles, on_npu)
        if revised is None:
            revised = recipe
            for trouble in troubles:
                if guilty := [makers[name] for name in names(trouble.nodes) if name in makers]:
                    revised = revised.undoing(max(guilty, key=recipe.rewrites.index), trouble.why)
            return None if revised is recipe else revised
        new = revised.rewrites[len(recipe.rewrites) :]
        # A fault in what a rule wrote is none of the user's concern.
        if finding and new and makers.keys().isdisjoint(first):
            changed = [*dict.fromkeys(name for rewrite in new for name in rewrite.user_nodes)]
            cure = f"rewrote it by the rule {new[0].rule}"
            cured = replace(finding, cure=cure, copies=len(new), changed=changed)
            new = replace(new[0], finding=cured), *new[1:]
            return replace(revised, rewrites=(*recipe.rewrites, *new))
        return revised

    def for_range(self, recipe: Recipe, prepared: Prepared, placement: Placement) -> Recipe | None:
        graph = prepared.graph
        reference = self._evidence.reference(graph) if placement.accepted else None
        if reference is None:
            return None
        # A rewrite leaves the values that keep their names as they were.
        new = [
            name for name in triggers.float_results(graph, placement) if name not in self._ranges
        ]
        with contextlib.suppress(ChildError):
            self._ranges |= ranges.measure(reference, new)
        troubles = triggers.strains(
            graph, placement.accepted, self._ranges, self._target.arithmetic
        )
        return self.rewrite(recipe, prepared, troubles, list(placement.accepted))

    def rules_left_off(self, recipe: Recipe, cut: Cut) -> dict[int, str]:
        """Under `--no-rewrite`, the rule that would be tried on each node that has one."""
        graph = cut.prepared.graph
        alike: dict[tuple[str, Reason], list[int]] = {}
        for node, reason in sorted(cut.on_cpu.items()):
            if not self._enabled and (reason.refused or reason.kind == reasons.REPAIRED):
                alike.setdefault((graph.nodes[node].op_type, reason), []).append(node)
        if not alike:
            return {}
        from onnx_inlay.compiler.rewrites import engine
        from onnx_inlay.compiler.rewrites.builder import Context

        context = Context(self._target, set(graph.live), self._ranges)
        found: dict[int, str] = {}
        for (_, reason), nodes in alike.items():
            trouble = Trouble("refusal" if reason.refused else "fault", nodes[:1], reason.cause)
            if rule := engine.first_rule(recipe, cut.prepared, trouble, context):
                found |= dict.fromkeys(nodes, rule)
        return found

    def range_warnings(self, cut: Cut) -> list[str]:
        """For the large values that no rule cured. Masks are meant to be so."""
        graph, arithmetic = cut.prepared.graph, self._target.arithmetic
        peaks = {}
        for trouble in triggers.strains(
            graph, chain(*cut.npu_partitions), self._ranges, arithmetic
        ):
            found = self._ranges.get(graph.writes[trouble.nodes[0]][0])
            if (
                found
                and ranges.too_large(found, arithmetic)
                and not ranges.is_mask(found, arithmetic)
            ):
                peaks[trouble.nodes[0]] = found.peak
        if not peaks:
            return []
        names = cut.prepared.user_nodes(sorted(peaks, key=peaks.__getitem__, reverse=True))
        others = f" and {len(names) - 1} more" if names[1:] else ""
        cure = "pin them with --cpu" if self._enabled else "drop --no-rewrite"
        return [
            f"Values reach {max(peaks.values()):.3g} at {names[0]}{others}, and {arithmetic.name} "
            f"ends at {arithmetic.largest:g}. Verify with your largest inputs, or {cure}."
        ]
