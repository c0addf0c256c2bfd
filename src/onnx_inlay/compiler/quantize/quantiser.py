"""From precisions to a QDQ graph, in forms that the target takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from onnx_inlay.compiler.analysis.intervals import Interval
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.partition import reasons
from onnx_inlay.compiler.partition.survey import SurveyError, survey
from onnx_inlay.compiler.prepare.prepared import Prepared
from onnx_inlay.compiler.quantize import encodings, operands
from onnx_inlay.compiler.quantize.calibration import Calibration
from onnx_inlay.compiler.quantize.encodings import Encoding
from onnx_inlay.compiler.quantize.qdq import Layout, qdq_graph
from onnx_inlay.compiler.quantize.useful_ranges import UsefulRanges
from onnx_inlay.compiler.quantize.weights import Order, Weights
from onnx_inlay.compiler.recipe import FLOAT, Precisions

_DWARFED = 16
"""A part of a Concat whose range is this much smaller than the whole's loses four bits."""
_LEAST_STEPS = 16
"""In such a part's root mean square, which leaves it 35 dB."""
_WIDEST_SWING = 2**8
"""A value that shrinks by more than this has fewer than 8 of its 16 bits left."""
_DECIDING = ops.RANKINGS | ops.family("LogSoftmax Softmax")
"""Their inputs' extremes matter most."""


class _Form(NamedTuple):
    activation_bits: int
    weight_bits: int
    constant_bits: int
    by_channel: bool = True
    factor_bits: int = 8
    """Of what a product or a norm multiplies by, other than a weight."""


_FORMS = {
    "w8a8": _Form(8, 8, 8),
    "w8a16": _Form(16, 8, 16, factor_bits=16),
    "w4a16": _Form(16, 4, 16),
}


