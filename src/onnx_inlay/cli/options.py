"""Arguments and flags that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or .ort file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
OneFeed = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="FEED.npz", help="Arrays by input name. Default: seeded."),
]
SOC = typer.Option("--soc", metavar="SOC", help="The chip: a name such as SM8750, or its number.")
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="Fix a free dimension. N may be `dynamic`."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=1x3x224", help="Fix an input's whole shape."),
]
Feeds = Annotated[
    list[Path] | None,
    typer.Option(
        "--inputs", metavar="FEED.npz", help="Sample inputs, which supply dimensions. Repeatable."
    ),
]
Pins = Annotated[
    list[str] | None,
    typer.Option("--cpu", metavar="GLOB", help="Keep nodes on the CPU, by name or op type."),
]
MaxPartitions = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="Keep the N NPU partitions with the most compute."),
]
KeepIdle = Annotated[
    bool, typer.Option("--keep-idle", help="Keep NPU partitions that only move or convert data.")
]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", min=0.001, help="Limit for one survey, build or run.")
]


def parse_dims(flags: Iterable[str] | None) -> dict[str, int | str]:
    return {name: _size(size, "--dim") for name, size in _pairs(flags, "--dim", "batch_size=1")}


def parse_shapes(flags: Iterable[str] | None) -> dict[str, list[int | str]]:
    return {
        name: [_size(size, "--shape") for size in sizes.lower().split("x") if sizes]
        for name, sizes in _pairs(flags, "--shape", "image=1x3x224x224")
    }


def _pairs(flags: Iterable[str] | None, flag: str, example: str) -> list[tuple[str, str]]:
    pairs = [text.rpartition("=")[::2] for text in flags or ()]
    if not all(name for name, _ in pairs):
        raise typer.BadParameter(f"write it like {flag} {example}", param_hint=flag)
    return pairs


def _size(text: str, flag: str) -> int | str:
    if text != "dynamic" and not text.isdecimal():
        raise typer.BadParameter(f"{text!r} is not a whole number or `dynamic`", param_hint=flag)
    return int(text) if text.isdecimal() else text
