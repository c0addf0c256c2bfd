"""Compile a model, and check the artifact as its user would."""

import subprocess
import sys
from collections import Counter
from functools import partial

import onnx

import onnx_inlay as inlay
from tests.support import stock

CHIP = inlay.Qnn("SM8750")
QDQ = {"QuantizeLinear", "DequantizeLinear"}


def artifact_of(model):
    return model.parent / "out" / model.name


def compiled(model, feed, target=CHIP, least_snr=35, artifact=None, **options):
    """The plan, once stock ONNX Runtime has run the artifact and matched the source.

    An estimate takes a second build, so a test that wants one asks for it.
    """
    artifact = artifact or artifact_of(model)
    plan = inlay.compile(model, artifact, target, **{"speed": "off"} | options)
    run = stock.with_plugin if plan.npu_partitions else stock.on_cpu
    assert stock.snr(stock.on_cpu(model, feed, level=0), run(artifact, feed)) >= least_snr
    nodes = onnx.load(artifact, load_external_data=False).graph.node
    assert sum(node.op_type == "EPContext" for node in nodes) == len(plan.npu_partitions)
    assert all(node.reason for node in plan.nodes if node.device == "cpu")
    return plan


# For tests that need a real op on the CPU, which a rule would otherwise take away.
compiled_as_written = partial(compiled, rewrite=False)
planned_as_written = partial(inlay.plan, rewrite=False)


def cpu_ops(plan):
    return {node.op_type for node in plan.nodes if node.device == "cpu"} - QDQ


def fusions(plan, status):
    return Counter(fusion.kind for fusion in plan.fusions if fusion.status == status)


def command(*arguments, status=0, **options):
    """Run `inlay`. Whatever happens, it may print no traceback."""
    result = subprocess.run(
        [sys.executable, "-m", "onnx_inlay", *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        timeout=1200,
        **options,
    )
    assert "Traceback" not in result.stderr
    assert result.returncode == status, result.stderr
    return result
