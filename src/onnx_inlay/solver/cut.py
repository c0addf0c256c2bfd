"""Among the schedules with the fewest partitions, find one that moves few bytes.

The cost is the sum of each accelerator partition's input and output bytes. Starting from the
earliest and from the latest schedule, each partition in turn is offered the vertices whose stage
window reaches it. One minimum cut picks the best set to move, priced at the true cost, so no step
makes a schedule worse.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import islice

from onnx_inlay.solver.flow import SINK, UNCUTTABLE, Network
from onnx_inlay.solver.graph import Graph
from onnx_inlay.solver.stages import earliest_stages, mirrored, with_early_cpu

# Both limits count steps, not seconds, so results are the same on every machine.
_LARGEST_OFFER = 1_000
_STEPS = 120_000

_Net = tuple[int, tuple[int, ...], bool]
"""A tensor's size, its accelerated ends, and whether those are all of its ends.

It is paid for once in every partition that it touches, or not at all if it never leaves one.
"""


@dataclass(slots=True)
class _Budget:
    steps: int


def cheapest_stages(graph: Graph) -> list[int]:
    earliest = earliest_stages(graph)
    last = (max(earliest, default=0) + 1) // 2 * 2
    if last <= 2:
        return earliest
    backward = graph.reversed()
    latest = mirrored(earliest_stages(backward), last)
    nets = _nets_with_a_choice(graph, earliest, latest)
    budget = _Budget(_STEPS)

    def improved(stages: list[int]) -> list[int]:
        before = None
        while budget.steps > 0 and stages != before:
            before = stages
            stages = _Sweep(graph, nets, stages, last, budget).run()
            if budget.steps > 0:
                stages = _Sweep(backward, nets, mirrored(stages, last), last, budget).run()
                stages = mirrored(stages, last)
        return stages

    best, other = sorted((earliest, latest), key=partial(_cost, nets))
    best = improved(best)
    if budget.steps > 0:
        best = min(best, improved(other), key=partial(_cost, nets))
    return with_early_cpu(graph, best)


def _nets_with_a_choice(graph: Graph, earliest: list[int], latest: list[int]) -> list[_Net]:
    accelerated = graph.accelerated
    nets = []
    for producer, consumers, size in graph.tensors:
        ends = {producer, *consumers}
        pins = [vertex for vertex in ends if accelerated[vertex]]
        if len(pins) > 1:
            for vertex in pins:
                if earliest[vertex] != latest[vertex]:
                    nets.append((size, tuple(pins), len(pins) == len(ends)))
                    break
    return nets


def _cost(nets: list[_Net], stages: list[int]) -> int:
    total = 0
    for size, pins, enclosed in nets:
        touched = len({stages[vertex] for vertex in pins})
        if touched > 1 or not enclosed:
            total += size * touched
    return total


class _Sweep:
    """Move vertices to later partitions, last partition first. CPU stages are left stale."""

    def __init__(
        self, graph: Graph, nets: list[_Net], stages: list[int], last: int, budget: _Budget
    ) -> None:
        self._graph, self._nets, self._budget = graph, nets, budget
        self._stages = stages.copy()
        self._ceilings = ceilings = self._latest_moves(last)
        self._nets_of: dict[int, list[int]] = defaultdict(list)
        self._nets_in: dict[int, list[int]] = defaultdict(list)
        # Pins that cannot move are summed up once, or a mask that feeds every layer would be
        # read in full for every partition.
        self._loose: dict[int, list[int]] = {}
        self._fixed_stages: dict[int, set[int]] = {}
        for net, (_, pins, _) in enumerate(nets):
            if loose := [pin for pin in pins if ceilings[pin] > stages[pin]]:
                self._loose[net] = loose
                self._fixed_stages[net] = {stages[p] for p in pins if ceilings[p] <= stages[p]}
                for pin in loose:
                    self._nets_of[pin].append(net)
                for stage in {stages[pin] for pin in pins}:
                    self._nets_in[stage].append(net)

    def run(self) -> list[int]:
        for stage in sorted(self._nets_in, reverse=True):
            if self._budget.steps <= 0:
                break
            if offer := self._offer(stage):
                self._take_best_of(offer, stage)
        self._budget.steps -= len(self._stages) // 4 + len(self._nets)
        return self._stages

    def _latest_moves(self, last: int) -> list[int]:
        """How late each vertex can go if what lies beyond a CPU vertex stays where it is."""
        accelerated, stages = self._graph.accelerated, self._stages
        ceilings = [last - flag for flag in accelerated]
        for vertex in reversed(self._graph.order):
            ceiling, on_accelerator = ceilings[vertex], accelerated[vertex]
            for successor in self._graph.successors[vertex]:
                if accelerated[successor] == on_accelerator:
                    limit = ceilings[successor]
                else:
                    limit = (ceilings if on_accelerator else stages)[successor] - 1
                if limit < ceiling:
                    ceiling = limit
            ceilings[vertex] = ceiling
        return ceilings

    def _offer(self, stage: int) -> dict[int, int]:
        """The vertices near a partition that could join it, each with its number in a network."""
        offer: dict[int, int] = {}
        queue = self._nets_in[stage].copy()
        seen = set(queue)
        for net in queue:
            self._budget.steps -= len(self._loose[net])
            for pin in self._loose[net]:
                if self._stages[pin] < stage <= self._ceilings[pin] and pin not in offer:
                    if len(offer) == _LARGEST_OFFER:
                        return offer
                    offer[pin] = SINK + 1 + len(offer)
                    fresh = [other for other in self._nets_of[pin] if other not in seen]
                    seen.update(fresh)
                    queue += fresh
        return offer

    def _take_best_of(self, offer: dict[int, int], stage: int) -> None:
        """The source's side moves to `stage`."""
        stages, accelerated = self._stages, self._graph.accelerated
        network = Network(SINK + 1 + len(offer))
        for vertex, number in offer.items():
            for successor in self._graph.successors[vertex]:
                if accelerated[successor] and stages[successor] < stage:
                    network.connect(number, offer.get(successor, SINK), UNCUTTABLE)
        for net in {net for vertex in offer for net in self._nets_of[vertex]}:
            self._price(network, net, offer, stage)
        moves = network.source_side()
        self._budget.steps -= network.work + 2 * len(offer)
        for vertex, number in offer.items():
            if moves[number]:
                stages[vertex] = stage

    def _price(self, network: Network, net: int, offer: dict[int, int], stage: int) -> None:
        size, _, enclosed = self._nets[net]
        fixed = self._fixed_stages[net]
        unoffered: set[int] = set()
        offered: dict[int, list[int]] = defaultdict(list)
        for pin in self._loose[net]:
            if pin in offer:
                offered[self._stages[pin]].append(offer[pin])
            else:
                unoffered.add(self._stages[pin])
        everyone = [number for numbers in offered.values() for number in numbers]
        # Two stages are enough to tell "none", "just one" and "several" apart.
        staying = unoffered.union(islice(fixed, 2))
        if not staying and len(offered) == 1:
            network.charge_if_split(everyone, 2 * size if enclosed else size)
            return
        if stage not in fixed and stage not in unoffered:
            whole = enclosed and len(offered) == 1 and staying == offered.keys()
            network.charge_if_any_with_source(everyone, 2 * size if whole else size)
        for present, numbers in offered.items():
            if present not in fixed and present not in unoffered:
                network.charge_if_any_with_sink(numbers, size)
        if enclosed and staying <= {stage}:
            network.charge_if_any_with_sink(everyone, size)
