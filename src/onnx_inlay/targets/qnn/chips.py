"""Chip names and the numbers that the plugin knows them by."""

from onnx_inlay.errors import TargetError

CHIPS = {
    "SM8450": 36,
    "SM8475": 42,
    "SM8550": 43,
    "SM8650": 57,
    "SM8750": 69,
    "SM8850": 87,
    "SC8380XP": 60,
}
KNOWN_CHIPS = "Known chips: " + ", ".join(f"{name} ({number})" for name, number in CHIPS.items())


def find_chip(soc: str | int) -> tuple[str, int]:
    """A chip's name and number. An unlisted number is for the plugin to judge."""
    text = str(soc).strip().upper()
    if text in CHIPS:
        return text, CHIPS[text]
    if not (text.isdecimal() and len(text) < 6 and int(text)):
        raise TargetError(f"unknown chip {soc!r}. {KNOWN_CHIPS}. Any other can be given by number.")
    number = int(text)
    return next((name for name in CHIPS if CHIPS[name] == number), str(number)), number
