"""Make the feeds that the samples lack: each takes some value to an end of its range."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.compiler.analysis.domains import THOUSANDS, Domain, index_extents
from onnx_inlay.compiler.analysis.facts import Facts
from onnx_inlay.compiler.analysis.intervals import MARGIN, Interval
from onnx_inlay.compiler.analysis.sensitivity import Sensitivity, Use, own_use, reached_directly
from onnx_inlay.compiler.compare.reference import Reference
from onnx_inlay.compiler.ir import ops
from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.feeds.ranges import clipped
from onnx_inlay.ort.sessions import Feed

_QUIETER = 2 * MARGIN
_MOST_APART = 3
"""Signals that are changed one by one. More are changed only together."""
_TENS_OF_THOUSANDS = 30011
"""It is odd, and fp16's step there is 16."""
_STEPS = 37
"""Values in a made-up array. A prime, so that they fall differently in each row."""
_WIDEST = 1 << 16
"""Of the integers in a made-up array, which later nodes may multiply."""


class Witness(NamedTuple):
    condition: str
    changes: Feed
    """To a sample. They may be of inner values."""
    admitted: bool = True
    """False if the caller's ranges rule it out."""
    margin: float = MARGIN
    """How many times the samples it vouches for."""
    milder: "Witness | None" = None
    """The same, but less so, in case this takes the inner values past their margin."""


def for_the_model(facts: Facts, reference: Reference) -> list[Witness]:
    """Give those that could ruin the answer though every kernel is right."""
    return [
        *_with_the_ruled_out(facts, reference, _at_other_levels),
        *_saturating(facts, reference),
    ]


def for_the_kernels(facts: Facts, reference: Reference) -> list[Witness]:
    """Give those with integers that a kernel could get wrong."""
    return [*_with_the_ruled_out(facts, reference, _far_integers), *_last_places(facts)]


def spread(graph: Graph, name: str, interval: Interval) -> Any:
    """Fill a value throughout an interval, from its end that is nearer to zero."""
    value, (near, far) = graph.values[name], sorted(interval, key=abs)
    far = far if value.is_float else min(max(far, near - _WIDEST), near + _WIDEST)
    steps = np.geomspace(1, abs(far - near) + 1, min(_STEPS, value.elements + 1)) - 1
    return np.resize(near + np.sign(far - near) * steps[1:], value.dims).astype(value.dtype)


def _with_the_ruled_out(
    facts: Facts, reference: Reference, make: Callable[[Facts, Feed], Iterator[Witness]]
) -> Iterator[Witness]:
    """Give the witnesses within the caller's ranges, and then the usual ones outside them."""
    feed = reference.feeds[-1]

    def is_outside(name: str, array: Any) -> bool:
        given = facts.domains[name].given
        return given is not None and not np.array_equal(array, clipped(array, array.dtype, *given))

    for witness in make(facts, feed):
        changes = {n: _within(facts.domains[n], array) for n, array in witness.changes.items()}
        if not all(np.array_equal(array, feed[name]) for name, array in changes.items()):
            yield witness._replace(changes=changes)
    for witness in make(facts.without_ranges, feed) if facts.has_given_ranges else ():
        if any(is_outside(name, array) for name, array in witness.changes.items()):
            yield witness._replace(admitted=False)


def _within(domain: Domain, array: Any) -> Any:
    return clipped(array, array.dtype, *domain.given) if domain.given else array


def _fed(facts: Facts, feed: Feed, *kinds: str) -> list[str]:
    names = (name for name, domain in facts.domains.items() if domain.kind in kinds)
    return [name for name in names if isinstance(feed.get(name), np.ndarray) and feed[name].size]


