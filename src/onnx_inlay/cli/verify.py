import sys
from pathlib import Path
from typing import Any

import click

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import show_json
from onnx_inlay.cli.progress import progress


@click.command()
@click.argument("artifact", type=options.PATH)
@click.option(
    "--source", type=options.PATH, required=True, metavar="MODEL", help="What it was compiled from."
)
@options.feeds
@options.reference
@options.min_snr
@options.metric
@options.min_metric
@options.timeout
@options.as_json
@options.verbose
def verify(artifact: Path, source: Path, as_json: bool, **keywords: Any) -> None:
    """Check an artifact against its source, on this machine's NPU or the emulator.

    Example: inlay verify out/model.onnx --source model.onnx --inputs sample.npz
    """
    from onnx_inlay.report.text import verification

    with progress() as report:
        found = inlay.verify(artifact, source, progress=report, **keywords)
    if as_json:
        show_json(found.to_dict())
    else:
        print(verification(found))
    sys.exit(1 if found.status == "failed" else 0)
