"""A slip in a size is refused before it takes memory or time."""

import time
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import onnx_inlay as inlay
from onnx_inlay.cli.compile import compile as compile_command
from onnx_inlay.compiler.execution.devices import open_devices
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.measure import single_run
from tests.support.cpu_target import CpuTarget
from tests.support.decoders import write_decoder
from tests.support.nets import Net


@pytest.fixture
def model(tmp_path):
    net = Net()
    return net.save(tmp_path, net.Abs(net.input((1, 4), declared=("length", 4))))


def write_header(file, shape):
    """Write an array's header without its data, so that reading the data would fail."""
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"length": 2**28 + 1}}, "limit for one value is 4 GiB"),
        ({"shapes": {"x": [2**30, 4]}}, "limit for one value is 4 GiB"),
        ({"dims": {"length": 2**31}}, "limit of 2,147,483,647"),
        ({"up_to": {"length": 2**24 + 1}}, "limit of 16,777,216"),
        ({"dims": {"length": list(range(1, 66))}}, "limit of 64"),
        ({"up_to": {"length": list(range(1, 66))}}, "limit of 64"),
        ({"inputs": [{"x": np.ones((n, 4), "f")} for n in range(1, 66)]}, "limit of 64"),
        ({"dims": {"length": 1}, "jobs": 65}, "--jobs is 65, past the limit of 64"),
    ],
)
def test_a_size_past_its_limit_is_refused_with_the_limit(tmp_path, model, options, message):
    with pytest.raises(inlay.InputError, match=message):
        inlay.compile(model, tmp_path / "out.onnx", CpuTarget(), **options)


def test_sizes_at_their_limits_are_taken(model):
    assert len(read_jobs(model, {"length": list(range(1, 65))}, None, None)) == 64
    assert len(read_jobs(model, {"length": 2**28}, None, None)) == 1


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("keyword", ["dims", "up_to"])
def test_a_value_inside_the_model_is_limited_too(tmp_path, keyword):
    net = Net()
    x = net.input((1, 4), declared=("length", 4))
    model = net.save(tmp_path, net.ReduceSum(net.MatMul(x, net.Transpose(x))))
    with pytest.raises(inlay.InputError, match=r"MatMul has the shape \[100000, 100000\]"):
        inlay.plan(model, CpuTarget(), **{keyword: {"length": 100_000}})


@pytest.mark.usefixtures("in_process")
def test_a_value_is_limited_when_the_model_computes_its_shape(tmp_path):
    net = Net(opset=11)
    x = net.input((1, 4), declared=("length", 4))
    rows = net.Unsqueeze(net.Gather(net.Shape(x), np.int64(0)), axes=[0])
    column = net.Reshape(x, net.Concat(net.Mul(rows, np.int64([4])), np.int64([1]), axis=0))
    model = net.save(tmp_path, net.ReduceSum(net.Add(column, net.Transpose(column))))
    with pytest.raises(inlay.InputError, match=r"Add has the shape \[400000, 400000\]"):
        inlay.plan(model, CpuTarget(), dims={"length": 100_000})


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_a_feed_is_refused_by_its_header(tmp_path, model, suffix):
    feed, shape = tmp_path / f"feed{suffix}", (2**30, 4)
    if suffix == ".npy":
        with feed.open("wb") as file:
            write_header(file, shape)
    else:
        with zipfile.ZipFile(feed, "w") as archive, archive.open("x.npy", "w") as file:
            write_header(file, shape)
    with pytest.raises(inlay.InputError, match="17,179,869,184 bytes"):
        read_jobs(model, None, None, feed)
    with pytest.raises(inlay.InputError, match="17,179,869,184 bytes"):
        single_run.run(model, feed)


def test_a_feed_of_the_wrong_shape_is_refused_before_its_data_is_read(tmp_path, model):
    with (feed := tmp_path / "feed.npy").open("wb") as file:
        write_header(file, (1000, 5))
    with pytest.raises(inlay.InputError, match=r"1000, 5"):
        read_jobs(model, None, None, feed)


def test_a_large_folder_is_sampled_from_end_to_end_and_a_named_feed_is_kept(tmp_path, model):
    (folder := tmp_path / "feeds").mkdir()
    for number in range(1100):
        np.save(folder / f"{number:04}.npy", np.full((1, 4), number, "f"))
    (job,) = read_jobs(model, None, None, [folder, folder / "0001.npy"])
    numbers = [feed["x"][0, 0] for feed in job.feeds]
    assert (len(numbers), numbers[0], numbers[-2:]) == (65, 0, [1099, 1])
    assert "Of the 1,100 feeds in feeds, only 1,024 were opened" in job.notes[0]


def test_a_context_is_limited_whatever_the_model_takes(tmp_path):
    folder = write_decoder(tmp_path / "chat")
    config = folder / "genai_config.json"
    config.write_text(config.read_text().replace("128", str(2**30)))
    with pytest.raises(inlay.InputError, match="--context is 262,144, past the limit of 131,072"):
        inlay.plan(folder, CpuTarget(), context=2**18)


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--dim", "length=1,024", "Write length=1024"),
        ("--dim", "length=10,000", "Write length=10000"),
        ("--up-to", "length=4,096", "Write length=4096"),
        ("--dim", "length=" + "9" * 5000, "past every limit"),
    ],
)
def test_a_misspelt_number_is_a_usage_error(flag, text, message):
    result = CliRunner().invoke(compile_command, ["in.onnx", "-o", "out.onnx", flag, text])
    assert result.exit_code == 2
    assert message in result.output


def test_the_timeout_binds_the_cpu_too():
    with (
        open_devices(CpuTarget(), False, 0.5, 1) as devices,
        pytest.raises(inlay.CompileError, match=r"too long on the CPU.*Raise --timeout"),
    ):
        devices.cpu.call(time.sleep, 60)


@pytest.mark.usefixtures("in_process")
def test_the_advice_to_bound_another_dimension_can_be_pasted(tmp_path):
    net = Net()
    x, y = (net.input((2, 4), name, declared=(f"{name} rows", 4)) for name in "xy")
    model = net.save(tmp_path, net.Add(x, y))
    with pytest.raises(inlay.InputError, match="--up-to 'y rows=N'"):
        inlay.plan(model, CpuTarget(), inputs=net.feed, up_to={"x rows": 8})
