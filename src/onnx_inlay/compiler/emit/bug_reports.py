"""Save a minimal failing model with its inputs, ready for a bug report."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from onnx_inlay.artifact.plan import Repair
from onnx_inlay.artifact.publishing import staged
from onnx_inlay.compiler.ir.pieces import Piece
from onnx_inlay.feeds.files import write_feed
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import write_weights
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.targets.protocol import Target


def save_failure(
    folder: Path, repair: Repair, culprit: Piece, feeds: Sequence[Feed], target: Target
) -> None:
    skeleton = culprit.skeleton
    stem = f"failure-{culprit.digest[:8]}"
    with staged(folder / f"{stem}.onnx") as model:
        source = Source.from_buffer(skeleton.model, skeleton.folder)
        model.write_bytes(write_weights(source, model.parent, stem)[0])
        for index, feed in enumerate(feeds):
            write_feed(model.with_name(f"{stem}-{index + 1}.npz" if index else f"{stem}.npz"), feed)
        account = [
            f"fault: {repair.fault}",
            f"nodes in the source: {repair.nodes!a}",
            f"target: {target.name}, {target.soc}, SDK {target.sdk_version}, {target.cache_key}",
            f"onnxruntime: {ort.__version__}",
        ]
        model.with_suffix(".txt").write_text("\n".join(account) + "\n", encoding="utf-8")
