from pathlib import Path
from typing import Any

import click

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.config import config_files
from onnx_inlay.cli.grouped_help import GroupedHelp
from onnx_inlay.cli.output import show, show_json
from onnx_inlay.cli.pages import reporting_failure, write_page
from onnx_inlay.cli.progress import progress
from onnx_inlay.isolation import start_ahead


@click.command(cls=GroupedHelp)
@options.model
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),  # as text, which keeps the slash of "out/"
    metavar="OUT.onnx",
    required=True,
    help="The artifact, with side files beside it. For a genai folder, a folder.",
)
@options.soc
@options.planning
@options.speed("tune")
@click.option(
    "--no-verify",
    "verify",
    flag_value=False,
    default=True,
    help="Skip the comparison with the CPU.",
)
@options.ranges
@click.option(
    "--effort",
    type=click.Choice(["quick", "normal", "thorough"]),
    default="normal",
    help="How much the emulator may do. Default: normal.",
)
@click.option("--min-share", type=float, metavar="0.99", help="Fail if the NPU takes less compute.")
@click.option("--require-verified", is_flag=True, help="Fail unless the status is `verified`.")
@click.option("--strict", is_flag=True, help="Fail instead of repairing.")
@click.option(
    "--save-failures", type=options.PATH, metavar="DIR", help="Write minimal failing models."
)
@options.reference
@click.option("--share-weights", is_flag=True, help="Variants use one set of NPU weights.")
@click.option("--embed", is_flag=True, help="Write one file, with no side files.")
@click.option(
    "--save-graph",
    type=options.OUTPUT_FILE,
    metavar="FILE.onnx",
    help="Write the model as built, for the CPU.",
)
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Build N pieces at once.")
@options.html
@options.as_json
@options.verbose
def compile(
    model: Path, output: str, soc: str | None, html: Path | None, as_json: bool, **keywords: Any
) -> None:
    """Divide a model between the NPU and the CPU, and verify it.

    Example: inlay compile model.onnx -o out/model.onnx --soc SM8750 --inputs sample.npz
    """
    start_ahead("onnx_inlay.targets.qnn")
    start_ahead("onnx_inlay.compiler.prepare.passes")
    start_ahead("onnx_inlay.targets.qnn")
    from onnx_inlay.artifact.overwriting import check_outputs, protecting
    from onnx_inlay.artifact.stored import stored_bytes
    from onnx_inlay.llm.config import first_model
    from onnx_inlay.report.text import overview

    if html:
        check_outputs(html, Path(output), keywords["save_graph"])
    with protecting(config_files()), reporting_failure(html, keywords, model), progress() as report:
        target = inlay.Qnn(options.chip_or_own(soc), keywords.pop("options"))
        plan = inlay.compile(model, output, target, progress=report, **keywords)
    size_bytes = stored_bytes(first_model(Path(output)))
    if html:
        from onnx_inlay.report.page import page

        write_page(html, page(plan, size_bytes))
    if as_json:
        show_json(plan.to_dict())
    else:
        print(overview(plan, size_bytes, short=True), end="\n\n")
        show(f"Wrote {output}. `inlay explain --all` on it shows the whole plan.")
