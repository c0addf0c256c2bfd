"""Every rule, on seeded random sizes and attributes, against stock ONNX Runtime on the CPU."""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

from onnx_inlay.compiler.rewrite.errors import TooCostlyError
from onnx_inlay.compiler.rewrite.library import FOR_HUGE_DIVISORS, RULES
from tests.support import rule_cases, stock
from tests.support.nets import Net
from tests.support.rewriting import rewritten, untyped, values_in

CASES = int(os.environ.get("INLAY_RULE_CASES", 25))
BY_NAME = {rule.name: rule for rule in (*RULES, FOR_HUGE_DIVISORS)}


def case(name, seed):
    """The net, the rewritten graph, and the original's outputs."""
    net = Net(seed)
    made = getattr(rule_cases, name)(net, random.Random(seed))
    anchor, outputs = made if isinstance(made, tuple) else (made, [made])
    expected = stock.on_cpu(untyped(net, *outputs).SerializeToString(), net.feed, level=0)
    return net, rewritten(BY_NAME[name], net, outputs, anchor), expected


@pytest.mark.parametrize("name", BY_NAME)
def test_a_rule_computes_what_it_replaces(name):
    for seed in range(3 if name == "attention_by_head" else CASES):  # it takes large tensors
        net, graph, expected = case(name, seed)
        actual = stock.on_cpu(graph.skeleton().model, net.feed, level=0)
        for wanted, found in zip(expected, actual, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), seed
            if wanted.dtype.kind == "f":
                rounds = name.startswith("dynamic_")
                assert stock.snr([wanted], [found]) > (35 if rounds else 70), seed
            else:
                steps = abs(found.astype(np.int64) - wanted).max()
                assert steps <= (name == "qoperator_as_qdq"), seed


@pytest.mark.parametrize(
    "name",
    [
        "normalisation",
        "mask_fill",
        "scaling",
        "closed_form",
        "gelu_as_tanh",
        "root_of_scaled_squares",
    ],
)
def test_no_value_that_a_rule_adds_passes_fp16s_range(name):
    for seed in range(CASES):
        net, graph, _ = case(name, seed)
        peaks = (abs(value).max() for value in values_in(graph, net.feed).values())
        assert max(peaks) <= 65504, seed


def test_no_tensor_of_too_high_a_rank_is_left():
    for seed in range(CASES):
        net, graph, _ = case("fewer_axes", seed)
        assert max(value.ndim for value in values_in(graph, net.feed).values()) <= 4, seed


def test_a_rule_inside_a_unit_keeps_every_value_quantised_with_the_units_scale():
    net = Net()
    padded = net.Pad(net.qdq(net.input((1, 2, 5, 5))), np.array([0, 0, 1, 1] * 2), mode="wrap")
    graph = rewritten(BY_NAME["axis_by_axis"], net, [net.qdq(padded)], padded)
    others = [node for node in graph.live if not graph.is_qdq(node)]
    assert len(others) > 1
    for node in others:
        assert all(map(graph.is_qdq, [*graph.predecessors(node), *graph.successors(node)]))
    scales = {graph.initializers[graph.reads[n][1]].raw_data for n in graph.live if graph.is_qdq(n)}
    assert scales == {np.float32(2.5e-4).tobytes()}


def test_a_matrix_that_would_blow_up_is_refused():
    net = Net()
    spectrum = net.DFT(net.input((1, 16384, 1)), "", np.array(1))
    with pytest.raises(TooCostlyError, match="536,870,912 elements"):
        rewritten(BY_NAME["dft_as_matmul"], net, [spectrum], spectrum)


def test_the_manual_lists_every_rule_in_order_and_says_which_are_exact():
    page = (Path(__file__).parents[1] / "docs/rules.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)`( [†‡])? \|.*\| (yes|no)[^|]* \|$", page, re.MULTILINE)
    assert rows == [
        (rule.name, " †" * rule.for_speed + " ‡" * rule.grows, "yes" if rule.exact else "no")
        for rule in RULES
    ]
