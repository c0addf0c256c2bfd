"""Read and copy a caller's `SessionOptions`, which Python offers no direct way to do."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnx_inlay.forking import ForkSafeLock
from onnx_inlay.formats import numbers as pb
from onnx_inlay.formats.elements import BOOL
from onnx_inlay.formats.wire import encode
from onnx_inlay.ort.errors import is_ort_error
from onnx_inlay.ort.sessions import NO_OPTIMISATION, ONLY_FATAL, WEIGHTS_FOLDER
from onnx_inlay.runtime import config_entries
from onnx_inlay.runtime.settings import Settings, entry
from onnx_inlay.runtime.summary import Summary

if TYPE_CHECKING:
    from onnx_inlay.formats.outline import Weight

_lending = ForkSafeLock()
_UINT8, _MARK = 2, 0xA5


class CallerOptions(NamedTuple):
    original: Any
    settings: Settings
    supplies_weights: bool
    """Through `add_initializer` or one of its kind."""

    @classmethod
    def read(cls, options: Any, summary: Summary) -> Self:
        if options is None:
            return cls(None, Settings.of(None), False)
        with _lending:
            settings = Settings.of(options)
        if (dims := _probe(copy_of(options), summary)) is None:
            return cls(options, settings, True)
        return cls(options, settings._replace(dims=dims), False)

    @property
    def has_providers(self) -> bool:
        return self.original is not None and bool(self.original.has_providers())

    def copy(self) -> Any:
        """All but the providers and custom ops, which only the original holds."""
        return ort.SessionOptions() if self.original is None else copy_of(self.original)


def copy_of(options: Any) -> Any:
    """A session hands out a copy of its options, even before it is initialised."""
    as_onnx = (
        {config_entries.MODEL_FORMAT: "ONNX"}
        if entry(options, config_entries.MODEL_FORMAT) == "ORT"
        else {}
    )
    # The holder's profile would be named by the time, and could replace that of a real session.
    with lent(options, as_onnx), lent_property(options, "enable_profiling", False) as profiles:
        copy = native.InferenceSession(options, _model([]), False, False).session_options
    copy.enable_profiling = profiles
    return copy


@contextlib.contextmanager
def lent_property(options: Any, name: str, value: object) -> Iterator[Any]:
    """Change a property of the options for a moment, and give the value that it had."""
    with _lending:
        before = getattr(options, name)
        setattr(options, name, value)
        try:
            yield before
        finally:
            setattr(options, name, before)


@contextlib.contextmanager
def lent(options: Any, changes: Mapping[str, str], level: Any = None) -> Iterator[Any]:
    """Change options for a moment. An entry cannot be removed, but an empty one counts as unset."""
    with _lending:
        before = {name: entry(options, name) or "" for name in changes}
        level_before = options.graph_optimization_level
        try:
            yield configured(options, changes, level)
        finally:
            configured(options, before, level_before)


def configured(options: Any, changes: Mapping[str, str], level: Any = None) -> Any:
    for name, value in changes.items():
        if entry(options, name) != value:  # overwriting an entry logs a warning
            options.add_session_config_entry(name, value)
    if level is not None:
        options.graph_optimization_level = level
    return options


def _probe(options: Any, summary: Summary) -> list[tuple[str, str, int]] | None:
    """Learn what has no getter from its effect on a stand-in with the model's names.

    Returns the free dimensions that the options fix, or None if they supply any weight.
    """
    free_dims = sorted({(name, denotation) for name, denotation in summary.free_dims})
    names = sorted(set(summary.initializers))
    graph = [encode(pb.Graph.INPUT, _input(index, *dim)) for index, dim in enumerate(free_dims)]
    for name in names:
        graph.append(encode(pb.Graph.INITIALIZER, _scalar(name).holding(bytes([_MARK]))))
        graph.append(encode(pb.Graph.OUTPUT, encode(pb.ValueInfo.NAME, name)))
    # Files given in memory make ONNX Runtime refuse any other. Even a frozen app has this one.
    any_file = Path(native.__file__).resolve()
    graph.append(encode(pb.Graph.INITIALIZER, _scalar("inlay:file").at(any_file.name, 0)))
    graph.append(encode(pb.Graph.OUTPUT, encode(pb.ValueInfo.NAME, "inlay:file")))

    options.enable_profiling, options.optimized_model_filepath = False, ""
    options.log_severity_level = ONLY_FATAL
    if entry(options, "session.intra_op_thread_affinities") is None:
        options.intra_op_num_threads = 1
    undone = ("session.disable_cpu_ep_fallback", "session.compile_only", "ep.context_enable")
    changes = {name: "0" for name in undone if entry(options, name)}
    configured(options, {**changes, WEIGHTS_FOLDER: str(any_file.parent)}, NO_OPTIMISATION)
    try:
        session = native.InferenceSession(options, _model(graph), False, False)
        session.initialize_session([], [], set())
        if names and any(v.tobytes() != bytes([_MARK]) for v in session.run(names, {}, None)):
            return None
    except Exception as error:
        if not is_ort_error(error):
            raise
        return None
    sizes = [value.shape[0] for value in session.inputs_meta]
    return [(*dim, n) for dim, n in zip(free_dims, sizes, strict=True) if isinstance(n, int)]


def _scalar(name: str) -> "Weight":
    from onnx_inlay.formats.outline import Weight  # a warm load with no options never needs it

    header = encode(pb.Tensor.NAME, name) + encode(pb.Tensor.DATA_TYPE, _UINT8)
    return Weight(header, _UINT8, None, 0, 1, 0)


def _input(index: int, name: str, denotation: str) -> bytes:
    dim = encode(pb.Dimension.PARAM, name or None) + encode(pb.Dimension.DENOTATION, denotation)
    shape = encode(pb.TensorType.SHAPE, encode(pb.Shape.DIM, dim))
    tensor = encode(pb.Type.TENSOR, encode(pb.TensorType.ELEMENT, BOOL) + shape)
    return encode(pb.ValueInfo.NAME, f"inlay:dim{index}") + encode(pb.ValueInfo.TYPE, tensor)


def _model(graph: list[bytes]) -> bytes:
    opset = encode(pb.Model.OPSET_IMPORT, encode(pb.Pair.VALUE, 17))
    return encode(pb.Model.IR_VERSION, 8) + encode(pb.Model.GRAPH, b"".join(graph)) + opset
