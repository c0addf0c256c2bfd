"""The issues in a float graph that is about to be quantised."""

from collections.abc import Iterator

from onnx_inlay.compiler.rewrite import library
from onnx_inlay.compiler.search.evaluation import Evaluation
from onnx_inlay.compiler.search.issue import Issue, Price, unchanged


def spelt_out(evaluation: Evaluation) -> Iterator[Issue]:
    rewriter, on_npu = evaluation.evaluator.rewriter, evaluation.cut.on_npu
    for rule in library.FUSING:
        if places := [(node,) for node, _ in rewriter.matches([rule], evaluation.prepared, on_npu)]:
            why = "quantising would round each value between its nodes"
            yield Issue(
                "imprecise", places, why, unchanged(places), worth=Price.NOTHING, rule=rule.name
            )
