"""Folders that need care: pruned heads, rotary tables that change, and tokens to pad with."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_inlay as inlay
from onnx_inlay.llm.config import read_decoder
from onnx_inlay.llm.network import read_network
from onnx_inlay.llm.tokens import padding_id
from tests.support import stock
from tests.support.chat import simulation
from tests.support.cpu_target import CpuTarget
from tests.support.decoders import IDS, VOCABULARY, source_logits, write_decoder

CHUNK = 8
pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def folder(tmp_path):
    return write_decoder(tmp_path / "chat")


def insert(folder, position, nodes, constants, change):
    """Add nodes to the folder's model, after `change` has rewired its graph."""
    model = onnx.load(folder / "model.onnx")
    change(model.graph)
    old = list(model.graph.node)
    del model.graph.node[:]
    model.graph.node.extend([*old[:position], *nodes, *old[position:]])
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in constants.items())
    onnx.save(model, folder / "model.onnx")


def network_of(folder, context=32):
    return read_network(read_decoder(folder, context, CHUNK))


def prune_head(folder, nodes, constants):
    """Put nodes from "hidden" to "last" before the head."""

    def change(graph):
        graph.node[-2].output[0], graph.node[-1].input[0] = "hidden", "last"

    insert(folder, -1, nodes, constants, change)


def test_a_pruned_head_scores_every_token_as_the_whole_one_does(folder):
    whole = source_logits(folder, IDS[:32])
    nodes = [
        helper.make_node("Gather", ["hidden", "end"], ["row"], axis=1),
        helper.make_node("Unsqueeze", ["row", "axis"], ["last"]),
    ]
    prune_head(folder, nodes, {"end": np.array(-1), "axis": np.array([1])})
    with simulation(folder, IDS[:32], chunk=CHUNK) as pruned:
        assert stock.snr([whole[pruned.whole.places]], [pruned.whole.logits]) > 45


def test_a_head_that_is_pruned_in_another_way_is_refused(folder):
    nodes = [helper.make_node("Slice", ["hidden", "start", "end", "axis"], ["last"])]
    numbers = {"start": np.array([-1]), "end": np.array([1 << 30]), "axis": np.array([1])}
    prune_head(folder, nodes, numbers)
    with pytest.raises(inlay.ModelError, match="without prune_lm_head"):
        inlay.plan(folder, CpuTarget())


@pytest.mark.parametrize(
    ("op_type", "operands", "number"),
    [
        ("Greater", ["length", "number"], 64),
        ("GreaterOrEqual", ["length", "number"], 65),
        ("Less", ["length", "number"], 65),
        ("Less", ["number", "length"], 64),
    ],
)
def test_a_context_past_a_change_of_rotary_table_is_refused(folder, op_type, operands, number):
    def table(name):
        value = numpy_helper.from_array(np.ones((128, 8), "f"))
        node = helper.make_node("Constant", [], [name], value=value)
        return helper.make_graph([node], name, [], [onnx.ValueInfoProto(name=name)])

    def change(graph):
        next(n for n in graph.node if n.op_type == "GroupQueryAttention").input[7] = "cos"

    branches = {"then_branch": table("one"), "else_branch": table("other")}
    nodes = [
        helper.make_node("Shape", ["attention_mask"], ["shape"]),
        helper.make_node("Gather", ["shape", "axis"], ["length"]),
        helper.make_node(op_type, operands, ["choice"]),
        helper.make_node("If", ["choice"], ["cos"], **branches),
    ]
    insert(folder, 0, nodes, {"axis": np.array(1), "number": np.array(number)}, change)
    network_of(folder, context=64)
    with pytest.raises(inlay.InputError, match="Pass --context 64 or less"):
        network_of(folder, context=72)


def padding_with(folder, special, files=(), **model):
    """Choose for a tokenizer that uses every id, of which the last are these special tokens."""
    words = [*(chr(32 + index) for index in range(VOCABULARY - len(special))), *special]
    ids = {word: index for index, word in enumerate(words)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": ids[word], "content": word, "special": True, **flags} for word in special]
    model |= {"type": "BPE", "vocab": ids, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": added, "model": model}
    for name, content in {"tokenizer.json": tokenizer, **dict(files)}.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return words[padding_id(read_decoder(folder, None, None))]


def test_an_id_that_no_text_gives_is_the_best_padding(folder):
    words = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    assert padding_id(read_decoder(folder, None, None)) not in words.values()


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "{{ text }}<turn>"},
        {"chat_template.json": {"chat_template": "<turn>"}},
        {"tokenizer_config.json": {"chat_template": "<turn>", "extra_special_tokens": ["<spare>"]}},
        {"tokenizer_config.json": {"chat_template": "{{ eos_token }}", "eos_token": "<turn>"}},
    ],
)
def test_the_padding_is_no_token_of_the_template(folder, files):
    assert padding_with(folder, ["<spare>", "<turn>"], files) == "<spare>"


def test_a_word_is_never_the_padding(folder):
    with pytest.raises(inlay.ModelError, match="genai needs one to pad with"):
        padding_with(folder, [])


def test_the_unknown_token_pads_only_if_no_text_gives_it(folder):
    assert padding_with(folder, ["<unk>"], unk_token="<unk>", byte_fallback=True) == "<unk>"
    with pytest.raises(inlay.ModelError, match="genai needs one to pad with"):
        padding_with(folder, ["<unk>"], unk_token="<unk>")
