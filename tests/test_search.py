"""The search, its recipes and the estimate, on a target that the CPU backs."""

import json

import onnx
import pytest

import onnx_inlay as inlay
from onnx_inlay.compiler.execution.devices import open_devices
from onnx_inlay.compiler.jobs import read_jobs
from onnx_inlay.compiler.pipeline import find_variants
from onnx_inlay.compiler.recipe import Move, Reason
from onnx_inlay.compiler.request import Checks, Packaging, Policy, Request
from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.search import loop
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.evaluator import Evaluator
from onnx_inlay.report import advice, text
from tests.support import stock
from tests.support.compiling import artifact_of, cpu_ops
from tests.support.cpu_target import CpuTarget, TimedTarget, compiled, swapping
from tests.support.nets import Net, split_model

pytestmark = pytest.mark.usefixtures("in_process")


def troubled(folder):
    """One op is refused, another is wrong, and a third is wrong and has a rule."""
    net = Net()
    x = net.dense(net.Softsign(net.dense(net.input())))
    x = net.dense(net.Softplus(net.dense(net.Sin(x))))

    def tamper(model):
        swapping("Sin", "Cos")(model)
        swapping("Softplus", "Relu")(model)

    return net.save(folder, x), net.feed, CpuTarget(refuses={"Softsign"}, tamper=tamper)


def test_the_saved_graph_runs_on_the_cpu_and_says_what_was_decided(tmp_path):
    model, feed, target = troubled(tmp_path)
    plan = compiled(model, feed, target, save_graph=(graph := tmp_path / "graph/built.onnx"))
    assert stock.snr(stock.on_cpu(model, feed), stock.on_cpu(graph, feed)) > 80
    onnx.checker.check_model(graph, full_check=True)
    saved = onnx.load(graph)
    assert not {"EPContext", "Softsign", "Softplus"} & {node.op_type for node in saved.graph.node}

    (written,) = (entry.value for entry in saved.metadata_props)
    decided = [next(iter(decision)) for decision in json.loads(written)["decisions"]]
    assert (sorted(decided), len(plan.npu_partitions)) == (["Move", "Rewrite", "Rewrite"], 2)


def test_a_recipe_alone_gives_the_same_graph_and_cut_again(tmp_path):
    model, _, target = troubled(tmp_path)
    (job,) = read_jobs(model, None, None, None)
    request = Request(Policy([], None, False, True), Checks(True), Packaging())
    with open_devices(target, False, 60, 1) as devices:
        (variant,) = find_variants([job], request, devices, print)
        first = variant.evaluation
        again = Evaluation(first.recipe, Evaluator(job, request, devices, print))
        assert (again.graph.model, again.cut.partitions) == (
            first.graph.model,
            first.cut.partitions,
        )


@pytest.mark.parametrize("name", ["model.onnx", "out/model.onnx"])
def test_the_saved_graph_replaces_neither_the_source_nor_the_artifact(tmp_path, name):
    model, _ = split_model(tmp_path)
    before = model.read_bytes()
    with pytest.raises(inlay.InlayError, match="also"):
        inlay.compile(model, artifact_of(model), CpuTarget(), save_graph=tmp_path / name)
    assert model.read_bytes() == before


def test_any_number_of_jobs_gives_the_same_bytes_though_many_builds_fail(tmp_path):
    net = Net()
    x = net.input()
    for _ in range(6):
        x = net.Sinh(net.Cos(net.dense(net.Sin(x))))
    model, results = net.save(tmp_path, x), []
    target = CpuTarget(refuses={"Sinh"}, unbuildable={"Cos"}, tamper=swapping("Sin", "Tanh"))
    for jobs in (1, 4):
        out = tmp_path / str(jobs) / "model.onnx"
        plan = inlay.compile(model, out, target, jobs=jobs, cache=False, rewrite=False)
        results.append({file.name: file.read_bytes() for file in out.parent.iterdir()})
    assert (results[0] == results[1], cpu_ops(plan)) == (True, {"Sin", "Sinh", "Cos"})


def test_a_new_kind_of_cure_is_one_function(tmp_path, monkeypatch):
    def propose(issue, current):
        yield current.recipe.deciding(Move(issue.nodes, Reason("a new cure", "Nothing.")))

    monkeypatch.setattr(loop, "PROPOSERS", (propose,))
    net = Net()
    model = net.save(tmp_path, net.Sin(net.dense(net.input())))
    plan = compiled(model, net.feed, CpuTarget(tamper=swapping("Sin", "Cos")))
    assert [blocker.cause for blocker in plan.blockers] == ["a new cure"]


def test_a_rule_that_raises_is_rejected_and_the_next_is_tried(tmp_path, monkeypatch):
    @rule("Softsign")
    def careless(node, op):
        return node.inputs[3]

    model, feed = split_model(tmp_path)
    rules, target = library.RULES, CpuTarget(refuses={"Softsign"})
    monkeypatch.setattr(library, "RULES", (careless,))
    assert (
        "careless was tried, but it failed: IndexError"
        in inlay.plan(model, target).blockers[0].next_step
    )
    monkeypatch.setattr(library, "RULES", (careless, *rules))
    assert not cpu_ops(compiled(model, feed, target))


def test_the_estimate_sums_the_partitions_and_says_what_it_leaves_out(tmp_path):
    net = Net()
    x = net.dense(net.Tanh(net.dense(net.Sinh(net.Tanh(net.input())))))
    target = TimedTarget({"MatMul": 400, "Tanh": 30}, refuses={"Sinh"}, uncosted={"Tanh"})
    plan = inlay.plan(net.save(tmp_path, x), target, rewrite=False, speed="estimate")
    assert [part.estimate_us for part in plan.partitions] == [30, None, 830]
    assert (plan.speed.estimate_us, plan.speed.uncosted) == (860, ["tanh0", "tanh3"])
    assert plan.speed.device_ms.typical == pytest.approx(0.86 + 2 * 0.1)
    shown = " ".join(text.overview(plan).split())
    assert "leaves out the CPU's nodes and the crossings" in shown
    assert "no cost for 2 of the NPU's ops, which come of tanh0, tanh3" in shown
    assert "--max-partitions 1 would drop 1 partition whose work" in advice.notes(plan)[0]
    assert inlay.Plan.from_json(json.dumps(plan.to_dict())) == plan


def test_an_estimate_is_made_only_on_request_and_its_failure_is_only_a_note(tmp_path):
    model, feed = split_model(tmp_path)
    assert inlay.plan(model, TimedTarget({})).speed is None
    assert compiled(model, feed, TimedTarget({}), speed="off").speed is None
    plan = compiled(model, feed, TimedTarget(None))
    assert (plan.speed, "could not be estimated" in plan.notes[0]) == (None, True)
    with pytest.raises(inlay.InputError, match="tune, estimate or off"):
        inlay.plan(model, CpuTarget(), speed="fast")