def _at_other_levels(facts: Facts, feed: Feed) -> Iterator[Witness]:
    states = (name for name in _fed(facts, feed, "state") if facts.domains[name].given)
    signals = [*_fed(facts, feed, "signal"), *(n for n in states if feed[n].dtype.kind == "f")]
    apart = [[name] for name in signals] if len(signals) <= _MOST_APART else []
    for names in [*apart, signals] if len(signals) > 1 else apart:
        yield from _louder(facts, feed, names)
        yield from _quieter(facts, feed, names)
    for name in (name for name in _fed(facts, feed, "state") if name in facts.graph.pixels):
        yield from _in_other_light(name, feed[name])
    for name in _fed(facts, feed, "count"):
        if Use.SIGNAL in (domain := facts.domains[name]).uses.direct:
            yield _shifted(name, feed[name], int(domain.checked.high) - int(feed[name].max()))
    for name in _fed(facts, feed, "mask"):
        if feed[name].ndim and feed[name].shape[-1] > 1 and feed[name].all():
            padded = feed[name].copy()
            padded[..., padded.shape[-1] // 2 :] = 0
            yield Witness(f"padding in {name!r}", {name: padded})


def _in_other_light(name: str, pixels: Any) -> Iterator[Witness]:
    """A picture can be no more than all of its bytes' range, and a camera does give that."""
    changes = {
        "black": np.zeros_like(pixels),
        "white": np.full_like(pixels, 255),
        "at full contrast": np.where(pixels > np.median(pixels), 255, 0).astype(pixels.dtype),
    }
    for how, changed in changes.items():
        yield Witness(f"{name!r} {how}", {name: changed})


def _louder(facts: Facts, feed: Feed, names: Sequence[str]) -> Iterator[Witness]:
    """A range that the caller gave is reached, whatever that does to the inner values."""
    found = {name: facts.domains[name] for name in names}
    is_promised = any(domain.given for domain in found.values())

    def at(margin: float) -> Witness:
        peaks = {n: d.given.peak if d.given else margin * d.sampled.peak for n, d in found.items()}
        changes = {name: _with_peak(feed[name], peak) for name, peak in peaks.items()}
        how = "at the end of its range" if is_promised else f"{margin:g} times as large"
        milder = None if is_promised or margin <= 1 else at(max(margin / 4, 2) if margin > 2 else 1)
        return Witness(f"{_listed(names)} {how}", changes, margin=margin, milder=milder)

    if all(np.isfinite(domain.sampled.peak) for domain in found.values()):
        yield at(MARGIN)


def _quieter(facts: Facts, feed: Feed, names: Sequence[str]) -> Iterator[Witness]:
    uses = Sensitivity()
    for name in names:
        uses = uses.joined(facts.domains[name].uses)
    changes: dict[str, Callable[[Any], Any]] = {f"{_QUIETER} times smaller": lambda x: x / _QUIETER}
    only_divides = Use.DIVISOR in uses.direct and Use.SIGNAL not in uses.direct
    if not only_divides:
        changes["silent in part"] = lambda x: x * (np.arange(x.size) < x.size // 2).reshape(x.shape)
    if Use.NEAR_ZERO in uses.anywhere and not only_divides:
        changes |= {f"{_QUIETER**2:,} times smaller": lambda x: x / _QUIETER**2}
        changes |= {"silent": np.zeros_like}
    for how, change in changes.items():
        with np.errstate(invalid="ignore"):
            arrays = {name: np.asarray(change(feed[name]), feed[name].dtype) for name in names}
        yield Witness(f"{_listed(names)} {how}", arrays)


def _saturating(facts: Facts, reference: Reference) -> Iterator[Witness]:
    """Make a result underflow where it is read by an op that is steep at zero."""
    graph, names = facts.graph, []
    for node in graph.live:
        result, operand = graph.writes[node][0], next(iter(graph.reads[node]), "")
        direct = facts.sensitivities.get(result, Sensitivity()).direct
        if graph.nodes[node].op_type in ops.UNDERFLOWING and Use.NEAR_ZERO in direct:
            readers = (graph.consumers.get(v, ()) for v in reached_directly(graph, [result]))
            is_logarithm = any(_takes_its_logarithm(graph, n) for n in chain(*readers))
            names += [operand] if is_logarithm and operand in graph.producer else []
    for name in dict.fromkeys(names):
        array = reference.values([name])[-1][name]
        condition = f"{name!r} {facts.margin:.3g} times as large"
        yield Witness(condition, {name: _with_peak(array, facts.margin * _peak(array))})


def _takes_its_logarithm(graph: Graph, node: int) -> bool:
    """Or a power of it. A quotient or a norm of such values shrinks with them."""
    is_steep = Use.NEAR_ZERO in own_use(graph, node, 0)
    return is_steep and graph.nodes[node].op_type not in ops.NORMALISATIONS


def _far_integers(facts: Facts, feed: Feed) -> Iterator[Witness]:
    for name in _fed(facts, feed, "index", "count"):
        array, domain = feed[name], facts.domains[name]
        yield from _at_both_ends(facts.graph, name, array)
        if domain.kind == "index" and not domain.given:
            continue
        most = int(domain.possible.high) - int(array.max())
        offsets = [each for each in (THOUSANDS, _TENS_OF_THOUSANDS) if each < most]
        yield from (_shifted(name, array, offset) for offset in (*offsets, most))


def _shifted(name: str, array: Any, offset: int) -> Witness:
    limit = np.iinfo(array.dtype).max - int(array.max())
    shifted = np.asarray(array + min(offset, limit))
    return Witness(f"{name!r} up to {shifted.max():,}", {name: shifted})


def _at_both_ends(graph: Graph, name: str, array: Any) -> Iterator[Witness]:
    """Shift indices to either end of their axis. Their pattern is kept, so that none repeats."""
    extents = index_extents(graph, name).values()
    fitting = [size for size in extents if size.size == 1 or size.shape == array.shape[-1:]]
    if not fitting:
        return
    extent = min(fitting, key=np.min)
    within = array % np.maximum(extent, 1)
    top = within.reshape(-1, extent.size).max(axis=0).reshape(extent.shape)
    for which, last in {"the last": extent - 1, "negative": -1}.items():
        indices = np.asarray(within - top + last, array.dtype).reshape(array.shape)
        yield Witness(f"{which} indices in {name!r}", {name: indices})


def _last_places(facts: Facts) -> Iterator[Witness]:
    """An ArgMax over a long axis gives integers that the target's floats lack."""
    graph = facts.graph
    rankings = (node for node in graph.live if graph.nodes[node].op_type in ops.RANKINGS)
    for name in (graph.nodes[node].output[-1] for node in rankings):
        last = facts.intervals[name].high if graph.values[name].fixed else 0
        if last > 2 / facts.arithmetic.rounding:
            places = spread(graph, name, Interval(last // 2, last))
            yield Witness(f"places up to {last:,.0f} in {name!r}", {name: places})


def _with_peak(array: Any, peak: float) -> Any:
    largest = float(np.finfo(array.dtype).max)
    own = _peak(array)
    scaled = array.astype(np.float64) * (peak / own) if own else np.full(array.shape, peak)
    return np.where(np.isfinite(array), scaled.clip(-largest, largest), array).astype(array.dtype)


def _peak(array: Any) -> float:
    return float(np.max(abs(array), where=np.isfinite(array), initial=0))


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_APART:
        return f"{names[0]!r} and {len(names) - 1} more inputs"
    return " and ".join(map(repr, names))
