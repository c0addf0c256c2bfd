from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnx_inlay.cli import options
from onnx_inlay.cli.output import native_output_aside, say, show, show_json
from onnx_inlay.cli.progress import progress

if TYPE_CHECKING:
    from onnx_inlay.measure.comparison import Measurement

_FORMAT = 1
_MOST_WORKERS = 256
"""One for each core of a large server. Their pipes still fit in the usual 1,024 descriptors."""


def _within_limit(_context: click.Context, _option: click.Parameter, workers: int) -> int:
    if workers > _MOST_WORKERS:
        raise click.BadParameter(
            f"{workers:,} is past the limit of {_MOST_WORKERS}. Measure fewer: "
            "each further worker adds the same memory."
        )
    return workers


@click.command()
@options.model
@options.one_feed
@click.option(
    "--workers",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    callback=_within_limit,
    help=f"Total the memory of N processes, up to {_MOST_WORKERS}.",
)
@options.as_json
def bench(model: Path, inputs: Path | None, workers: int, as_json: bool) -> None:
    """Measure memory, load time and latency beside stock ONNX Runtime.

    Example: inlay bench model.onnx --inputs sample.npz --workers 8
    """
    from onnx_inlay.measure import single_run
    from onnx_inlay.measure.comparison import Loading, measure

    caveat = _about_the_emulator(model)
    for line in caveat:
        say(line)
    with native_output_aside():
        label, feed, _, notes = single_run.run(model, inputs)
    for note in notes:
        say(f"note: {note}")
    with progress() as report:
        ways = {"stock": Loading(), "inlay": Loading({})}
        results = measure(model, feed, ways, workers=workers, progress=lambda s: report(s, 0, 1))
    stock, ours = results.values()
    equal = stock.checksums == ours.checksums
    if as_json:
        sides = {name: asdict(result) for name, result in results.items()}
        for side in sides.values():
            del side["checksums"]
        facts = {"model": model.name, "inputs": label, "workers": workers, "bit_equal": equal}
        facts["emulated"] = bool(caveat)
        show_json({"format": _FORMAT, **facts, **sides})
        return
    _table(stock, ours, workers)
    verdict = "are bit-equal" if equal else "differ"
    show(f"With {label}, the outputs {verdict}. The first load of each is not counted.")


def _about_the_emulator(model: Path) -> list[str]:
    """For an artifact that this machine would only emulate."""
    from onnx_inlay.artifact.manifest import stored_plan
    from onnx_inlay.artifact.plan import Plan
    from onnx_inlay.formats.source import Source
    from onnx_inlay.isolation import call_in_child
    from onnx_inlay.report import answers
    from onnx_inlay.targets import target_named

    stored = stored_plan(Source.from_file(model))
    if not (stored and (plan := Plan.from_json(stored, str(model))).npu_partitions):
        return []
    if call_in_child(target_named(plan.target.name, plan.target.soc).on_a_device, timeout=60):
        return []
    warning = "This machine has no NPU, and the emulator's times below mean nothing."
    return [warning, f"The NPU's time: {answers.time(plan)}"]


def _table(stock: "Measurement", ours: "Measurement", workers: int) -> None:
    show(f"{'MiB, private / peak':<28}{'stock':>18}{'inlay':>18}")
    for stage in stock.stages:
        sizes = (side.stages[stage].values() for side in (stock, ours))
        cells = (" / ".join(f"{size / 2**20:.1f}" for size in pair) for pair in sizes)
        show(f"  {stage:<26}" + "".join(f"{cell:>18}" for cell in cells))
    rows = {
        "private growth, MiB": (stock.private_growth, ours.private_growth, 2**-20),
        "load time, ms": (stock.load_seconds, ours.load_seconds, 1000),
        "latency, ms": (stock.latency_seconds, ours.latency_seconds, 1000),
        f"Pss of {workers} workers, MiB": (stock.workers_pss_bytes, ours.workers_pss_bytes, 2**-20),
    }
    for name, (theirs, mine, unit) in rows.items():
        if theirs and mine is not None:
            show(f"{name:<28}{theirs * unit:>18.2f}{mine * unit:>18.2f}{mine / theirs:>8.2f}x")
