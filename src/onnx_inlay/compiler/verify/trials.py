"""Run nodes on the target with the CPU's own values at their inputs, and judge what comes out."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.ir.pieces import Piece, giving, side_by_side
from onnx_inlay.compiler.numerics.comparer import Comparer
from onnx_inlay.compiler.numerics.judge import FEW_NODES, Standard, Verdict, judge
from onnx_inlay.compiler.numerics.metrics import BROKEN, Score
from onnx_inlay.compiler.numerics.noise_model import Noise, NoiseModel
from onnx_inlay.compiler.numerics.ranges import range_of
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.storage.stamps import digest

Parts = Sequence[Sequence[int]]
"""Sets of live nodes that are built side by side. None feeds another."""
Step = Literal["offering", "building", "running"]


class Inputs(NamedTuple):
    """Where a trial's feeds come from."""

    feeds_for: Callable[[Piece], list[Feed]]
    edge: str | None = None
    """What is unusual about them, unless they follow from the model's own feeds."""
    likely: bool = True
    """Is real data likely to reach that edge?"""


class Symptom(NamedTuple):
    kind: Step | Literal["values"]
    detail: str
    score: Score | None = None


class Fault(NamedTuple):
    nodes: Sequence[int]
    symptom: Symptom
    test: Callable[[Sequence[int], Collection[str]], Symptom | None]
    """Shows the symptom again on any nodes that have the fault, given the values to expose."""
    inputs: Inputs | None = None
    among: Callable[[Parts], list[bool]] | None = None
    """Says which of many small parts have the fault, from one build."""


class TrialError(Exception):
    """A piece gave no values to judge."""

    def __init__(self, kind: Step, cause: object, edge: str | None = None) -> None:
        self.symptom = Symptom(kind, at_edge(edge, f"{kind} it failed: {plain_message(cause)}"))


class Trials:
    def __init__(self, cut: Cut, devices: Devices) -> None:
        self.graph = cut.prepared.graph
        self._store, self._cpu, self._npu = devices
        self.arithmetic = self._npu.target.arithmetic
        self._noise_model = NoiseModel(self.graph, self.arithmetic, cut.inside_fusions())

    def build(self, piece: Piece, *, whole: bool = False) -> Built:
        """A whole partition must also do without ops that the target adds and then refuses."""
        try:
            built = self._npu.build(piece)
        except ChildError as error:
            raise TrialError("building", error) from None
        if len(built.declined) == len(piece.nodes):
            raise TrialError("offering", "the plugin takes none of it")
        if whole and built.added and not built.declined:
            raise TrialError("building", f"the plugin refuses a {built.added[0]} that it needs")
        return built

    def run(self, piece: Piece, feeds: Sequence[Feed], edge: str | None = None) -> list[Feed]:
        model = self.build(piece).model
        try:
            return self._npu.run(model, feeds)
        except ChildError as error:
            raise TrialError("running", error, edge) from None

    def builds(self, nodes: Sequence[int], exposed: Collection[str]) -> Symptom | None:
        try:
            self.build(side_by_side(self.graph, [nodes], exposed), whole=True)
        except TrialError as failure:
            return failure.symptom
        return None

    def judge(
        self,
        parts: Parts,
        exposed: Collection[str],
        inputs: Inputs,
        standard: Standard,
        coarseness: float = 0,
        actual: Sequence[Feed] | None = None,
    ) -> dict[str, Verdict]:
        """A verdict on each output, from a run of its own unless given the `actual` outputs.

        Raises `ChildError` if the CPU rejects the inputs.
        """
        piece = side_by_side(self.graph, parts, exposed)
        feeds = inputs.feeds_for(piece)
        content = [digest(array.tobytes()) for feed in feeds for array in feed.values()]
        settings = self._npu.host(), repr(standard), f"{coarseness:.0f}"
        note = self._npu.key("verdicts", piece.digest, content, settings)
        if actual is None and (passed := self._store.recall(note)) is not None:
            return {name: Verdict("right", Score(overall=score)) for name, score in passed.items()}
        comparer = Comparer(self.graph, parts, self.arithmetic, forgives_fits=standard is FEW_NODES)
        wanted = [*piece.outputs, *comparer.witnesses(piece.outputs)]
        expected = self._on_cpu(piece, feeds, wanted, None)

        def simulate(names: Collection[str], noise: Noise) -> list[Feed] | None:
            with contextlib.suppress(ChildError):
                return self._on_cpu(piece, feeds, names, noise)
            return None

        results = expected, actual or self.run(piece, feeds, inputs.edge)
        found = judge(comparer, piece.outputs, results, simulate, standard, coarseness)
        for name in self._past_the_range(parts, piece, feeds):
            if name in found and found[name].outcome == "wrong":
                found[name] = found[name]._replace(outcome="rounding")
        if actual is None and all(verdict.outcome == "right" for verdict in found.values()):
            self._store.remember(note, {name: v.score.overall for name, v in found.items()})
        return found

    def test(
        self,
        inputs: Inputs,
        standard: Standard,
        coarseness: float,
        nodes: Sequence[int],
        exposed: Collection[str],
    ) -> Symptom | None:
        try:
            verdicts = self.judge([nodes], exposed, inputs, standard, coarseness)
        except TrialError as failure:
            return failure.symptom
        except ChildError:
            return None
        return wrong_values(worst_verdict(verdicts.values()), inputs)

    def _past_the_range(self, parts: Parts, piece: Piece, feeds: list[Feed]) -> list[str]:
        """The results of parts whose input has overflowed already. No kernel is to blame there."""
        floats = {a: name for a, name in piece.inputs.items() if self.graph.values[name].is_float}
        highs = {
            name: range_of([feed[alias] for feed in feeds]).high for alias, name in floats.items()
        }
        past = {name for name, high in highs.items() if high > self.arithmetic.largest}
        sides = (self.graph.boundary(part) for part in parts if past)
        return [name for entering, leaving in sides if past & {*entering} for name in leaving]

    def _on_cpu(
        self, piece: Piece, feeds: list[Feed], names: Collection[str], noise: Noise | None
    ) -> list[Feed]:
        model = schema.parse(piece.skeleton.model)
        if noise:
            model = self._noise_model.applied(model, range(len(piece.nodes)), piece.inputs, noise)
        outputs = self._cpu.run(giving(self.graph, model, names), feeds)
        return [feed | values for feed, values in zip(feeds, outputs, strict=True)]


def worst_verdict(verdicts: Collection[Verdict]) -> Verdict:
    def rank(verdict: Verdict) -> tuple[int, float, float]:
        order = ("wrong", "rounding", "right").index(verdict.outcome)
        return order, verdict.score.agreement, verdict.score.overall

    return min(verdicts, key=rank, default=Verdict("right", Score()))


def wrong_values(verdict: Verdict, inputs: Inputs) -> Symptom | None:
    if verdict.outcome != "wrong":
        return None
    score = verdict.score
    detail = f"gives {score}" if score.overall == BROKEN else f"is wrong: {score} against the CPU"
    return Symptom("values", at_edge(inputs.edge, f"the NPU {detail}"), score)


def at_edge(edge: str | None, detail: str) -> str:
    return f"with {edge}, {detail}" if edge else detail
