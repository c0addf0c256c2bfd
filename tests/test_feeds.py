"""Feeds as people save them."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_equal

import onnx_inlay as inlay
from onnx_inlay.compiler.jobs import read_jobs
from tests.support.nets import Net

X, Y = np.float32([[1, 2]]), np.int32([[3, 4]])


def read(folder, inputs, **declared):
    net = Net()
    names = [net.input(name=name, value=value) for name, value in declared.items()]
    (job,) = read_jobs(net.save(folder, *map(net.Abs, names)), None, None, inputs)
    return job


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez, "a.npz")])
def test_an_array_without_a_name_serves_a_model_with_one_input(tmp_path, save, name):
    save(tmp_path / name, X)
    assert_equal(read(tmp_path, tmp_path / name, x=X).feeds, [{"x": X}])
    with pytest.raises(inlay.InputError, match=r"does not name its arrays.*'x', 'y'"):
        read(tmp_path, tmp_path / name, x=X, y=Y)


def test_a_folder_of_feeds(tmp_path):
    (folder := tmp_path / "feeds").mkdir()
    with pytest.raises(inlay.InputError, match="holds no"):
        read(tmp_path, folder, x=X)
    np.save(folder / "1.npy", X)
    np.savez(folder / "2.npz", x=2 * X)
    (folder / "notes.txt").write_text("not a feed")
    assert_equal(read(tmp_path, folder, x=X).feeds, [{"x": X}, {"x": 2 * X}])


def test_a_feed_in_a_folder_is_never_overwritten(tmp_path):
    np.save(feed := tmp_path / "feed.npy", X)
    model = read(tmp_path, tmp_path, x=X).source.path
    with pytest.raises(inlay.OutputError, match="also an input"):
        inlay.compile(model, feed, inlay.Qnn(69), inputs=tmp_path)


def test_onnxs_test_data_by_name_or_by_position(tmp_path):
    for number, names in enumerate((["x", "y"], ["", ""])):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        for position, (name, value) in enumerate(zip(names, (X, Y), strict=True)):
            tensor = onnx.numpy_helper.from_array(value + number, name)
            onnx.save_tensor(tensor, folder / f"input_{position}.pb")
    expected = [{"x": X, "y": Y}, {"x": X + 1, "y": Y + 1}]
    assert_equal(read(tmp_path, tmp_path, x=X, y=Y).feeds, expected)
    assert_equal(read(tmp_path, folder, x=X, y=Y).feeds, expected[1:])


def test_numpys_default_types_are_cast_with_a_note(tmp_path):
    job = read(tmp_path, {"x": np.float64(X), "y": np.int64(Y)}, x=X, y=Y)
    assert [value.dtype for value in job.feeds[0].values()] == [X.dtype, Y.dtype]
    assert job.notes == [
        "The feed's 'x' was cast from float64 to float32.",
        "The feed's 'y' was cast from int64 to int32.",
    ]


@pytest.mark.parametrize(
    ("declared", "given"), [(Y, np.int64(Y) << 40), (X, np.float64(X) * 1e300), (X, np.uint8(X))]
)
def test_a_cast_that_would_change_the_meaning_is_refused(tmp_path, declared, given):
    with pytest.raises(inlay.InputError, match=f"'x' is {given.dtype}"):
        read(tmp_path, {"x": given}, x=declared)
