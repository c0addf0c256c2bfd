"""Whatever is asked of a session with variants reaches each of them."""

import json
from pathlib import Path
from unittest.mock import Mock

import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose
from onnxruntime.capi import onnxruntime_pybind11_state as native

import onnx_inlay as inlay
from tests.support import stock
from tests.support.cpu_target import CpuTarget
from tests.test_variants import batched_model, feed_of

BATCHES = [1, 2, 3]


@pytest.fixture
def artifact(tmp_path, in_process):
    model, out = batched_model(tmp_path), tmp_path / "out/model.onnx"
    inlay.compile(model, out, CpuTarget(), dims={"batch": BATCHES}, cpu="*", verify=False)
    return out


def variants_of(session):
    return [session, *(variant for _, variant in session._variants[1:])]


def test_one_profile_holds_the_runs_of_every_variant_in_their_order(tmp_path, artifact):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = inlay.InferenceSession(artifact, options)
    for batch in (1, 3, 2, 1):
        session.run(None, feed_of(batch))
    assert session.get_session_options().enable_profiling
    profile = Path(session.end_profiling())
    events = sorted(json.loads(profile.read_text()), key=lambda event: event["ts"])
    shapes = [e["args"]["output_type_shape"][0]["float"] for e in events if e["cat"] == "Node"]
    each_run = len(shapes) // 4
    assert [batch for batch, _ in shapes[::each_run]] == [1, 3, 2, 1]
    assert list(tmp_path.glob("profile*")) == [profile]
    assert (options.enable_profiling, Path(options.profile_file_prefix).name) == (True, "profile")


def test_without_profiling_there_is_no_profile(artifact):
    assert inlay.InferenceSession(artifact).end_profiling() == ""


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("set_ep_dynamic_options", {"ep.dynamic.workload_type": "Efficient"}),
        ("set_tuning_results", []),
    ],
)
def test_a_setting_reaches_every_variant(artifact, method, argument):
    session = inlay.InferenceSession(artifact)
    natives = [Mock(wraps=variant._sess) for variant in variants_of(session)]
    for variant, spy in zip(variants_of(session), natives, strict=True):
        variant._sess = spy
    getattr(session, method)(argument)
    assert [getattr(spy, method).call_args.args[0] for spy in natives] == [argument] * len(BATCHES)


def test_fallback_is_switched_for_every_variant(artifact):
    session = inlay.InferenceSession(artifact)
    session.disable_fallback()
    assert [variant._enable_fallback for variant in variants_of(session)] == [False] * len(BATCHES)
    session.enable_fallback()
    assert [variant._enable_fallback for variant in variants_of(session)] == [True] * len(BATCHES)


def test_a_vector_of_values_is_run_by_the_variant_that_takes_it(tmp_path, artifact):
    session, feed = inlay.InferenceSession(artifact), feed_of(3)
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(feed["x"])._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    output = session.get_outputs()[0].name
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, [output], fetches, [cpu])
    assert_allclose(fetches[0].numpy(), stock.on_cpu(tmp_path / "model.onnx", feed)[0], atol=1e-5)
