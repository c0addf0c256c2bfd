"""No command replaces what it reads, or a file that nobody named to it."""

import os

import pytest

import onnx_inlay as inlay
from onnx_inlay.artifact.overwriting import protecting
from onnx_inlay.artifact.publishing import staged_model
from onnx_inlay.llm.companions import staged_folder
from onnx_inlay.llm.config import read_decoder
from tests.support.compiling import command
from tests.support.cpu_target import CpuTarget
from tests.support.decoders import write_decoder
from tests.support.nets import Net, dense_model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "score.py").write_text("def score(*_):\n    return 1.0\n")
    return dense_model(tmp_path, save_as_external_data=True, location="weights")[0]


@pytest.mark.parametrize("keyword", ["output", "save_graph"])
@pytest.mark.parametrize("path", ["new/../model.onnx", "new/../weights", "score.py", "link.onnx"])
def test_an_input_is_kept_however_it_is_spelt(tmp_path, model, keyword, path):
    os.link(model, "link.onnx")
    before, paths = contents(tmp_path), {"output": "out.onnx", keyword: path}
    with pytest.raises(inlay.OutputError, match="also an input"):
        inlay.compile(model, target=CpuTarget(), metric="score.py:score", **paths)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("path", ["out/", "out/.", "out/.."])
def test_a_folders_path_is_not_taken_for_a_files(tmp_path, model, path):
    with pytest.raises(inlay.OutputError, match="it is a folder"):
        inlay.compile(model, path, CpuTarget())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", [["compile", "--soc", "SM8750"], ["convert"], ["run"]])
def test_the_commands_keep_a_final_slash(model, arguments):
    assert "it is a folder" in command(*arguments, model, "-o", "out/", status=1).stderr


def test_two_outputs_cannot_be_one_file(model):
    with pytest.raises(inlay.OutputError, match="written twice"):
        inlay.compile(model, "out.onnx", CpuTarget(), save_graph="new/../out.onnx")


def test_a_side_file_does_not_replace_an_input(tmp_path):
    (kept := tmp_path / "side").write_text("mine")
    with (  # noqa: PT012
        protecting([kept]),
        pytest.raises(inlay.OutputError, match="also an input"),
        staged_model(tmp_path / "out.onnx") as path,
    ):
        path.write_bytes(b"")
        path.with_name("side").write_text("theirs")
    assert contents(tmp_path) == {"side": b"mine"}


@pytest.mark.usefixtures("in_process")
def test_a_further_variant_replaces_only_a_compiled_model(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.dense(net.input(declared=("batch", 64))))
    output, flags = tmp_path / "out.onnx", {"dims": {"batch": [1, 2]}, "verify": False}
    inlay.compile(model, output, CpuTarget(), **flags)
    inlay.compile(model, output, CpuTarget(), **flags)
    (tmp_path / "out.batch-2.onnx").write_bytes(model.read_bytes())
    before = contents(tmp_path)
    with pytest.raises(inlay.OutputError, match=r"out\.batch-2\.onnx would be replaced"):
        inlay.compile(model, output, CpuTarget(), **flags)
    assert contents(tmp_path) == before


@pytest.fixture
def chat(tmp_path):
    folder = write_decoder(tmp_path / "chat")
    for name in (".env", "README.md", "LICENSE", "chat_template.jinja", "train.py"):
        (folder / name).write_text(f"the model's {name}")
    (tmp_path / "project").mkdir()
    return folder


def publish(source, output):
    """Write a folder as a compile does, with the source's model in place of a compiled one."""
    with staged_folder(read_decoder(source, None, None), output / "model.onnx") as path:
        for name in ("model.onnx", "genai_config.json"):
            path.with_name(name).write_bytes((source / name).read_bytes())


def test_a_genai_folder_ships_only_what_genai_reads_and_the_licence(tmp_path, chat):
    (readme := tmp_path / "project/README.md").write_text("mine")
    publish(chat, readme.parent)
    needed = {"model.onnx", "genai_config.json", "tokenizer.json", "chat_template.jinja"}
    assert contents(readme.parent).keys() == {*needed, "LICENSE", "README.md"}
    assert readme.read_text() == "mine"


@pytest.mark.parametrize("name", ["LICENSE", "tokenizer.json", "genai_config.json", "model.onnx"])
@pytest.mark.parametrize("was_compiled", [False, True])
def test_a_genai_folder_replaces_no_file_of_the_users(tmp_path, chat, name, was_compiled):
    project = tmp_path / "project"
    if was_compiled:
        publish(chat, project)
    (project / name).write_text("mine")
    before = contents(project)
    with pytest.raises(inlay.OutputError, match=f"{name} would be replaced"):
        publish(chat, project)
    assert contents(project) == before


def test_a_genai_folder_replaces_an_earlier_one_and_leaves_no_stale_template(tmp_path, chat):
    publish(chat, project := tmp_path / "project")
    (chat / "LICENSE").write_text("newer")
    (chat / "chat_template.jinja").unlink()
    publish(chat, project)
    assert (project / "LICENSE").read_text() == "newer"
    assert not (project / "chat_template.jinja").exists()
