"""What is written and what is refused, and how much runs to decide that."""

import json
import logging

import numpy as np
import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay.artifact.plan import Demands
from onnx_inlay.compiler import forecast
from onnx_inlay.compiler.compare.judge import Verdict
from onnx_inlay.compiler.compare.metrics import MISMATCH, Score
from onnx_inlay.compiler.compare.status import Evidence, status
from onnx_inlay.compiler.execution import emulation
from onnx_inlay.compiler.execution.devices import open_devices
from onnx_inlay.compiler.execution.emulation import Emulation
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.preparing import prepare
from onnx_inlay.compiler.quantising import precisions
from onnx_inlay.compiler.request import Checks, Packaging, Policy, Request
from onnx_inlay.compiler.search.precisions import Fidelity
from tests.support import stock
from tests.support.compiling import CHIP, artifact_of, command, cpu_ops
from tests.support.cpu_target import CpuTarget, TimedTarget, compiled, swapping
from tests.support.nets import Net, dense_model

pytestmark = pytest.mark.usefixtures("in_process")


def scoring(score, **more):
    return Evidence(verdicts={"y": Verdict("rounding", score)}, **more)


@pytest.mark.parametrize(
    ("evidence", "demands", "expected"),
    [
        (scoring(Score(overall=21)), Demands(), "verified"),
        (scoring(Score(overall=19)), Demands(), "failed"),
        (scoring(Score(overall=19), doubts=["random"]), Demands(), "failed"),
        (scoring(Score(overall=21), doubts=["random"]), Demands(), "inconclusive"),
        (scoring(Score(overall=40, slice=5)), Demands(30), "failed"),
        (scoring(Score(overall=19, slice=5)), Demands(15), "verified"),
        (scoring(Score(overall=29)), Demands(30), "failed"),
        (scoring(Score(overall=11), quantised="source"), Demands(), "verified"),
        (scoring(Score(overall=11), quantised="artifact"), Demands(), "failed"),
        (scoring(Score(overall=0), metric=1), Demands(None, 0.9), "verified"),
        (scoring(Score(overall=60), metric=0.5), Demands(None, 0.9), "failed"),
        (scoring(MISMATCH, metric=1), Demands(None, 0.9), "failed"),
        (scoring(Score(overall=8), compiled_db=9), Demands(None, 0.9), "inconclusive"),
        (scoring(Score(overall=8), compiled_db=50), Demands(None, 0.9), "failed"),
        (scoring(Score("labels", agreement=0.99)), Demands(), "failed"),
        (scoring(Score(), ruinous_scales=["a mask"]), Demands(), "failed"),
        (Evidence(failure="it crashed"), Demands(), "failed"),
        (Evidence(unchecked="--no-verify"), Demands(), "not verified"),
    ],
)
def test_a_status_follows_from_the_evidence_and_the_demands(evidence, demands, expected):
    found = status(evidence, demands)
    assert found.status == expected
    assert expected == "failed" or all(check.passed for check in found.outputs)


def lost_in_rounding(folder):
    net = Net()
    angles = net.MatMul(net.dense(net.input()), net.normal(64, 64, scale=400))
    return net.save(folder, net.dense(net.Sin(angles))), net.feed


def test_an_answer_that_rounding_ruins_is_repaired_unless_less_is_demanded(tmp_path):
    model, feed = lost_in_rounding(tmp_path)
    plan = compiled(model, {"x": -feed["x"]}, CpuTarget(), inputs=feed)
    assert (len(plan.npu_partitions), cpu_ops(plan)) == (1, {"MatMul", "Sin"})
    plan = compiled(model, feed, CpuTarget(), least_snr=-5, inputs=feed, min_snr=-5)
    assert (cpu_ops(plan), plan.verification.demands) == (set(), Demands(-5))


def one_loud_channel(folder):
    net, gains = Net(), np.float32([3000] + [1] * 63)
    x = net.Div(net.MatMul(net.input(), net.normal(64, 64, scale=0.12) * gains), gains)
    feeds = [{"x": Net(seed).normal(4, 64)} for seed in range(5)]
    return net.save(folder, x), {"inputs": feeds, "quantize": "w8a8", "speed": "off"}


