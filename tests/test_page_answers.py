"""What the page and the terminal say to a person who has a question."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import onnx_inlay as inlay
from onnx_inlay import cli
from onnx_inlay.report import advice, text
from tests.support import browser
from tests.support.browser import assert_fits, names, show, words
from tests.support.compiling import CHIP, artifact_of
from tests.support.cpu_target import CpuTarget, TimedTarget
from tests.support.decoders import write_decoder
from tests.support.nets import Net, dense_model
from tests.support.pictures import backbone

pytestmark = pytest.mark.usefixtures("in_process")
plugin = pytest.mark.plugin


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as opened:
        yield opened


@pytest.fixture
def tab(chromium):
    with browser.watched_tab(chromium) as opened:
        yield opened


def run(tab, folder, *arguments):
    """Run a command with --html, and open what it wrote."""
    page = folder / "report.html"
    result = CliRunner().invoke(cli.inlay, [*map(str, arguments), "--html", str(page)])
    assert page.exists(), result.exception
    tab.goto(page.as_uri())
    return result


def compile_to_a_page(tab, model, *flags, soc="SM8750"):
    return run(tab, model.parent, "compile", model, "-o", artifact_of(model), "--soc", soc, *flags)


def feeds(folder, shape, count):
    (folder := folder / "feeds").mkdir()
    for seed in range(count):
        np.savez(folder / f"{seed}.npz", x=Net(seed + 1).normal(*shape))
    return folder


def figures(pattern, said):
    return [float(each.replace(",", "")) for each in re.findall(pattern, said)]


def click(tab, within, words_in_it):
    tab.locator(within, has_text=words_in_it).locator("button").first.click()


@plugin
def test_a_repaired_model_has_one_score_and_its_fault_is_in_the_past(tmp_path, tab):
    net = Net(opset=10)
    x = net.input((100, 32))
    boxes = net.Mul(net.Sigmoid(net.MatMul(x, net.normal(32, 4, scale=0.2))), np.float32(640))
    scores = net.Clip(net.MatMul(x, net.normal(32, 1, scale=0.2)), min=0.0, max=1.0, name="clip")
    model = net.save(tmp_path, net.Concat(boxes, scores, axis=1))
    printed = " ".join(compile_to_a_page(tab, model).stdout.split())

    assert words(tab, "#status").startswith("Verified: fit to ship")
    assert "1 fault was found and repaired" in words(tab, "#status")
    assert words(tab).count("Verified") == words(tab).count("was wrong") == 1
    assert "is wrong" not in words(tab)
    (score,) = figures(r"(\S+) dB", words(tab, "header"))
    (before,) = figures(r"Before that, the NPU was wrong: (\S+) dB", words(tab, "#repairs"))
    assert before < 20 < 50 < score
    shipped = sum(file.stat().st_size for file in artifact_of(model).parent.iterdir())
    assert words(tab, "#size strong") == f"{shipped / 1024:.1f} KiB"
    for said in ("#status p", "#accuracy dd", "#time dd", "#size dd", "#on-the-npu dd"):
        assert words(tab, f"{said} >> nth=0") in printed
    assert_fits(tab, "repaired")
    click(tab, "#repairs li", "repaired")
    assert (names(tab), words(tab, "#count")) == (["clip"], "1 of 6: the repair of clip")


@plugin
def test_a_quantised_choice_has_one_accuracy_one_time_its_gain_and_axes(tmp_path, tab):
    model, _ = dense_model(tmp_path, layers=4, width=1024)
    samples = feeds(tmp_path, (4, 1024), 5)
    compile_to_a_page(tab, model, "--quantize", "auto", "--inputs", samples, "--min-snr", 25)

    chosen = words(tab, "#precision strong")
    assert chosen.startswith("w")
    assert "The fastest that meets --min-snr 25" in words(tab, "#precision")
    assert "--min-snr or --min-metric sets that demand" in words(tab, "#precision")
    assert len(figures(r"(\S+) dB", words(tab, "header"))) == 1
    assert " us" not in words(tab, "header") + words(tab, "#simulated")
    (time,) = figures(r"(\S+) ms", words(tab, "header"))
    times = dict(
        re.findall(r"(\S+) (?:\([\w ]+\) )?\S+ dB \(.*?\), (\S+) ms", words(tab, "#precisions"))
    )
    (gain,) = figures(r"(\S+) times the speed", words(tab, "#precision"))
    assert float(times[chosen]) == time
    assert gain == pytest.approx(float(times["fp16"]) / time, rel=0.1)
    assert "simulated" in words(tab, "#simulated h2")

    ticks = tab.locator("#trade .tick.x")
    zero, last = (tick.locator("path").bounding_box()["x"] for tick in (ticks.first, ticks.last))
    circle = tab.locator("#trade .chosen circle").bounding_box()
    along = (circle["x"] + circle["width"] / 2 - zero) / (last - zero)
    assert along * float(ticks.last.text_content()) == pytest.approx(time, rel=0.08)
    assert tab.locator("#trade .tick.y").count() >= 3
    assert "estimated ms on SM8750" in tab.text_content("#trade")
    assert_fits(tab, "quantised")


def test_bounds_are_a_table_of_ranges_and_files_and_the_cpu_says_that_it_pads(tmp_path, tab):
    net = Net()
    x = net.input((1, 4, 20, 8), declared=(1, 4, "length", 8))
    model = net.save(tmp_path, net.conv(net.Relu(net.conv(x, 4, 4)), 4, 4))
    plan = inlay.compile(model, artifact_of(model), TimedTarget({}), up_to={"length": [96, 128]})
    show(tab, plan, tmp_path)

    assert "length up to 128" in words(tab, "#scope")
    assert "length up to 96 model.onnx" in words(tab, "#variants")
    assert "length 97 to 128 model.length-128.onnx" in words(tab, "#variants")
    assert ("0 nodes" in words(tab), "a list" in words(tab)) == (False, False)
    on_the_cpu = tab.locator("#drawing .box.cpu").all_inner_texts()
    assert ["pads, crops" in box for box in on_the_cpu] == [True, True]
    assert_fits(tab, "bounded")


def with_a_doubtful_output(folder):
    """Only one output comes of weights, which four bits round coarsely."""
    net = Net()
    x = net.Tanh(net.input())
    weights = net.random.uniform(-0.2, 0.2, (64, 32)).astype("f")
    net.Neg(net.Softsign(net.MatMul(x, weights, name="head")), name="flip")
    net.nodes[-1].output[0] = "offsets"
    return net.save(folder, net.Abs(x), "offsets", net.Sigmoid(x))


def test_an_output_in_doubt_leads_to_its_nodes_and_names_the_flags(tmp_path, tab):
    model = with_a_doubtful_output(tmp_path)
    compiling = partial(inlay.compile, model, artifact_of(model), CpuTarget(), rewrite=False)
    plan = compiling(inputs=(samples := feeds(tmp_path, (4, 64), 20)), quantize="w4a16")
    show(tab, plan, tmp_path)

    assert "1 output passed with little to spare" in words(tab, "#status")
    assert "for the worst output" in words(tab, "#accuracy")
    assert words(tab, "#next").startswith("Next: Look at output 'offsets'")
    assert tab.locator("#outputs li").count() == 3
    assert words(tab, "#outputs li >> nth=0").count("offsets") == 1
    assert {"--min-snr", "--metric", "--effort"} <= {*words(tab, "#outputs").split()}
    assert_fits(tab, "doubt")
    click(tab, "#outputs li", "offsets")
    last_layer = names(tab)
    assert (last_layer[0], last_layer[-1], len(last_layer)) == ("head", "flip", 3)
    tab.click("#clear")
    tab.fill("#search", "offsets")
    assert names(tab) == last_layer

    (advised,) = figures(r"--quantize auto --min-snr (\d+)", words(tab, "#next"))
    again = compiling(inputs=samples, quantize="auto", min_snr=advised)
    assert again.verification.snr_db >= advised > plan.verification.snr_db


class Overlapping(TimedTarget):
    """It hides some of a long model's time, as a real compiler does."""

    def estimate(self, piece):
        found = super().estimate(piece)
        return found._replace(microseconds=round(30 * found.microseconds**0.6))


