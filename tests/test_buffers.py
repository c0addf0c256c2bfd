"""Models given as buffers: borrowed, snapshotted or used for a moment."""

import gc
import mmap
from multiprocessing.shared_memory import SharedMemory

import onnxruntime as ort
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from tests.support import stock
from tests.support.nets import dense_model

DIRECTLY = "session.use_ort_model_bytes_directly"
FOR_INITIALIZERS = "session.use_ort_model_bytes_for_initializers"
UNPACKED = {"cache": False, "prepack": False}


@pytest.fixture
def case(tmp_path):
    model, feed = dense_model(tmp_path, width=256)
    return stock.as_ort(model), feed, stock.on_cpu(model, feed)


def with_entries(*names):
    options = ort.SessionOptions()
    for name in names:
        options.add_session_config_entry(name, "1")
    return options


def assert_right(session, feed, expected):
    assert stock.snr(expected, session.run(None, feed)) > 100


def test_read_only_buffers_are_borrowed_and_may_be_dropped(case):
    path, feed, expected = case
    with path.open("rb") as file:
        buffers = [path.read_bytes(), memoryview(path.read_bytes())]
        buffers.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    while buffers:
        session = inlay.InferenceSession(buffers.pop(), **UNPACKED)
        gc.collect()
        assert session.memory_report().borrowed_bytes == 2 * 256 * 256 * 4
        assert_right(session, feed, expected)


@pytest.mark.parametrize("options", [{}, {"cache": True}, UNPACKED])
@pytest.mark.parametrize("entries", [(), (DIRECTLY,)])
def test_a_writable_buffer_is_free_again_after_loading(case, entries, options):
    path, feed, expected = case
    buffer = bytearray(path.read_bytes())
    session = inlay.InferenceSession(buffer, with_entries(*entries), **options)
    buffer[:] = bytes(len(buffer))
    buffer.clear()
    assert_right(session, feed, expected)


def test_with_both_entries_the_callers_own_bytes_are_used_and_pinned(case):
    path, feed, expected = case
    buffer = bytearray(path.read_bytes())
    session = inlay.InferenceSession(buffer, with_entries(DIRECTLY, FOR_INITIALIZERS), **UNPACKED)
    assert_right(session, feed, expected)
    with pytest.raises(BufferError):
        buffer.clear()
    buffer[:] = bytes(len(buffer))
    assert not session.run(None, feed)[0].any()
    del session
    buffer.clear()


def test_shared_memory_is_released_with_the_session(case):
    path, feed, expected = case
    shared = SharedMemory(create=True, size=path.stat().st_size)
    shared.buf[: shared.size] = path.read_bytes()
    session = inlay.InferenceSession(shared.buf, with_entries(DIRECTLY, FOR_INITIALIZERS))
    assert_equal(session.run(None, feed), expected)
    del session
    shared.close()
    shared.unlink()


def test_a_failed_load_releases_the_buffer():
    buffer = bytearray(b"not a model")
    with pytest.raises(inlay.ModelError) as failure:
        inlay.InferenceSession(buffer, with_entries(DIRECTLY, FOR_INITIALIZERS))
    buffer.clear()
    assert "the model buffer" in str(failure.value)


def test_a_buffer_with_external_data_asks_for_base_dir(tmp_path):
    model, _ = dense_model(tmp_path, save_as_external_data=True, location="weights.bin")
    with pytest.raises(inlay.ModelError, match="base_dir="):
        inlay.InferenceSession(model.read_bytes())
