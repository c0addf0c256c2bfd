"""A decoder's pieces give the source's scores, for every kind of attention and precision."""

import numpy as np
import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay.llm import conversation, layout, weights
from onnx_inlay.llm.attention import FORMS
from onnx_inlay.llm.config import read_decoder
from onnx_inlay.llm.conversation import Model, Pass
from onnx_inlay.llm.network import read_network
from tests.support import stock
from tests.support.chat import simulation
from tests.support.compiling import cpu_ops
from tests.support.cpu_target import CpuTarget
from tests.support.decoders import IDS, source_logits, write_decoder
from tests.support.nets import Net

pytestmark = pytest.mark.usefixtures("in_process")
TEXT = IDS[:48]
KINDS = [
    {},
    {"packed": True, "local_window_size": 5},
    {"softcap": 2.0, "scale": 0.4},
    {"rotary_interleaved": 1, "biased": True},
    {"rotates_apart": True},
    {"key_offset": 60.0},
]


def score(folder, found, ids=TEXT):
    return stock.snr([source_logits(folder, ids)[found.places]], [found.logits])


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("quantize", "least_db"), [(None, 45), ("w8a16", 28)])
def test_every_token_scores_as_in_the_source_up_to_the_last_place(
    tmp_path, kind, quantize, least_db
):
    folder = write_decoder(tmp_path / "chat", layers=2, **kind)
    with simulation(folder, TEXT, quantize=quantize) as simulated:
        last = [Pass(start, 8, 8) for start in range(0, 40, 8)]
        last += [Pass(place, 1, 1) for place in range(40, 48)]
        assert score(folder, simulated.whole) > least_db
        assert score(folder, simulated.scores(last, {}, "")) > least_db


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(("quantize", "least_db"), [(None, 45), ("w8a16", 28)])
def test_every_form_of_attention_gives_the_same(tmp_path, form, quantize, least_db):
    folder = write_decoder(tmp_path / "chat", local_window_size=11)
    with simulation(folder, TEXT, quantize=quantize) as simulated:
        network = simulated.design.network
        files = layout.files(network, form, form)
        others = {file.label: Model(simulated.model(file), "simulation") for file in files}
        passes = conversation.to_the_end(network.decoder, len(TEXT))
        assert score(folder, simulated.scores(passes, others, "")) > least_db


@pytest.mark.parametrize("chunk", [2, 16, 48])
def test_a_chunk_may_be_of_any_share_of_the_context(tmp_path, chunk):
    folder = write_decoder(tmp_path / "chat", layers=5)
    with simulation(folder, TEXT, chunk) as simulated:
        assert score(folder, simulated.whole) > 45


def test_a_stream_that_would_overflow_fp16_is_scaled_down(tmp_path):
    folder = write_decoder(tmp_path / "chat", layers=2, gain=1e5, biased=True)
    with simulation(folder, TEXT) as simulated:
        assert score(folder, simulated.whole) > 40


def test_attention_that_the_npus_form_lacks_stays_on_the_cpu(tmp_path):
    folder = write_decoder(tmp_path / "chat", smooth_softmax=1)
    with simulation(folder, TEXT, quantize="w8a16") as simulated:
        assert not simulated.design.spells_attention
        assert score(folder, simulated.whole) > 28
    with pytest.raises(inlay.InputError, match="has the attribute smooth_softmax"):
        inlay.plan(folder, CpuTarget(), attention="npu")


def test_layers_are_grouped_evenly(tmp_path):
    network = read_network(read_decoder(write_decoder(tmp_path / "chat", layers=9), None, None))
    assert layout.pieces(network) == [range(3), range(3, 6), range(6, 9)]


def test_the_plan_names_the_users_nodes_and_heeds_a_pin(tmp_path):
    folder = write_decoder(tmp_path / "chat")
    names = [node.name for node in onnx.load(folder / "model.onnx").graph.node]
    plan = inlay.plan(folder, CpuTarget(), cpu=names[-1])
    assert [node.name for node in plan.nodes] == names
    assert cpu_ops(plan) == {"Gather", "MatMul"}
    assert plan.nodes[-1].reason == f"pinned by --cpu {names[-1]}"


@pytest.mark.parametrize(("min_snr", "chosen"), [(None, "w4a16"), (27, "w8a16"), (45, "fp16")])
def test_auto_takes_the_fastest_precision_that_will_do(tmp_path, min_snr, chosen):
    folder = write_decoder(tmp_path / "chat", gain=3.0)
    plan = inlay.plan(folder, CpuTarget(), quantize="auto", min_snr=min_snr)
    assert plan.precision.chosen == chosen


def test_blocks_keep_to_lpbq_and_make_up_for_their_errors():
    net = Net()
    matrix = net.normal(256, 24) * net.random.uniform(0.2, 1, (8, 24)).repeat(32, 0).astype("f")
    matrix[:, 0] = 0
    mixing = net.normal(32, 256)
    seen, unseen = (net.normal(2048, 32) @ mixing + net.normal(2048, 256) for _ in range(2))
    inputs = weights.Inputs(256)
    inputs.add(seen)
    steps, scales = weights.by_block(matrix, inputs.feedback())
    levels = 16 * scales / scales.max(axis=1, keepdims=True)
    np.testing.assert_allclose(levels, levels.round().clip(1), rtol=1e-5)
    sizes = {"K": 256, "N": 24, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    y = net.MatMulNBits(net.input(value=unseen), steps, scales, **sizes)
    product = stock.on_cpu(net.model(y).SerializeToString(), net.feed)
    blocks = matrix.reshape(8, 32, 24)
    step = abs(blocks).max(axis=1, keepdims=True) / 7 + 1e-9
    nearest = (np.rint(blocks / step) * step).reshape(256, 24)
    exact = [unseen @ matrix]
    assert stock.snr(exact, product) > stock.snr(exact, [unseen @ nearest]) + 6
