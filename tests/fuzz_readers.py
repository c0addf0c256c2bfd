"""Fuzz both readers. Only our own errors may come out.

pip install atheris
python -m tests.fuzz_readers -max_total_time=300
"""

import contextlib
import sys
import tempfile
from pathlib import Path


def read(data):
    from onnx_inlay import ModelError
    from onnx_inlay.formats.source import Source

    with contextlib.suppress(ModelError):
        Source.from_buffer(data, Path(__file__).parent).skeleton()


def seeds(folder):
    """The bytes of models that the other tests generate, in both formats."""
    from tests.test_loading import MODELS

    return [make(folder)[0].read_bytes() for make in MODELS]


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["onnx_inlay"]):
        import onnx_inlay.formats.onnx_reader
        import onnx_inlay.formats.ort_reader
        import onnx_inlay.formats.source  # noqa: F401

    with tempfile.TemporaryDirectory() as name:
        (corpus := Path(name, "corpus")).mkdir()
        for index, seed in enumerate(seeds(Path(name))):
            (corpus / str(index)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", "-rss_limit_mb=2048", str(corpus)], read)
        atheris.Fuzz()
