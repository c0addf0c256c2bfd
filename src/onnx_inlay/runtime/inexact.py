"""An entry for `exact=False`: forms that load sooner, where they are as fast and as right."""

import functools
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_inlay.feeds.seeded import SEEDED, candidate_feeds
from onnx_inlay.formats import schema
from onnx_inlay.formats.elements import FLOAT
from onnx_inlay.formats.schema import ModelProto
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.sessions import (
    NO_OPTIMISATION,
    WEIGHTS_FOLDER,
    open_stock,
    quiet_options,
    signature,
)
from onnx_inlay.runtime.options import configured
from onnx_inlay.runtime.pointwise import as_convolutions
from onnx_inlay.runtime.routes import PACKED_MODEL, Route
from onnx_inlay.runtime.settings import Packing

_EXTENDED = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
_NCHWC = "com.microsoft.nchwc"
_LEAST_DB = 90
_SMALLEST_MATRIX = 1 << 14
"""Elements. Packing a smaller one takes no time."""
_LARGEST_TIMED_SIDE, _TIMED_ROWS, _TIMED_RUNS = 4096, 32, 15
_MOST_SLOWDOWN = 1.25
"""Wide enough that a busy machine does not decide."""


class NoGainError(Exception):
    """The exact entry is to be built instead."""


def pack(
    route: Route,
    packing: Packing,
    folder: Path,
    save: Callable[[Route, Packing, Path], dict[str, Any]],
) -> dict[str, Any]:
    """`save` writes an entry for a route."""
    if route.level is not None or packing.settings.level <= _EXTENDED.value:
        raise NoGainError  # the NCHWc pass would not run
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as name:
            data = save(_rewritten(route, packing, Path(name)), packing, folder)
        if "refusal" in data or not _agrees(route, packing, folder / PACKED_MODEL):
            raise NoGainError
    except Exception as error:  # whatever it was, the exact form may still work
        raise NoGainError from error
    return data


def _rewritten(route: Route, packing: Packing, scratch: Path) -> Route:
    """Fusions come first, so that the model keeps them."""
    saving = {"session.optimized_model_external_initializers_file_name": "weights"}
    options = configured(packing.settings.options(), {**route.entries, **saving}, _EXTENDED)
    configured(options, {"session.disable_prepacking": "1"})
    options.optimized_model_filepath = str(scratch / "fused.onnx")
    packing.open(route.model, options)
    skeleton = Source.from_file(scratch / "fused.onnx").skeleton()
    model = schema.parse(skeleton.model)
    if not as_convolutions(model, functools.cache(functools.partial(_pays, scratch))):
        raise NoGainError
    entries = {WEIGHTS_FOLDER: str(skeleton.folder)}
    return route._replace(model=model.SerializeToString(), entries=entries)


def _pays(scratch: Path, rows: int, columns: int) -> bool:
    """Has this CPU an NCHWc kernel for the product, and is that about as fast?"""
    if rows * columns < _SMALLEST_MATRIX:
        return False
    rows, columns = (min(side, _LARGEST_TIMED_SIDE + side % 16) for side in (rows, columns))
    model = _lone_product(rows, columns)
    exact = _on_one_thread(model, None)
    as_convolutions(model, lambda *_: True)
    other = _on_one_thread(model, saved := scratch / "trial.onnx")
    if all(node.domain != _NCHWC for node in schema.parse(saved.read_bytes()).graph.node):
        return False
    feed = {"x": np.ones((_TIMED_ROWS, rows), np.float32)}
    times = [[_seconds(session, feed) for session in (exact, other)] for _ in range(_TIMED_RUNS)]
    fastest = np.min(times, axis=0)
    return bool(fastest[1] <= _MOST_SLOWDOWN * fastest[0])


def _lone_product(rows: int, columns: int) -> ModelProto:
    model = ModelProto(ir_version=8, opset_import=[{"version": 17}])
    model.graph.input.append(schema.tensor_info("x", FLOAT, (None, rows)))
    model.graph.output.append(schema.tensor_info("y", FLOAT, (None, columns)))
    model.graph.initializer.append(schema.make_tensor("w", np.ones((rows, columns), np.float32)))
    model.graph.node.append(schema.make_node("MatMul", ["x", "w"], ["y"]))
    return model


def _on_one_thread(model: ModelProto, saved: Path | None) -> Any:
    options = quiet_options()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(saved or "")
    return open_stock(model.SerializeToString(), options)


def _seconds(session: Any, feed: dict[str, Any]) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start


def _agrees(route: Route, packing: Packing, entry: Path) -> bool:
    """On the first seeded feed that the source runs on. Without one, nothing shows that it does."""
    assert isinstance(route.model, bytes)
    source = packing.open(route.model, configured(packing.settings.options(), route.entries))
    ours = packing.open(str(entry), configured(packing.settings.options(), {}, NO_OPTIMISATION))
    shapes = {value.name: tuple(value.shape) for value in source.get_inputs() if value.shape}
    for label, feed in islice(candidate_feeds(schema.parse(route.model), shapes), 8):
        try:
            expected = source.run(None, feed) if label.startswith(SEEDED) else None
        except Exception:
            continue
        if expected is not None:
            alike = signature(ours) == signature(source)
            return alike and all(map(_is_close, expected, ours.run(None, feed)))
    return False


def _is_close(expected: Any, actual: Any) -> bool:
    if not (isinstance(expected, np.ndarray) and expected.dtype.kind == "f"):
        return np.array_equal(expected, actual)
    signal, noise = (np.square(x, dtype=np.float64).sum() for x in (expected, expected - actual))
    return expected.shape == actual.shape and bool(noise <= signal / 10 ** (_LEAST_DB / 10))
