from pathlib import Path

import click

from onnx_inlay.cli import options
from onnx_inlay.cli.output import native_output_aside, say, show


@click.command()
@options.model
@options.one_feed
@options.output(
    "OUT.npz", "Save the outputs, or as a .png or .jpg the one that is a picture.", required=False
)
def run(model: Path, inputs: Path | None, output: Path | None) -> None:
    """Run a model or an artifact once, and describe its outputs.

    Example: inlay run out/model.onnx --inputs sample.npz -o result.npz
    """
    from onnx_inlay.artifact.overwriting import refuse_overwriting
    from onnx_inlay.artifact.publishing import files_of, staged
    from onnx_inlay.feeds.files import write_feed
    from onnx_inlay.feeds.given import paths_in
    from onnx_inlay.feeds.pictures import is_picture, write_picture
    from onnx_inlay.formats.source import Source
    from onnx_inlay.measure import single_run

    if output:
        refuse_overwriting(output, [*files_of(Source.from_file(model)), *paths_in(inputs)])
    with native_output_aside():
        result = single_run.run(model, inputs)
    if inputs is None:
        say(f"ran on {result.label}")
    for note in result.notes:
        say(f"note: {note}")
    for name, array in result.outputs.items():
        show(f"{name}: {single_run.describe(array)}")
    if output and is_picture(output.name):
        pixels = single_run.only_picture(result.outputs)
        with staged(output) as path:
            write_picture(path, pixels)
    elif output:
        with staged(output) as path:
            write_feed(path, result.outputs)
