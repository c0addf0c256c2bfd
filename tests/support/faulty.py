"""The real target, with a fault added. Every child imports this, so it leaves out `onnx`."""

import os
import time

import onnx_inlay as inlay
from onnx_inlay.formats import schema
from onnx_inlay.targets.protocol import Group


class Faulty(inlay.Qnn):
    """The real target, but one method crashes or hangs on any piece that holds a given op."""

    def __init__(self, op_type=None, method=None, fault=None, log=None):
        super().__init__("SM8750")
        self._trap, self._fault, self._log = (op_type, method), fault, log

    @property
    def cache_key(self):
        return super().cache_key + repr((self._trap, self._fault))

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
        nodes = schema.parse(piece[0]).graph.node
        if any((node.op_type, method) == self._trap for node in nodes):
            time.sleep(600) if self._fault == "hang" else os.abort()


class CannotRun(inlay.Qnn):
    def run(self, model, feeds):
        raise RuntimeError("no device")


class Boastful(inlay.Qnn):
    def survey(self, piece):
        groups = super().survey(piece)
        return [Group(tuple(node for group in groups for node in group.nodes), "Imagined")]


class WrongWhenWhole(inlay.Qnn):
    def run(self, model, feeds):
        outputs = super().run(model, feeds)
        is_artifact = model.name == "model.onnx"
        return [{k: -v for k, v in out.items()} for out in outputs] if is_artifact else outputs


class WrongKernel(inlay.Qnn):
    """It builds one op as another."""

    def __init__(self, op_type, wrong_op_type):
        super().__init__("SM8750")
        self._swap = {op_type: wrong_op_type}

    @property
    def cache_key(self):
        return super().cache_key + repr(self._swap)

    def build(self, piece, output):
        model = schema.parse(piece.model)
        for node in model.graph.node:
            node.op_type = self._swap.get(node.op_type, node.op_type)
        return super().build(piece._replace(model=model.SerializeToString()), output)
