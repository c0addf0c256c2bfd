"""The config and the texts that a genai folder is compiled with, as people really save them."""

import json

import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.llm.config import read_decoder
from onnx_inlay.llm.network import read_network
from onnx_inlay.llm.texts import read_texts, text_files
from tests.support.decoders import VOCABULARY, write_decoder

TEXT = "".join(f"Line {number} says little.\n" for number in range(400))


@pytest.fixture
def folder(tmp_path):
    return write_decoder(tmp_path / "chat")


def texts(folder, *inputs):
    return read_texts(read_decoder(folder, None, None), text_files(inputs), VOCABULARY - 1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.vocab_size", None),
        ("model.context_length", "long"),
        ("model.eos_token_id", [{}]),
        ("model.decoder.head_size", -4),
        ("model.decoder.filename", 3),
        ("model.decoder.num_hidden_layers", 10**9),
        ("model.decoder.num_hidden_layers", 2),
        ("model.decoder.num_key_value_heads", 4),
        ("model.decoder.inputs.past_key_names", "past.key"),
        ("model.decoder.outputs.logits", "scores"),
        ("search", []),
    ],
)
def test_an_error_in_the_config_names_its_key(folder, key, value):
    section = config = json.loads((folder / "genai_config.json").read_text())
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    del section[last]
    section |= {} if value is None else {last: value}
    (folder / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(inlay.ModelError, match=key):
        read_network(read_decoder(folder, None, None))


def test_text_from_windows_in_a_folder_reads_as_the_clean_file_does(tmp_path, folder):
    (clean := tmp_path / "clean.txt").write_text(TEXT)
    (saved := tmp_path / "texts").mkdir()
    (saved / "NOTES.TXT").write_text(TEXT, "utf-8-sig", newline="\r\n")
    (saved / ".DS_Store").write_bytes(b"\0\1")
    np.testing.assert_equal(texts(folder, saved)[:2], texts(folder, clean)[:2])


def test_the_text_that_judges_is_not_calibrated_on(tmp_path, folder):
    (file := tmp_path / "text.txt").write_text("a" * 8000 + "b" * 512)
    found = texts(folder, file)
    assert set(found.held_out) == {ord("b") - 32}
    assert set(found.samples.ravel()) == {ord("a") - 32}


def test_a_short_text_is_topped_up(tmp_path, folder):
    (file := tmp_path / "text.txt").write_text(TEXT[:200])
    found = texts(folder, file)
    assert found.samples.size == 4096
    assert "also read our own text" in found.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [(TEXT.encode("utf-16"), "not text in UTF-8"), (b"PK\3\4\0", "not text"), (b"Hi", "only 2")],
    ids=["utf-16", "archive", "short"],
)
def test_what_is_no_text_is_refused(tmp_path, folder, content, message):
    (file := tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(inlay.InputError, match=message):
        texts(folder, file)
