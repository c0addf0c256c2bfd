"""`--html`: write a page, but never over a file that the command reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx_inlay.cli.output import say


def files_read(keywords: Mapping[str, Any], *models: Path) -> list[Path]:
    """List the files of these models, and those that the flags name."""
    from onnx_inlay.artifact.publishing import files_of
    from onnx_inlay.cli.config import config_files
    from onnx_inlay.compiler.user_metric import metric_files
    from onnx_inlay.feeds.given import paths_in
    from onnx_inlay.feeds.raw import files_in
    from onnx_inlay.formats.source import Source

    read = [*paths_in(keywords["inputs"]), *metric_files(keywords["metric"]), *config_files()]
    for model in filter(None, [*models, keywords.get("reference")]):
        read += model.iterdir() if model.is_dir() else files_of(Source.from_file(model))
    for folder in filter(None, [keywords.get("captured"), keywords.get("save_feeds")]):
        read += files_in(folder)
    return read


def write_page(path: Path, page: str) -> None:
    from onnx_inlay.artifact.publishing import staged

    with staged(path) as waiting:
        waiting.write_text(page, encoding="utf-8", errors="backslashreplace")
    say(f"wrote {path}")
