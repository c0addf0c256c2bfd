import tempfile
from itertools import chain
from pathlib import Path

import click

import onnx_inlay as inlay
from onnx_inlay.cli.output import show


@click.command()
def demo() -> None:
    """See both jobs on generated models, with no download.

    Example: inlay demo
    """
    from onnx_inlay.diagnostics.demo import cut_cleanly, load_in_place

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for line in chain(cut_cleanly(folder, inlay.Qnn("SM8750")), [""], load_in_place(folder)):
            show(line)
