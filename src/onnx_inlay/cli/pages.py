"""`--html`: write a page, also of a failure, but never over anything but a page."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx_inlay.cli.config import config_files
from onnx_inlay.cli.output import say
from onnx_inlay.errors import CompileError, InlayError, ModelError, OutputError

_OPENING = b"<!doctype html"


def files_read(keywords: Mapping[str, Any], *models: Path) -> list[Path]:
    """List the files of these models, and those that the flags name."""
    from onnx_inlay.artifact.publishing import files_of
    from onnx_inlay.compiler.user_metric import metric_files
    from onnx_inlay.feeds.given import paths_in
    from onnx_inlay.feeds.raw import files_in
    from onnx_inlay.formats.source import Source

    read = [*paths_in(keywords["inputs"]), *metric_files(keywords["metric"]), *config_files()]
    for model in filter(None, [*models, keywords.get("reference")]):
        read.append(model)
        with contextlib.suppress(ModelError):  # the command itself will say so
            read += model.iterdir() if model.is_dir() else files_of(Source.from_file(model))
    for folder in filter(None, [keywords.get("captured"), keywords.get("save_feeds")]):
        read += files_in(folder)
    return read


@contextlib.contextmanager
def reporting_failure(
    html: Path | None, keywords: Mapping[str, Any], *models: Path
) -> Iterator[None]:
    """Check the page's path. If the block fails, write that there, so that no old verdict stays."""
    if html is None:
        yield
        return
    from onnx_inlay.artifact.overwriting import refuse_overwriting
    from onnx_inlay.report.page import failure_page

    refuse_overwriting(html, files_read(keywords, *models))
    _refuse_all_but_a_page(html)
    try:
        yield
    except InlayError as error:
        plan = error.plan if isinstance(error, CompileError) else None
        try:
            write_page(html, failure_page(models[0].name, str(error), plan))
        except OutputError as unwritten:
            say(f"warning: {unwritten}")
        raise


def write_page(path: Path, page: str) -> None:
    from onnx_inlay.artifact.publishing import staged

    _refuse_all_but_a_page(path)
    with staged(path) as waiting:
        waiting.write_text(page, encoding="utf-8", errors="backslashreplace")
    say(f"wrote {path}")


def _refuse_all_but_a_page(path: Path) -> None:
    if not path.is_file() or path.suffix.lower() in (".html", ".htm"):
        return
    with path.open("rb") as file:
        if file.read(len(_OPENING)) not in (b"", _OPENING):
            raise OutputError(f"{path} is not a page, and would be replaced. Give --html another.")
