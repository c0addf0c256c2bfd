"""A genai folder in, and one out that stock onnxruntime-genai generates with."""

import json

import pytest

import onnx_inlay as inlay
from tests.support import stock
from tests.support.compiling import CHIP, command
from tests.support.cpu_target import CpuTarget
from tests.support.decoders import logits_from_genai, write_decoder
from tests.support.nets import Net

PROMPTS = 32, 45, "5+1+20"


@pytest.fixture
def source(tmp_path):
    return write_decoder(tmp_path / "chat")


@pytest.mark.plugin
@pytest.mark.parametrize(
    ("attention", "partitions"), [("npu", 1), pytest.param("cpu", 2, marks=pytest.mark.slow)]
)
def test_stock_genai_runs_the_moved_folder_in_turns_of_any_length(
    tmp_path, source, attention, partitions
):
    flags = "--soc", "SM8750", "--context", "128", "--attention", attention, "--json"
    plan = json.loads(command("compile", source, "-o", tmp_path / "out", *flags).stdout)
    assert [variant["npu_partitions"] for variant in plan["variants"]] == [partitions] * 2
    decoding = plan["verification"]["decoding"]
    assert decoding["agreeing"] > 0.9 * decoding["tokens"]
    advised = any("--attention npu" in blocker["next_step"] for blocker in plan["blockers"])
    assert advised == (attention == "cpu")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in moved.iterdir())
    assert (moved / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert stock.snr(logits_from_genai(source, PROMPTS), logits_from_genai(moved, PROMPTS)) > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 4096}, "from 2 to 128 tokens"),
        ({"context": 100, "prompt_chunk": 32}, "divide --context 100"),
        ({"dims": {"batch": 1}}, "takes --context and --prompt-chunk"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tmp_path, source, options, message):
    with pytest.raises(inlay.InputError, match=message):
        inlay.compile(source, tmp_path / "out", CHIP, **options)


def test_the_source_folder_is_not_overwritten(source):
    with pytest.raises(inlay.OutputError, match="also an input"):
        inlay.compile(source, source, CHIP)


@pytest.mark.usefixtures("in_process")
def test_freezing_a_growing_cache_warns(tmp_path):
    net = Net()
    past = net.input((1, 2, 7, 8), "past_key", declared=(1, 2, "length", 8))
    model = net.save(tmp_path, net.Concat(past, net.Tanh(net.input((1, 2, 1, 8))), axis=2))
    (note,) = inlay.plan(model, CpuTarget(), dims={"length": 7}).notes
    assert "serves one position" in note
