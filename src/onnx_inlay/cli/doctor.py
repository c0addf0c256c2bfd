import sys

import click

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import show


@click.command()
@options.soc
def doctor(soc: str | None) -> None:
    """Check the installation, the plugin and the cache.

    Example: inlay doctor --soc SM8650
    """
    from onnx_inlay.diagnostics.doctor import diagnose

    healthy = True
    for check in diagnose(inlay.Qnn(options.chip_or_own(soc, "SM8750"))):
        show(f"{check.outcome:<8}{check.subject:<11}{check.finding}")
        healthy &= check.outcome != "FAILED"
    sys.exit(0 if healthy else 1)
