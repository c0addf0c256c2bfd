"""Judge a whole model's outputs against the oracle's."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.masks import real_elements, with_other_padding
from onnx_inlay.compiler.compare import metrics, silence
from onnx_inlay.compiler.compare.comparer import Comparer, whole_model
from onnx_inlay.compiler.compare.judge import Outcome, Verdict, judge, score
from onnx_inlay.compiler.compare.marks import MOST_DOUBT, USABLE_IF_QUANTISED
from onnx_inlay.compiler.compare.metrics import MISMATCH, Scale, Score
from onnx_inlay.compiler.compare.noise_model import ROUNDING, Noise, NoiseModel
from onnx_inlay.compiler.compare.oracle import Oracle
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.execution.runs import feeds_digest
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed


class EndToEnd:
    """For the reference's feeds. Its graph is a prepared form of the oracle's model."""

    def __init__(self, oracle: Oracle, reference: Reference, noise_model: NoiseModel) -> None:
        self.oracle, self.reference, self.noise_model = oracle, reference, noise_model
        self.graph, self.feeds = reference.graph, reference.feeds
        self.expected, self.random = oracle.answers(self.feeds), oracle.random_outputs(self.feeds)
        outputs = (value.name for value in self.graph.model.graph.output)
        self.names = [n for n in outputs if n in self.expected[0] and n not in self.random]
        """The outputs that two runs should agree on."""
        self._judged: dict[tuple[str, frozenset[int]], dict[str, Verdict]] = {}

    @cached_property
    def scales(self) -> Mapping[str, Scale]:
        return silence.scales(self.reference, self.expected, self.names)

    def judge(self, actual: Sequence[Feed], on_npu: Collection[int]) -> dict[str, Verdict]:
        """Scores are against the source as written. Matching another fair run of it will do."""
        key = feeds_digest(actual), frozenset(on_npu)
        if key not in self._judged:
            self._judged[key] = found = self._judge(self.expected, actual, self.names, on_npu)
            others = self._other_fair_runs()
            while poor := [name for name in self.names if not found[name].is_right]:
                if (answers := next(others, None)) is None:
                    break
                other = self._judge(answers, actual, poor, on_npu)
                for name in (name for name in poor if other[name].is_right):
                    found[name] = found[name]._replace(outcome="clean")
        return self._judged[key]

    def _other_fair_runs(self) -> Iterator[Sequence[Feed]]:
        """A rule may skip a source's own rounding to 8 bits, which no noise of ours explains."""
        yield self.oracle.other_answers(self.feeds)
        if self.oracle.quantises_at_run_time:
            unrounded = self.reference.values(self.names)
            if self.worst_against(self.expected, unrounded).overall >= USABLE_IF_QUANTISED:
                yield unrounded

    def worst_against(
        self, expected: Sequence[Feed], actual: Sequence[Feed], doubt: float = 0
    ) -> Score:
        return metrics.worst(self._scores(expected, actual, doubt).values())

    def after_quantising(
        self, actual: Sequence[Feed], expected: Sequence[Feed] | None = None
    ) -> dict[str, Score]:
        """Score each output with its padding left out, for as many feeds as are given."""
        expected = self.unpadded((expected or self.expected)[: len(actual)])
        return self._scores(expected, self.unpadded(actual), MOST_DOUBT)

    def each_after_quantising(self, actual: Sequence[Feed]) -> list[Score]:
        """Give each feed's worst score, with its padding left out."""
        expected = self._with_deciding_values(self.unpadded(self.expected))
        return self._by_feed(expected, self.unpadded(actual), MOST_DOUBT)

    def unpadded(self, outputs: Sequence[Feed]) -> list[Feed]:
        """Put zeros where an attention mask says that a feed is padding."""
        found = []
        for feed, masks in zip(outputs, self._real_elements, strict=False):
            fitting = (name for name, real in masks.items() if real.shape == np.shape(feed[name]))
            zeroed = {n: np.where(masks[n], feed[n], np.zeros_like(feed[n])) for n in fitting}
            found.append(feed | zeroed)
        return found

    def preparation_fault(self) -> str | None:
        """Optimising may change the answers no more than rounding would."""
        try:
            found = self.judge(self.reference.values(self.names), self.graph.live)
        except ChildError as error:
            return f"the optimised graph fails on the CPU: {plain_message(error)}"
        wrong = shortfall(found, "wrong")
        return wrong and f"optimising it changed its answers: {wrong}"

    def simulated(self, on_npu: Collection[int], noise: Noise = ROUNDING) -> Score:
        """Give what the outputs would score if just these nodes rounded."""
        return metrics.worst(self.simulated_by_feed(on_npu, noise))

    def simulated_by_feed(self, on_npu: Collection[int], noise: Noise = ROUNDING) -> list[Score]:
        noisy = self.reference.simulate(self.noise_model, on_npu, self.names, noise)
        if noisy is None:
            return [MISMATCH] * len(self.feeds)
        exact = self._with_deciding_values(self.reference.values(self.names))
        return self._by_feed(exact, noisy, MOST_DOUBT**2)

    def _by_feed(
        self, expected: Sequence[Feed], actual: Sequence[Feed], doubt: float
    ) -> list[Score]:
        return [
            metrics.worst(score(self._comparer, name, [one], [other], doubt) for name in self.names)
            for one, other in zip(expected, actual, strict=True)
        ]

    @cached_property
    def _comparer(self) -> Comparer:
        return whole_model(self.graph, self.noise_model.arithmetic, self.scales)

    @cached_property
    def _real_elements(self) -> list[dict[str, Any]]:
        """Those that stay the same when only the padding changes."""
        others = [with_other_padding(self.graph, feed) or feed for feed in self.feeds]
        again = self.expected
        with contextlib.suppress(ChildError):
            again = self.oracle.answers(others)
        masks = (
            {name: real_elements(first[name], second[name]) for name in self.names}
            for first, second in zip(self.expected, again, strict=True)
        )
        return [{name: real for name, real in each.items() if real is not None} for each in masks]

    def _scores(
        self, expected: Sequence[Feed], actual: Sequence[Feed], doubt: float
    ) -> dict[str, Score]:
        sides = self._with_deciding_values(expected), actual
        return {name: score(self._comparer, name, *sides, doubt) for name in self.names}

    def _judge(
        self,
        outputs: Sequence[Feed],
        actual: Sequence[Feed],
        names: Sequence[str],
        on_npu: Collection[int],
    ) -> dict[str, Verdict]:
        results = self._with_deciding_values(outputs), actual
        simulate = partial(self._simulate, outputs, on_npu)
        return judge(self._comparer, names, results, simulate)

    def _simulate(
        self, outputs: Sequence[Feed], on_npu: Collection[int], names: Collection[str], noise: Noise
    ) -> list[Feed] | None:
        """Lay the noise model's error over the source's outputs.

        It runs the prepared graph. Taken as it is, a fault in that would excuse itself.
        """
        noisy = self.reference.simulate(self.noise_model, on_npu, names, noise)
        exact = self.reference.values(names)
        for run, own, source in zip(noisy or (), exact, outputs, strict=False):
            for name in source.keys() & run.keys():
                run[name] = _transplanted(run[name], own[name], source[name])
        return noisy

    def _with_deciding_values(self, outputs: Sequence[Feed]) -> list[Feed]:
        inner = self.reference.values(self._comparer.deciding_values(self.names))
        return [values | feed for values, feed in zip(inner, outputs, strict=False)]


def lowest(verdicts: Mapping[str, Verdict]) -> float | None:
    """Give the worst score in decibels, or None if no output is compared."""
    return min((verdict.score.overall for verdict in verdicts.values()), default=None)


def shortfall(verdicts: Mapping[str, Verdict], outcome: Outcome | None = None) -> str | None:
    """Describe the score of the first output, or of the first with this outcome."""
    chosen = (item for item in verdicts.items() if outcome in (None, item[1].outcome))
    return next((f"{found.score} at output {name!r}" for name, found in chosen), None)


def _transplanted(noisy: Any, exact: Any, source: Any) -> Any:
    arrays = all(isinstance(value, np.ndarray) for value in (noisy, exact, source))
    if not (arrays and noisy.shape == exact.shape == source.shape):
        return noisy
    if source.dtype.kind != "f":
        return np.where(noisy == exact, source, noisy)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(exact), noisy + (source - exact), noisy)
