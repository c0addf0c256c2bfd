"""The values inside a prepared graph, as the CPU computes them for some feeds."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from onnx_inlay.compiler.compare.noise_model import Noise, NoiseModel
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.compiler.ir.pieces import Piece, giving
from onnx_inlay.compiler.ir.randomness import seeded
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Skeleton
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed, open_on_cpu, run_feeds

_BUDGET = 256 << 20
"""Bytes of values that are fetched in one run, and that are kept."""
_IN_A_CHILD = 1 << 29
"""Bytes of values that one run holds."""
_MOST_RUNS = 16
_T = TypeVar("_T")


class Reference:
    def __init__(
        self, graph: Graph, feeds: Sequence[Feed], cpu: Cpu, *, eager: bool = True
    ) -> None:
        """A feed may set inner values too. `eager` fetches all at the first call, if they fit."""
        self.graph, self.feeds, self._cpu = graph, feeds, cpu
        self._known = [dict(feed) for feed in feeds]
        self._learning = threading.Lock()
        written = (name for node in graph.live for name in graph.writes[node])
        self._all = [name for name in written if eager and graph.values[name].is_array]

    def values(self, names: Collection[str], *, eager: bool = True) -> list[Feed]:
        with self._learning:
            missing = {name for name in names for known in self._known if name not in known}
            if missing and eager and self._all and self._bytes(self._all) <= _BUDGET:
                missing.update(name for name in self._all if name not in self._known[0])
            elif missing and self._bytes(self._known[0]) > _BUDGET:
                self._known = [dict(feed) for feed in self.feeds]
                missing = {name for name in names for feed in self.feeds if name not in feed}
            if missing:
                found = self._run(self._model(), sorted(missing), self.feeds)
                for known, values in zip(self._known, found, strict=True):
                    known |= values
            return [{name: known[name] for name in names} for known in self._known]

    def fetch(self, names: Iterable[str]) -> None:
        """Get in one run what will be asked for bit by bit, if it fits."""
        if self._bytes(wanted := set(names)) <= _BUDGET:
            with contextlib.suppress(ChildError):
                self.values(wanted, eager=False)

    def summarised(self, names: Iterable[str], summary: Callable[[Any], _T]) -> dict[str, list[_T]]:
        """For each feed, or the first few of a huge model's. The values stay in a child."""
        found: dict[str, list[_T]] = {}
        batches = [*self.graph.in_batches(names, _IN_A_CHILD)]
        feeds = self.feeds[: max(_MOST_RUNS // len(batches), 1) if batches[1:] else None]
        for batch in batches:
            skeleton = self._giving(self._model(), batch, feeds[0])
            found |= self._cpu.call(_summaries, skeleton, feeds, summary)
        return found

    def feeds_for(self, piece: Piece) -> list[Feed]:
        values = self.values(piece.inputs.values())
        return [{alias: feed[name] for alias, name in piece.inputs.items()} for feed in values]

    def replacing(self, replaced: Sequence[Feed], names: Collection[str]) -> list[Feed]:
        """Give the values with these names, if the `replaced` ones came from elsewhere."""
        feeds = [feed | values for feed, values in zip(self.feeds, replaced, strict=True)]
        return self._run(self._model(), names, feeds)

    def simulate(
        self, model: NoiseModel, on_npu: Collection[int], names: Collection[str], noise: Noise
    ) -> list[Feed] | None:
        """Give these values as the noise model computes them, or None if it does not run."""
        noisy = model.applied(self._model(), on_npu, {}, noise)
        with contextlib.suppress(ChildError):
            return self._run(noisy, names, self.feeds)
        return None

    def _run(self, model: ModelProto, names: Collection[str], feeds: Sequence[Feed]) -> list[Feed]:
        return self._cpu.run(self._giving(model, names, feeds[0]), feeds)

    def _giving(self, model: ModelProto, names: Iterable[str], feed: Feed) -> Skeleton:
        """Each inner value that the feed has becomes an input."""
        fed = [name for name in feed if name in self.graph.producer]
        for node in model.graph.node if fed else ():
            node.output[:] = [f"{out}/inlay_unused" if out in fed else out for out in node.output]
        model.graph.input.extend(self.graph.info(name) for name in fed)
        return giving(self.graph, model, names)

    def _bytes(self, names: Iterable[str]) -> int:
        return len(self.feeds) * sum(self.graph.values[name].size for name in names)

    def _model(self) -> ModelProto:
        return seeded(self.graph.model)  # values from different runs must fit together


def _summaries(
    model: Skeleton, feeds: Sequence[Feed], summary: Callable[[Any], _T]
) -> dict[str, list[_T]]:
    session, found = open_on_cpu(model), dict[str, list[_T]]()
    for feed in feeds:
        for name, value in run_feeds(session, [feed])[0].items():
            found.setdefault(name, []).append(summary(value))
    return found
