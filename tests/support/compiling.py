"""Compile a model, and check the artifact as its user would."""

import os
import subprocess
import sys
import time
from collections import Counter

import onnx

import onnx_inlay as inlay
from tests.support import stock

CHIP = inlay.Qnn("SM8750")
QDQ = {"QuantizeLinear", "DequantizeLinear"}


def artifact_of(model):
    return model.parent / "out" / model.name


def compiled(model, feed, target=CHIP, least_snr=35, artifact=None, **options):
    """The plan, once stock ONNX Runtime has run the artifact and matched the source."""
    artifact = artifact or artifact_of(model)
    plan = inlay.compile(model, artifact, target, **options)
    run = stock.with_plugin if plan.npu_partitions else stock.on_cpu
    assert stock.snr(stock.on_cpu(model, feed, level=0), run(artifact, feed)) >= least_snr
    nodes = onnx.load(artifact, load_external_data=False).graph.node
    assert sum(node.op_type == "EPContext" for node in nodes) == len(plan.npu_partitions)
    assert all(node.reason for node in plan.nodes if node.device == "cpu")
    return plan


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
        **options,
    )
    assert "Traceback" not in result.stderr
    assert result.returncode == status, result.stderr
    return result


class Faulty(inlay.Qnn):
    """The real target, but one method crashes or hangs on any piece that holds a given op."""

    def __init__(self, op_type=None, method=None, fault=None, log=None):
        super().__init__("SM8750")
        self._trap, self._fault, self._log = (op_type, method), fault, log

    def survey(self, piece):
        self._spring("survey", piece)
        return super().survey(piece)

    def build(self, piece, output):
        if self._log:
            with self._log.open("a") as log:
                print(os.getpid(), file=log)
        self._spring("build", piece)
        output.with_name("source").write_bytes(piece.model)
        return super().build(piece, output)

    def run(self, model, feeds):
        if (source := model.with_name("source")).exists():
            self._spring("run", [source.read_bytes()])
        return super().run(model, feeds)

    def _spring(self, method, piece):
        nodes = onnx.load_from_string(piece[0]).graph.node
        if any((node.op_type, method) == self._trap for node in nodes):
            time.sleep(600) if self._fault == "hang" else os.abort()
