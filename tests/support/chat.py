"""A decoder's compiled form, simulated on the CPU."""

import contextlib
from dataclasses import replace

from onnx_inlay.compiler.execution.devices import open_devices
from onnx_inlay.compiler.request import Checks, Policy, Request
from onnx_inlay.llm.config import read_decoder
from onnx_inlay.llm.designing import first_design
from onnx_inlay.llm.judge import Judge
from onnx_inlay.llm.precisions import candidates
from onnx_inlay.llm.texts import read_texts
from tests.support.cpu_target import CpuTarget


@contextlib.contextmanager
def simulation(folder, ids, chunk=8, quantize=None, attention=None):
    """Of a context that these ids fill."""
    decoder = read_decoder(folder, len(ids), chunk)
    design, _ = first_design(decoder, attention, ())
    texts = read_texts(decoder, [], design.padding)
    texts = texts._replace(samples=texts.samples[:16])
    request = Request(Policy((), None, False, True, quantize=quantize), Checks(True))
    with open_devices(CpuTarget(), False, 60, 1) as devices, devices.store.scratch() as scratch:
        judge = Judge(decoder, texts, request.checks, devices, lambda *_: None)
        yield replace(candidates(design, request, judge, scratch)[-1].simulation, ids=ids)
