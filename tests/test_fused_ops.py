"""The ops that ONNX Runtime's optimisers write: their plain forms, and models that have them."""

import random
from pathlib import Path

import numpy as np
import pytest

from onnx_inlay.compiler.prepare.fused_ops.expansion import PLAIN_FORMS, spell_out
from tests.support import fused_cases, stock
from tests.support.nets import Net
from tests.support.rewriting import untyped


@pytest.mark.parametrize("name", [*PLAIN_FORMS, "packed_heads"])
def test_a_plain_form_computes_what_the_op_does(name):
    for seed in range(25):
        net = Net(seed, opset=[11, 13, 21][seed % 3])
        made = getattr(fused_cases, name)(net, random.Random(seed))
        model = untyped(net, *[made] if isinstance(made, str) else made)
        if isinstance(made, dict):
            expected = [*made.values()]
        else:
            expected = stock.on_cpu(model.SerializeToString(), net.feed, level=0)
        assert spell_out(model, Path(), every=not isinstance(made, dict)), seed
        assert not PLAIN_FORMS.keys() & {node.op_type for node in model.graph.node}
        actual = stock.on_cpu(model.SerializeToString(), net.feed, level=0)
        for wanted, found in zip(expected, actual, strict=True):
            if wanted.dtype.kind == "f":
                assert stock.snr([wanted], [found]) > 60, seed
            else:
                assert np.array_equal(wanted, found), seed
