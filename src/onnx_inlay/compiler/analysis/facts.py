"""The analyses of one graph. Each runs when it is first asked for."""

from collections.abc import Mapping
from functools import cached_property

from onnx_inlay.compiler.analysis.domains import Domain, margin_of
from onnx_inlay.compiler.analysis.intervals import Interval, intervals, whole_values
from onnx_inlay.compiler.analysis.magnitudes import Range
from onnx_inlay.compiler.analysis.sensitivity import (
    Sensitivity,
    reached_directly,
    sensitivities,
)
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.targets.protocol import Arithmetic


class Facts:
    def __init__(
        self,
        graph: Graph,
        domains: Mapping[str, Domain],
        sampled: Mapping[str, Range],
        arithmetic: Arithmetic,
    ) -> None:
        """`sampled` has the ranges that the feeds give the values inside."""
        self.graph, self.domains = graph, domains
        self.sampled, self.arithmetic = sampled, arithmetic
        self.has_given_ranges = any(domain.given for domain in domains.values())
        self.margin = margin_of(domains)

    @cached_property
    def without_ranges(self) -> "Facts":
        """What would hold had the caller given no range."""
        if not self.has_given_ranges:
            return self
        usual = {name: domain._replace(given=None) for name, domain in self.domains.items()}
        return Facts(self.graph, usual, self.sampled, self.arithmetic)

    @cached_property
    def sensitivities(self) -> Mapping[str, Sensitivity]:
        return sensitivities(self.graph)

    @cached_property
    def whole(self) -> set[str]:
        return whole_values(self.graph)

    @cached_property
    def unfitted(self) -> set[str]:
        """The values that no weights lead to, and whose samples therefore bound nothing."""
        graph = self.graph
        rankings = (node for node in graph.live if graph.nodes[node].op_type in ops.RANKINGS)
        origins = [graph.nodes[node].output[-1] for node in rankings]
        origins += (name for name, domain in self.domains.items() if domain.is_unfitted)
        return reached_directly(graph, origins)

    @cached_property
    def intervals(self) -> Mapping[str, Interval]:
        return self._intervals("f8")

    @cached_property
    def rounded_intervals(self) -> Mapping[str, Interval]:
        """As the target's floats hold them."""
        return self._intervals(self.arithmetic.dtype)

    def _intervals(self, dtype: str) -> Mapping[str, Interval]:
        telling = {n: found for n, found in self.sampled.items() if n not in self.unfitted}
        inputs = {
            name: domain.possible
            for name, domain in self.domains.items()
            if domain.given or domain.kind != "state"
        }
        return intervals(self.graph, telling, dtype, inputs, self.margin)
