from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.grouped_help import GroupedHelp
from onnx_inlay.cli.output import say, show_json
from onnx_inlay.cli.pages import files_read, write_page
from onnx_inlay.cli.progress import progress


@click.command(cls=GroupedHelp)
@options.model
@options.soc
@options.planning
@options.speed("off")
@click.option("--node", multiple=True, metavar="GLOB", help="Tell all about these nodes.")
@click.option("--all", "whole", is_flag=True, help="Cut nothing short.")
@click.option("--profile", type=options.PATH, metavar="FILE.csv", help="Show a run's time by node.")
@options.html
@click.option(
    "--annotate", type=options.OUTPUT_FILE, metavar="OUT.onnx", help="Write notes for Netron."
)
@options.as_json
@options.verbose
def explain(
    model: Path,
    soc: str | None,
    node: tuple[str, ...],
    whole: bool,
    profile: Path | None,
    html: Path | None,
    annotate: Path | None,
    as_json: bool,
    **planning: Any,
) -> None:
    """Show where every node goes, why, and what to change.

    A source model is planned without building it. An artifact shows its stored plan.

    Example: inlay explain model.onnx --soc SM8750 --html report.html
    """
    from onnx_inlay.artifact.manifest import stored_plan
    from onnx_inlay.artifact.overwriting import check_outputs, protecting
    from onnx_inlay.artifact.stored import stored_bytes
    from onnx_inlay.formats.source import Source
    from onnx_inlay.report import text
    from onnx_inlay.report.profile import node_times

    source = Source.from_file(
        model / "model.onnx" if (model / "genai_config.json").is_file() else model
    )
    stored = stored_plan(source)
    read = [*files_read(planning, model), *filter(None, [profile])]
    click.get_current_context().with_resource(protecting(read))
    check_outputs(html, annotate)
    if stored:
        source_of = click.get_current_context().get_parameter_source
        if any(source_of(flag) is ParameterSource.COMMANDLINE for flag in ("soc", *planning)):
            say(f"warning: {model} is compiled already, so the planning flags do nothing")
        plan = inlay.Plan.from_json(stored, source.name)
    elif profile:
        raise click.UsageError("--profile goes with the artifact that was profiled")
    else:
        target = inlay.Qnn(options.chip_or_own(soc), planning.pop("options"))
        with progress() as report:
            plan = inlay.plan(model, target, progress=report, **planning)
    times = node_times(plan, profile) if profile else []
    size_bytes = stored_bytes(Path(source.given)) if stored else None
    if html:
        from onnx_inlay.report.page import page

        write_page(html, page(plan, size_bytes))
    if annotate:
        from onnx_inlay.report.annotate import annotate as write_annotated

        write_annotated(source, plan, annotate)
        say(f"wrote {annotate}")
    if as_json:
        show_json(plan.to_dict() | ({"profile": [*map(asdict, times)]} if profile else {}))
    elif profile:
        print(text.profile(times, whole=whole))
    else:
        print(text.stories(plan, node) if node else text.overview(plan, size_bytes, whole=whole))
