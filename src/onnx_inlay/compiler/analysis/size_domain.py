"""Choose the points at which sizes are worked out: all within the bounds, or else a sample."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_inlay.compiler.analysis.size_expressions import Domain, Point

MOST_POINTS = 300_000
"""One expression then takes 2.4 MB and a millisecond. Two bounds of 512 fit."""
_SAMPLED_POINTS = 100_000
_NEAR_AN_END = 4


def domain_within(bounds: Point, known: Sequence[Point] = ()) -> Domain:
    """Each dimension runs from zero to its bound. A sample includes the `known` points."""
    counts = [bound + 1 for bound in bounds.values()]
    if math.prod(counts) <= MOST_POINTS:
        columns = np.indices(counts, np.int64).reshape(len(counts), math.prod(counts))
        return Domain(dict(zip(bounds, columns, strict=True)), is_sampled=False)
    limits = np.array([*bounds.values()])
    rows = [[point.get(name, bound) for name, bound in bounds.items()] for point in known]
    given = np.array([limits, *rows], np.int64)
    sample = np.concatenate([given, _sample(limits, given)])
    sample = sample[((sample >= 0) & (sample <= limits)).all(axis=1)]
    return Domain(dict(zip(bounds, sample.T.copy(), strict=True)), is_sampled=True)


def _sample(limits: Any, given: Any) -> Any:
    """Draw points, favouring the places where sizes change their rule or reach an extreme."""
    random = np.random.default_rng(0)
    shape = _SAMPLED_POINTS, len(limits)
    anywhere = random.integers(0, limits + 1, shape)
    near = random.integers(0, _NEAR_AN_END, shape)
    # Every scale of distance from an end is as likely as any other.
    distance = ((limits + 1.0) ** random.random(shape)).astype(np.int64)
    strides = 1 << random.integers(1, 8, (_SAMPLED_POINTS, 1))
    kinds = [anywhere, near, limits - near, distance, limits - distance]
    points = np.choose(random.integers(0, len(kinds), shape), kinds)
    points[::4] -= points[::4] % strides[::4]
    # Chance rarely makes one size another's, or the sum of two, as a cache's mask is.
    ties = [
        (follower, list(leaders))
        for count in (1, 2)
        for leaders in itertools.combinations(range(len(limits)), count)
        for follower in range(len(limits))
        if follower not in leaders
    ]
    for _ in range(len(limits) - 1):
        chosen = random.integers(0, 2 * len(ties), _SAMPLED_POINTS)
        for number, (follower, leaders) in enumerate(ties):
            gaps = [0, 1, *(given[:, follower] - given[:, leaders].sum(axis=1))]
            rows = np.flatnonzero(chosen == number)
            total = points[rows][:, leaders].sum(axis=1)
            points[rows, follower] = total + random.choice(gaps, len(rows))
    return points
