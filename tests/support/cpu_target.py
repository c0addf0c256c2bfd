"""A target that needs no plugin: it "compiles" to ONNX Runtime's CPU kernels, rounded to fp16."""

import contextlib
import threading
from types import MappingProxyType
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import onnx_inlay as inlay
from onnx_inlay.compiler.execution import cpu, npu
from onnx_inlay.isolation import ChildError
from onnx_inlay.targets.abilities import DeviceTime, Estimate
from onnx_inlay.targets.protocol import Arithmetic, Group
from tests.support import stock


class CpuTarget:
    """Each argument is a set of op types, but for `tamper`, which may edit a model before a build.

    `refuses_quantised` ops are refused together with their Q and DQ nodes. `declines` ops pass the
    survey and are then left out of a build. `unbuildable` ones make a build fail.
    """

    name, soc, sdk_version, highest_rank, fast_rank = "cpu-backed", "none", "1.0", 5, 4
    largest_context, options = 1 << 40, MappingProxyType({})
    arithmetic = Arithmetic("fp16", "float16", largest_integer=2**31 - 1, weight_bits=8)

    def __init__(self, refuses=(), refuses_quantised=(), declines=(), unbuildable=(), tamper=None):
        self.refuses, self.refuses_quantised = refuses, refuses_quantised
        self.declines, self.unbuildable, self.tamper = declines, unbuildable, tamper
        self.cache_key = repr(vars(self))
        self.surveys = self.builds = 0

    def objection(self, refusal):
        return "op"

    def computes_floats(self):
        return True

    def check(self):
        return "emulator"

    def survey(self, piece):
        self.surveys += 1
        nodes = list(onnx.load_from_string(piece.model).graph.node)
        groups = {
            n: Group((n,), None, "no such op" if node.op_type in self.refuses else None)
            for n, node in enumerate(nodes)
        }
        for position, node in enumerate(nodes):
            linked = [
                n
                for n, other in enumerate(nodes)
                if "QuantizeLinear" in other.op_type
                and ({*other.output} & {*node.input} or {*other.input} & {*node.output})
            ]
            if node.op_type in self.refuses_quantised and linked:
                unit = Group(tuple(sorted([position, *linked])), None, "no quantised form")
                groups |= dict.fromkeys(unit.nodes, unit)
        return list(dict.fromkeys(groups.values()))

    def build(self, piece, output):
        self.builds += 1
        model = onnx.load_from_string(piece.model)
        onnx.load_external_data_for_model(model, str(piece.folder))
        if any(node.op_type in self.unbuildable for node in model.graph.node):
            raise RuntimeError("it does not fit")
        left_out = [node for node in model.graph.node if node.op_type in self.declines]
        if self.tamper:
            self.tamper(model)
        ends = [[value.name for value in side] for side in (model.graph.input, model.graph.output)]
        context = helper.make_node(
            "EPContext", *ends, domain="com.microsoft", body=_rounded(model).SerializeToString()
        )
        graph = helper.make_graph(
            [context, *left_out], "built", model.graph.input, model.graph.output
        )
        onnx.save(
            helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import),
            output,
        )
        return []

    def run(self, model, feeds):
        proto = onnx.load(model)
        nodes = list(proto.graph.node)
        del proto.graph.node[:]
        for index, node in enumerate(nodes):
            if node.op_type != "EPContext":
                proto.graph.node.append(node)
                continue
            body = onnx.load_from_string(node.attribute[0].s).graph
            outer = {*node.input, *node.output, ""}
            for inner in body.node:
                inner.name = ""
                for side in (inner.input, inner.output):
                    side[:] = [name if name in outer else f"{index}/{name}" for name in side]
            for tensor in body.initializer:
                tensor.name = f"{index}/{tensor.name}"
            proto.graph.node.extend(body.node)
            proto.graph.initializer.extend(body.initializer)
        session = stock.session(proto.SerializeToString(), level=0)
        takes, gives = (
            [v.name for v in side] for side in (session.get_inputs(), session.get_outputs())
        )
        results = (session.run(None, {name: feed[name] for name in takes}) for feed in feeds)
        return [dict(zip(gives, result, strict=True)) for result in results]


