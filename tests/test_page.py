"""The page's links, filters and keyboard, in a real browser."""

from dataclasses import replace

import pytest

import onnx_inlay as inlay
from onnx_inlay.artifact.plan import Hazard, OutputLoss, QuantisationLoss
from onnx_inlay.artifact.tradeoffs import KeptWide, Precision, PrecisionTrial
from onnx_inlay.report import changes
from tests.support import browser
from tests.support.browser import names, show
from tests.support.compiling import CHIP, artifact_of
from tests.support.cpu_target import without_children
from tests.support.nets import Net

pytestmark = pytest.mark.plugin
HOSTILE = "<script>document.title = 'run'</script><img src=x>"


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as opened:
        yield opened


@pytest.fixture
def tab(chromium):
    with browser.watched_tab(chromium) as opened:
        yield opened


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """With two variants, a blocker, a repair, a rewrite, a fusion and a folded node."""
    folder, net = tmp_path_factory.mktemp("compiled"), Net(opset=13)
    x = net.gelu(net.dense(net.Identity(net.input(declared=("batch", 64)), name="input")))
    x = net.dense(net.Sinh(net.Tanh(net.blocker(x)), name=HOSTILE))
    model = net.save(folder, net.dense(net.hard_swish(x)))
    options = {"dims": {"batch": [4, 8]}, "cpu": "Sinh", "cache": folder}
    with without_children():
        return inlay.compile(model, artifact_of(model), CHIP, **options)


def test_each_list_leads_to_exactly_its_nodes(tmp_path, tab, plan):
    show(tab, plan, tmp_path)
    lists = {
        "partition": [partition.nodes for partition in plan.partitions],
        "blocker": [blocker.nodes for blocker in plan.blockers],
        "repair": [repair.changed for repair in plan.repairs],
        "rewrite": [rewrite.nodes for rewrite in changes.rewrites(plan)],
        "fusion": [fusion.nodes for fusion in plan.fusions if fusion.kind == "GeluFusion"],
    }
    assert all(lists.values())
    for kind, groups in lists.items():
        for index, nodes in enumerate(groups):
            tab.fill("#search", "an earlier search")
            tab.click(f"[data-group='{kind}-{index}']")
            assert sorted(names(tab)) == sorted(nodes)
    tab.select_option("#device", "cpu")
    tab.click("#clear")
    assert names(tab) == [node.name for node in plan.nodes]
    assert tab.title() == "model.onnx on SM8750"


def test_filters_are_exact_and_compute_sorts(tmp_path, tab, plan):
    show(tab, plan, tmp_path)
    for control, value, fits in (
        ("#device", "npu", lambda node: node.device == "npu"),
        ("#device", "cpu", lambda node: node.name == HOSTILE),
        ("#op", "Mul", lambda node: node.op_type == "Mul"),
    ):
        tab.click("#clear")
        tab.select_option(control, value)
        assert names(tab) == [node.name for node in plan.nodes if fits(node)]
    tab.click("#clear")
    tab.check("#folded")
    tab.select_option("#sort", "compute")
    by_compute = sorted(plan.nodes, key=lambda node: -node.macs)
    assert names(tab) == [node.name for node in by_compute if node.name != "input"]


def test_back_and_reload_keep_the_filter_the_table_and_the_keyboard_in_step(tmp_path, tab, plan):
    show(tab, plan, tmp_path)
    tab.fill("#search", "MATMUL")
    products = names(tab)
    tab.press("[data-group='blocker-0']", "Enter")
    assert (names(tab), tab.evaluate("document.activeElement.id")) == ([HOSTILE], "count")
    tab.go_back()
    assert tab.evaluate("document.activeElement.dataset.group") == "blocker-0"
    assert (names(tab), tab.input_value("#search")) == (products, "MATMUL")
    tab.reload()
    assert (names(tab), tab.input_value("#search"), len(products)) == (products, "MATMUL", 4)


def test_scores_and_variants_are_shown_and_readable_on_a_phone(tmp_path, tab, plan):
    tab.set_viewport_size({"width": 390, "height": 800})
    show(tab, plan, tmp_path)
    assert "(needs " in tab.inner_text("#outputs")
    assert "model.batch-8.onnx" in tab.inner_text("#variants")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    assert tab.locator("#rows td").first.bounding_box()["width"] > 300


