"""Find a chip by any of its names, and say whether it runs what was built for another."""

import re
from collections.abc import Sequence

from onnx_inlay.errors import TargetError
from onnx_inlay.targets.abilities import Misfit
from onnx_inlay.targets.qnn.chip_table import CHIPS, Chip

KNOWN_CHIPS = "Known chips: " + ", ".join(chip.name for chip in CHIPS)
_LAPTOP_PARTS = {"X1": "SC8380XP", "X2": "SC8480XP"}
_EDITION = re.compile(r"(?i)(?<=\d{4})(P|L[AE])?((-\d)?-[a-z]{2})?$")
"""Follows a part's number, as in SM8750P and SM8750-AB. Android's `SOC_MODEL` may have either."""
_PART = re.compile(r"[A-Z]+\d{4}[A-Z]*")
_LARGEST_NUMBER = 999


def find_chip(soc: str | int) -> Chip:
    """By any of its names, or its number. An unlisted number is for the plugin to judge."""
    text = _plain(str(soc))
    if chip := _BY_NAME.get(text) or _BY_NAME.get(_plain(_EDITION.sub("", str(soc).strip()))):
        return chip
    if text.isdecimal() and len(text) < 6 and 0 < (number := int(text)) <= _LARGEST_NUMBER:
        return next((chip for chip in CHIPS if chip.number == number), Chip(str(number), number))
    from difflib import get_close_matches

    nearest = get_close_matches(text, _BY_NAME, 1)
    hint = f" Did you mean {_BY_NAME[nearest[0]].name}?" if nearest else ""
    raise TargetError(
        f"unknown chip {soc!r}.{hint} {KNOWN_CHIPS}. Any other can be given by its QNN number."
    )


def find_chips(socs: str | int | Sequence[str | int]) -> list[Chip]:
    """From a list, or from names between commas. One that is named twice counts once."""
    names = str(socs).split(",") if isinstance(socs, str | int) else list(socs)
    return list(dict.fromkeys(map(find_chip, names or [""])))


def part_names(chip: Chip) -> list[str]:
    """Give the names by which a device may know it."""
    return [chip.name, *filter(_PART.fullmatch, chip.sold_as)]


def ability(chip: Chip) -> tuple[bool, int]:
    """Chips that are equal in this take the same nodes, and a greater one takes more."""
    return chip.has_fp16, chip.architecture or 0


def misfit(
    built_for: Chip, here: Chip, uses_floats: bool | None, vtcm_mb: int | None = None
) -> Misfit | None:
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
        if vtcm_mb and here.vtcm_mb and vtcm_mb > here.vtcm_mb:
            needs = f"{built_for.name} with {vtcm_mb} MB of VTCM"
            return Misfit(
                f"was built for {needs}, and {here.name} has {here.vtcm_mb}. {cure}.", True
            )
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
        if not name.isdecimal() and (chip := _BY_NAME.get(name) or _by_part(name)):
            return chip
    return None


def _by_part(name: str) -> Chip | None:
    return _BY_NAME.get(_EDITION.sub("", name))


def _plain(name: str) -> str:
    return re.sub(r"QUALCOMM|SNAPDRAGON|\((R|TM)\)|[®™\s_]|(?<!^)-", "", name.upper()).replace(
        "+", "PLUS"
    )


_BY_NAME = {_plain(name): chip for chip in CHIPS for name in (chip.name, *chip.sold_as)}
_BY_NAME |= {_EDITION.sub("", name): chip for name, chip in _BY_NAME.items() if name[-1] == "P"}
