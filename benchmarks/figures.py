"""Print figures beside their targets, and fail at the end if one was missed."""

import sys

_missed = []


def show(name, value, note=""):
    print(f"{name:<66}{value:>10.4g}  {note}".rstrip(), flush=True)


def at_most(name, value, target):
    _judge(name, value, f"at most {target}", value <= target)


def at_least(name, value, target):
    _judge(name, value, f"at least {target}", value >= target)


def finish():
    sys.exit(f"missed: {'; '.join(_missed)}" if _missed else 0)


def _judge(name, value, target, met):
    show(name, value, f"({target})" if met else f"MISSED ({target})")
    if not met:
        _missed.append(name)
