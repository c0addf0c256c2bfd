"""Chips: their names, the numbers that the plugin knows them by, and their architectures."""

import re
from typing import NamedTuple

from onnx_inlay.errors import TargetError


class Chip(NamedTuple):
    name: str
    number: int
    architecture: int | None = None
    """The Hexagon version that its contexts are built for."""
    sold_as: tuple[str, ...] = ()


CHIPS = (
    Chip("SM8350", 30, 68, ("888",)),
    Chip("SM8450", 36, 69, ("8 Gen 1",)),
    Chip("SM8475", 42, 69, ("8+ Gen 1",)),
    Chip("SM8550", 43, 73, ("8 Gen 2",)),
    Chip("SM8635", 68, 73, ("8s Gen 3",)),
    Chip("SM8650", 57, 75, ("8 Gen 3",)),
    Chip("SM8735", 85, 73, ("8s Gen 4",)),
    Chip("SM8750", 69, 79, ("8 Elite",)),
    Chip("SM8850", 87, 81, ("8 Elite Gen 5",)),
    Chip("SM8975", 103, 85),
    Chip("SM7325", 35, 68, ("778G",)),
    Chip("SM7675", 70, 73, ("7+ Gen 3",)),
    Chip("SM7750", 86, 73, ("7 Gen 4",)),
    Chip("SC8280X", 37, 68, ("8cx Gen 3", "SC8280XP")),
    Chip("SC8380XP", 60, 73, ("X Elite", "X Plus")),
    Chip("SC8480XP", 88, 81, ("X2 Elite", "X2 Elite Extreme")),
    Chip("QCM6490", 93, 68, ("QCS6490",)),
    Chip("QCS8275", 82, 75),
    Chip("QCS8550", 66, 73),
    Chip("QCS9075", 77, 73),
    Chip("SA8775", 52, 73, ("SA8775P",)),
)
KNOWN_CHIPS = "Known chips: " + ", ".join(chip.name for chip in CHIPS)
_LAPTOP_PARTS = {"X1": "SC8380XP", "X2": "SC8480XP"}
_LARGEST_NUMBER = 999


def find_chip(soc: str | int) -> Chip:
    """By any of its names, or its number. An unlisted number is for the plugin to judge."""
    text = _plain(str(soc))
    if text in _BY_NAME:
        return _BY_NAME[text]
    if text.isdecimal() and len(text) < 6 and 0 < (number := int(text)) <= _LARGEST_NUMBER:
        return next((chip for chip in CHIPS if chip.number == number), Chip(str(number), number))
    from difflib import get_close_matches

    nearest = get_close_matches(text, _BY_NAME, 1)
    hint = f" Did you mean {_BY_NAME[nearest[0]].name}?" if nearest else ""
    raise TargetError(
        f"unknown chip {soc!r}.{hint} {KNOWN_CHIPS}. Any other can be given by its QNN number."
    )


def described_chip(description: str) -> Chip | None:
    """The chip that a system's own words name, such as "Snapdragon(R) X Elite - X1E78100"."""
    for word in re.findall(r"[A-Z0-9]+", description.upper()):
        laptop = re.match(r"(X[12])[EP]?\d\d", word)
        name = _LAPTOP_PARTS[laptop[1]] if laptop else word
        if not name.isdecimal() and (chip := _BY_NAME.get(name) or _BY_NAME.get(name[:-1])):
            return chip
    return None


def _plain(name: str) -> str:
    return re.sub(r"QUALCOMM|SNAPDRAGON|[\s_]|(?<!^)-", "", name.upper()).replace("+", "PLUS")


_BY_NAME = {_plain(name): chip for chip in CHIPS for name in (chip.name, *chip.sold_as)}
