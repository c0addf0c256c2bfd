"""The `inlay` command. Each command imports what it needs when it runs, so `--help` is instant."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings

import click

from onnx_inlay._version import __version__
from onnx_inlay.cli import bench, cache, compile, convert, demo, doctor, explain, run, verify
from onnx_inlay.cli.output import say, show_json
from onnx_inlay.errors import InlayError

_INTERRUPTED = 130


@click.group(
    commands=[
        bench.bench,
        cache.cache,
        compile.compile,
        convert.convert,
        demo.demo,
        doctor.doctor,
        explain.explain,
        run.run,
        verify.verify,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="onnx-inlay %(version)s")
def inlay() -> None:
    """Load ONNX models in place, and cut them cleanly between an NPU and the CPU.

    Example: inlay demo
    """


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Nothing here multiplies with NumPy, whose idle threads slow every process's start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # or exiting would wait for a last collection
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_: say(f"warning: {message}")
    for stop in (signal.SIGINT, signal.SIGTERM):  # exiting unwinds, which stops the children
        signal.signal(stop, lambda *_: sys.exit(_INTERRUPTED))
    try:
        # Globs are for node names, so Windows must not expand them.
        inlay(prog_name="inlay", windows_expand_args=False, standalone_mode=False)
    except click.ClickException as error:
        error.show()
        _report("UsageError", error.format_message())
        sys.exit(error.exit_code)
    except (InlayError, OSError) as error:
        say(f"error: {_message(error)}")
        _report(type(error).__name__, _message(error))
        sys.exit(1)
    except SystemExit as stopped:
        if stopped.code == _INTERRUPTED:
            _report("Interrupted", "the command was interrupted")
        raise
    except Exception as error:
        _report(type(error).__name__, str(error))
        raise


def _message(error: InlayError | OSError) -> str:
    if isinstance(error, InlayError):
        return str(error)
    return f"{error.filename or 'a file'} cannot be used: {error.strerror or error}."


def _report(kind: str, message: str) -> None:
    """A usage error comes before the flags are parsed, so they are read here."""
    if "--json" in sys.argv[1:]:
        show_json({"error": {"type": kind, "message": message}})
