from pathlib import Path
from typing import Annotated

import typer

from onnx_inlay.cli import options
from onnx_inlay.cli.output import say, show


def convert(
    model: options.Model,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="Weights go beside it.")
    ],
) -> None:
    """Rewrite a model as an .onnx with aligned external weights.

    Example: inlay convert model.ort -o out/model.onnx
    """
    from onnx_inlay.tools import convert as conversion

    for warning in conversion.convert(model, output):
        say(f"warning: {warning}")
    show(f"Wrote {output}.")