def test_savings_add_up_chips_are_named_and_a_part_leads_to_all_its_copies(tmp_path, tab):
    net = Net()
    x = net.input()
    for _ in range(3):
        x = net.Tanh(net.Pow(net.dense(x), np.float32(2)))
    target = Overlapping({"Pow": 500, "MatMul": 300})
    plan = inlay.plan(net.save(tmp_path, x), target, speed="tune")
    show(tab, plan, tmp_path)

    first, *savings, last = figures(r"([\d,]+) us", words(tab, "#account"))
    assert (first - sum(savings), len(savings)) == (last, 1)
    assert "plain_power: saves" in words(tab, "#account")
    assert words(tab, "#reference h2").startswith("On the reference chip an imagined chip")
    assert words(tab).count(" us") == words(tab, "#reference").count(" us")
    assert_fits(tab, "savings")
    click(tab, "#slowest li", "copies")
    (copies,) = figures(r"each of (\d+) copies", words(tab, "#slowest"))
    assert sum("matmul" in name for name in names(tab)) == copies > 1
    assert re.search(r": the slow part around matmul\d+$", words(tab, "#count"))


def test_the_cuts_cost_their_calls(tmp_path, tab):
    net = Net()
    x = net.dense(net.Sinh(net.dense(net.Sinh(net.dense(net.input())))))
    target = TimedTarget({"MatMul": 10}, refuses={"Sinh"})
    show(tab, inlay.plan(net.save(tmp_path, x), target, rewrite=False, speed="estimate"), tmp_path)

    assert "about 0.33 ms" in words(tab, "#time")
    assert "3 calls to the NPU are 0.3 ms of that" in words(tab, "#time")
    assert "costs 2 partitions (calls of an estimated 0.2 ms, out of 0.33)" in words(tab)
    calls, whole = (tab.locator(each).bounding_box()["width"] for each in ("#bar .calls", "#bar"))
    assert calls / whole == pytest.approx(0.3 / 0.333, abs=0.02)
    assert_fits(tab, "cuts")
    for _ in range(2):  # a second click keeps the filter
        click(tab, "#spans li", "calls")
        assert names(tab) == ["sinh1", "sinh3"]


