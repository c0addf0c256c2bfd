"""Say how long a compile will take, before it does."""

import logging

from onnx_inlay.compiler.execution.emulation import Emulation

log = logging.getLogger(__name__)
"""Each record has the `seconds` too. The command shows these, whatever else it logs."""
_LONG = 30
"""Seconds. People wait this long without wondering."""
_OTHER_WORK = {"quick": 1.5, "normal": 4.0, "thorough": 8.0}
"""Building, tuning and probing, in runs of the whole, as `benchmarks.compile_time` has them."""
_FOR_A_WEIGHT, _FOR_A_BLOCKED_WEIGHT = 1e-6, 4e-7
"""Seconds, on two cores, as `benchmarks.chat` has them."""


def announce(emulation: Emulation, feeds: int, variants: int) -> None:
    """Log the time for so many variants like this one, if it is long."""

    def seconds(effort: str) -> float:
        own = emulation._replace(effort=effort)
        runs = 0 if own.skips_the_whole else min(feeds, own.most_feeds)
        return variants * emulation.seconds * (runs + _OTHER_WORK[effort])

    expected = seconds(emulation.effort)
    saving = f" --effort quick would save about {_spoken(expected - seconds('quick'))}."
    _say(expected, "" if emulation.effort == "quick" else saving)


def announce_decoder(weights: int, *, rounds_in_blocks: bool) -> None:
    """Log the time for a language model with so many weights, if it is long."""
    _say(weights * (_FOR_A_WEIGHT + _FOR_A_BLOCKED_WEIGHT * rounds_in_blocks))


def _say(expected: float, more: str = "") -> None:
    if expected < _LONG:
        return
    text = f"This takes about {_spoken(expected)}, less what is cached.{more}"
    log.info("%s If you stop it, the same command resumes.", text, extra={"seconds": expected})


def _spoken(seconds: float) -> str:
    return f"{round(seconds, -1):.0f} seconds" if seconds < 100 else f"{seconds / 60:.0f} minutes"
