"""Guess a result's sizes from a few runs, where no rule gives them. Each guess needs a guard."""

from collections.abc import Iterable, Iterator, Sequence

from onnx_inlay.compiler.analysis.size_expressions import (
    Expression,
    Point,
    Size,
    evaluate,
    maximum,
    quotient,
)
from onnx_inlay.compiler.analysis.size_view import Sizes

Observed = Sequence[tuple[Point, Sequence[int]]]
"""A value's shape at each of some points."""


def fitted(observed: Observed, related: Iterable[Size]) -> Sizes | None:
    """Explain each axis as a constant, or as a multiple or a fraction of a `related` size."""
    if len({len(shape) for _, shape in observed}) != 1:
        return None
    points = [point for point, _ in observed]
    free = [size for size in dict.fromkeys(related) if isinstance(size, Expression)]
    sizes = []
    for seen in zip(*(shape for _, shape in observed), strict=True):
        guesses = _guesses(list(seen), points, free)
        size = next((g for g in guesses if tuple(evaluate(g, p) for p in points) == seen), None)
        if size is None:
            return None
        sizes.append(size)
    return tuple(sizes)


def _guesses(seen: list[int], points: Sequence[Point], free: Sequence[Size]) -> Iterator[Size]:
    """The simplest come first."""
    yield from free
    yield seen[0]
    for size in free:
        own = [evaluate(size, point) for point in points]
        rise, run = max(seen) - min(seen), max(own) - min(own)
        if not run:
            continue
        if rise >= run:
            yield maximum((size - own[0]) * (rise // run) + seen[0], 0)
            continue
        for stride in sorted({run // (rise + 1) + 1, round(run / rise), run // rise}):
            offset = max(result * stride - given for result, given in zip(seen, own, strict=True))
            yield quotient(maximum(size + offset, 0), stride)
    yield from (a + b for a in free for b in free)