def test_a_branching_split_is_drawn_with_its_tensors_and_text_stays_text(tmp_path, tab):
    net, odd = Net(), "<img src=x>&amp;\u202e"
    net.dense(net.input())
    net.nodes[-1].output[0] = odd
    narrow = net.MatMul(odd, net.normal(64, 8, scale=0.1))
    sides = net.Sinh(odd, name="left"), net.Cosh(narrow, name="right")
    x = net.Add(net.MatMul(net.Concat(*sides, axis=1), net.normal(72, 64, scale=0.1)), odd)
    target = TimedTarget({"MatMul": 200}, refuses={"Sinh", "Cosh"})
    show(tab, inlay.plan(net.save(tmp_path, x), target, rewrite=False, speed="estimate"), tmp_path)

    first, left, right, last = (box.bounding_box() for box in tab.locator(".box").all())
    assert first["y"] < left["y"] == right["y"] < last["y"]
    assert left["x"] + left["width"] < right["x"]
    shown = r"<img src=x>&amp;\u202e: 1.0 KiB"  # 4 by 64 floats
    arriving = tab.locator(".arrivals p").all_inner_texts()
    assert arriving[:3] == ["input x: 1.0 KiB", shown, f"{narrow}: 128 B"]
    assert f"from NPU 0 {shown}" in arriving[3:]
    bypass = tab.locator(".bypass").bounding_box()
    assert first["y"] < bypass["y"] < first["y"] + first["height"]
    assert last["y"] < bypass["y"] + bypass["height"] < last["y"] + last["height"]
    assert "Cosh holds back 1 node: costs a cut that others share" in words(tab, "#blockers")
    assert_fits(tab, "branching")
    click(tab, ".box", "Cosh")
    assert (names(tab), words(tab, "#count")) == (["right"], "1 of 7: CPU 1, with Cosh")


