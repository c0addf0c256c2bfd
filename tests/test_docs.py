"""The manual's Python examples run, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import click
import numpy as np
import pytest

import onnx_inlay as inlay
from onnx_inlay.cli import inlay as cli
from tests.support.compiling import CHIP, command
from tests.support.nets import Net

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLES = {
    path: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for path, text in PAGES.items()
}


@pytest.mark.plugin
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLES[page] and page != TUTORIAL],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_a_pages_examples_run(tmp_path, page, workplace):
    shutil.copytree(workplace, tmp_path, dirs_exist_ok=True)
    run_python(page, tmp_path)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """With the files that the pages name."""
    folder, net = tmp_path_factory.mktemp("workplace"), Net()
    x = net.dense(net.Tanh(net.dense(net.input((1, 64), declared=("batch_size", 64)))))
    np.savez(folder / "sample.npz", **net.feed)
    (folder / "samples").mkdir()
    for number in range(3):
        np.savez(folder / f"samples/{number}.npz", x=net.normal(1, 64))
    quickly = {"inputs": net.feed, "verify": False, "speed": "off", "cache": False}
    inlay.compile(net.save(folder, x), folder / "out/model.onnx", CHIP, **quickly)
    return folder


def run_python(page, folder):
    (folder / "example.py").write_text("\n".join(EXAMPLES[page]), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGES[page], re.M | re.S)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("inlay ")]


def stand_in_for_minilm(folder):
    """The same inputs and output. The real model takes minutes."""
    net, shape = Net(), ("batch_size", "sequence_length")
    names = "input_ids", "attention_mask", "token_type_ids"
    ids, *_ = (net.input(name=name, value=np.ones((1, 4), int), declared=shape) for name in names)
    net.Tanh(net.dense(net.Gather(net.normal(100, 64), ids)))
    net.nodes[-1].output[0] = "last_hidden_state"
    net.save(folder, "last_hidden_state", name="minilm.onnx")
    (folder / "samples").mkdir()
    for length, file in enumerate(["new", "samples/0", "samples/1", "samples/2"], 20):
        ones = np.ones((1, length), np.int64)
        feed = dict.fromkeys(names, ones) | {ids: net.random.integers(100, size=ones.shape)}
        np.savez(folder / f"{file}.npz", **feed)
    shutil.copy(ROOT / "examples/scores.py", folder)


@pytest.mark.plugin
def test_the_tutorial_can_be_followed(tmp_path):
    if os.environ.get("INLAY_REAL_TUTORIAL"):
        subprocess.run([sys.executable, "-m", "examples.sentences", tmp_path], cwd=ROOT, check=True)
    else:
        stand_in_for_minilm(tmp_path)
    refused, *others = commands_in(TUTORIAL)
    assert "--up-to" in command(*refused, status=1, cwd=tmp_path).stderr
    printed = [command(*arguments, cwd=tmp_path).stdout for arguments in others]
    assert printed[-1].startswith("Verified")
    run_python(TUTORIAL, tmp_path)


def test_every_command_in_the_manual_is_understood():
    for arguments in (each for page in PAGES for each in commands_in(page)):
        name, *rest = takewhile(lambda word: word != ">", arguments)
        parser = cli.commands[name].make_parser(click.Context(cli.commands[name]))
        _, left_over, _ = parser.parse_args(rest)
        assert name == "cache" or not left_over


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
            linked = (page.parent / target).resolve() if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.M)
            anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert anchor in {"", *anchors}, f"{page.name} links to {target}#{anchor}"
    assert all(
        f"(docs/{page.name})" in PAGES[ROOT / "README.md"] for page in ROOT.glob("docs/*.md")
    )
