import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import say, show, show_json
from onnx_inlay.cli.progress import progress

if TYPE_CHECKING:
    from onnx_inlay.artifact.plan import Verification


@click.command()
@click.argument("artifact", type=options.PATH)
@click.option(
    "--source", type=options.PATH, required=True, metavar="MODEL", help="What it was compiled from."
)
@options.feeds
@options.reference
@options.min_snr
@options.metric
@options.min_metric
@click.option(
    "--save-feeds",
    type=options.PATH,
    metavar="DIR",
    help="Write raw feeds for a program on a device, and run nothing.",
)
@click.option(
    "--captured", type=options.PATH, metavar="DIR", help="Judge the outputs that it wrote there."
)
@click.option(
    "--html", type=options.OUTPUT_FILE, metavar="FILE", help="Write a self-contained page."
)
@options.timeout
@options.as_json
@options.verbose
def verify(artifact: Path, source: Path, html: Path | None, as_json: bool, **keywords: Any) -> None:
    """Check an artifact against its source: here, or by what a device made of it.

    Example: inlay verify out/model.onnx --source model.onnx --inputs sample.npz
    """
    from onnx_inlay.llm.config import first_model
    from onnx_inlay.report.text import verification

    artifact = first_model(artifact)
    if html:
        _refuse_an_input(html, artifact, source, keywords)
    if keywords["captured"] and keywords["inputs"]:
        say("warning: --captured judges the feeds in its folder, so --inputs does nothing")
    with progress() as report:
        found = inlay.verify(artifact, source, progress=report, **keywords)
    if html:
        _write_page(html, artifact, found)
    if as_json:
        show_json(found.to_dict())
    elif folder := keywords["save_feeds"]:
        show(f"Nothing ran: {found.reason}. Then pass --captured {folder}.")
    else:
        print(verification(found))
    sys.exit(1 if found.status == "failed" else 0)


def _refuse_an_input(html: Path, artifact: Path, source: Path, keywords: dict[str, Any]) -> None:
    from onnx_inlay.artifact.overwriting import refuse_overwriting
    from onnx_inlay.artifact.publishing import files_of
    from onnx_inlay.compiler.user_metric import metric_files
    from onnx_inlay.feeds.given import paths_in
    from onnx_inlay.feeds.raw import files_in
    from onnx_inlay.formats.source import Source
    from onnx_inlay.llm.config import first_model

    models = filter(None, [artifact, first_model(source), keywords["reference"]])
    read = [file for model in models for file in files_of(Source.from_file(model))]
    read += [*source.iterdir(), *artifact.parent.glob("*.json")] if source.is_dir() else []
    read += [*paths_in(keywords["inputs"]), *metric_files(keywords["metric"])]
    for folder in filter(None, [keywords["captured"], keywords["save_feeds"]]):
        read += files_in(folder)
    refuse_overwriting(html, read)


def _write_page(html: Path, artifact: Path, found: "Verification") -> None:
    """The artifact's own, with this result in place of its compile's."""
    from onnx_inlay.artifact.publishing import staged
    from onnx_inlay.artifact.stored import stored_variants
    from onnx_inlay.report.page import page

    plan = replace(stored_variants(artifact)[0].plan, verification=found)
    with staged(html) as path:
        path.write_text(page(plan), encoding="utf-8", errors="backslashreplace")
    say(f"wrote {html}")
