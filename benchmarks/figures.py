"""Print figures beside their targets, and fail at the end if one was missed."""

import compileall
import os
import sys
import tempfile
from pathlib import Path

import onnx_inlay

_missed = []


def show(name, value, note=""):
    print(f"{name:<66}{value:>10.4g}  {note}".rstrip(), flush=True)


def at_most(name, value, target):
    _judge(name, value, f"at most {target}", value <= target)


def at_least(name, value, target):
    _judge(name, value, f"at least {target}", value >= target)


def run_parts(*parts):
    """Run those named on the command line, or all. Each gets an empty folder and cache."""
    compileall.compile_dir(Path(onnx_inlay.__file__).parent, quiet=1)  # as installing does
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                # Finding the default folder takes time too, so that is how the cache is found.
                os.environ.pop("INLAY_CACHE_DIR", None)
                os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
                os.environ["XDG_CACHE_HOME"] = folder
                part(Path(folder))
    sys.exit(f"missed: {'; '.join(_missed)}" if _missed else 0)


def _judge(name, value, target, met):
    show(name, value, f"({target})" if met else f"MISSED ({target})")
    if not met:
        _missed.append(name)
