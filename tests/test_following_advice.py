"""Each sort of advice is copied from the terminal into a shell, and must help."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnx_inlay as inlay
from onnx_inlay import cli, shell
from onnx_inlay.compiler.advice import proposals
from onnx_inlay.compiler.quantize import calibration
from onnx_inlay.report import sheet, text
from onnx_inlay.targets.qnn.profiles import read_profile
from tests.support.compiling import artifact_of
from tests.support.cpu_target import CpuTarget
from tests.support.nets import Net
from tests.support.rewriting import untyped
from tests.support.rule_cases import MS, ints

pytestmark = pytest.mark.usefixtures("in_process")
needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="it takes bash")
AWKWARD = "$(touch x) + 1  it's `touch x`; " + "a very long name " * 7
"""A name that would run, lose a space or be wrapped."""


def through_bash(words, folder):
    """The arguments that a program gets when this is pasted after its name."""
    script = f"printf '%s\\0' {words}"
    printed = subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, check=True)
    assert not (folder / "x").exists()
    return printed.stdout.decode().split("\0")[:-1]


def run(*arguments):
    result = CliRunner().invoke(cli.inlay, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def standing(printed):
    """Higher is better."""
    plan = json.loads(printed)
    on_npu = sum(node["device"] == "npu" for node in plan["nodes"])
    partitions = sum(part["device"] == "npu" for part in plan["partitions"])
    return round(plan["npu_share"] - 0.1 * max(partitions - 1, 0), 3), on_npu


def idle(net):
    return net.Transpose(net.input())


def dense(net):
    return net.dense(net.input())


def wrapping(net):
    return net.dense(net.Pad(dense(net), ints(0, 2, 0, 2), mode="wrap"), 68)


def free(net):
    return net.dense(net.input(declared=(AWKWARD, 64)))


def unnamed(net):
    return net.dense(net.input(name=AWKWARD, declared=(None, 64)))


def unfollowed(net):
    x = net.input((1, 4, 8, 8), declared=(1, 4, "height", 8))
    return net.conv(net.GridSample(net.conv(x, 4, 4), net.input((1, 6, 6, 2), "grid")), 4, 4)


def branching(net):
    x, bodies = dense(net), {}
    for role in ("then_branch", "else_branch"):
        body = Net(prefix=role)
        bodies[role] = body.graph(body.dense(x))
    return net.If(net.input(name=AWKWARD, value=np.array(True)), **bodies)


def selecting(net):
    """Few rows are chosen, and all the work is on those."""
    x = net.input((8, 64))
    chosen = net.Compress(
        x, net.Greater(net.Gather(x, np.int64(0), axis=1), 0.0), axis=0, name=AWKWARD
    )
    return net.dense(net.dense(chosen))


def detecting(net):
    """All the work comes before the boxes are chosen."""
    boxes = net.MatMul(net.input((1, 32, 64)), net.normal(64, 4))
    scores = net.Sigmoid(net.MatMul(net.normal(1, 64), net.Transpose("x", perm=[0, 2, 1])))
    chosen = net.NonMaxSuppression(boxes, scores, ints(10), np.float32([0.5]), np.float32([0.5]))
    return net.Gather(boxes, net.Gather(chosen, np.int64(2), axis=1), axis=1)


def caching(net):
    past = net.input((1, 3, 64), "past", declared=(1, AWKWARD, 64))
    present = net.Concat(past, net.dense(net.input((1, 1, 64))), axis=1)
    return net.dense(present), present


def attending(net):
    parts = [net.dense(net.input((1, 1, 32), name), 32) for name in "qkv"]
    caches = [net.input((1, 2, 8, 16), name) for name in "KV"]
    lengths = net.input(name="last", value=np.int32([3])), np.int32(8)
    heads = {"num_heads": 2, "kv_num_heads": 2}
    y, *kept = net.GroupQueryAttention(*parts, *caches, *lengths, outputs=3, **heads, **MS)
    return net.dense(y, 32), *kept


def positions(net):
    """Far positions have angles that fp16 cannot hold."""
    places = net.Cast(net.input(name=AWKWARD, value=ints(1, 2, 3, 4)[:, None]), to=1)
    return net.dense(net.Sin(net.Mul(places, net.normal(64))))


def saved(folder, build):
    net = Net()
    made = build(net)
    onnx.save(untyped(net, *[made] if isinstance(made, str) else made), folder / "model.onnx")
    np.savez(folder / "feed.npz", **net.feed)
    return folder / "model.onnx"


PASTED = {
    "keep idle": (idle, [], "--keep-idle", None),
    "bound an input": (free, ["--dim", f"{AWKWARD}=dynamic"], "--up-to", "8"),
    "fix an input": (free, ["--dim", f"{AWKWARD}=dynamic"], "--dim", "4"),
    "fix an input with no name": (unnamed, ["--shape", f"{AWKWARD}=dynamicx64"], "--shape", "4x64"),
    "fix the bounded": (unfollowed, ["--up-to", "height=12"], "--dim", "8"),
    "bound a node": (selecting, [], "--up-to", "8"),
    "bound a cache": (caching, [], "--up-to", "8"),
    "constants": (branching, [], "--const", "true"),
    "attention": (attending, [], "--attention", None),
    "quantise": (dense, [], "--quantize", None),
    "ranges": (positions, [], "--range", "0:8"),
}
"""By remedy: the model, the flags that the advice replaces, the advised flag and a value for it."""
DROPPED = {
    "more partitions": (dense, ["--max-partitions", "0"], "Raise --max-partitions, or drop it."),
    "unpin": (dense, ["--cpu", "MatMul"], "Drop that flag."),
    "rewrite": (wrapping, ["--no-rewrite"], "Drop --no-rewrite,"),
}


def test_every_remedy_is_followed_somewhere():
    elsewhere = {"ask for less", "quantise again", "save failures"}  # below, and in test_advice.py
    assert proposals._PROPOSERS.keys() <= {*PASTED, *DROPPED, *elsewhere}


@pytest.mark.plugin
@needs_bash
@pytest.mark.parametrize("remedy", PASTED)
def test_an_advised_flag_can_be_pasted_and_helps(tmp_path, remedy):
    build, replaced, flag, value = PASTED[remedy]
    chip = "QCS6490" if remedy == "quantise" else "SM8750"
    model, feed = saved(tmp_path, build), tmp_path / "feed.npz"
    command = ["explain", model, "--soc", chip, "--inputs", feed]
    if remedy == "ranges":  # only a compile takes that flag
        command = [
            "compile",
            *command[1:],
            "-o",
            artifact_of(model),
            "--no-verify",
            "--speed",
            "off",
        ]
    report = run(*command, *replaced)
    assert "Planned" in report

    shown = [re.search(rf"(?:[Pp]ass|with|^) *({flag}\b.*)", line) for line in report.splitlines()]
    line = [found[1] for found in shown if found][-1]
    pasted = re.match(r"--keep-idle|\S+ ((?:'[^']*'|\"'\")+|[^\s,]*[^\s,.])", line)[0]
    if value:
        pasted = re.sub(r"=[^='\s]+('?)$", rf"={value}\1", pasted)
    before = run(*command, *replaced, "--json")
    after = run(*command, *through_bash(pasted, tmp_path), "--json")
    if remedy == "bound a cache":
        assert (json.loads(after)["bounds"], standing(after)[0] > 0.9) == ({AWKWARD: 8}, True)
    else:
        assert standing(after) > standing(before)
    assert not any(flag in each["next_step"] for each in json.loads(after)["blockers"])


@pytest.mark.plugin
@pytest.mark.parametrize("remedy", DROPPED)
def test_dropping_a_flag_gains_what_the_report_says(tmp_path, remedy):
    build, given, advice = DROPPED[remedy]
    command = "explain", saved(tmp_path, build), "--soc", "SM8750"
    report = " ".join(run(*command, *given).split())
    assert re.search(f"{advice}.* takes 100% of the compute in 1 partition, where it now", report)
    assert standing(run(*command, "--json"))[0] == 1


def coarsening(model):
    """Tanh is off by 0.6%, which is no fault, but misses a high demand."""
    for node in [node for node in model.graph.node if node.op_type == "Tanh"]:
        scaled = onnx.helper.make_node("Mul", [f"{node.output[0]}/own", "gain"], node.output[:])
        node.output[0] += "/own"
        model.graph.node.append(scaled)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1.006), "gain"))


def test_asking_for_less_gives_back_what_a_demand_moved(tmp_path):
    model = saved(tmp_path, lambda net: net.dense(net.Tanh(dense(net))))
    options = {"target": CpuTarget(tamper=coarsening), "rewrite": False}
    (blocker,) = inlay.compile(model, artifact_of(model), min_snr=55, **options).blockers
    assert blocker.next_step.startswith(
        "Lower --min-snr. Planned with no demand, the NPU takes 100%"
    )
    assert not inlay.compile(model, artifact_of(model), min_snr=40, **options).blockers


def test_a_bound_that_would_do_harm_is_not_advised(tmp_path):
    model, feed = saved(tmp_path, detecting), tmp_path / "feed.npz"
    plan = inlay.plan(model, CpuTarget(), inputs=feed)
    (blocker,) = plan.blockers
    assert "--up-to" not in text.overview(plan)
    assert "A bound on that size was tried, but the NPU would take" in blocker.next_step
    bounded = inlay.plan(model, CpuTarget(), inputs=feed, up_to={blocker.nodes[0]: 10})
    assert bounded.npu_share < 0.1 < 0.9 < plan.npu_share


def test_a_flag_that_would_change_nothing_or_was_given_is_not_advised(tmp_path):
    plan = inlay.plan(saved(tmp_path, idle), CpuTarget(), cpu="Transpose")
    assert "would gain nothing. Nothing to change." in plan.blockers[0].next_step

    model = saved(tmp_path, lambda net: net.Sinh(dense(net)))
    options = {"rewrite": False, "save_failures": tmp_path / "failures"}
    plan = inlay.compile(model, artifact_of(model), CpuTarget(unbuildable={"Sinh"}), **options)
    assert "--save-failures" not in text.overview(plan, whole=True)


def test_a_repair_of_nodes_that_padding_added_names_their_neighbours(tmp_path):
    model = saved(tmp_path, lambda net: net.dense(net.Softmax(free(net), axis=0)))
    target, bounds = CpuTarget(unbuildable={"Where"}), {AWKWARD: 8}
    options = {"inputs": tmp_path / "feed.npz", "up_to": bounds, "rewrite": False}
    (repair,) = inlay.compile(model, artifact_of(model), target, **options).repairs
    assert (repair.cure, "softmax1" in repair.changed) == ("moved Where to the CPU", True)
    assert "softmax1" in repair.nodes


@pytest.mark.plugin
@needs_bash
def test_the_advised_limit_drops_just_the_slight_partition(tmp_path):
    def lopsided(net):
        x = net.ReduceSum(net.dense(net.input((64, 512)), 512), ints(1))
        return net.Tanh(net.Softsign(x))

    command = "explain", saved(tmp_path, lopsided), "--soc", "SM8750", "--no-rewrite"
    (flag,) = re.findall(r"--max-partitions \d+", run(*command))
    plan = json.loads(run(*command, *through_bash(flag, tmp_path), "--json"))
    assert [part["device"] for part in plan["partitions"]] == ["npu", "cpu"]
    assert (plan["npu_share"] > 0.999, flag in run(*command, *flag.split())) == (True, False)


def test_the_feeds_are_blamed_for_a_failed_calibration_only_if_the_source_fails(tmp_path):
    net = Net()
    model = net.save(
        tmp_path, net.dense(net.Gather(net.normal(8, 64), net.input(value=ints(1, 2))))
    )
    feeds = [{"x": ints(n, 7)} for n in range(6)]
    with (
        mock.patch.object(calibration, "_record", side_effect=TypeError("a fault of our own")),
        pytest.raises(inlay.CompileError, match=r"runs on every feed.*a fault of our own"),
    ):
        inlay.plan(model, CpuTarget(), inputs=feeds, quantize="w8a16")
    with pytest.raises(inlay.InputError, match="fails on the CPU with"):
        inlay.plan(model, CpuTarget(), inputs=[{"x": ints(1, 99)}, *feeds], quantize="w8a16")


@needs_bash
@pytest.mark.parametrize("name", [AWKWARD, "two\nlines\x1b[31m \\ 'é'", "*", "~", "a!b", "{a,b}"])
def test_any_name_survives_the_terminal_and_a_shell(tmp_path, name):
    words = shell.flag("--dim", f"{name}=N", name)
    lines = sheet.wrap(f"{'A sentence. ' * 7}Pass {words} with a size.", 4).splitlines()
    (line,) = (line for line in lines if "--dim" in line)
    assert words in line
    assert through_bash(words, tmp_path) == ["--dim", f"{name}=N", "--dim", name]


def test_windows_shells_get_their_own_quoting():
    assert shell.quoted("$(a) it's", "powershell") == "'$(a) it''s'"
    assert shell.quoted('%a% & "b"', "cmd") == '^"^%a^% ^& \\^"b\\^"^"'
    with mock.patch.object(sys, "platform", "win32"), mock.patch.dict("os.environ", clear=True):
        assert shell.flag("--dim", "a b=N", "/n=N") == "--dim 'a b=N' --dim /n=N"


@pytest.mark.parametrize(
    ("separator", "encoding", "opening"),
    [
        (",", "utf-8", ""),
        (";", "utf-8-sig", ""),
        (";", "cp1252", "sep=;\r\n"),
        ("\t", "utf-16", ""),
    ],
)
def test_a_profile_is_read_as_a_spreadsheet_saves_it(tmp_path, separator, encoding, opening):
    def written(*times):
        rows = [("Message", "Time", "Unit of Measurement", "Event Identifier")]
        rows += (("NODE", time, "CYCLES", "conv:OpId_3 (cycles)") for time in times)
        lines = opening + "".join(separator.join(row) + "\r\n" for row in rows)
        Path(tmp_path, "profile.csv").write_bytes(lines.encode(encoding))
        return tmp_path / "profile.csv"

    large = "1.5E+06" if separator == "," else "1,5E+06"
    assert read_profile(written("500000", large)) == [("conv", 1e6, "cycles")]
    with pytest.raises(inlay.InputError, match="thousands or decimals"):
        read_profile(written("1.234"))
