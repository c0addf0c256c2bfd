"""Arguments and flags that several commands share."""

import contextlib
import re
from ast import literal_eval
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from onnx_inlay.cli.config import read_config
from onnx_inlay.cli.output import say, show_log

_Command = TypeVar("_Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)
_MOST_DIGITS = 30
"""Far past every limit. Python will not even read a few thousand."""


class _OutputFile(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from onnx_inlay.artifact.overwriting import output_file

        return output_file(value)


OUTPUT_FILE = _OutputFile()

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
    "--inputs",
    multiple=True,
    type=PATH,
    metavar="FEED",
    help="An .npz, .npy, picture or folder. Repeatable.",
)
reference = click.option(
    "--reference", type=PATH, metavar="FLOAT.onnx", help="Also compare with the unquantised model."
)
metric = click.option(
    "--metric", metavar="FILE.py:FUNCTION", help="Your own score of the outputs. Higher is better."
)
min_snr = click.option(
    "--min-snr", type=float, metavar="DB", help="Demand this of every output, in place of 20."
)
ranges = click.option(
    "--range",
    multiple=True,
    callback=lambda context, flag, texts: _ranges(context, flag, texts),
    metavar="NAME=LOW:HIGH",
    help="The values that an input really takes. Hazards beyond them are not cured.",
)
min_metric = click.option(
    "--min-metric", type=float, metavar="X", help="Demand this of the metric, on the worst feed."
)
timeout = click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    metavar="SECONDS",
    help="The longest that one step may take, on the NPU or the CPU. Default: 600.",
)
one_feed = click.option(
    "--inputs", type=PATH, metavar="FEED", help="An .npz, .npy or picture. Default: seeded."
)


soc = click.option(
    "--soc",
    multiple=True,
    callback=lambda _context, _option, chips: _last("--soc", chips),
    metavar="SOC[,SOC]",
    help="The chip: SM8750, '8 Elite' or 69. Several get one artifact. On a device, its own by "
    "default.",
)


def chip_or_own(soc: str | None, otherwise: str | None = None) -> str:
    from onnx_inlay.errors import InlayError
    from onnx_inlay.isolation import call_in_child
    from onnx_inlay.targets.qnn.plugin import own_chip

    if soc is None:
        with contextlib.suppress(InlayError):  # without a working plugin there is no device
            own = call_in_child(own_chip, timeout=60)
            soc = own.name if own else None
    if not (chosen := soc or otherwise):
        raise click.UsageError("this needs a chip, such as --soc SM8750")
    return chosen


def output(metavar: str, text: str, *, required: bool = True) -> Callable[[_Command], _Command]:
    return click.option(
        "-o", "--output", type=OUTPUT_FILE, metavar=metavar, help=text, required=required
    )


def speed(default: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--speed",
        type=click.Choice(["tune", "estimate", "off"]),
        default=default,
        help=f"Estimate the NPU's time, or also rewrite what is slow. Default: {default}.",
    )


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
        click.option(
            "--up-to",
            multiple=True,
            callback=_dims,
            metavar="NAME=N",
            help="Take any size up to N. NAME is a dimension, or the node where a size arises.",
        ),
        click.option(
            "--keep-output", multiple=True, metavar="NAME", help="Leave out the other outputs."
        ),
        *_interface(),
        feeds,
        click.option(
            "--quantize",
            type=click.Choice(["auto", "w8a8", "w8a16", "w4a16"]),
            help="Quantise, calibrating on --inputs. auto is the fastest that is accurate enough.",
        ),
        click.option(
            "--option",
            "options",
            multiple=True,
            callback=_provider_options,
            metavar="KEY=VALUE",
            help="A provider option to build with.",
        ),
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
            help="Where GroupQueryAttention runs. Default: npu for a genai folder, or else cpu.",
        ),
        min_snr,
        metric,
        min_metric,
        click.option("--context", type=int, metavar="N", help="A genai folder's cache, in tokens."),
        click.option(
            "--prompt-chunk", type=int, metavar="N", help="Its tokens in one prompt pass."
        ),
        timeout,
        click.option(
            "--config",
            type=PATH,
            is_eager=True,
            expose_value=False,
            callback=read_config,
            metavar="FILE.toml",
            help="Read these settings from a file. Flags win.",
        ),
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command