@pytest.mark.plugin
def test_what_cannot_be_repaired_is_refused_and_the_earlier_artifact_stays(tmp_path):
    model, flags = one_loud_channel(tmp_path)
    inlay.compile(model, artifact := artifact_of(model), CHIP, **flags, min_snr=-40)
    before = {file: file.read_bytes() for file in artifact.parent.iterdir()}
    with pytest.raises(inlay.VerificationError, match=r"'div1_out' gives .* Quantising .*--metric"):
        inlay.compile(model, artifact, CHIP, **flags)
    assert {file: file.read_bytes() for file in artifact.parent.iterdir()} == before
    checking = "verify", artifact, "--source", model
    assert "held to --min-snr -40" in " ".join(command(*checking).stdout.split())
    assert "FAILED" in command(*checking, "--min-snr", 20, status=1).stdout


@pytest.mark.plugin
@pytest.mark.parametrize(
    "ending", [lambda net, y: y, lambda net, y: net.ReduceMax(y), lambda net, y: net.Mul(y, "x")]
)
def test_a_closed_gate_that_gives_zero_is_right(tmp_path, ending):
    net = Net()
    score = net.Sigmoid(net.Sub(net.Mul(net.Tanh(net.dense(net.input())), 0.5), 10.5))
    model = net.save(tmp_path, ending(net, score))
    plan = inlay.compile(model, artifact_of(model), CHIP, inputs=net.feed, speed="off")
    actual = stock.with_plugin(artifact_of(model), net.feed)
    assert stock.snr(stock.on_cpu(model, net.feed), actual) < 10
    assert (plan.verification.status, cpu_ops(plan)) == ("verified", set())
    assert "nearly silent" in plan.verification.reason


def test_a_silent_feed_is_judged_by_the_scale_of_the_others(tmp_path):
    model, feed = dense_model(tmp_path, layers=1)
    plan = compiled(model, feed, CpuTarget(), inputs=[feed, {"x": 1e-8 * feed["x"]}])
    assert (plan.verification.snr_db > 50, cpu_ops(plan)) == (True, set())


class Watched(CpuTarget):
    """It notes the files and the number of feeds of each run."""

    def __init__(self, **options):
        super().__init__(**options)
        self.runs = []

    def run(self, model, feeds):
        self.runs.append((model.read_bytes(), len(feeds)))
        return super().run(model, feeds)


def test_the_published_bytes_ran_and_a_repeated_compile_runs_nothing(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.dense(net.Sin(net.dense(net.Cos(net.dense(net.input()))))))
    target = Watched(tamper=swapping("Sin", "Tanh"), unbuildable={"Cos"})
    first = inlay.compile(model, artifact_of(model), target, inputs=net.feed)
    assert any(artifact_of(model).read_bytes().startswith(ran) for ran, _ in target.runs)
    target.runs, target.builds = [], 0
    assert inlay.compile(model, artifact_of(model), target, inputs=net.feed) == first
    assert (target.runs, target.builds) == ([], 0)


