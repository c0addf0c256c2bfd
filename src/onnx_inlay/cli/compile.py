from pathlib import Path
from typing import Annotated

import typer

import onnx_inlay as inlay
from onnx_inlay.cli import options
from onnx_inlay.cli.output import progress, show, show_json


def compile(
    model: options.Model,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="Side files go beside it.")
    ],
    soc: Annotated[str, options.SOC],
    dim: options.Dims = None,
    shape: options.Shapes = None,
    inputs: options.Feeds = None,
    cpu: options.Pins = None,
    max_partitions: options.MaxPartitions = None,
    keep_idle: options.KeepIdle = False,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skip the comparison.")] = False,
    min_snr: Annotated[
        float | None, typer.Option(metavar="DB", help="Demand this of every output, in decibels.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail instead of repairing.")] = False,
    save_failures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each fault's minimal model here.")
    ] = None,
    timeout: options.Timeout = 600,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Build this many pieces at once.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Divide a model between the NPU and the CPU, verify it, and save it.

    Example: inlay compile model.onnx -o out/model.onnx --soc SM8750 --dim batch_size=1
    """
    from onnx_inlay.report.text import overview

    dims, shapes = options.parse_dims(dim), options.parse_shapes(shape)
    with progress() as report:
        plan = inlay.compile(
            model,
            output,
            inlay.Qnn(soc),
            dims=dims,
            shapes=shapes,
            inputs=inputs,
            cpu=cpu or (),
            max_partitions=max_partitions,
            keep_idle=keep_idle,
            verify=not no_verify,
            min_snr=min_snr,
            strict=strict,
            save_failures=save_failures,
            timeout=timeout,
            jobs=jobs,
            progress=report,
        )
    if as_json:
        show_json(plan.to_dict())
    else:
        print(overview(plan, short=True), end="\n\n")
        show(f"Wrote {output}. `inlay explain` on it shows the whole plan.")
