"""A real transformer, by its path in the Hugging Face cache."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_equal
from onnxruntime import quantization

import onnx_inlay as inlay
from benchmarks.models import minilm_feed
from tests.support import stock
from tests.support.compiling import compiled, cpu_ops
from tests.support.outside import MINILM, download
from tests.support.quantising import Feeds

DIMS = {"batch_size": 1, "sequence_length": 32}


def test_a_warm_load_is_bit_equal_to_stock_and_maps_every_weight():
    model = download(MINILM, "onnx/model.onnx")
    inlay.InferenceSession(model)
    session = inlay.InferenceSession(model)
    assert_equal(session.run(None, minilm_feed()), stock.on_cpu(model, minilm_feed()))
    assert session.memory_report().mapped_bytes > 0.99 * model.stat().st_size


@pytest.mark.plugin
@pytest.mark.slow
def test_float_runs_wholly_on_the_npu(tmp_path):
    model = download(MINILM, "onnx/model.onnx")
    plan = compiled(model, minilm_feed(), artifact=tmp_path / "out.onnx", dims=DIMS, least_snr=33)
    assert ([part.device for part in plan.partitions], plan.repairs) == (["npu"], [])


@pytest.mark.plugin
@pytest.mark.slow
def test_honest_quantisation_noise_raises_no_alarm(tmp_path):
    model = download(MINILM, "onnx/model_quantized.onnx")
    plan = compiled(model, minilm_feed(), artifact=tmp_path / "out.onnx", dims=DIMS, least_snr=12)
    assert (len(plan.npu_partitions), plan.repairs) == (1, [])
    assert "rounding adds up" in plan.verification.reason


@pytest.mark.plugin
@pytest.mark.slow
def test_a_qdq_model_with_16_bit_activations_raises_no_alarm(tmp_path):
    model = onnx.version_converter.convert_version(
        onnx.load(download(MINILM, "onnx/model.onnx")), 21
    )
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    for tensor in (*constants, *model.graph.initializer):
        if not tensor.dims and onnx.numpy_helper.to_array(tensor) < -1e30:
            tensor.raw_data = np.float32(-100).tobytes()
    model.ir_version = 10
    onnx.save(model, source := tmp_path / "float.onnx")
    options = ort.SessionOptions()  # the quantiser's usual first step, which makes Gelu one op
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(source, options)
    quantization.quantize_static(
        options.optimized_model_filepath,
        qdq := tmp_path / "qdq.onnx",
        Feeds([minilm_feed(), minilm_feed() | {"attention_mask": np.int64([[1] * 20 + [0] * 12])}]),
        activation_type=quantization.QuantType.QUInt16,
        weight_type=quantization.QuantType.QUInt8,
    )
    plan = compiled(qdq, minilm_feed(), dims=DIMS, least_snr=20)
    assert (len(plan.npu_partitions), plan.repairs, cpu_ops(plan)) == (1, [], set())
