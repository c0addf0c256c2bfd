"""Both of the product's jobs, on models made on the spot."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnx_inlay.api import compile as compile_model
from onnx_inlay.diagnostics import sample_models
from onnx_inlay.errors import TargetError
from onnx_inlay.isolation import ChildError, call_in_child
from onnx_inlay.measure.comparison import Loading, measure
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import Feed, open_stock, run_feeds
from onnx_inlay.report import phrases, text
from onnx_inlay.targets.protocol import Target

_PATIENCE = 60


def cut_cleanly(folder: Path, target: Target) -> Iterator[str]:
    yield f"1. Cut cleanly: LPBQ weights around attention, for {target.soc}"
    try:
        target.sdk_version  # noqa: B018 (raises if the plugin is missing)
    except TargetError as error:
        yield f"   Skipped: {error}"
        return
    feed = sample_models.write_attention(source := folder / "attention.onnx")
    (expected,) = run_feeds(open_stock(source), [feed])
    yield f"   The stock plugin: {_try(target, source, feed, expected)}"
    artifact = folder / "compiled" / source.name
    for flags, rewrite in ((" --no-rewrite", False), ("", True)):
        plan = compile_model(source, artifact, target, inputs=feed, rewrite=rewrite, cache=folder)
        yield f"   inlay compile{flags}:"
        yield from (f"     {line}" for line in text.overview(plan, short=True).splitlines() if line)
        yield f"   The artifact, on stock ONNX Runtime: {_try(target, artifact, feed, expected)}"


def load_in_place(folder: Path) -> Iterator[str]:
    feed = sample_models.write_dense(model := folder / "dense.onnx", layers=24, width=1024)
    yield f"2. Load in place: a model of {phrases.size(model.stat().st_size)}, in fresh processes"
    ways = {
        "onnxruntime.InferenceSession": Loading(),
        "onnx_inlay.InferenceSession": Loading({"cache": str(folder)}),
    }
    results = measure(model, feed, ways, loads=1, turns=0)
    for name, result in results.items():
        memory = phrases.size(result.private_growth)
        yield f"   {name:<30}{memory:>10} of private memory, loaded in {result.load_seconds:.2f} s"
    stock, ours = results.values()
    yield f"   Their outputs {'are bit-equal' if stock.checksums == ours.checksums else 'DIFFER'}."


def _try(target: Target, model: Path, feed: Feed, expected: Feed) -> str:
    try:
        (outputs,) = call_in_child(target.run, model, [feed], timeout=_PATIENCE)
    except ChildError as error:
        return f"fails: {plain_message(error)}"
    ((name, right),) = expected.items()
    with np.errstate(divide="ignore"):
        snr_db = 10 * np.log10(np.square(right).sum() / np.square(outputs[name] - right).sum())
    return f"runs, with {phrases.decibels(snr_db)} against the CPU"
