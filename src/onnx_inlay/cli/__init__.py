"""The `inlay` command. Each command imports what it needs when it runs, so `--help` is instant."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from onnx_inlay._version import __version__
from onnx_inlay.cli import bench, cache, compile, convert, demo, doctor, explain, run
from onnx_inlay.cli.output import say
from onnx_inlay.errors import InlayError

app = typer.Typer(
    name="inlay",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    demo.demo,
    compile.compile,
    explain.explain,
    run.run,
    bench.bench,
    convert.convert,
    doctor.doctor,
):
    app.command()(_command)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"onnx-inlay {__version__}")
        raise typer.Exit


@app.callback()
def _inlay(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Load ONNX models in place, and cut them cleanly between an NPU and the CPU.

    Example: inlay demo
    """


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        app(prog_name="inlay")
    except InlayError as error:
        say(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        say(f"error: {error.filename or 'a file'} cannot be used: {error.strerror or error}.")
        sys.exit(1)