def test_an_interrupted_compile_resumes(tmp_path):
    (model, feed), target, whole = dense_model(tmp_path), Watched(), Watched()
    inlay.compile(model, artifact_of(model), whole, inputs=feed, cache=False)

    def interrupt(step, *_):
        if step.startswith("comparing"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        inlay.compile(model, artifact_of(model), target, inputs=feed, progress=interrupt)
    inlay.compile(model, artifact_of(model), target, inputs=feed)
    assert len(target.runs) == len(whole.runs)


@pytest.fixture
def slow_emulator(monkeypatch):
    """A dense layer then takes 16 seconds."""
    monkeypatch.setattr(emulation, "_MACS_PER_SECOND", 1000)


@pytest.mark.usefixtures("slow_emulator")
def test_more_effort_runs_more(tmp_path):
    model, feed = dense_model(tmp_path)
    feeds, counts = [{"x": feed["x"] + n / 10} for n in range(8)], []
    for effort in ("quick", "normal", "thorough"):
        options = {"inputs": feeds, "effort": effort, "cache": False}
        plan = compiled(model, feed, target := Watched(), **options)
        assert (plan.verification.status, plan.verification.effort) == ("verified", effort)
        counts.append(sum(count for _, count in target.runs))
    assert counts[0] == 1 < counts[1] < 8 < counts[2]


@pytest.mark.usefixtures("slow_emulator")
def test_quick_runs_one_block_of_each_kind_of_a_huge_model_and_finds_its_fault(tmp_path):
    net = Net()
    x = net.input()
    for _ in range(12):
        x = net.Relu(net.dense(x))
    model, target = net.save(tmp_path, x), Watched(tamper=swapping("Relu", "Abs"))
    plan = compiled(model, net.feed, Watched(), inputs=net.feed, effort="quick")
    assert "one block of each kind" in plan.verification.reason
    plan = compiled(model, net.feed, target, inputs=net.feed, effort="quick", rewrite=False)
    assert cpu_ops(plan) == {"Relu"}


@pytest.mark.usefixtures("slow_emulator")
def test_the_feed_that_quantising_ruins_is_among_the_few_that_run(tmp_path):
    model, feed = dense_model(tmp_path, layers=1)
    feeds = samples_of(feed, 40)
    feeds[19] = {"x": 30 * feeds[19]["x"]}  # it is held out, so its range is not calibrated
    options = {"inputs": feeds, "quantize": "w8a16", "effort": "quick", "min_snr": 20}
    with pytest.raises(inlay.VerificationError, match="Quantising loses"):
        inlay.compile(model, artifact_of(model), CpuTarget(), **options)


def test_a_long_compile_says_how_long_it_will_take(caplog):
    with caplog.at_level(logging.INFO):
        forecast.announce(Emulation("normal", 0.1), feeds=20, variants=1)
        assert not caplog.text
        forecast.announce(Emulation("normal", 60), feeds=20, variants=1)
    assert "about 6 minutes" in caplog.text
    assert "--effort quick would save about 4 minutes" in caplog.text


def test_what_would_not_load_is_said_before_any_build(tmp_path):
    net = Net()
    x = net.Cosh(net.Cast(net.dense(net.input()), to=onnx.TensorProto.DOUBLE))  # no kernel has it
    path, target = net.save(tmp_path, x), CpuTarget(refuses={"Cosh"})
    with pytest.raises(inlay.CompileError, match="neither the NPU nor the CPU"):
        inlay.compile(path, artifact_of(path), target, rewrite=False)
    assert not target.builds


def samples_of(feed, count=5):
    return [{"x": Net(seed).normal(*feed["x"].shape)} for seed in range(count)]


class SlowWhenQuantised(TimedTarget):
    """The chip that can be estimated gains from integers, and the caller's own does not."""

    def estimate(self, piece):
        found = super().estimate(piece)
        return found._replace(microseconds=100 if b"QuantizeLinear" in piece.model else 300)

    def device_time(self, work):
        return super().device_time(work._replace(quantised_us=5 * work.quantised_us))


def test_auto_chooses_by_the_time_on_the_callers_chip(tmp_path):
    model, feed = dense_model(tmp_path, layers=1)
    plan = inlay.plan(model, SlowWhenQuantised({}), inputs=samples_of(feed), quantize="auto")
    assert any(trial.meets_demand for trial in plan.precision.trials[1:])
    assert plan.precision.chosen == "fp16"


def test_a_metric_that_anything_passes_lets_no_ruined_precision_through_auto(tmp_path):
    model, flags = one_loud_channel(tmp_path)
    flags |= {"quantize": "auto", "metric": lambda *_: 1.0, "min_metric": 0.5}
    plan = inlay.compile(model, artifact_of(model), CpuTarget(), **flags)
    assert plan.precision.trials[1].snr_db < 20 < plan.verification.snr_db


class TimedByWidth(TimedTarget):
    def computes_floats(self):
        return False

    def estimate(self, piece):
        wide = piece.model.count(b"uint16/scale")
        return super().estimate(piece)._replace(microseconds=1000 + 100 * wide)


def test_when_a_precision_misses_once_built_auto_tries_a_mix_before_the_widest(tmp_path):
    model, feed = dense_model(tmp_path, layers=6)
    (job,) = read_jobs(model, None, None, samples_of(feed), calibrates=True)
    request = Request(Policy([], None, False, True, quantize="auto"), Checks(True, 12), Packaging())
    with open_devices(TimedByWidth({}), False, 60, 1) as devices:
        source = prepare(job, request, [], 1, devices, print)
        with precisions(source) as choice:
            chooser = choice._chooser
            first = chooser.next_after([])
            lacking = first.fidelity.score.overall - 11
            second = chooser.next_after([(first, Fidelity(Score(overall=11), None))])
    assert (first.name, second.name) == ("w8a8", "w8a8 with w8a16")
    assert second.fidelity.score.overall > 12 + lacking


def test_the_demands_and_ranges_are_stored(tmp_path):
    model, feed = dense_model(tmp_path)
    plan = compiled(model, feed, CpuTarget(), min_snr=40, range={"x": (0, 9)}, least_snr=30)
    stored = json.loads(onnx.load(artifact_of(model)).metadata_props[-1].value)["verification"]
    assert stored["demands"] == {"min_snr": 40, "min_metric": None}
    assert stored["ranges"] == [{"name": "x", "low": 0, "high": 9, "source": "given"}]
    assert inlay.Plan.from_json(json.dumps(plan.to_dict())) == plan