def _interface() -> list[Callable[[_Command], _Command]]:
    return [
        click.option(
            "--image",
            multiple=True,
            metavar="NAME",
            help="Make an input or output bytes: batch, height, width, red-green-blue.",
        ),
        click.option(
            "--mean",
            metavar="A[,B,C]",
            help="What the source subtracts from pixels scaled to 0..1. Default: 0.",
        ),
        click.option("--std", metavar="A[,B,C]", help="What it then divides by. Default: 1."),
        click.option("--bgr", is_flag=True, help="The source has blue first."),
        click.option(
            "--frame",
            metavar="HxW[x4]",
            help="Take frames of this size, and resize them on the NPU. x4 has alpha to ignore.",
        ),
        click.option(
            "--letterbox",
            is_flag=True,
            help="Keep the frame's shape, and pad below and to the right.",
        ),
        click.option(
            "--channels-last",
            multiple=True,
            metavar="NAME",
            help="Move its second axis last, and keep its type.",
        ),
        click.option(
            "--integer-io", is_flag=True, help="A quantised artifact takes and gives its integers."
        ),
    ]


def _dims(context: click.Context, flag: click.Option, texts: Sequence[str]) -> dict[str, Any]:
    given = _pairs(context, flag, texts, "batch_size=1")
    for name, sizes in given.items():
        if re.search(r",0\d", sizes):
            raise click.BadParameter(
                f"{name}={sizes} has a thousands separator, and a comma starts another variant. "
                f"Write {name}={sizes.replace(',', '')}, or the sizes without leading zeros"
            )
    lists = {name: [*map(_size, sizes.split(","))] for name, sizes in given.items()}
    return {name: sizes if sizes[1:] else sizes[0] for name, sizes in lists.items()}


def _shapes(context: click.Context, flag: click.Option, texts: Sequence[str]) -> dict[str, Any]:
    return {
        name: [_size(size) for size in sizes.lower().split("x") if sizes]
        for name, sizes in _pairs(context, flag, texts, "image=1x3x224x224").items()
    }


def _ranges(context: click.Context, flag: click.Option, texts: Sequence[str]) -> dict[str, Any]:
    found = {}
    for name, text in _pairs(context, flag, texts, "pixels=0:255").items():
        try:
            low, high = map(float, text.split(":"))
        except ValueError:
            raise click.BadParameter(f"write it like {name}=0:255") from None
        found[name] = low, high
    return found


def _constants(context: click.Context, flag: click.Option, texts: Sequence[str]) -> dict[str, Any]:
    given = _pairs(context, flag, texts, "sr=16000")
    try:
        return {name: literal_eval(text.title()) for name, text in given.items()}
    except (ValueError, SyntaxError, TypeError):
        raise click.BadParameter(
            "give a finite number, true, false or a list such as [1,2]"
        ) from None


def _provider_options(
    context: click.Context, flag: click.Option, texts: Sequence[str]
) -> dict[str, str]:
    return _pairs(context, flag, texts, "vtcm_mb=8", str.partition)


def _pairs(
    context: click.Context,
    flag: click.Option,
    texts: Sequence[str],
    example: str,
    split: Callable[[str, str], tuple[str, str, str]] = str.rpartition,
) -> dict[str, str]:
    """A config file's table, with the flags laid over it."""
    values: dict[str, list[str]] = {}
    for name, sign, value in (split(text, "=") for text in texts):
        if not (name and sign):
            raise click.BadParameter(f"write it like {example}")
        values.setdefault(name, []).append(value)
    table = (context.default_map or {}).get(str(flag.name), ())
    from_file = dict(split(text, "=")[::2] for text in table)
    return from_file | {n: str(_last(f"{flag.opts[0]} {n}", given)) for n, given in values.items()}


def _last(flag: str, given: Sequence[str]) -> str | None:
    if given[1:]:
        say(f"warning: {flag} is given {len(given)} times, and the last one wins: {given[-1]}")
    return given[-1] if given else None


def _size(text: str) -> int | str:
    if text != "dynamic" and not text.isdecimal():
        raise click.BadParameter(f"{text!r} is not a whole number or `dynamic`")
    if len(text) > _MOST_DIGITS:
        raise click.BadParameter(f"a number of {len(text):,} digits is past every limit")
    return int(text) if text.isdecimal() else text


html = click.option("--html", type=OUTPUT_FILE, metavar="FILE", help="Write a self-contained page.")
