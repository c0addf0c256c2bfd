"""Every chip with an NPU that the plugin builds for.

A context says which chip and how much VTCM it was built for, and a float Add shows who has fp16.
`tests/test_chips.py` holds each row against that. The architectures are the chips' own: for a few
of v69 and v73, the plugin builds v68. docs/chips.md is written from this table.
"""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    number: int
    architecture: int | None = None
    """Its Hexagon version."""
    vtcm_mb: int | None = None
    """The NPU's own fast memory."""
    has_fp16: bool = True
    sold_as: tuple[str, ...] = ()

    @property
    def is_for_laptops(self) -> bool:
        return self.name.startswith("SC")  # Qualcomm's own prefix for them


CHIPS = (
    Chip("SM8325", 34, 68, 4, False),
    Chip("SM8350", 30, 68, 4, True, ("888",)),
    Chip("SM8450", 36, 69, 8, True, ("8 Gen 1",)),
    Chip("SM8475", 42, 69, 8, True, ("8+ Gen 1",)),
    Chip("SM8550", 43, 73, 8, True, ("8 Gen 2",)),
    Chip("SM8635", 68, 73, 4, False, ("8s Gen 3",)),
    Chip("SM8650", 57, 75, 8, True, ("8 Gen 3",)),
    Chip("SM8735", 85, 73, 8, False, ("8s Gen 4",)),
    Chip("SM8750", 69, 79, 8, True, ("8 Elite",)),
    Chip("SM8845", 97, 81, 8, True, ("8 Gen 5",)),
    Chip("SM8850", 87, 81, 8, True, ("8 Elite Gen 5",)),
    Chip("SM8850L", 92, 81, 8, True),
    Chip("SM8950", 113, 85, 8, True),
    Chip("SM8975", 103, 85, 12, True),
    Chip("SM8975L", 112, 85, 8, True),
    Chip("SM7315", 38, 68, 2, False),
    Chip("SM7325", 35, 68, 2, False, ("778G",)),
    Chip("SM7350", 32, 68, 2, False),
    Chip("SM7435", 61, 73, 2, False, ("7s Gen 2",)),
    Chip("SM7450", 41, 69, 2, True, ("7 Gen 1",)),
    Chip("SM7475", 54, 69, 4, False, ("7+ Gen 2",)),
    Chip("SM7550", 64, 73, 2, False, ("7 Gen 3",)),
    Chip("SM7635", 73, 73, 2, False, ("7s Gen 3",)),
    Chip("SM7675", 70, 73, 4, False, ("7+ Gen 3",)),
    Chip("SM7750", 86, 73, 4, False, ("7 Gen 4",)),
    Chip("SM7775", 91, 68, 4, False),
    Chip("SM7950", 123, 81, 4, True),
    Chip("SM6450", 50, 73, 2, False, ("6 Gen 1",)),
    Chip("SM6475", 76, 68, 2, False),
    Chip("SM6650", 74, 73, 2, False),
    Chip("SC8280X", 37, 68, 4, False, ("8cx Gen 3", "SC8280XP")),
    Chip("SC8340XP", 120, 73, 8, True),
    Chip("SC8380XP", 60, 73, 8, True, ("X Elite", "X Plus")),
    Chip("SC8440XP", 94, 81, 8, True),
    Chip("SC8480XP", 88, 81, 8, True, ("X2 Elite", "X2 Elite Extreme")),
    Chip("QCM6490", 93, 68, 2, False, ("QCS6490",)),
    Chip("QCM6690", 78, 73, 2, False, ("QCS6690",)),
    Chip("QCM8538", 89, 68, 8, True),
    Chip("QCM8838", 99, 68, 8, True),
    Chip("QCS8275", 82, 75, 8, True, ("QCS8300",)),
    Chip("QCS8550", 66, 73, 8, True, ("QCM8550",)),
    Chip("QCS8625", 90, 75, 8, True),
    Chip("QCS8845", 109, 81, 8, True),
    Chip("QCS9075", 77, 73, 8, True, ("QCS9100",)),
    Chip("SA8295", 39, 68, 8, True),
    Chip("SA8540", 62, 68, 8, True),
    Chip("SA8620P", 67, 75, 8, True),
    Chip("SA8775", 52, 73, 8, True, ("SA8775P", "SA8255")),
    Chip("SA8787", 114, 85, 16, True),
    Chip("SA8797", 72, 81, 16, True),
    Chip("AIC100", 63, 68, 8, True),
    Chip("CQ7790M", 102, 73, 4, False),
    Chip("CQ8725S", 104, 79, 8, True),
    Chip("CQ8750S", 105, 79, 8, True),
    Chip("IPQ9650", 117, 81, 2, True),
    Chip("IQX5121", 119, 73, 8, True),
    Chip("QMX115", 115, 81, 2, True),
    Chip("SAR1165P", 100, 73, 2, False),
    Chip("SAR1180P", 101, 73, 2, False),
    Chip("SAR2230P", 95, 81, 4, False),
    Chip("SSG2115P", 46, 73, 2, False, ("SAR2130P",)),
    Chip("SSG2125P", 58, 73, 2, False),
    Chip("SW6100", 96, 81, 4, False),
    Chip("SXR1230P", 45, 73, 2, False),
    Chip("SXR2230P", 53, 69, 8, True),
    Chip("SXR2330P", 75, 79, 8, True),
    Chip("XRV7200", 110, 81, 4, False),
    Chip("XRV7205", 111, 81, 4, False),
)
