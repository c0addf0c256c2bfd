"""The flags that change the interface, checked against each other."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.limits import check_value_size

Names = str | Sequence[str]
PerChannel = float | Sequence[float] | str
FrameSize = Sequence[int] | str


class InterfaceFlags(NamedTuple):
    image: Sequence[str] = ()
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False
    frame: tuple[int, int] | None = None
    has_alpha: bool = False
    letterbox: bool = False
    channels_last: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.image, *self.channels_last]


def read_flags(
    image: Names,
    mean: PerChannel | None,
    std: PerChannel | None,
    bgr: bool,
    frame: FrameSize | None,
    letterbox: bool,
    channels_last: Names,
) -> InterfaceFlags:
    pictures, moved = _distinct(image), _distinct(channels_last)
    given = {"--mean": mean, "--std": std, "--bgr": bgr or None, "--frame": frame}
    for flag in (flag for flag, value in given.items() if value is not None and not pictures):
        raise InputError(f"{flag} describes a picture. Say which input is one, with --image NAME.")
    if letterbox and frame is None:
        raise InputError(
            "--letterbox says how a frame is resized. Give the frame's size with --frame HxW, and "
            "its input with --image NAME."
        )
    for name in (name for name in pictures if name in moved):
        raise InputError(
            f"--image gives {name!r} its channels last already. Drop its --channels-last."
        )
    means, stds = _per_channel("--mean", mean, 0), _per_channel("--std", std, 1)
    if max(map(abs, means)) > 1:
        raise InputError(
            f"--mean has {max(means, key=abs):g}, and it is for pixels scaled to 0..1. If your "
            "mean and deviation are for 0..255, divide both by 255."
        )
    if min(stds) <= 0:
        raise InputError(f"--std has {min(stds):g}. Give numbers above zero.")
    size, has_alpha = (None, False) if frame is None else _frame(frame)
    return InterfaceFlags(pictures, means, stds, bgr, size, has_alpha, letterbox, moved)


def _distinct(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else [*dict.fromkeys(names)]


def _per_channel(flag: str, given: PerChannel | None, default: float) -> list[float]:
    if given is None:
        return [float(default)]
    try:
        parts: Any = given.split(",") if isinstance(given, str) else np.ravel(given)
        numbers = [float(part) for part in parts]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise InputError(
            f"{flag} is {given!r}. Give one number, or three, such as 0.485,0.456,0.406."
        )
    return numbers


def _frame(given: FrameSize) -> tuple[tuple[int, int], bool]:
    text = given if isinstance(given, str) else "x".join(map(str, np.ravel(given)))
    found = re.fullmatch(r"([1-9][0-9]{0,9})x([1-9][0-9]{0,9})(?:x([34]))?", text.lower())
    if not found:
        raise InputError(
            f"--frame is {text!r}. Give the height and then the width, such as 720x1280, or "
            "720x1280x4 for frames with an alpha channel."
        )
    size = int(found[1]), int(found[2])
    check_value_size(f"--frame {text}", (*size, 4), 32)
    return size, found[3] == "4"
