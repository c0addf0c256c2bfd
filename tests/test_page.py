"""The HTML report, in a real browser."""

import shutil
from dataclasses import replace

import pytest

import onnx_inlay as inlay
from onnx_inlay.report.page import page as render
from tests.support.compiling import CHIP, command
from tests.support.nets import Net, split_model
from tests.support.outside import unavailable

pytestmark = pytest.mark.plugin
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = "<script>document.title = 'run'</script><img src=x>"


@pytest.fixture
def tab():
    """Fails the test on any console error, and on any request for another file."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or unavailable("Chromium is not installed")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=OFFLINE) as browser,
    ):
        opened, errors, requests = browser.new_page(), [], []
        opened.on("console", lambda message: errors.append(message.text))
        opened.on("pageerror", errors.append)
        opened.on("request", lambda request: requests.append(request.url))
        yield opened
        assert (errors, len(requests)) == ([], 1)


def names(tab):
    return tab.locator("#rows td:first-child").all_text_contents()


def test_search_click_to_filter_and_a_hostile_name(tmp_path, tab):
    net = Net()
    x = net.dense(net.Sinh(net.Tanh(net.dense(net.input())), name=HOSTILE))
    command(
        "explain",
        net.save(tmp_path, x),
        "--soc",
        "69",
        "--no-rewrite",
        "--html",
        page := tmp_path / "r.html",
    )
    tab.goto(page.as_uri())
    assert names(tab) == ["matmul0", "tanh1", HOSTILE, "matmul3"]
    assert tab.title() == "model.onnx on SM8750"
    tab.fill("#search", "MATMUL")
    assert names(tab) == ["matmul0", "matmul3"]
    tab.click("[data-partition='2']")
    assert names(tab) == ["matmul3"]
    tab.fill("#search", "")
    tab.click("[data-partition='1']")
    assert names(tab) == [HOSTILE]
    tab.click("#clear")
    assert len(names(tab)) == 4


def test_ten_thousand_nodes_are_searchable_without_being_in_the_document(tmp_path, tab):
    plan = inlay.plan(split_model(tmp_path)[0], CHIP)
    nodes = [replace(plan.nodes[0], name=f"node{index}.") for index in range(10_000)]
    (page := tmp_path / "r.html").write_text(render(replace(plan, nodes=nodes)), encoding="utf-8")
    tab.goto(page.as_uri())
    assert len(names(tab)) == 200
    tab.click("#more")
    assert len(names(tab)) == 1200
    tab.fill("#search", "node9999.")
    assert names(tab) == ["node9999."]
