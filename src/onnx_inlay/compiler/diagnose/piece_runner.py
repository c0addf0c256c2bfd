"""Run nodes on the target with the CPU's own values at their inputs, and judge what comes out."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple
from typing import Literal, NamedTuple

from onnx_inlay.compiler.analysis.magnitudes import range_of
from onnx_inlay.compiler.compare.comparer import Comparer
from onnx_inlay.compiler.compare.judge import Verdict, judge, worst
from onnx_inlay.compiler.compare.metrics import BROKEN, Score
from onnx_inlay.compiler.compare.noise_model import Noise, NoiseModel
from onnx_inlay.compiler.execution.built import Built
from onnx_inlay.compiler.execution.devices import Devices
from onnx_inlay.compiler.execution.runs import feeds_digest
from onnx_inlay.compiler.ir.pieces import Piece, giving, side_by_side
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.formats import schema
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed

Parts = Sequence[Sequence[int]]
"""Sets of live nodes that are built side by side. None feeds another."""
Step = Literal["surveying", "offering", "building", "running", "comparing"]


class Inputs(NamedTuple):
    """Where a piece's feeds come from."""

    feeds_for: Callable[[Piece], list[Feed]]
    condition: str | None = None
    """What is unusual about them, unless they follow from the model's own feeds."""
    admitted: bool = True
    """False if the caller's ranges rule that condition out."""

    def causing(self, detail: str) -> str:
        return f"with {self.condition}, {detail}" if self.condition else detail


class PieceError(Exception):
    """The target failed on a piece, at this step."""

    def __init__(self, step: Step, detail: str, score: Score | None = None) -> None:
        super().__init__(detail)
        self.step, self.score = step, score

    @staticmethod
    def at(step: Step, cause: object) -> "PieceError":
        return PieceError(step, f"{step} it failed: {plain_message(cause)}")


def failure_in(result: Verdict | PieceError | None) -> PieceError | None:
    if not isinstance(result, Verdict):
        return result
    score = result.score
    detail = f"gave {score}" if score.overall == BROKEN else f"was wrong: {score} against the CPU"
    return (
        PieceError("comparing", f"the NPU {detail}", score) if result.outcome == "wrong" else None
    )


class PieceRunner:
    def __init__(self, cut: Cut, devices: Devices, measured: Mapping[str, float] = {}) -> None:
        """`measured` is for the noise model."""
        self._graph, self._exposed = cut.prepared.graph, cut.placement.exposed
        self._store, self._cpu, self._npu = devices
        self._arithmetic = self._npu.target.arithmetic
        self._fused, self._measured = cut.inside_fusions(), measured
        self._noise_model = NoiseModel(self._graph, self._arithmetic, self._fused, measured)

    def piece(self, parts: Parts) -> Piece:
        return side_by_side(self._graph, parts, self._exposed)

    def build(self, piece: Piece) -> Built:
        try:
            built = self._npu.build(piece)
        except ChildError as error:
            raise PieceError.at("building", error) from None
        if len(built.declined) == len(piece.nodes):
            raise PieceError.at("offering", "the plugin takes none of it")
        return built

    def build_failure(self, nodes: Sequence[int]) -> PieceError | None:
        """A partition must also do without ops that the target adds and then refuses."""
        try:
            built = self.build(self.piece([nodes]))
        except PieceError as error:
            return error
        if built.added and not built.declined:
            return PieceError.at("building", f"the plugin refuses a {built.added[0]} that it needs")
        return None

    def run(self, piece: Piece, feeds: Sequence[Feed], *, keep: bool = True) -> list[Feed]:
        self.build(piece)
        try:
            return self._npu.run(piece, feeds, keep=keep)
        except ChildError as error:
            raise PieceError.at("running", error) from None

    def results(
        self, parts: Parts, inputs: Inputs, halvings: int = 6
    ) -> list[Verdict | PieceError]:
        """For each part, from one build of them all. One that fails is halved, up to a point."""
        try:
            verdicts = self.judge(parts, inputs)
            declined = set(self.build(self.piece(parts)).declined)
        except (PieceError, ChildError) as error:
            if len(parts) > 1 and halvings:
                halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
                return [
                    each for half in halves for each in self.results(half, inputs, halvings - 1)
                ]
            if isinstance(error, ChildError):
                error = PieceError.at("offering", f"the CPU cannot run it: {error}")
            return [error] * len(parts)
        results: list[Verdict | PieceError] = []
        for part in parts:
            written = (name for node in part for name in self._graph.writes[node])
            if self._graph.centre(part) in declined:
                results.append(PieceError.at("offering", "the plugin does not take it alone"))
            else:
                results.append(worst(verdicts[name] for name in written if name in verdicts))
        return results

    def judge(
        self, parts: Parts, inputs: Inputs, actual: Sequence[Feed] | None = None
    ) -> dict[str, Verdict]:
        """A verdict on each output, from a run of its own unless given the `actual` outputs.

        Raises `ChildError` if the CPU rejects the inputs.
        """
        piece = self.piece(parts)
        feeds = inputs.feeds_for(piece)
        written = (name for node in piece.nodes for name in self._graph.writes[node])
        noise = [(name in self._fused, self._measured.get(name)) for name in written]
        note = self._npu.key("judged", piece.digest, feeds_digest(feeds), noise)
        is_lasting = actual is None and self._npu.host() != "npu"
        if is_lasting and (noted := self._store.recall(note)) is not None:
            return {name: Verdict(kind, Score(*score)) for name, (kind, score) in noted.items()}
        comparer = Comparer(self._graph, parts, self._arithmetic)
        wanted = [*piece.outputs, *comparer.deciding_values(piece.outputs)]
        expected = self._on_cpu(piece, feeds, wanted, None)

        def simulate(names: Collection[str], noise: Noise) -> list[Feed] | None:
            with contextlib.suppress(ChildError):
                return self._on_cpu(piece, feeds, names, noise)
            return None

        results = expected, actual or self.run(piece, feeds, keep=False)
        found = judge(comparer, piece.outputs, results, simulate)
        for name in self._past_the_range(parts, piece, feeds):
            if name in found and found[name].outcome == "wrong":
                found[name] = found[name]._replace(outcome="rounding")
        if is_lasting:  # the verdicts are far smaller than the outputs
            self._store.remember(note, {n: [v.outcome, astuple(v.score)] for n, v in found.items()})
        return found

    def _past_the_range(self, parts: Parts, piece: Piece, feeds: list[Feed]) -> list[str]:
        """The results of parts whose input has overflowed already. No kernel is to blame there."""
        past = {
            name
            for alias, name in piece.inputs.items()
            if self._graph.values[name].is_float
            and max(range_of(feed[alias]).high for feed in feeds) > self._arithmetic.largest
        }
        sides = (self._graph.boundary(part) for part in parts if past)
        return [name for entering, leaving in sides if past & {*entering} for name in leaving]

    def _on_cpu(
        self, piece: Piece, feeds: list[Feed], names: Collection[str], noise: Noise | None
    ) -> list[Feed]:
        model = schema.parse(piece.skeleton.model)
        if noise:
            model = self._noise_model.applied(model, range(len(piece.nodes)), piece.inputs, noise)
        outputs = self._cpu.run(giving(self._graph, model, names), feeds)
        return [feed | values for feed, values in zip(feeds, outputs, strict=True)]
