"""Chips: their names, the numbers that the plugin knows them by, and their architectures."""

import re
from typing import NamedTuple

from onnx_inlay.errors import TargetError
from onnx_inlay.targets.abilities import Misfit


class Chip(NamedTuple):
    name: str
    number: int
    architecture: int | None = None
    """The Hexagon version that its contexts are built for."""
    sold_as: tuple[str, ...] = ()
    has_fp16: bool = True

    @property
    def is_for_laptops(self) -> bool:
        return self.name.startswith("SC")  # Qualcomm's own prefix for them


CHIPS = (
    Chip("SM8350", 30, 68, ("888",)),
    Chip("SM8450", 36, 69, ("8 Gen 1",)),
    Chip("SM8475", 42, 69, ("8+ Gen 1",)),
    Chip("SM8550", 43, 73, ("8 Gen 2",)),
    Chip("SM8635", 68, 73, ("8s Gen 3",), has_fp16=False),
    Chip("SM8650", 57, 75, ("8 Gen 3",)),
    Chip("SM8735", 85, 73, ("8s Gen 4",), has_fp16=False),
    Chip("SM8750", 69, 79, ("8 Elite",)),
    Chip("SM8850", 87, 81, ("8 Elite Gen 5",)),
    Chip("SM8975", 103, 85),
    Chip("SM7325", 35, 68, ("778G",), has_fp16=False),
    Chip("SM7675", 70, 73, ("7+ Gen 3",), has_fp16=False),
    Chip("SM7750", 86, 73, ("7 Gen 4",), has_fp16=False),
    Chip("SC8280X", 37, 68, ("8cx Gen 3", "SC8280XP"), has_fp16=False),
    Chip("SC8380XP", 60, 73, ("X Elite", "X Plus")),
    Chip("SC8480XP", 88, 81, ("X2 Elite", "X2 Elite Extreme")),
    Chip("QCM6490", 93, 68, ("QCS6490",), has_fp16=False),
    Chip("QCS8275", 82, 75),
    Chip("QCS8550", 66, 73),
    Chip("QCS9075", 77, 73),
    Chip("SA8775", 52, 73, ("SA8775P",)),
)
KNOWN_CHIPS = "Known chips: " + ", ".join(chip.name for chip in CHIPS)
_LAPTOP_PARTS = {"X1": "SC8380XP", "X2": "SC8480XP"}
_BIN = re.compile(r"(?i)(?<=\d{4})(-\d)?-[a-z]{2}$")
"""Follows a part's number, as in SM8750-AB."""
_LARGEST_NUMBER = 999


def find_chip(soc: str | int) -> Chip:
    """By any of its names, or its number. An unlisted number is for the plugin to judge."""
    text = _plain(str(soc))
    if chip := _BY_NAME.get(text) or _BY_NAME.get(_plain(_BIN.sub("", str(soc)))):
        return chip
    if text.isdecimal() and len(text) < 6 and 0 < (number := int(text)) <= _LARGEST_NUMBER:
        return next((chip for chip in CHIPS if chip.number == number), Chip(str(number), number))
    from difflib import get_close_matches

    nearest = get_close_matches(text, _BY_NAME, 1)
    hint = f" Did you mean {_BY_NAME[nearest[0]].name}?" if nearest else ""
    raise TargetError(
        f"unknown chip {soc!r}.{hint} {KNOWN_CHIPS}. Any other can be given by its QNN number."
    )


def misfit(built_for: Chip, here: Chip, uses_floats: bool | None) -> Misfit | None:
    """The plugin rates a binary for an older architecture as usable. It does not look at fp16."""
    if built_for.architecture is None or here.architecture is None:
        return None
    cure = f"Compile it with --soc {here.name}"
    if uses_floats is not False and built_for.has_fp16 and not here.has_fp16:
        why = (
            f"was built for {built_for.name}, and {here.name} has no fp16. {cure} --quantize auto."
        )
        return Misfit(why, uses_floats is None and built_for.architecture <= here.architecture)
    if built_for.architecture == here.architecture:
        return None
    why = (
        f"was built for {built_for.name} (Hexagon v{built_for.architecture}), and would run on "
        f"{here.name} (v{here.architecture}). {cure}."
    )
    return Misfit(why, built_for.architecture < here.architecture)


def described_chip(description: str) -> Chip | None:
    """The chip that a system's own words name, such as "Snapdragon(R) X Elite - X1E78100"."""
    for word in re.findall(r"[A-Z0-9]+", description.upper()):
        laptop = re.match(r"(X[12])[EP]?\d\d", word)
        name = _LAPTOP_PARTS[laptop[1]] if laptop else word
        if not name.isdecimal() and (chip := _BY_NAME.get(name) or _BY_NAME.get(name[:-1])):
            return chip
    return None


def _plain(name: str) -> str:
    return re.sub(r"QUALCOMM|SNAPDRAGON|\((R|TM)\)|[®™\s_]|(?<!^)-", "", name.upper()).replace(
        "+", "PLUS"
    )


_BY_NAME = {_plain(name): chip for chip in CHIPS for name in (chip.name, *chip.sold_as)}
