"""The manual's Python examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_inlay as inlay
from tests.support.compiling import CHIP
from tests.support.nets import Net

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLES = {
    path: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for path, text in PAGES.items()
}


@pytest.mark.plugin
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLES[page]], ids=lambda page: page.name
)
def test_a_pages_examples_run(tmp_path, page):
    net = Net()
    x = net.dense(net.blocker(net.dense(net.input((1, 64), declared=("batch_size", 64)))))
    np.savez(tmp_path / "sample.npz", **net.feed)
    inlay.compile(net.save(tmp_path, x), tmp_path / "out/model.onnx", CHIP, inputs=net.feed)
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES[page]), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    for page, text in PAGES.items():
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(
        f"(docs/{page.name})" in PAGES[ROOT / "README.md"] for page in ROOT.glob("docs/*.md")
    )
