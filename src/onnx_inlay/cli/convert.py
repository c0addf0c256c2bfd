from pathlib import Path

import click

from onnx_inlay.cli import options
from onnx_inlay.cli.output import say, show


@click.command()
@options.model
@options.output("OUT.onnx", "The result. Its weights go beside it.")
def convert(model: Path, output: Path) -> None:
    """Rewrite a model as an .onnx with aligned external weights.

    Example: inlay convert model.ort -o out/model.onnx
    """
    from onnx_inlay.runtime import conversion

    for warning in conversion.convert(model, output):
        say(f"warning: {warning}")
    show(f"Wrote {output}.")