@pytest.mark.parametrize("layers", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_repeated_layers_are_folded(tmp_path, tab, layers):
    net = Net()
    x = net.input((4, 8))
    for _ in range(layers):
        x = net.Add(x, net.Sinh(net.Tanh(net.dense(net.Relu(net.dense(x, 8)), 8))))
    target = TimedTarget({}, refuses={"Sinh"})
    plan = inlay.plan(net.save(tmp_path, x), target, rewrite=False, speed="estimate")
    show(tab, plan, tmp_path)

    assert (len(plan.nodes), len(plan.partitions)) == (6 * layers, 2 * layers + 1)
    assert tab.locator(".box").count() <= 5
    assert [len(nodes) for nodes in plan.output_nodes.values()] == [4]
    assert words(tab, ".repeat") == f"{layers - 1} times"
    assert tab.locator("body *").count() < 3000
    assert_fits(tab, f"layers-{layers}")
    click(tab, ".box.cpu", "…")
    assert words(tab, "#count").startswith(f"{layers - 1} of {6 * layers:,}: CPU 1, 3, …")


def test_a_drawing_with_no_repeats_scrolls_and_nothing_overlaps(tmp_path, tab):
    net = Net()
    x = net.input()
    for width in range(8, 24):
        x = net.Sinh(net.Tanh(net.MatMul(x, net.normal(64 if width == 8 else width - 1, width))))
    plan = inlay.plan(net.save(tmp_path, x), CpuTarget(refuses={"Sinh"}), rewrite=False)
    show(tab, plan, tmp_path)

    assert "see all 32" in words(tab, ".cut")
    parts = [each.bounding_box() for each in tab.locator(".arrivals p, .box").all()]
    assert all(one["y"] + one["height"] <= other["y"] + 1 for one, other in pairwise(parts))


@plugin
def test_a_compile_that_fails_writes_a_page_and_no_artifact(tmp_path, tab):
    model, _ = dense_model(tmp_path)
    flags = "--quantize", "w8a8", "--inputs", feeds(tmp_path, (4, 64), 3), "--speed", "off"
    error = compile_to_a_page(tab, model, *flags, "--min-snr", 70).exception

    assert isinstance(error, inlay.VerificationError)
    assert not artifact_of(model).exists()
    assert words(tab, "#status").startswith("Failed: there is no result")
    assert words(tab, "#next") == f"Why: {error}"
    assert figures(r"(\S+) dB", words(tab, "#accuracy")) == [error.plan.verification.snr_db]
    assert "(needs 70 dB)" in words(tab, "#outputs")
    assert_fits(tab, "failed")

    compile_to_a_page(tab, model, "--dim", "<b>=1")
    assert ("Failed" in words(tab, "#status"), "<b>" in words(tab, "#next")) == (True, True)
    assert_fits(tab, "refused")


@plugin
def test_a_page_is_never_written_over_what_the_compile_reads_or_writes(tmp_path):
    model, _ = dense_model(tmp_path)
    source, out = model.read_bytes(), artifact_of(model)
    (notes := tmp_path / "notes.json").write_text("{}")
    for page in (model, out, notes):
        arguments = ["compile", model, "-o", out, "--soc", "SM8750", "--html", page]
        error = CliRunner().invoke(cli.inlay, [*map(str, arguments)]).exception
        assert isinstance(error, inlay.OutputError)
    assert (model.read_bytes(), out.exists()) == (source, False)


@plugin
def test_unverified_and_then_failed_by_verify(tmp_path, tab):
    model, _ = dense_model(tmp_path)
    compile_to_a_page(tab, model, "--no-verify", "--speed", "off")
    assert words(tab, "#status").startswith("Not verified: it is built, but unchecked")
    assert "inlay verify" in words(tab, "#next")
    assert "Compile it with --speed estimate" in words(tab, "#time")
    assert_fits(tab, "unverified")

    (tmp_path / "other").mkdir()
    other, _ = dense_model(tmp_path / "other", seed=1)
    assert run(tab, tmp_path, "verify", artifact_of(model), "--source", other).exit_code == 1
    assert words(tab, "#status").startswith("Failed: do not ship it")
    assert "falls short" in words(tab, "#outputs")
    assert_fits(tab, "verify")
    other.write_bytes(b"no model")
    run(tab, tmp_path, "verify", artifact_of(model), "--source", other)
    assert words(tab, "#status").startswith("Failed: there is no result")


@plugin
def test_a_camera_model_for_several_chips(tmp_path, tab):
    flags = "--image", "images", "--frame", "64x128", "--letterbox"
    compile_to_a_page(tab, backbone(tmp_path), *flags, soc="SM8750,SM8550")

    assert "for the worst chip" in words(tab, "#accuracy")
    assert "for 2 chips" in words(tab, "#size")
    assert re.search("SM8750 verified .* SM8550 verified .* estimated at", words(tab, "#chips"))
    assert "uint8 [1, 64, 128, 3] RGB pixels; scaled by 0.375" in words(tab, "#interface")
    assert "input images: 24.0 KiB" in words(tab, "#drawing")
    (time,) = figures(r"about (\S+) ms", words(tab, "#time"))
    assert sum(figures(r"(\S+) ms", words(tab, "#spans"))) == pytest.approx(time, rel=0.06)
    assert_fits(tab, "camera")


@plugin
def test_a_chat_model_has_its_divergence_and_tokens_a_second(tmp_path, tab):
    source = write_decoder(tmp_path / "chat", layers=1)
    plan = inlay.plan(source, CHIP, quantize="w8a16", speed="estimate")
    show(tab, plan, tmp_path)

    assert words(tab, "#accuracy strong") == f"KL {plan.chat.quality.kl:.2g}"
    assert "simulated" in words(tab, "#accuracy")
    (rate,) = figures(r"about (\S+) tokens a second on SM8750", words(tab, "#time"))
    assert rate == pytest.approx(plan.chat.decode_tokens_per_s.typical, rel=0.05)
    assert "a context of 128 tokens" in words(tab, "#scope")
    between_files = [each for each in plan.crossings if each.tensor.startswith("hidden")]
    assert [None in (each.source, each.target) for each in between_files] == [False, False]
    assert "output logits" in words(tab, "#drawing")
    assert_fits(tab, "chat")


def test_the_verdict_is_the_worst_variants_and_holds_where_all_do(tmp_path, tab):
    net = Net()
    x = net.Relu(net.input(declared=("rows", 64)))
    model = net.save(tmp_path, net.NonZero(net.MatMul(x, np.ones((64, 2), "f"))))
    given = [{"x": np.full((1, 64), 2, "f")}, {"x": -abs(net.normal(4, 64)).clip(max=1)}]
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), inputs=given)
    show(tab, plan, tmp_path)

    assert [each.status for each in plan.variants] == ["verified", "inconclusive"]
    assert words(tab, "#status").startswith("Inconclusive: no fault shows, but in model.rows-4")
    assert text.overview(plan, short=True).startswith("Inconclusive")
    highs = [each.verification.ranges[0].high for each in plan.variants]
    assert figures(r"to ([\d.]+)\.$", words(tab, "#scope")) == [min(highs)] != [max(highs)]