def test_each_status_looks_different_and_nothing_on_the_npu_renders(tmp_path, tab, plan):
    net = Net()
    model = net.save(tmp_path, net.Add(x := net.dense(net.input()), net.RandomNormalLike(x)))
    plans = {
        "Verified": plan,
        "Inconclusive": inlay.compile(model, artifact_of(model), CHIP),
        "Not verified": inlay.compile(model, artifact_of(model), CHIP, verify=False),
        "CPU only": inlay.plan(model, CHIP, cpu="*"),
    }
    colours = set()
    for status, each in plans.items():
        show(tab, each, tmp_path)
        assert tab.inner_text("#status strong") == status
        assert names(tab) == [node.name for node in each.nodes]
        colours.add(tab.locator("#status").evaluate("box => getComputedStyle(box).borderColor"))
    assert len(colours) == len(plans)
    assert "nothing can run on the NPU" in tab.inner_text("#status")


def test_ten_thousand_nodes_are_searchable_and_print_whole(tmp_path, tab, plan):
    nodes = [replace(plan.nodes[0], name=f"node{index}.") for index in range(10_000)]
    show(tab, replace(plan, nodes=nodes), tmp_path)
    assert (len(names(tab)), tab.inner_text("#count")) == (200, "10,000 of 10,000")
    tab.click("#more")
    assert len(names(tab)) == 1200
    tab.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert tab.locator("#rows tr").count() == 10_000
    tab.fill("#search", "node9999.")
    assert names(tab) == ["node9999."]


def test_search_links_and_print_say_what_they_show(tmp_path, tab, plan):
    odd = replace(plan.nodes[0], name="bell\a\u202e", devices=["npu", "cpu"], partitions=[0, 1])
    show(tab, replace(plan, nodes=[odd, *plan.nodes], blockers=plan.blockers * 30), tmp_path)
    assert "see all 30" in tab.inner_text(".cut")
    for words, found in (
        ("no flag helps", [HOSTILE]),
        ("npu+cpu", [r"bell\x07\u202e"]),
        ("?!", []),
    ):
        tab.fill("#search", words)
        assert (names(tab), tab.is_visible("#empty")) == (found, not found)
    tab.emulate_media(media="print")
    assert tab.inner_text("#filtered") == "Filtered by search: ?!."
    tab.emulate_media(media="screen")
    tab.goto(f"{tab.url.partition('#')[0]}#group=blocker-0")
    tab.reload()
    assert 0 <= tab.locator("#count").bounding_box()["y"] < tab.viewport_size["height"]
    tab.click("#ungroup")
    assert len(names(tab)) == 1 + len(plan.nodes)


def test_every_section_is_shown_with_no_broken_word(tmp_path, tab, plan):
    trials = [
        PrecisionTrial(name, snr_db, snr_db - 9, None, 1, time, 1000, snr_db > 30)
        for name, snr_db, time in (("fp16", 60.0, 900), ("w8a8", 20.0, 300), ("w8a16", 40.0, 600))
    ]
    wide = KeptWide(["matmul1"], "fp16", "they err most")
    checked = replace(
        plan.verification,
        outputs=[replace(plan.verification.outputs[0], passed=False)],
        hazards=[Hazard(["matmul1"], "if 'x' is far louder, it overflows", "Pass --cpu matmul1")],
        quantisation=QuantisationLoss("float.onnx", [OutputLoss("y", 31.0, 30.0, 1, 1)], []),
    )
    long_op = replace(plan.nodes[0], op_type="LayerNormalization")
    precision = Precision("auto", "w8a16", "--min-snr 30", True, 20, 5, trials, [wide])
    others = {"precision": precision, "verification": checked, "blockers": [], "variants": []}
    tab.set_viewport_size({"width": 760, "height": 800})
    show(tab, replace(plan, nodes=[long_op, *plan.nodes[1:]], **others), tmp_path)
    for section, words in {
        "#blocking": "Blockers none",
        "#rewrites": changes.rewrites(plan)[0].rule,
        "#quantisation": "31.0 dB",
        "#time": "by Qualcomm's estimate",
        "#outputs": "falls short",
        "#hazards": "far louder",
        "#precisions": "w8a16 (chosen)",
    }.items():
        assert words in tab.inner_text(section)
    fp16, w8a16, w8a8 = (circle.bounding_box() for circle in tab.locator("#trade circle").all())
    assert (w8a8["x"] < w8a16["x"] < fp16["x"], w8a8["y"] > w8a16["y"] > fp16["y"]) == (True, True)
    assert tab.locator("#rows td").nth(1).bounding_box()["height"] < 30
    for group in ("hazard-0", "wide-0"):
        tab.click(f"[data-group='{group}']")
        assert names(tab) == ["matmul1"]
