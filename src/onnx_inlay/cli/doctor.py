import sys

import click

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import show


@click.command()
@options.soc(default="SM8750")
def doctor(soc: str) -> None:
    """Check the installation, the plugin and the cache.

    Example: inlay doctor --soc SM8650
    """
    from onnx_inlay.diagnostics.doctor import diagnose

    healthy = True
    for check in diagnose(inlay.Qnn(soc)):
        show(f"{'ok' if check.passed else 'FAILED':<8}{check.subject:<11}{check.finding}")
        healthy &= check.passed
    sys.exit(0 if healthy else 1)
