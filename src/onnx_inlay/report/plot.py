"""Place each precision on axes of accuracy and time."""

import math
from typing import NamedTuple

from onnx_inlay.artifact.plan import Plan
from onnx_inlay.report import precisions

_HIGHEST_DB = 100.0
"""An exact match would squeeze the other points together."""
_MOST_STEPS = 5
_LINE = 0.08
"""The height of a label, as a share of the plot's."""


class Tick(NamedTuple):
    """Places are shares of an axis, from the origin."""

    label: str
    place: float


class Point(NamedTuple):
    name: str
    x: float
    y: float
    label_y: float


class Plot(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    points: list[Point]


def plot(plan: Plan) -> Plot | None:
    """Give None if fewer than two precisions have a time."""
    timed = [
        (min(max(trial.snr_db, 0), _HIGHEST_DB), time, trial.name)
        for trial in (plan.precision.trials if plan.precision else ())
        if (time := precisions.time(trial, plan))
    ]
    if len(timed) < 2:
        return None
    x_ticks, width = _axis(max(time for _, time, _ in timed))
    y_ticks, height = _axis(max(score for score, _, _ in timed) or 1)
    points, free = [], 1.0
    for score, time, name in sorted(timed, reverse=True):
        label_y = min(score / height, free)
        points.append(Point(name, time / width, score / height, label_y))
        free = label_y - _LINE
    return Plot(x_ticks, y_ticks, points)


def _axis(most: float) -> tuple[list[Tick], float]:
    """Give round ticks from zero, and the value of the last."""
    power = 10.0 ** math.floor(math.log10(most / _MOST_STEPS))
    step = next(power * each for each in (1, 2, 5, 10) if most <= _MOST_STEPS * power * each)
    count = math.ceil(most / step)
    return [Tick(f"{step * at:,g}", at / count) for at in range(count + 1)], step * count
