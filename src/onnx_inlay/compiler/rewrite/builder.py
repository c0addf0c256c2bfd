"""Write a replacement's nodes as expressions, such as `op.Tanh(x) * 0.5`, in any opset."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.magnitudes import Range
from onnx_inlay.compiler.ir.edits import Edit
from onnx_inlay.compiler.ir.graph import DEQUANTISE, Graph, Value
from onnx_inlay.compiler.rewrite import operators
from onnx_inlay.compiler.rewrite.errors import TooCostlyError, UnfitError, require
from onnx_inlay.compiler.rewrite.views import Node, Tensor
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import ELEMENTS, FLOAT, element_of
from onnx_inlay.formats.schema import ModelProto, NodeProto, TensorProto
from onnx_inlay.targets.protocol import Target

_MOST_ELEMENTS = 1 << 22
"""Of a new constant, unless the model has a larger one already."""
_LARGEST_SETTING = 64
"""Elements. A larger constant plays no part in inferring a shape."""


class Budget(NamedTuple):
    """What rules may still add to a model."""

    nodes: int = 1 << 12
    """A build takes about a second for each thousand, and more beyond that."""
    bytes: int = 1 << 26

    def less(self, edit: Edit) -> "Budget":
        size = sum(len(tensor.raw_data) for tensor in edit.constants)
        return Budget(self.nodes - len(edit.added) + len(edit.removed), self.bytes - size)


class Context(NamedTuple):
    """What a rule may know beyond the graph."""

    target: Target
    on_npu: Collection[int]
    ranges: Mapping[str, Range]
    """Of the float values, where they were measured."""
    refused: bool = False
    """Is the issue a refusal, and not a wrong value or a crash?"""
    budget: Budget = Budget()


class Builder:
    """Each op is a method. A setting is given by name, whether it is an attribute or an input.

    Numbers, lists and arrays become constants, and an op on constants alone is computed at once.
    """

    def __init__(self, graph: Graph, prefix: str, context: Context) -> None:
        self.graph, self._prefix, self.context = graph, prefix, context
        imports = {o.domain.replace("ai.onnx", ""): o.version for o in graph.model.opset_import}
        self.opsets = {"com.microsoft": 1} | imports  # ONNX Runtime knows its own ops unasked
        self.nodes: list[NodeProto] = []
        self.tensors: dict[str, Tensor] = {}
        self._views: dict[str, TensorProto] = {}
        self.stands_for: dict[str, int] = {}
        self.standing_for: Node | None = None
        """The one old node that new nodes do the work of. By default, all that they replace."""
        self.exact = True
        """A rule clears this where it approximates."""

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **settings: self.call(op_type, *inputs, **settings)[0]

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            read = partial(self._old_constant, name) if self.graph.is_constant(name) else None
            self.tensors[name] = Tensor(self, name, self.graph.values[name], read)
        return self.tensors[name]

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(value, dtype)
        self.afford(array.size)
        info = Value(f"tensor({ELEMENTS[element_of(array.dtype.name)].name})", array.shape)
        return self._new("constant", info, lambda: array)

    def view(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        """A stored weight in another shape. Its bytes stay where they are."""
        require(weight.name in self.graph.initializers, "a weight that is stored as it is")
        info = weight.info._replace(shape=tuple(shape))
        view = self._new("view", info, lambda: weight.value.reshape(shape))
        stored = self._views[view.name] = TensorProto()
        stored.CopyFrom(self.graph.initializers[weight.name])
        stored.name, stored.dims[:] = view.name, shape
        return view

    def stored(self, constant: Tensor) -> TensorProto:
        if constant.name in self._views:
            return self._views[constant.name]
        return schema.make_tensor(constant.name, constant.value)

    def afford(self, elements: int) -> None:
        """Call this before making a large array."""
        if elements <= _MOST_ELEMENTS:
            return
        present = (tensor.size for tensor in self.tensors.values() if tensor.is_constant)
        if elements > max(present, default=0):
            raise TooCostlyError(f"it would need a constant of {elements:,} elements")

    def call(
        self, op_type: str, *inputs: Any, outputs: int = 1, domain: str = "", **settings: Any
    ) -> list[Tensor]:
        op_schema = operators.schema_of(domain, op_type, self.opsets)
        formals = [formal.name for formal in op_schema.inputs]
        node, operands = NodeProto(op_type=op_type, domain=domain), list(inputs)
        for name, value in settings.items():
            if value is None:
                continue
            if name in op_schema.attributes:
                kind = int(op_schema.attributes[name].type)
                node.attribute.append(schema.make_attribute(name, value, kind))
            elif name in formals:
                operands += [None] * (formals.index(name) + 1 - len(operands))
                operands[formals.index(name)] = value
            else:
                raise UnfitError(f"the model's opset has no {name} for {op_type}")
        return self.add(node, self._as_tensors(operands, op_schema), outputs)

    def copy(self, old: Node, inputs: Mapping[Tensor, Tensor], **changes: Any) -> list[Tensor]:
        """The same op, with some of its inputs or attributes changed."""
        node = NodeProto(op_type=old.op_type, domain=old.proto.domain)
        node.attribute.extend(a for a in old.proto.attribute if a.name not in changes)
        for name, value in changes.items():
            if value is not None:
                kind = int(old.schema.attributes[name].type)
                node.attribute.append(schema.make_attribute(name, value, kind))
        given = [self.tensor(name) if name else None for name in old.proto.input]
        operands = [inputs.get(tensor, tensor) if tensor else None for tensor in given]
        results = self.add(node, operands, len(old.proto.output))
        return [result for result, name in zip(results, old.proto.output, strict=True) if name]

    def add(self, node: NodeProto, inputs: Sequence[Tensor | None], outputs: int) -> list[Tensor]:
        """Complete a node that has its op and attributes."""
        # A quantised weight stays so: its DQ node is part of its reader's unit.
        folds = node.op_type != DEQUANTISE and all(x.is_constant for x in inputs if x)
        alone = self._alone(node, inputs, outputs, folds)
        if folds:
            return [self.constant(array) for array in operators.evaluate(alone, self.graph.folder)]
        types = operators.result_types(alone.SerializeToString())
        results = [self._new(node.op_type, info) for info in types]
        node.name = results[0].name
        node.input.extend(tensor.name if tensor else "" for tensor in inputs)
        node.output.extend(tensor.name for tensor in results)
        self.nodes.append(node)
        if len(self.nodes) > self.context.budget.nodes:
            raise TooCostlyError(f"it would add over {self.context.budget.nodes:,} nodes")
        if self.standing_for:
            self.stands_for[node.name] = self.standing_for.index
        return results

    def as_function(self, old: Node, **changes: int) -> Callable[[Any], Any]:
        """A node as a function of its first input, in float32. Its other inputs are constants."""
        model = operators.blank_model(self.graph.model)
        node = model.graph.node.add()
        node.CopyFrom(old.proto)
        for name, value in changes.items():
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, schema.make_attribute(name, value)])
        like_data = old.typed_as(old.x)
        for tensor in dict.fromkeys(old.inputs[1:]):
            array = tensor.value.astype(np.float32) if tensor in like_data else tensor.value
            model.graph.initializer.append(schema.make_tensor(tensor.name, array))
        model.graph.input.append(schema.tensor_info(old.x.name, FLOAT, old.x.info.shape))
        model.graph.output.add(name=old.y.name)
        run = operators.compiled(model, self.graph.folder)
        return lambda x: run({old.x.name: np.array(x, np.float32)})[0].astype(np.float64)

    def _new(self, kind: str, info: Value, read: Callable[[], Any] | None = None) -> Tensor:
        name = f"{self._prefix}/{kind}{len(self.tensors)}"
        self.tensors[name] = Tensor(self, name, info, read)
        return self.tensors[name]

    def _as_tensors(self, operands: Sequence[Any], op_schema: Any) -> list[Tensor | None]:
        """A plain value takes the type of a tensor that the op says it shares one with."""
        formals = [
            op_schema.inputs[min(n, len(op_schema.inputs) - 1)] for n in range(len(operands))
        ]
        kinds = [formal.typeStr for formal in formals]
        pairs = list(zip(kinds, operands, strict=True))
        bound: dict[str, Any] = {"tensor(int64)": np.int64, "tensor(float)": np.float32}
        bound |= {kind: item.dtype for kind, item in pairs if isinstance(item, Tensor)}
        tensors: list[Tensor | None] = []
        for kind, item in pairs:
            if item is not None and not isinstance(item, Tensor):
                usual = np.float32 if np.asarray(item).dtype == np.float64 else None
                with np.errstate(over="ignore"):
                    item = self.constant(item, bound.get(kind, usual))
            tensors.append(item)
        return tensors

    def _alone(
        self, node: NodeProto, inputs: Sequence[Tensor | None], outputs: int, folds: bool
    ) -> ModelProto:
        model = operators.blank_model(self.graph.model)
        graph = model.graph
        graph.node.append(node)
        for slot, tensor in enumerate(inputs):
            name = f"input{slot}" if tensor else ""
            graph.node[0].input.append(name)
            readable = tensor and tensor.is_constant and tensor.info.is_array
            if tensor and readable and (folds or tensor.size <= _LARGEST_SETTING):
                graph.initializer.append(schema.make_tensor(name, tensor.value))
            elif tensor:
                graph.input.append(schema.tensor_info(name, tensor.info.element, tensor.info.shape))
        for slot in range(outputs):
            graph.node[0].output.append(graph.output.add(name=f"output{slot}").name)
        return model

    def _old_constant(self, name: str) -> Any:
        graph, info = self.graph, self.graph.values[name]
        if name in graph.initializers and graph.initializers[name].raw_data and info.is_array:
            return np.frombuffer(graph.initializers[name].raw_data, info.dtype).reshape(info.dims)
        model = operators.blank_model(graph.model)
        makers = [graph.producer[name]] if name in graph.producer else []
        chain = sorted(graph.reach(makers, graph.predecessors))
        read = {name, *(read for node in chain for read in graph.reads[node])}
        model.graph.node.extend(graph.nodes[node] for node in chain)
        model.graph.initializer.extend(
            graph.initializers[n] for n in read & graph.initializers.keys()
        )
        model.graph.output.append(graph.info(name))
        return operators.evaluate(model, graph.folder)[0]