def test_a_blocker_that_no_flag_cures_is_not_the_next_step(tmp_path):
    net = Net()
    model = net.save(
        tmp_path, net.dense(net.Det(net.Reshape(net.dense(net.input()), np.int64([64, 2, 2]))))
    )
    plan = inlay.compile(model, artifact_of(model), CpuTarget(refuses={"Det"}))
    assert plan.blockers[0].partitions_saved
    assert "inlay verify" in advice.next_step(plan)
    slower = replace(plan.verification, host="npu", latency_seconds={"npu": 1.5, "cpu": 0.001})
    said = text.overview(replace(plan, verification=slower))
    assert ("1,500 ms, measured" in said, "Ship the source" in said) == (True, True)


def test_a_plan_with_no_estimate_says_how_to_get_one(tmp_path, tab):
    plan = inlay.plan(dense_model(tmp_path)[0], CpuTarget())
    show(tab, plan, tmp_path)
    assert words(tab, "#status").startswith("Not built")
    assert "Pass --speed estimate" in words(tab, "#time")
    assert "Pass --speed estimate" in text.overview(plan, short=True)


def test_a_plan_of_the_first_release_is_drawn(tmp_path, tab):
    plan = inlay.Plan.from_json(Path(__file__).with_name("plan_format_1.json").read_text())
    show(tab, replace(plan, blockers=[]), tmp_path)
    assert tab.locator(".box").count() == len(plan.partitions) > 1
    assert "earlier release" in words(tab, "header")
