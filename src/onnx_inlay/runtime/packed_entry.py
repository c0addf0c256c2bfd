"""Build an entry of the packed cache. This runs in a child process, where one can start."""

import shutil
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnx_inlay.formats import schema
from onnx_inlay.formats.outline import SPARSE
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.errors import is_ort_error, plain_message, wants_custom_ops
from onnx_inlay.ort.sessions import NO_OPTIMISATION, signature
from onnx_inlay.ort.versions import can_save_sparse_tensors
from onnx_inlay.runtime import routes
from onnx_inlay.runtime.options import configured
from onnx_inlay.runtime.routes import PACKED_MODEL, PACKED_WEIGHTS, Route
from onnx_inlay.runtime.settings import Packing

_SAVING = {
    "session.optimized_model_external_initializers_file_name": PACKED_WEIGHTS,
    "session.save_external_prepacked_constant_initializers": "1",
}


def pack(path: Path, base_dir: Path | None, packing: Packing, folder: Path) -> dict[str, Any]:
    """Returns the entry's layout, a refusal that holds for good, or that the exact entry will do.

    Passing faults are raised.
    """
    route = routes.from_files(Source.from_file(path, base_dir))
    if SPARSE in route.layout.copies and not can_save_sparse_tensors():
        return {"refusal": f"ONNX Runtime {ort.__version__} cannot save its sparse tensors"}
    if not packing.exact:
        from onnx_inlay.runtime import inexact

        try:
            return inexact.pack(route, packing, folder, _save)
        except inexact.NoGainError:
            return {"as_exact": True}
    return _save(route, packing, folder)


def _save(route: Route, packing: Packing, folder: Path) -> dict[str, Any]:
    settings = packing.settings
    level = settings.level if route.level is None else min(settings.level, route.level)
    options = configured(settings.options(), {**route.entries, **_SAVING})
    options.graph_optimization_level = ort.GraphOptimizationLevel(level)
    options.optimized_model_filepath = str(folder / PACKED_MODEL)
    try:
        expected = signature(packing.open(route.model, options))
    except Exception as error:
        if wants_custom_ops(error):
            return {"refusal": "the model has custom ops"}
        raise RuntimeError(plain_message(error)) from None
    try:
        _drop_gained_inputs(folder / PACKED_MODEL, {name for name, *_ in expected["inputs"]})
        options = configured(settings.options(), {}, NO_OPTIMISATION)
        if signature(packing.open(str(folder / PACKED_MODEL), options)) != expected:
            return {"refusal": "saving the model changes its inputs, outputs or metadata"}
    except Exception as error:
        if not is_ort_error(error) or shutil.disk_usage(folder).free < 1 << 20:
            raise RuntimeError(plain_message(error)) from None
        return {"refusal": f"the model does not survive saving: {plain_message(error)}"}
    saved = Source.from_file(folder / PACKED_MODEL).outline
    if any(weight.location not in (None, PACKED_WEIGHTS) for weight in saved.weights):
        return {"refusal": "the saved model still refers to the original's files"}
    external = [weight for weight in saved.weights if weight.location]
    inline = sum(weight.size for weight in saved.weights if not weight.location)
    return {
        "ranges": [span for w in external for span in w.packed or [(w.offset, w.size)]],
        "copies": {**saved.inline_bytes, "kept in the graph by ONNX Runtime": inline},
        "nodes": saved.nodes,
    }


def _drop_gained_inputs(path: Path, required: set[str]) -> None:
    """Before IR 4 every initializer is listed as an input, and stays so once it is folded away."""
    model = schema.parse(path.read_bytes())
    known = required | schema.initializer_names(model.graph)
    kept = [value for value in model.graph.input if value.name in known]
    if len(kept) < len(model.graph.input):
        del model.graph.input[:]
        model.graph.input.extend(kept)
        path.write_bytes(model.SerializeToString())
