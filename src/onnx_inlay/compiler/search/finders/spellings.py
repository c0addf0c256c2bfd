"""The issues in a float graph that is about to be quantised."""

from collections.abc import Iterator

from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, Price, unchanged


def spelt_out(evaluation: Evaluation) -> Iterator[Issue]:
    rewriter, on_npu = evaluation.evaluator.rewriter, evaluation.cut.on_npu
    reasons = dict.fromkeys(library.FUSING, "quantising would round each value between its nodes")
    reasons |= dict.fromkeys(library.FOR_INTEGERS, "the NPU has no quantised form of it")
    for rule, why in reasons.items():
        if places := [(node,) for node, _ in rewriter.matches([rule], evaluation.prepared, on_npu)]:
            yield Issue(
                "imprecise", places, why, unchanged(places), worth=Price.NOTHING, rule=rule.name
            )
