from typing import Annotated

import typer

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import show


def doctor(soc: Annotated[str, options.SOC] = "SM8750") -> None:
    """Check the installation, the plugin and the cache.

    Example: inlay doctor --soc SM8650
    """
    from onnx_inlay.tools.doctor import diagnose

    healthy = True
    for check in diagnose(inlay.Qnn(soc)):
        show(f"{'ok' if check.passed else 'FAILED':<8}{check.subject:<11}{check.finding}")
        healthy &= check.passed
    raise typer.Exit(0 if healthy else 1)
