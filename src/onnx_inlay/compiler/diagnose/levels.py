"""Sizes of an input at which rounding would ruin the answer, though every kernel is right.

Only the noise model runs, on the CPU.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.intervals import MARGIN
from onnx_inlay.compiler.compare.comparer import whole_model
from onnx_inlay.compiler.compare.end_to_end import EndToEnd
from onnx_inlay.compiler.compare.judge import USABLE
from onnx_inlay.compiler.compare.noise_model import KERNELS
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.diagnose.edge_cases import is_a_count
from onnx_inlay.compiler.execution.cpu import Cpu
from onnx_inlay.feeds.roles import Roles
from onnx_inlay.isolation import ChildError
from onnx_inlay.ort.sessions import Feed

_CHANGES: dict[str, Callable[[Any], Any]] = {
    "is silent in part": lambda x: x * (np.arange(x.size) < x.size // 2).reshape(x.shape),
    "is far quieter": lambda x: x / (2 * MARGIN),
    "is far louder": lambda x: x * MARGIN,
}
_THOUSANDS = 3001
_RUINED = USABLE.overall + 6
"""Decibels. A simulation is one draw, which may be off by a factor of two."""
_FAR_WORSE = 12.0
"""Decibels. Below that, the samples' own score has said all there is to say."""
_MOST_SIGNALS = 3
"""Float inputs. More are a cache or a state, whose level the model sets itself."""

_Case = tuple[str, str, Feed]


def ruinous_levels(
    end: EndToEnd, on_npu: Collection[int], reached: float, cpu: Cpu
) -> Iterator[tuple[str, str]]:
    """An input, and what would have to be true of it. The samples scored `reached`."""
    graph, least = end.reference.graph, min(_RUINED, reached - _FAR_WORSE)
    comparer = whole_model(graph, end.noise_model.arithmetic)
    names = [n for n in end.names if graph.values[n].is_float and not comparer.can_jump(n)]
    if not (names and on_npu) or graph.quantises_activations(graph.live):
        return
    for cases in filter(None, _cases(end.reference)):
        reference = Reference(graph, [feed for *_, feed in cases], cpu, eager=False)
        with contextlib.suppress(ChildError):  # the model does not take such a feed
            exact = reference.values([*names, *comparer.witnesses(names)])
            noisy = reference.simulate(end.noise_model, on_npu, names, KERNELS) or ()
            for (name, condition, _), right, found in zip(cases, exact, noisy, strict=False):
                telling = (n for n in names if np.isfinite(right[n]).all() and right[n].any())
                if any(comparer.score(n, right, found[n]).overall < least for n in telling):
                    yield name, f"{name!r} {condition}"


def _cases(reference: Reference) -> Iterator[list[_Case]]:
    """In lists that the model takes all or none of."""
    feed, roles = reference.feeds[-1], Roles(reference.graph.model.graph)
    arrays = {n: v for n, v in feed.items() if isinstance(v, np.ndarray) and v.size}
    floats = [n for n, v in arrays.items() if v.dtype.kind == "f" and not roles.is_mask(n, True)]
    signals = [name for name in floats if arrays[name].size > 1]
    yield [
        (name, condition, feed | {name: change(arrays[name])})
        for name in (signals if len(signals) <= _MOST_SIGNALS else ())
        for condition, change in _CHANGES.items()
    ]
    for name, array in arrays.items():
        is_index = any(node.op_type == "Gather" and slot for node, slot in roles.uses(name))
        if is_a_count(roles, name, array) and not is_index:
            yield [(name, "is in the thousands", feed | {name: np.asarray(array + _THOUSANDS)})]
