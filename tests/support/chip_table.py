"""Write the manual's table of chips from the code's. Run: python -m tests.support.chip_table"""

from pathlib import Path

from onnx_inlay.targets.qnn.chip_table import CHIPS

PAGE = Path(__file__).parents[2] / "docs/chips.md"
HEADING = "| Chip | Number | Hexagon | VTCM, MB | fp16 | Also |\n"


def page():
    """Give the page as it should be. The table is its last part."""
    rows = (
        f"| {chip.name} | {chip.number} | v{chip.architecture} | {chip.vtcm_mb} "
        f"| {'yes' if chip.has_fp16 else 'no'} | {', '.join(chip.sold_as)} |\n"
        for chip in CHIPS
    )
    prose = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    return f"{prose}{HEADING}|{'---|' * 6}\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
