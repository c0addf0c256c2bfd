"""How much the emulator may do. Time is reckoned from work, so no result depends on a clock."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.costs import total_macs
from onnx_inlay.compiler.ir.graph import Graph

_MACS_PER_SECOND, _ELEMENTS_PER_SECOND = 150e6, 15e6
"""Of the emulator, on one core."""
WEIGHTS_PER_SECOND = 5e6
"""It also unpacks each weight in every run, which is most of a language model's step."""
_CHEAP = 0.05
"""Seconds. Opening a session takes as long, so such a run is not worth saving."""
_FOR_FEEDS = 3.0
"""Seconds of runs of the whole, if that is more than the fewest take."""
_FEWEST_FEEDS = 2
"""The worst by simulation, and another: with bounds, that of the other extreme."""
_MINUTES = 120.0
_RUNS_IN_A_HUNT = 20
"""What a bisection takes, counted in runs of the whole."""
_ONE_CALL = 30.0
"""Seconds of runs that an interrupted compile may lose."""


def seconds(graph: Graph, nodes: Collection[int]) -> float:
    """Reckon how long the emulator takes to run these nodes once."""
    working = (n for n in nodes if not (graph.is_qdq(n) or graph.nodes[n].op_type in ops.RESHAPES))
    elements = sum(graph.values[name].elements for node in working for name in graph.writes[node])
    return total_macs(graph, nodes) / _MACS_PER_SECOND + elements / _ELEMENTS_PER_SECOND


def affordable_passes(effort: str, costs: Sequence[float]) -> int:
    """Say how many of a language model's passes run, given the seconds of each, in order."""
    budget = {"quick": _FOR_FEEDS, "normal": _MINUTES, "thorough": math.inf}[effort]
    fitting = sum(total <= budget for total in accumulate(costs))
    return max(fitting, 1 if effort == "quick" else _FEWEST_FEEDS)


class Emulation(NamedTuple):
    effort: str
    seconds: float
    """For one run of the whole model. It is zero on a device."""

    @property
    def is_cheap(self) -> bool:
        return self.seconds <= _CHEAP

    @property
    def checks_all(self) -> bool:
        """Does every group, partition and witness run?"""
        return self.effort == "thorough" or (self.effort == "normal" and self.is_cheap)

    @property
    def skips_the_whole(self) -> bool:
        """Does one block of each kind run in its place?"""
        return self.effort == "quick" and self.seconds > _MINUTES

    @property
    def affords_a_hunt(self) -> bool:
        """For the cause of a score that meets its mark, but is lower than rounding explains."""
        is_short = _RUNS_IN_A_HUNT * self.seconds <= _MINUTES / 2
        return self.effort == "thorough" or (self.effort == "normal" and is_short)

    @property
    def most_feeds(self) -> float:
        if self.effort == "thorough" or not self.seconds:
            return math.inf
        if self.effort == "quick":
            return max(_CHEAP // self.seconds, 1)
        return max(_FOR_FEEDS // self.seconds, _FEWEST_FEEDS)

    def feeds_in_one_call(self, feeds: int) -> int:
        return max(int(min(_ONE_CALL / (self.seconds or 1e-9), feeds)), 1)
