"""Choose among the sizes that a source takes: those to verify at, and those to sweep."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_domain import domain_within
from onnx_inlay.compiler.analysis.size_expressions import Point
from onnx_inlay.compiler.analysis.sizes import Known, analyse_sizes
from onnx_inlay.feeds.interface import Sizes
from onnx_inlay.formats import schema
from onnx_inlay.formats.source import Skeleton

_RANKS = 0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024, 4096
"""In an order of preference, the places that are tried. A run may fail where reasoning saw no
cause, and its neighbours then often do too."""


class Points:
    """Those within the bounds that no node is known to refuse."""

    def __init__(self, source: Skeleton, sizes: Sizes, sample: Point) -> None:
        self._names, self._bounds = list(sample), np.array([*sizes.bounded_dims.values()])
        self._sample = np.array([*sample.values()])
        whole = domain_within(sizes.bounded_dims, [sample])
        domain = analyse_sizes(schema.parse(source.model), whole, Known(sizes.shapes)).domain
        rows = np.stack([domain.points[name][domain.valid] for name in self._names], axis=1)
        self._rows = np.unique(rows, axis=0) if domain.is_sampled else rows

    def longest(self) -> list[Point]:
        """List candidates at a bound, or short of one by less than the model's stride."""
        steps = [np.diff(np.unique(column)).max(initial=1) for column in self._rows.T]
        rows = self._rows[(self._rows + steps > self._bounds).any(axis=1)]
        return list(self._ranked(rows, -np.log1p(rows).sum(axis=1)))

    def shortest(self, may_be_empty: Collection[str]) -> list[Point]:
        least = [0 if name in may_be_empty else 1 for name in self._names]
        rows = self._rows[(self._rows >= least).all(axis=1)]
        return list(self._ranked(rows, rows.sum(axis=1)))

    def between(self) -> list[Point]:
        return self._near(self._bounds // 2 + 1)

    def scattered(self) -> list[Point]:
        """List points that tell apart the dimensions, and a stride's residues."""
        cut = np.where(np.eye(len(self._names)), self._bounds // 3, self._bounds)
        wanted = self._bounds - 1, self._bounds - 2, *cut
        return [point for each in wanted for point in self._near(each)[:1]]

    def empty(self, name: str) -> list[Point]:
        """List candidates at which one dimension is zero, and the others are like the sample's."""
        column = self._names.index(name)
        rows = self._rows[self._rows[:, column] == 0]
        shifted = np.maximum(self._sample - self._sample[column], 1)
        orders = (abs(rows - wanted).sum(axis=1) for wanted in (shifted, self._sample))
        return [point for order in orders for point in list(self._ranked(rows, order))[:3]]

    def spread(self, most: int) -> list[Point]:
        """List every point, or else the shortest, the longest and a seeded choice of the others."""
        rows = self._rows[np.argsort(self._rows.sum(axis=1), kind="stable")]
        if len(rows) > most:
            ends = most // 4
            inner = np.random.default_rng(0).choice(len(rows) - 2 * ends, most - 2 * ends, False)
            rows = rows[[*range(ends), *sorted(inner + ends), *range(len(rows) - ends, len(rows))]]
        return [self._point(row) for row in rows]

    def _near(self, wanted: Any) -> list[Point]:
        rows = self._rows[self._rows.all(axis=1)]
        return list(self._ranked(rows, abs(rows - wanted).sum(axis=1)))

    def _ranked(self, rows: Any, costs: Any) -> Iterator[Point]:
        order = np.argsort(costs, kind="stable")
        return (self._point(rows[order[rank]]) for rank in _RANKS if rank < len(rows))

    def _point(self, row: Any) -> Point:
        return dict(zip(self._names, row.tolist(), strict=True))