class Quantiser:
    def __init__(
        self, fit: Prepared, nodes: Sequence[int], found: Calibration, devices: Devices
    ) -> None:
        self._fit, self._graph, self._devices = fit, fit.graph, devices
        self._spreads, self.nodes = found.spreads, nodes
        self._weights = Weights(fit.graph, found.moments, devices)
        self._useful = {bits: UsefulRanges(fit.graph, found.spreads, bits) for bits in (8, 16)}
        self._possible = found.possible
        self._encoding = cache(self._choose_encoding)
        self._taken: dict[str, dict[int, _Form]] = {}
        self._least: dict[int, str] = {}
        """The least precision of the nodes that hold very different sizes in one tensor."""
        for node, precision in (*self._joins(), *self._swinging(found.swings)):
            if self._least.get(node) != FLOAT:
                self._least[node] = precision

    def prepared(self, precisions: Precisions) -> Prepared:
        """Q and DQ nodes stand for none of the user's."""
        wanted = {node: self.precision_of(node, precisions) for node in self.nodes}
        forms = {n: self._forms_taken(name)[n] for n, name in wanted.items() if name != FLOAT}
        graph, provenance = self._written(forms), self._fit.provenance
        origins = {node.name: () for node in graph.nodes} | dict(provenance.origins)
        return Prepared(
            graph, replace(provenance, origins=origins), self._fit.notes, self._fit.held
        )

    def precision_of(self, node: int, precisions: Precisions) -> str:
        asked, least = precisions.of(self._graph.nodes[node].name), self._least.get(node)
        return least if least and (least == FLOAT or asked == "w8a8") else asked

    def _forms_taken(self, precision: str) -> Mapping[int, _Form]:
        """Each node in the first of its forms that the target takes, or else in the best."""
        if precision not in self._taken:
            best = _FORMS[precision]
            narrow = best._replace(constant_bits=8, factor_bits=8)
            others = [
                best._replace(factor_bits=8),
                narrow,
                narrow._replace(weight_bits=8),
                _Form(best.activation_bits, 8, 8, False),
            ]
            if not self._devices.npu.computes_floats():
                others += _FORMS.values()
            forms = dict.fromkeys(self.nodes, best)
            refused = self._refused(forms)
            for form in dict.fromkeys(form for form in others if form != best):
                if refused:
                    still = refused & self._refused(forms | dict.fromkeys(refused, form))
                    forms |= dict.fromkeys(refused - still, form)
                    refused = still
            self._taken[precision] = forms
        return self._taken[precision]

    def _refused(self, forms: Mapping[int, _Form]) -> set[int]:
        graph = self._written(forms)
        own = {*graph.named(self._graph.names(forms))}
        others = (node for node in graph.live if node not in own and not graph.is_qdq(node))
        outside = dict.fromkeys(others, reasons.UNMENTIONED)
        try:
            placement = survey(graph, outside, [], self._devices.npu)
        except SurveyError:  # the search finds its cause
            return set()
        names = graph.names([*placement.on_cpu, *placement.in_float])
        return forms.keys() & self._graph.named(names)

    def _written(self, forms: Mapping[int, _Form]) -> Graph:
        orders = {node: dict(self._orders(node, form)) for node, form in forms.items()}
        self._weights.store(order for each in orders.values() for order in each.values())
        layouts = {}
        for node, form in forms.items():
            slots = operands.roles(self._graph, node)
            bits = {slot: self._bits(node, slot, form, form.activation_bits) for slot in slots}
            signed = [slot for slot in slots if self._is_signed(node, slot, form)]
            constants = {slot: self._weights[order] for slot, order in orders[node].items()}
            layouts[node] = Layout(bits, constants, form.activation_bits, signed)
        multiplier_bits = self._devices.npu.target.arithmetic.multiplier_bits
        return qdq_graph(self._graph, layouts, self._encoding, multiplier_bits)

    def _bits(self, node: int, slot: int, form: _Form, usual: int) -> int:
        return form.factor_bits if operands.multiplies_by(self._graph, node, slot) else usual

    def _is_signed(self, node: int, slot: int, form: _Form) -> bool:
        """Unsigned, it would be refused, or narrowed to 8 bits unasked."""
        return operands.multiplies_by(self._graph, node, slot) and form.factor_bits > 8

    def _orders(self, node: int, form: _Form) -> Iterator[tuple[int, Order]]:
        graph, proto = self._graph, self._graph.nodes[node]
        for slot, role in operands.roles(graph, node).items():
            if role == "constant":
                needed = self._useful[form.activation_bits].of_input(node, slot)
                bits = self._bits(node, slot, form, form.constant_bits)
                yield (
                    slot,
                    Order(
                        proto.input[slot], bits, needed, is_signed=self._is_signed(node, slot, form)
                    ),
                )
            elif role == "weight":
                groups = operands.attribute(graph, node, "group", 1)
                by_channel = form.by_channel and (proto.op_type != "ConvTranspose" or groups == 1)
                finest = self._encoding(proto.input[0], 16).scale
                weight = proto.input[slot], form.weight_bits, Interval(), node
                yield slot, Order(*weight, by_channel, finest)

    def _choose_encoding(self, name: str, bits: int) -> Encoding:
        graph, fixed = self._graph, self._devices.npu.target.arithmetic.fixed_ranges
        if graph.is_constant(name):
            return encodings.for_constant(operands.constant(graph, name), Interval(), bits)
        if bits == 8 and self._is_a_picture(name):
            return encodings.PIXELS
        maker = graph.nodes[graph.producer[name]].op_type if name in graph.producer else ""
        if (maker, bits) in fixed:
            return encodings.covering(Interval(*fixed[maker, bits]), bits)
        ends = self._moved(name)
        readers = {graph.nodes[n].op_type for end in ends for n in graph.consumers.get(end, ())}
        may_cut = graph.outputs.isdisjoint(ends) and readers.isdisjoint(_DECIDING)
        bounds = self._useful[bits].of_value(name), self._possible[name]
        return encodings.for_activation(self._spreads[name], *bounds, bits, may_cut=may_cut)

    def _is_a_picture(self, name: str) -> bool:
        """Is it made from a picture's bytes, or only read to make some?"""
        graph = self._graph
        sides = [graph.producer[name]] if name in graph.producer else [], graph.consumers.get(name)
        return any(nodes and all(map(graph.converts_pixels, nodes)) for nodes in sides)

    def _moved(self, name: str) -> set[str]:
        """This value, and those that hold its elements in another arrangement."""
        graph = self._graph

        def movers(names: Sequence[str]) -> list[int]:
            readers = (node for each in names for node in graph.consumers.get(each, ()))
            return [n for n in readers if graph.nodes[n].op_type in ops.REARRANGES | {"Concat"}]

        moving = graph.reach(movers([name]), lambda node: movers(graph.writes[node]))
        return {name, *(each for node in moving for each in graph.writes[node])}

    def _joins(self) -> Iterator[tuple[int, str]]:
        """As of boxes and their scores. A product that follows weighs the small part for itself."""
        graph = self._graph
        for node in (node for node in self.nodes if graph.nodes[node].op_type == "Concat"):
            held = self._moved(result := graph.writes[node][0])
            readers = {graph.nodes[n].op_type for v in held for n in graph.consumers.get(v, ())}
            parts = [self._spreads[name] for name in graph.reads[node] if name in self._spreads]
            parts = [
                part for part in parts if 0 < part.peak < self._spreads[result].peak / _DWARFED
            ]
            if parts and (readers.isdisjoint(operands.PRODUCTS) or graph.outputs & held):
                size = min(part.size for part in parts)
                is_enough = size > _LEAST_STEPS * self._encoding(result, 16).scale
                yield from ((graph.producer[v], "w8a16" if is_enough else FLOAT) for v in held)

    def _swinging(self, swings: Mapping[str, float]) -> Iterator[tuple[int, str]]:
        """Widen the nodes around each sum or factor whose size follows the length."""
        may_float = self._devices.npu.computes_floats()
        for name, swing in swings.items():
            precision = FLOAT if may_float and swing > _WIDEST_SWING else "w8a16"
            yield from ((node, precision) for node in self._graph.touching(name))
