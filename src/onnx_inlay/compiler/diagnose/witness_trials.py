"""Try a model on its witnesses: on the CPU with the noise model, and then on the emulator."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.intervals import MARGIN
from onnx_inlay.compiler.compare import metrics, silence
from onnx_inlay.compiler.compare.baseline import ranges_in
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.metrics import BROKEN, EXACT
from onnx_inlay.compiler.compare.noise_model import KERNELS, ROUNDING, Noise
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.diagnose.witnesses import Witness, for_the_model
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import contracts
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed

Emulate = Callable[[Sequence[Feed]], list[Feed] | ChildError]
_SLACK = 2
"""A sum of scaled terms and a bias may grow a little more than they do."""


class Tried(NamedTuple):
    witness: Witness
    simulated_db: float
    emulated_db: float | None = None

    @property
    def snr_db(self) -> float:
        return self.simulated_db if self.emulated_db is None else self.emulated_db


class Trial:
    """Witnesses that set the same values, against the graph of one comparison."""

    def __init__(self, end: EndToEnd, witnesses: Sequence[Witness], cpu: Cpu) -> None:
        """Raises `ChildError` if the model does not take one of them."""
        self._end, graph = end, end.graph
        feeds = [end.feeds[-1] | witness.changes for witness in witnesses]
        self.reference = Reference(graph, feeds, cpu, eager=False)
        self._names = _steady_values(graph, end.names)
        self.can_be_fed = all(name in graph.inputs for name in witnesses[0].changes)
        self.can_be_fed &= not end.oracle.has_random_nodes
        self._expected = self.reference.values(self._names)
        if self.can_be_fed:  # a rule may hold only near the samples
            answers = end.oracle.answers(feeds)
            self._expected = [a | b for a, b in zip(self._expected, answers, strict=True)]
        on_samples = silence.scales(end.reference, end.reference.values(self._names), self._names)
        self._scales = {name: silence.for_witnesses(each) for name, each in on_samples.items()}

    @property
    def shows_in_outputs(self) -> bool:
        return self.can_be_fed and self._end.graph.outputs.issuperset(self._names)

    def simulated(self, on_npu: Collection[int], noise: Noise = KERNELS) -> list[float]:
        if not self._names:
            return [EXACT] * len(self._expected)
        noisy = self.reference.simulate(self._end.noise_model, on_npu, self._names, noise)
        return self.scored(noisy) if noisy else [BROKEN] * len(self._expected)

    def scored(self, actual: Sequence[Feed], positions: Sequence[int] = ()) -> list[float]:
        """Give the decibels of the witnesses at these positions, or of all."""
        chosen = [self._expected[n] for n in positions] or self._expected
        scores = []
        for expected, found in zip(chosen, actual, strict=True):
            overall = (metrics.overall(expected[n], found[n], self._scales[n]) for n in self._names)
            scores.append(min(overall, default=EXACT))
        return scores


def try_witnesses(
    facts: Facts,
    end: EndToEnd,
    on_npu: Collection[int],
    mark: float,
    cpu: Cpu,
    emulate: Emulate | None,
    *,
    emulates_all: bool,
) -> list[Tried]:
    """Score each witness. Those that the simulation puts below `mark` are also emulated."""
    pending, tried = for_the_model(facts, end.reference), list[Tried]()
    while pending:
        found = [
            each
            for trial, witnesses in _trials(end, pending, cpu)
            for each in _scored(trial, witnesses, on_npu, EXACT if emulates_all else mark, emulate)
        ]
        pending = []
        for each in found:
            milder = each.witness.milder
            if milder and each.snr_db < mark and _passes_the_margin(facts, end, each.witness, cpu):
                pending.append(milder._replace(admitted=each.witness.admitted))
            else:
                tried.append(each)
    return tried


def _trials(
    end: EndToEnd, witnesses: Iterable[Witness], cpu: Cpu
) -> Iterator[tuple[Trial, Sequence[Witness]]]:
    """Put as many as can be into one trial. Those that the model rejects are left out."""
    alike: dict[frozenset[str], list[Witness]] = {}
    for witness in witnesses:
        alike.setdefault(frozenset(witness.changes).difference(end.graph.inputs), []).append(
            witness
        )
    for some in alike.values():
        try:
            yield Trial(end, some, cpu), some
        except ChildError:
            for witness in some if len(some) > 1 else ():
                with contextlib.suppress(ChildError):
                    yield Trial(end, [witness], cpu), [witness]


def _scored(
    trial: Trial,
    witnesses: Sequence[Witness],
    on_npu: Collection[int],
    mark: float,
    emulate: Emulate | None,
) -> list[Tried]:
    # The kernels' errors are taken at their worst, which only the emulator can correct.
    scores = trial.simulated(on_npu, KERNELS if emulate else ROUNDING)
    found = [Tried(*pair) for pair in zip(witnesses, scores, strict=True)]
    doubtful = [n for n, each in enumerate(found) if each.simulated_db <= mark]
    if not (doubtful and emulate and trial.shows_in_outputs):
        return found
    outputs = emulate([trial.reference.feeds[n] for n in doubtful])
    if isinstance(outputs, ChildError):
        return found
    for position, score in zip(doubtful, trial.scored(outputs, doubtful), strict=True):
        found[position] = found[position]._replace(emulated_db=score)
    return found


def _passes_the_margin(facts: Facts, end: EndToEnd, witness: Witness, cpu: Cpu) -> bool:
    """Does it take some product further past its samples than weights are fitted for?"""
    graph, limits = end.graph, dict[str, float]()
    for node in (node for node in graph.live if contracts(graph, node)):
        has_weights = any(map(graph.is_constant, graph.reads[node]))
        limits[graph.writes[node][0]] = MARGIN**2 if has_weights else MARGIN
    limits = dict.fromkeys(graph.outputs, float(MARGIN**2)) | limits
    names = [name for name in limits if name in facts.sampled and facts.sampled[name].peak]
    reference = Reference(graph, [end.feeds[-1] | witness.changes], cpu, eager=False)
    found = ranges_in(reference, names) if names else {}
    return any(found[n].peak > _SLACK * limits[n] * facts.sampled[n].peak for n in found)


def _steady_values(graph: Graph, outputs: Iterable[str]) -> list[str]:
    """Give the float outputs. For any that a near tie could change, give the floats before it."""
    choosing = ops.SELECTIONS | ops.RANKINGS
    choices = (node for node in graph.live if graph.nodes[node].op_type in choosing)
    after_a_choice = graph.reach(choices, graph.successors)

    def is_steady(name: str) -> bool:
        return graph.values[name].is_float and graph.producer[name] not in after_a_choice

    def computed(names: Iterable[str]) -> list[str]:
        return [name for name in names if name in graph.producer and not graph.is_constant(name)]

    def unsteady_makers(names: Iterable[str]) -> list[int]:
        return [graph.producer[name] for name in computed(names) if not is_steady(name)]

    outputs = computed(outputs)
    unsteady = graph.reach(unsteady_makers(outputs), lambda n: unsteady_makers(graph.reads[n]))
    before = (name for node in sorted(unsteady) for name in computed(graph.reads[node]))
    return [name for name in dict.fromkeys([*outputs, *before]) if is_steady(name)]
