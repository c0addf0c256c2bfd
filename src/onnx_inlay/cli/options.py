"""Arguments and flags that several commands share."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from onnx_inlay.cli.output import show_log

_Command = TypeVar("_Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)

model = click.argument("model", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document only.")
verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda _context, _option, wanted: show_log() if wanted else None,
    help="Log each decision and fallback.",
)
feeds = click.option(
    "--inputs", multiple=True, type=PATH, metavar="FEED.npz", help="Sample inputs. Repeatable."
)
reference = click.option(
    "--reference", type=PATH, metavar="FLOAT.onnx", help="Also compare with the unquantised model."
)
one_feed = click.option(
    "--inputs", type=PATH, metavar="FEED.npz", help="Arrays by input name. Default: seeded."
)


def soc(**settings: Any) -> Callable[[_Command], _Command]:
    text = "The chip: a name such as SM8750, or its number."
    return click.option("--soc", metavar="SOC", help=text, **settings)


def output(metavar: str, text: str, *, required: bool = True) -> Callable[[_Command], _Command]:
    return click.option("-o", "--output", type=PATH, metavar=metavar, help=text, required=required)


def planning(command: _Command) -> _Command:
    """Each flag arrives under the name of the keyword that `inlay.plan` has for it."""
    flags = [
        click.option(
            "--dim",
            "dims",
            multiple=True,
            callback=_dims,
            metavar="NAME=N",
            help="Fix a free dimension. N may be `dynamic`, or 1,8,32 for three variants.",
        ),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            callback=_shapes,
            metavar="INPUT=1x3x224",
            help="Fix an input's whole shape.",
        ),
        feeds,
        click.option(
            "--cpu",
            multiple=True,
            metavar="GLOB",
            help="Keep nodes on the CPU, by name or op type.",
        ),
        click.option(
            "--max-partitions",
            type=click.IntRange(min=0),
            metavar="N",
            help="Keep the N NPU partitions with the most compute.",
        ),
        click.option("--keep-idle", is_flag=True, help="Keep NPU partitions that only move data."),
        click.option(
            "--no-rewrite",
            "rewrite",
            flag_value=False,
            default=True,
            help="Place the graph as it is written.",
        ),
        click.option(
            "--const",
            multiple=True,
            callback=_constants,
            metavar="NAME=VALUE",
            help="Make an input a constant, such as sr=16000.",
        ),
        click.option(
            "--attention",
            type=click.Choice(["cpu", "npu"]),
            default="cpu",
            help="Where GroupQueryAttention with a cache runs. Default: cpu.",
        ),
        click.option(
            "--timeout",
            type=click.FloatRange(min=0, min_open=True),
            default=600,
            metavar="SECONDS",
            help="The limit for one survey, build or run. Default: 600.",
        ),
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command


def _dims(_context: object, _option: object, flags: Iterable[str]) -> dict[str, Any]:
    lists = {name: [*map(_size, sizes.split(","))] for name, sizes in _pairs(flags, "batch_size=1")}
    return {name: sizes if sizes[1:] else sizes[0] for name, sizes in lists.items()}


def _shapes(_context: object, _option: object, flags: Iterable[str]) -> dict[str, list[int | str]]:
    return {
        name: [_size(size) for size in sizes.lower().split("x") if sizes]
        for name, sizes in _pairs(flags, "image=1x3x224x224")
    }


def _constants(_context: object, _option: object, flags: Iterable[str]) -> dict[str, Any]:
    try:
        return {name: json.loads(text.lower()) for name, text in _pairs(flags, "sr=16000")}
    except ValueError:
        raise click.BadParameter("give a number, true, false or a list such as [1,2]") from None


def _pairs(flags: Iterable[str], example: str) -> list[tuple[str, str]]:
    pairs = [text.rpartition("=")[::2] for text in flags]
    if not all(name for name, _ in pairs):
        raise click.BadParameter(f"write it like {example}")
    return pairs


def _size(text: str) -> int | str:
    if text != "dynamic" and not text.isdecimal():
        raise click.BadParameter(f"{text!r} is not a whole number or `dynamic`")
    return int(text) if text.isdecimal() else text