class TimedTarget(CpuTarget):
    """Each op takes the microseconds that `times` gives it. A call takes 100 more."""

    reference_chip = "an imagined chip"

    def __init__(self, times, uncosted=(), **options):
        self.times, self.uncosted, self.estimates = times, uncosted, 0
        super().__init__(**options)

    def on_the_reference_chip(self):
        return self

    def estimate(self, piece):
        self.estimates += 1
        op_types = [node.op_type for node in onnx.load_from_string(piece.model).graph.node]
        uncosted = [n for n, op_type in enumerate(op_types) if op_type in self.uncosted]
        return Estimate(sum(self.times.get(op, 1) for op in op_types), 0, len(uncosted), uncosted)

    def device_time(self, work):
        typical = (work.float_us + work.quantised_us + 100 * work.calls) / 1000
        return DeviceTime(typical / 2, typical, typical * 1.5)


def compiled(model, feed, target, least_snr=35, **options):
    """The plan, once the artifact has matched the source on this feed."""
    artifact = model.parent / "out" / model.name
    plan = inlay.compile(model, artifact, target, **options)
    (outputs,) = CpuTarget().run(artifact, [feed])
    assert stock.snr(stock.on_cpu(model, feed, level=0), outputs.values()) >= least_snr
    return plan


def _rounded(model):
    """Every float32 that a node reads or writes at run time saturates and rounds to fp16."""
    graph = model.graph
    described = (*graph.input, *graph.output, *graph.value_info)
    floats = {v.name for v in described if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    inputs = {value.name for value in graph.input} & floats
    graph.initializer.extend(
        numpy_helper.from_array(np.float32(n), f"limit{n}") for n in (-65504, 65504)
    )

    def rounding(exact, rounded):
        steps = [f"{rounded}/step{n}" for n in range(3)]
        return [
            helper.make_node("Max", [exact, "limit-65504"], steps[:1]),
            helper.make_node("Min", [steps[0], "limit65504"], steps[1:2]),
            helper.make_node("Cast", steps[1:2], steps[2:], to=TensorProto.FLOAT16),
            helper.make_node("Cast", steps[2:], [rounded], to=TensorProto.FLOAT),
        ]

    added = [node for name in inputs for node in rounding(name, f"{name}/rounded")]
    for node in graph.node:
        node.input[:] = [f"{name}/rounded" if name in inputs else name for name in node.input]
        added += (
            step
            for name in node.output
            if name in floats
            for step in rounding(f"{name}/exact", name)
        )
        node.output[:] = [f"{name}/exact" if name in floats else name for name in node.output]
    graph.node.extend(added)
    return model


def swapping(op_type, wrong_op_type):
    """A `tamper` that gives one op the kernel of another."""

    def tamper(model):
        for node in model.graph.node:
            if node.op_type == op_type:
                node.op_type = wrong_op_type
                del node.attribute[:]

    return tamper


class InProcess:
    """Stands in for the child processes, whose start takes longer than these tests do."""

    _one_at_a_time = threading.RLock()  # the plugin's log and the working folder are the process's

    def __init__(self, timeout=None):
        pass

    def call(self, function, *arguments):
        try:
            with self._one_at_a_time:
                return function(*arguments)
        except inlay.InlayError:
            raise
        except Exception as error:
            raise ChildError("error", " ".join(str(error).split())) from None

    call_last = call

    def call_within(self, timeout, function, *arguments):
        return self.call(function, *arguments)

    def end_idle(self):
        pass

    def close(self):
        pass


def without_children():
    stack = contextlib.ExitStack()
    for module in (cpu, npu):
        stack.enter_context(mock.patch.object(module, "Workers", InProcess))
    return stack
