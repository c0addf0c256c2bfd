from pathlib import Path
from typing import Annotated

import typer

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import progress, say, show_json


def explain(
    model: options.Model,
    soc: Annotated[str | None, options.SOC] = None,
    dim: options.Dims = None,
    shape: options.Shapes = None,
    inputs: options.Feeds = None,
    cpu: options.Pins = None,
    max_partitions: options.MaxPartitions = None,
    keep_idle: options.KeepIdle = False,
    timeout: options.Timeout = 600,
    node: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Tell all about these nodes.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")
    ] = None,
    annotate: Annotated[
        Path | None, typer.Option(metavar="OUT.onnx", help="Write the graph with notes for Netron.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show where every node goes, why, and what to change.

    A source model is planned without building it. An artifact shows its stored plan.

    Example: inlay explain model.onnx --soc SM8750 --html report.html
    """
    from onnx_inlay.formats.artifact import stored_plan
    from onnx_inlay.formats.source import Source
    from onnx_inlay.formats.writer import files_of, refuse_overwriting, staged
    from onnx_inlay.report import text

    dims, shapes = options.parse_dims(dim), options.parse_shapes(shape)
    source = Source.from_file(model)
    stored = stored_plan(source)
    for output in filter(None, [html, annotate]):
        refuse_overwriting(output, [*files_of(source), *(inputs or ())])
    if stored:
        if any([soc, dim, shape, inputs, cpu, max_partitions is not None, keep_idle]):
            say(f"warning: {model} is compiled already, so the planning flags do nothing")
        plan = inlay.Plan.from_json(stored, source.name)
    elif soc is None:
        raise typer.BadParameter("a source model needs a chip, such as SM8750", param_hint="--soc")
    else:
        with progress() as report:
            plan = inlay.plan(
                model,
                inlay.Qnn(soc),
                dims=dims,
                shapes=shapes,
                inputs=inputs,
                cpu=cpu or (),
                max_partitions=max_partitions,
                keep_idle=keep_idle,
                timeout=timeout,
                progress=report,
            )
    if html:
        from onnx_inlay.report.page import page

        with staged(html) as path:
            path.write_text(page(plan), encoding="utf-8", errors="backslashreplace")
        say(f"wrote {html}")
    if annotate:
        from onnx_inlay.report.annotate import annotate as write_annotated

        write_annotated(source, plan, annotate)
        say(f"wrote {annotate}")
    if as_json:
        show_json(plan.to_dict())
    else:
        print(text.stories(plan, node) if node else text.overview(plan))
