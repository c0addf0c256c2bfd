import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import say, show, show_json
from onnx_inlay.cli.pages import reporting_failure, write_page
from onnx_inlay.cli.progress import progress

if TYPE_CHECKING:
    from onnx_inlay.artifact.plan import Plan, Verification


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
@options.html
@options.timeout
@options.as_json
@options.verbose
def verify(artifact: Path, source: Path, html: Path | None, as_json: bool, **keywords: Any) -> None:
    """Check an artifact against its source: here, or by what a device made of it.

    Example: inlay verify out/model.onnx --source model.onnx --inputs sample.npz
    """
    from onnx_inlay.artifact.stored import stored_bytes
    from onnx_inlay.llm.config import first_model
    from onnx_inlay.report import advice, text

    if html and keywords["save_feeds"]:
        raise click.UsageError("--save-feeds runs nothing, so give --html with --captured")
    if keywords["captured"] and keywords["inputs"]:
        say("warning: --captured judges the feeds in its folder, so --inputs does nothing")
    with reporting_failure(html, keywords, artifact, source), progress() as report:
        found = inlay.verify(artifact, source, progress=report, **keywords)
    plan = _with_result(first_model(artifact), found)
    if html:
        from onnx_inlay.report.page import page

        write_page(html, page(plan, stored_bytes(first_model(artifact))))
    if as_json:
        show_json(found.to_dict())
    elif folder := keywords["save_feeds"]:
        show(f"Nothing ran: {found.reason}. Then pass --captured {folder}.")
    else:
        print(text.verification(found, advice.next_step(plan)))
    sys.exit(1 if found.status == "failed" else 0)


def _with_result(artifact: Path, found: "Verification") -> "Plan":
    """Give the artifact's plan, with this result in place of all that its compile found."""
    from onnx_inlay.artifact.stored import stored_variants

    plan = stored_variants(artifact)[0].plan
    files = [artifact.name, *(each.file for each in plan.variants[1:])]
    variants = [
        replace(each, status=found.files.get(str(file)), snr_db=None, verification=None)
        for each, file in zip(plan.variants, files, strict=False)
    ]
    chat = plan.chat and replace(plan.chat, quality=None)
    return replace(plan, verification=found, variants=variants, chat=chat)
