"""The readers, against the `onnx` package and under random damage."""

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal
from onnx.numpy_helper import to_array

from onnx_inlay.formats.source import Source
from tests import fuzz_readers
from tests.support import stock
from tests.support.nets import dense_model


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    return fuzz_readers.seeds(tmp_path_factory.mktemp("seeds"))


@pytest.mark.parametrize("convert", [lambda model: model, stock.as_ort])
def test_a_skeleton_points_at_the_weights_inside_the_file(tmp_path, convert):
    model, _ = dense_model(tmp_path, width=256)
    skeleton = Source.from_file(convert(model)).skeleton()
    assert len(skeleton.model) < 2000
    tensors = onnx.load_from_string(skeleton.model).graph.initializer
    found = {tensor.name: to_array(tensor, str(skeleton.folder)) for tensor in tensors}
    assert_equal(found, {t.name: to_array(t) for t in onnx.load(model).graph.initializer})


@settings(max_examples=600)
@given(data=st.data())
def test_damage_anywhere_raises_only_our_own_error(seeds, data):
    damaged = bytearray(data.draw(st.sampled_from(seeds)))
    near_an_end = st.integers(-1500, 1500)  # the weights in between are opaque
    for position, byte in data.draw(
        st.lists(st.tuples(near_an_end, st.integers(0, 255)), max_size=4)
    ):
        damaged[position % len(damaged)] = byte
    fuzz_readers.read(bytes(damaged))
