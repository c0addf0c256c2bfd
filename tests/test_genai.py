"""A genai folder in, and one out that stock onnxruntime-genai generates with."""

import json

import pytest

import onnx_inlay as inlay
from onnx_inlay.compiler.execution.emulation import affordable_passes
from tests.support import stock
from tests.support.compiling import CHIP, command
from tests.support.cpu_target import CpuTarget
from tests.support.decoders import IDS, VOCABULARY, logits_from_genai, write_decoder
from tests.support.faulty import WrongKernel
from tests.support.nets import Net

PROMPTS = 64, 45, "5+1+20"


@pytest.fixture
def source(tmp_path):
    return write_decoder(tmp_path / "chat")


@pytest.mark.plugin
@pytest.mark.parametrize(
    ("flags", "partitions", "least_db"),
    [
        (["--quantize", "w8a16"], 2, 28),
        pytest.param([], 2, 40, marks=pytest.mark.slow),
        pytest.param(["--quantize", "w4a16"], 2, 13, marks=pytest.mark.slow),
        pytest.param(["--attention", "cpu"], 3, 40, marks=pytest.mark.slow),
    ],
)
def test_stock_genai_runs_the_moved_folder_in_turns_of_any_length(
    tmp_path, source, flags, partitions, least_db
):
    flags = *flags, "--soc", "X Elite", "--context", "128", "--json"
    plan = json.loads(command("compile", source, "-o", tmp_path / "out", *flags).stdout)
    assert plan["verification"]["status"] == "verified"
    assert [variant["npu_partitions"] for variant in plan["variants"]] == [partitions] * 2
    assert 0 < plan["chat"]["step_us"] < plan["chat"]["prompt_us"]
    assert (plan["chat"]["decode_tokens_per_s"] is None) == ("cpu" in flags)
    advised = any("--attention npu" in blocker["next_step"] for blocker in plan["blockers"])
    assert advised == ("cpu" in flags)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in moved.iterdir())
    assert (moved / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    # The padding token is in the middle of a chunk, and at the end of one that is not the last.
    ids = [VOCABULARY - 1 if place in (2, 31) else each for place, each in enumerate(IDS)]
    logits = (logits_from_genai(folder, PROMPTS, ids) for folder in (source, moved))
    assert stock.snr(*logits) > least_db


@pytest.mark.plugin
@pytest.mark.slow
def test_verify_tells_a_folder_from_that_of_another_model(tmp_path, source):
    inlay.compile(source, tmp_path / "out", CHIP, speed="off")
    assert "Verified" in command("verify", tmp_path / "out", "--source", source).stdout
    other = write_decoder(tmp_path / "other", gain=3.0)
    assert "FAILED" in command("verify", tmp_path / "out", "--source", other, status=1).stdout


@pytest.mark.plugin
@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "w8a16"])
def test_a_wrong_kernel_is_found_and_repaired(tmp_path, source, quantize):
    target, out = WrongKernel("Sub", "Add"), tmp_path / "out"
    plan = inlay.compile(source, out, target, speed="off", quantize=quantize, prompt_chunk=8)
    assert plan.repairs
    assert stock.snr(*(logits_from_genai(folder, ["5+9"]) for folder in (source, out))) > 28


@pytest.mark.plugin
@pytest.mark.slow
def test_each_piece_shares_one_binary_between_its_prompt_and_its_step(tmp_path):
    source, out = write_decoder(tmp_path / "chat", layers=5), tmp_path / "out"
    plan = inlay.compile(source, out, CHIP, speed="off", share_weights=True)
    assert "stood in" in plan.verification.reason
    assert len([*out.glob("*.bin")]) == plan.chat.pieces + 1 == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 4096}, "from 2 to 128 tokens"),
        ({"context": 100, "prompt_chunk": 32}, "divide --context 100"),
        ({"quantize": "w8a8"}, "Give w8a16, w4a16 or auto"),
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


@pytest.mark.parametrize(
    ("effort", "seconds", "count"),
    [
        ("normal", 1, 8),
        ("normal", 30, 4),
        ("normal", 900, 2),
        ("quick", 30, 1),
        ("thorough", 900, 8),
    ],
)
def test_a_slow_model_has_fewer_passes_emulated(effort, seconds, count):
    assert affordable_passes(effort, [seconds] * 8) == count
