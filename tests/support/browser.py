"""Open a report in Chromium. With INLAY_SCREENSHOTS set to a folder, keep pictures of it there."""

import contextlib
import os
import shutil
from pathlib import Path

from onnx_inlay.report.page import page as render
from tests.support.outside import unavailable

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or unavailable("Chromium is not installed")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=_OFFLINE) as browser,
    ):
        yield browser


@contextlib.contextmanager
def watched_tab(browser):
    """Fails on any console error, and on any request but for the page itself."""
    with browser.new_page(viewport=LAPTOP) as tab:
        tab.set_default_timeout(15_000)
        errors, requests = [], []
        tab.on("console", lambda message: errors.append(message.text))
        tab.on("pageerror", errors.append)
        tab.on("request", lambda request: requests.append(request.url))
        yield tab
        assert (errors, len({url.partition("#")[0] for url in requests})) == ([], 1)


def show(tab, plan, folder):
    (page := folder / "report.html").write_text(render(plan), encoding="utf-8")
    tab.goto(page.as_uri())


def names(tab):
    return tab.locator("#rows td:first-child").all_text_contents()


def words(tab, selector="body"):
    return " ".join(tab.inner_text(selector).split())


def assert_fits(tab, name):
    """The answers are on the first screen, and nothing is wider than it."""
    for label, viewport, scheme in (
        ("phone", PHONE, "light"),
        ("dark", LAPTOP, "dark"),
        ("laptop", LAPTOP, "light"),
    ):
        tab.set_viewport_size(viewport)
        tab.emulate_media(color_scheme=scheme)
        tab.evaluate("scrollTo(0, 0)")
        if folder := os.environ.get("INLAY_SCREENSHOTS"):
            tab.screenshot(path=Path(folder, f"{name}.{label}.png"), full_page=True)
        last = tab.locator("#next").bounding_box()
        assert last["y"] + last["height"] <= viewport["height"]
        assert tab.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
