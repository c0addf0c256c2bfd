"""`inlay.InferenceSession` in place of stock's: the same answers, signature and methods."""

import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_equal
from onnx import TensorProto, helper, numpy_helper

import onnx_inlay as inlay
from onnx_inlay.runtime.settings import Settings
from tests.support import stock
from tests.support.nets import Net, branching_model, dense_model


def every_kind_of_tensor(folder):
    net = Net()
    weights = net.normal(64, 64)
    typed = helper.make_tensor("typed", TensorProto.FLOAT, (64, 64), weights.ravel())
    varints = helper.make_tensor("varints", TensorProto.INT32, (600,), range(-300, 300))
    strings = helper.make_tensor("strings", TensorProto.STRING, (2,), [b"a", "é".encode()])
    net.weights += [typed, varints, strings]
    x = net.MatMul(
        net.MatMul(net.input(), "typed"), net.Constant(value=numpy_helper.from_array(weights))
    )
    model = net.model(net.Add(x, "sparse"), net.Abs("varints"), net.Identity("strings"))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    parts = (
        numpy_helper.from_array(np.float32([2, 3]), "sparse"),
        numpy_helper.from_array(np.int64([1, 5])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [64]))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", net.feed


def four_bit(folder):
    net = Net()
    return net.save(folder, net.lpbq_matmul(net.input())), net.feed


def external(folder):
    return dense_model(folder, save_as_external_data=True, location="weights.bin")


def converted(make):
    def as_ort(folder):
        model, feed = make(folder)
        return stock.as_ort(model), feed

    as_ort.__name__ = f"{make.__name__}_ort"
    return as_ort


MODELS = [dense_model, external, branching_model, every_kind_of_tensor, four_bit]
MODELS += map(converted, [dense_model, branching_model, every_kind_of_tensor])


@pytest.mark.parametrize("make", MODELS)
def test_every_route_gives_stocks_outputs_and_signature(tmp_path, make):
    model, feed = make(tmp_path)
    reference = stock.session(model)
    caches = []
    for given in (model, model, model.read_bytes()):
        for cache in (True, False):
            session = inlay.InferenceSession(given, cache=cache, base_dir=tmp_path)
            assert_equal(session.run(None, feed), reference.run(None, feed))
            assert stock.signature(session) == stock.signature(reference)
            caches.append(session.memory_report().cache)
    assert caches == ["built", "unused", "hit", "unused", "hit", "unused"]


def test_the_report_shows_weights_mapped_unless_packing_copies_them(tmp_path):
    model, _ = dense_model(tmp_path, width=1024)
    weights = 2 * 1024 * 1024 * 4
    for options in ({}, {"cache": False, "prepack": False}):
        report = inlay.InferenceSession(model, **options).memory_report()
        shown = report.unknown_bytes if sys.platform == "win32" else report.mapped_bytes
        assert shown >= weights > 100 * report.copied_bytes
    if sys.platform == "win32":
        return
    report = inlay.InferenceSession(model, cache=False).memory_report()
    assert report.copied_bytes >= weights
    assert "packed" in str(report)


def test_thousands_of_tensors_in_files_of_their_own(tmp_path):
    net = Net()
    x = net.Sum(net.input((256,)), *(net.normal(256) for _ in range(1500)))
    model = net.save(
        tmp_path, x, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    ours = inlay.InferenceSession(model, cache=False)
    assert_equal(ours.run(None, net.feed), stock.on_cpu(model, net.feed))


@pytest.mark.skipif(os.environ.get("INLAY_EMULATION") == "windows", reason="Wine makes no links")
def test_the_hugging_face_caches_links_are_followed(tmp_path):
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir(parents=True)
    (snapshot := blobs.parent / "snapshots" / "0" / "onnx").mkdir(parents=True)
    model, feed = external(snapshot)
    expected = stock.on_cpu(model, feed)
    for index, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(blobs / str(index)))
    assert_equal(inlay.InferenceSession(model, cache=False).run(None, feed), expected)


def test_io_binding_and_ort_values_work(tmp_path):
    model, feed = dense_model(tmp_path)
    session, expected = inlay.InferenceSession(model), stock.on_cpu(model, feed)
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output(session.get_outputs()[0].name)
    session.run_with_iobinding(binding)
    assert_equal(binding.copy_outputs_to_cpu(), expected)
    values = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(feed["x"])})
    assert_equal([value.numpy() for value in values], expected)
    session.set_providers(["CPUExecutionProvider"])
    assert_equal(session.run(None, feed), expected)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("arena", [True, False])
def test_the_callers_options_are_honoured_and_not_changed(tmp_path, cache, arena):
    net = Net()
    model = net.save(tmp_path, net.dense(net.input(declared=("batch", 64))))
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, arena
    options.add_free_dimension_override_by_name("batch", 4)
    before = Settings.of(options)
    inlay.InferenceSession(model, cache=cache)  # an entry for other options must not serve
    session = inlay.InferenceSession(model, options, cache=cache)
    assert session.get_inputs()[0].shape == [4, 64]
    assert_equal(session.run(None, net.feed), stock.on_cpu(model, net.feed))
    assert Settings.of(options) == Settings.of(session.get_session_options()) == before


def test_a_weight_supplied_through_the_options_is_used(tmp_path):
    model, feed = dense_model(tmp_path, layers=1)
    inlay.InferenceSession(model)
    options, zeros = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.zeros((64, 64), "f"))
    options.add_initializer("w0", zeros)
    assert not inlay.InferenceSession(model, options).run(None, feed)[0].any()


@pytest.mark.parametrize("ir_version", [3, 10])
def test_initializers_listed_as_inputs_are_as_stock_shows_them(tmp_path, ir_version):
    net = Net(opset=8)
    model = net.model(net.MatMul(net.input(), net.Transpose(net.normal(64, 64))))
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, (64, 64)))
    model.ir_version = ir_version
    onnx.save(model, path := tmp_path / "model.onnx")
    assert stock.signature(inlay.InferenceSession(path)) == stock.signature(stock.session(path))


def test_custom_ops_load_in_place_and_the_report_says_why_not_cached(tmp_path):
    extensions = pytest.importorskip("onnxruntime_extensions")
    net = Net()
    text = net.input(name="text", value=np.array(["a"], object))
    graph = net.graph(net.StringUpper(text, domain="ai.onnx.contrib"), net.dense(net.input()))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.contrib", 1)]
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=10), path := tmp_path / "m.onnx"
    )
    options = ort.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    session = inlay.InferenceSession(path, options)
    assert session.run(None, net.feed)[0].tolist() == ["A"]
    assert "custom ops" in session.memory_report().cache_reason


def test_a_session_from_a_path_goes_to_a_process_pool(tmp_path):
    model, feed = dense_model(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        outputs = pool.submit(inlay.InferenceSession(model).run, None, feed).result()
    assert_equal(outputs, stock.on_cpu(model, feed))
    with pytest.raises(TypeError, match="from a path"):
        pickle.dumps(inlay.InferenceSession(model.read_bytes()))
