"""Third-party models, where a collection of them is at hand. Stock's outputs are the right ones."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay.feeds.seeded import candidate_feeds
from onnx_inlay.formats.source import Source
from onnx_inlay.runtime.conversion import convert
from tests.support import stock
from tests.support.compiling import CHIP, compiled, cpu_ops, fusions
from tests.support.outside import corpus

GELU = {"Div", "Erf", "Add", "Mul"}
# The most NPU partitions, and what may stay on the CPU.
ALLOWED = {
    "lpbq_after_attention": (2, {"GroupQueryAttention"}),
    "smollm2_two_layers": (3, {"Trilu"}),
    "gelu_cycle": (2, {"Sinh", "Erf"}),
    "lpbq_shared_weight": (1, set()),
    "lpbq_gemm_computed_bias": (2, {"Sinh", "Gemm"}),
    "hard_swish": (2, {"HardSigmoid", "Mul"}),
    "gelu_lookalike": (2, GELU),
    "gelu_computed_multiplier": (2, {"Sinh", *GELU}),
}


@pytest.mark.plugin
@pytest.mark.parametrize("model", corpus("qnn/*.onnx"))
@pytest.mark.slow
def test_a_model_that_the_stock_plugin_fails_on_compiles_right(tmp_path, model):
    feed, is_llm = dict(np.load(model.with_suffix(".npz"))), model.stem == "smollm2_two_layers"
    least_snr = 45 if is_llm else 35
    plan = compiled(model, feed, artifact=tmp_path / "out.onnx", least_snr=least_snr, rewrite=False)
    partitions, on_cpu = ALLOWED.get(model.stem, (2, {"Sinh"}))
    assert 1 <= len(plan.npu_partitions) <= partitions
    assert cpu_ops(plan) <= on_cpu
    assert not is_llm or fusions(plan, "built").total() == 14


@pytest.mark.plugin
@pytest.mark.parametrize("model", corpus("rewrite/*.onnx"))
@pytest.mark.slow
def test_a_pattern_that_a_rule_covers_is_whole_and_right_on_another_feed(tmp_path, model):
    unseen, inputs = dict(np.load(model.with_suffix(".unseen.npz"))), model.with_suffix(".npz")
    plan = compiled(model, unseen, artifact=tmp_path / "out.onnx", inputs=inputs, least_snr=30)
    assert [part.device for part in plan.partitions] == ["npu"]


@pytest.mark.plugin
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("model", corpus("verify/*.onnx"))
@pytest.mark.slow
def test_a_model_that_misleads_a_check_is_right_on_another_feed(tmp_path, model):
    unseen = dict(np.load(model.with_suffix(".unseen.npz")))
    inputs = None if model.stem == "rotary_step" else model.with_suffix(".npz")
    plan = inlay.compile(model, artifact := tmp_path / "out.onnx", CHIP, inputs=inputs)
    assert (bool(plan.npu_partitions), plan.verification.status) == (True, "verified")
    if model.stem == "detector":
        assert not plan.repairs
        return
    parts = {"scores_beside_boxes": (slice(None), 4), "values_beside_mask": unseen.get("bias") == 0}
    results = zip(stock.on_cpu(model, unseen), stock.with_plugin(artifact, unseen), strict=True)
    for expected, actual in results:
        for part in (..., parts.get(model.stem, ...)):
            least = 35 if expected.dtype.kind == "f" else 300
            assert stock.snr([expected[part]], [actual[part]]) >= least


WHOLE = {"deformable_conv", "selective_scan", "mvn_offset", "empty_gather", "max_pool_masked"}


@pytest.mark.plugin
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("model", corpus("edges/*.onnx"))
@pytest.mark.slow
def test_a_model_is_right_on_a_feed_that_has_what_its_sample_lacks(tmp_path, model):
    unseen, inputs = dict(np.load(model.with_suffix(".unseen.npz"))), model.with_suffix(".npz")
    dims = {"batch": [1, 8]} if model.stem == "var_pixels_power" else None
    plan = inlay.compile(model, tmp_path / "out.onnx", CHIP, inputs=inputs, dims=dims)
    has_products = any(node.op_type in ("MatMul", "Conv") for node in plan.nodes)
    assert plan.npu_partitions or not has_products
    assert model.stem not in WHOLE or [part.device for part in plan.partitions] == ["npu"]
    assert not plan.verification.hazards
    artifact = tmp_path / (plan.variants[-1].file if dims else "out.onnx")
    run = stock.with_plugin if plan.npu_partitions else stock.on_cpu
    results = stock.on_cpu(model, unseen, level=0), run(artifact, unseen)
    for expected, actual in zip(*results, strict=True):
        assert stock.snr([expected], [actual]) >= (30 if expected.dtype.kind == "f" else 300)


SHAPES = {"features_model.onnx": {"input_1": (1, 43844, 1)}}
"""For those that run at none of the sizes that seeding guesses."""


def stock_result(model, reference):
    """A feed that stock accepts and its outputs, or no feed."""
    for _, feed in candidate_feeds(
        onnx.load_from_string(Source.from_file(model).skeleton().model), SHAPES.get(model.name, {})
    ):
        try:
            return [(feed, reference.run(None, feed))]
        except Exception:
            continue
    return []


@pytest.mark.slow
@pytest.mark.parametrize("model", corpus("public/**/*.onnx", "public/**/*.ort"))
def test_a_model_loads_and_converts_as_stock_runs_it(tmp_path, model):
    try:
        reference = stock.session(model)
    except Exception:
        with pytest.raises(inlay.ModelError, match=model.name):
            inlay.InferenceSession(model)
        return
    results = stock_result(model, reference)
    assert results, "no outputs are compared"
    ways = [(model, None), (model, None), (model, False), (model.read_bytes(), None)]
    for given, cache in ways:
        session = inlay.InferenceSession(given, cache=cache, base_dir=model.parent)
        assert stock.signature(session) == stock.signature(reference)
        for feed, expected in results:
            assert_equal(session.run(None, feed), expected)
    if model.suffix == ".ort":
        try:
            convert(model, converted := tmp_path / "converted.onnx")
        except inlay.ModelError as error:
            if "one kind of CPU" not in str(error):
                raise
            assert b"Reorder" in model.read_bytes()
            return
        for feed, expected in results:
            assert_equal(stock.on_cpu(converted, feed, level=0), expected)
