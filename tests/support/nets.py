"""Small ONNX models, built with nothing but the `onnx` package."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)


class Net:
    """`net.Relu(x)` adds a node and returns its output. Arrays become initializers."""

    def __init__(self, seed=0, opset=21, prefix=""):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.feed = [], [], [], {}
        self.opset, self._prefix = opset, prefix

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*inputs, name=None, outputs=1, **attributes):
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            stem = f"{self._prefix}{op_type.lower()}{len(self.nodes)}"
            results = [f"{stem}_out{index or ''}" for index in range(outputs)]
            name = stem if name is None else name
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def input(self, shape=(4, 64), name="x", value=None, declared=None):
        value = self.random.standard_normal(shape, np.float32) if value is None else value
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, declared or value.shape))
        self.feed[name] = value
        return name

    def constant(self, value):
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"{self._prefix}w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, scale=1.0):
        return self.random.standard_normal(shape, np.float32) * np.float32(scale)

    def dense(self, x, width=64):
        return self.MatMul(x, self.normal(width, width, scale=width**-0.5))

    def conv(self, x, inputs, outputs, **attributes):
        return self.Conv(x, self.normal(outputs, inputs, 1, 1, scale=inputs**-0.5), **attributes)

    def blocker(self, x):
        """Something that the plugin refuses. Its result stays within (-1, 1)."""
        return self.Softsign(x)

    def qdq(self, x, scale=2.5e-4):
        settings = self.constant(scale), self.constant(np.uint16(32768))
        return self.DequantizeLinear(self.QuantizeLinear(x, *settings), *settings)

    def lpbq_weight(self, width=64, transposed=False, from_float=False):
        channel_axis = int(not transposed)
        blocks = (width, width // 16) if transposed else (width // 16, width)
        steps = self.random.integers(1, 16, blocks, np.uint8)
        channels = np.full(width, 3e-3, np.float32), np.zeros(width, np.uint8)
        settings = (
            self.DequantizeLinear(steps, *channels, axis=channel_axis),
            np.zeros(blocks, INT4),
        )
        layout = {"axis": 1 - channel_axis, "block_size": 16}
        if from_float:
            weight = self.QuantizeLinear(self.normal(width, width, scale=0.1), *settings, **layout)
        else:
            weight = self.random.integers(-7, 8, (width, width)).astype(INT4)
        return self.DequantizeLinear(weight, *settings, **layout)

    def lpbq_matmul(self, x, weight=None, **options):
        return self.qdq(self.MatMul(self.qdq(x), weight or self.lpbq_weight(**options)))

    def lpbq_gemm(self, x, bias=None, **options):
        weight = self.lpbq_weight(transposed=True, **options)
        bias = np.zeros(64, np.float32) if bias is None else bias
        return self.qdq(self.Gemm(self.qdq(x), weight, bias, transB=1))

    def gelu(self, x, multiplier=0.5):
        cdf = self.Add(self.Erf(self.Div(x, 2**0.5)), 1.0)
        return self.Mul(self.Mul(x, cdf), multiplier)

    def layer_norm(self, x, width=64):
        """For opsets before 17. In later ones ONNX Runtime makes it one op, as it does Gelu."""
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        deviation = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), axes=[-1]), 1e-5))
        scaled = self.Mul(self.Div(centred, deviation), 1 + self.normal(width, scale=0.1))
        return self.Add(scaled, self.normal(width, scale=0.1))

    def hard_swish(self, x):
        return self.Mul(x, self.HardSigmoid(x, alpha=1 / 6, beta=0.5))

    def graph(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(
            self.nodes, f"{self._prefix}net", self.inputs, results, self.weights
        )

    def model(self, *outputs):
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)
        inferred = onnx.shape_inference.infer_shapes(model)
        del inferred.graph.value_info[:]
        return inferred

    def save(self, folder, *outputs, name="model.onnx", **options):
        onnx.save(self.model(*outputs), folder / name, **options)
        return folder / name


def dense_model(folder, layers=2, width=64, seed=0, **options):
    """Returns the path and a feed."""
    net = Net(seed)
    x = net.input((4, width))
    for _ in range(layers):
        x = net.Tanh(net.dense(x, width))
    return net.save(folder, x, **options), net.feed


def split_model(folder, partitions=2, **options):
    """MatMuls with a blocker between each two. Returns the path and a feed."""
    net = Net()
    x = net.dense(net.input())
    for _ in range(partitions - 1):
        x = net.dense(net.blocker(x))
    return net.save(folder, x, **options), net.feed


def branching_model(folder):
    """An If whose bodies hold weights and capture an outer value. Returns the path and a feed."""
    net, branches = Net(), {}
    outer = net.dense(net.input())
    for seed, role in enumerate(("then_branch", "else_branch")):
        body = Net(seed + 1, prefix=role)
        branches[role] = body.graph(body.dense(outer))
    return net.save(
        folder, net.dense(net.If(net.input(name="flag", value=np.array(True)), **branches))
    ), net.feed
