"""`exact=False`: forms that ONNX Runtime does not pack again."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay import isolation
from onnx_inlay.runtime import packed_cache
from tests.support import stock
from tests.support.nets import Net


def products(net):
    x = net.input((2, 5, 256), declared=("batch", "tokens", 256))
    x = net.gelu(net.Add(net.dense(x, 256), net.normal(256)))
    rows = net.Reshape(net.dense(x, 256), np.int64([-1, 256]))
    weight = net.normal(128, 256, scale=0.1)
    return net.Relu(net.Gemm(rows, weight, net.normal(128), transB=1, alpha=0.5, beta=2.0))


def attention(net):
    x, mask = net.input((2, 5, 256)), net.input(name="mask", value=np.int32([[1, 1, 1, 0, 0]] * 2))
    weights = net.normal(256, 768, scale=0.05), net.normal(768)
    return net.Attention(x, *weights, mask, num_heads=4, domain="com.microsoft")


def loaded_ops(cache_folder):
    (entry,) = cache_folder.glob("*/entries/*/model.onnx")
    return {node.op_type for node in onnx.load(entry, load_external_data=False).graph.node}


@pytest.fixture
def pointwise(monkeypatch):
    """The entry is built here, and takes every form that this CPU has, however busy it is."""
    from onnx_inlay.runtime import inexact

    if not packed_cache.__cpu_features__.get("AVX2"):
        pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")
    monkeypatch.setattr(isolation, "_find_python", lambda: None)
    monkeypatch.setattr(inexact, "_MOST_SLOWDOWN", float("inf"))
    return inexact


@pytest.mark.usefixtures("pointwise")
@pytest.mark.parametrize("build", [products, attention])
def test_an_inexact_entry_has_nothing_to_pack_and_agrees_with_stock(tmp_path, cache_folder, build):
    net = Net()
    model = net.save(tmp_path, build(net))
    session, reference = inlay.InferenceSession(model, exact=False), stock.session(model)
    ops = loaded_ops(cache_folder)
    assert "Conv" in ops
    assert not any("MatMul" in op or "Gemm" in op or op == "Attention" for op in ops)
    assert stock.snr(reference.run(None, net.feed), session.run(None, net.feed)) > 90
    assert stock.signature(session) == stock.signature(reference)
    assert_equal(inlay.InferenceSession(model).run(None, net.feed), reference.run(None, net.feed))


@pytest.mark.usefixtures("pointwise")
@pytest.mark.parametrize("read", [Path, Path.read_bytes])
def test_an_inexact_session_takes_an_empty_batch(tmp_path, read):
    net, empty = Net(), {"x": np.zeros((0, 5, 256), "f")}
    model = net.save(tmp_path, net.dense(net.input((2, 5, 256), declared=("batch", 5, 256)), 256))
    session = inlay.InferenceSession(read(model), cache=True, exact=False)
    expected = stock.on_cpu(model, empty)
    assert_equal(session.run(None, empty), expected)
    assert session._as_written.memory_report().cache == "built"  # so the file is not mapped


@pytest.mark.usefixtures("pointwise")
def test_the_fallback_never_runs_a_model_that_replaced_the_source(tmp_path):
    models = []
    for net in (Net(0), Net(1)):
        x = net.dense(net.input((2, 256), declared=("batch", 256)), 256)
        models.append(net.save(tmp_path, x, name=f"{len(models)}.onnx"))
    session = inlay.InferenceSession(models[0], exact=False)
    models[1].replace(models[0])
    with pytest.raises(inlay.ModelError, match="has changed"):
        session.run(None, {"x": np.zeros((0, 256), "f")})


@pytest.mark.parametrize(("name", "value"), [("_MOST_SLOWDOWN", 0), ("_LEAST_DB", 300)])
def test_the_exact_form_is_kept_where_the_other_is_slower_or_wrong(
    tmp_path, cache_folder, pointwise, monkeypatch, name, value
):
    monkeypatch.setattr(pointwise, name, value)
    net = Net()
    model = net.save(tmp_path, products(net))
    outputs = inlay.InferenceSession(model, exact=False).run(None, net.feed)
    assert "Conv" not in loaded_ops(cache_folder)
    assert_equal(outputs, stock.on_cpu(model, net.feed))
