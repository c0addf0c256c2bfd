"""`SessionOptions` as plain values, which can be compared, hashed and sent to another process."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import onnxruntime as ort

from onnx_inlay.ort.sessions import ONLY_FATAL, StockSession
from onnx_inlay.runtime import config_entries

_LEVEL = "graph_optimization_level"
_GRAPH_CHANGING_PROPERTIES = (_LEVEL, "use_deterministic_compute")


class Settings(NamedTuple):
    properties: dict[str, Any]
    entries: dict[str, str]
    dims: Sequence[tuple[str, str, int]] = ()
    """The name, denotation and size of each free dimension that is fixed."""

    @classmethod
    def of(cls, options: Any) -> Self:
        names = [
            n for n, member in vars(ort.SessionOptions).items() if isinstance(member, property)
        ]
        values = {name: getattr(options or ort.SessionOptions(), name) for name in names}
        found = ((name, entry(options, name)) for name in (config_entries.KNOWN if options else ()))
        return cls(
            {name: getattr(value, "value", value) for name, value in values.items()},
            {name: value for name, value in found if value},
        )

    @property
    def level(self) -> int:
        return int(self.properties[_LEVEL])

    @property
    def has_own_arena(self) -> bool:
        shared = self.entries.get("session.use_env_allocators") == "1"
        return self.properties["enable_cpu_mem_arena"] and not shared

    @property
    def is_parallel(self) -> bool:
        return bool(self.properties["execution_mode"] == ort.ExecutionMode.ORT_PARALLEL.value)

    @property
    def has_threads(self) -> bool:
        return self.is_parallel or self.properties["intra_op_num_threads"] != 1

    def graph_changing(self) -> Self:
        return self._replace(
            properties={name: self.properties[name] for name in _GRAPH_CHANGING_PROPERTIES},
            entries={
                n: value for n, value in self.entries.items() if n in config_entries.GRAPH_CHANGING
            },
        )

    def options(self) -> Any:
        options = ort.SessionOptions()
        for name, value in self.properties.items():
            setattr(options, name, type(getattr(options, name))(value))
        for name, value in self.entries.items():
            options.add_session_config_entry(name, value)
        for name, denotation, size in self.dims:
            if name:
                options.add_free_dimension_override_by_name(name, size)
            else:
                options.add_free_dimension_override_by_denotation(denotation, size)
        return options


class Packing(NamedTuple):
    """All of a caller's choices that an entry of the packed cache depends on."""

    settings: Settings
    disabled_optimizers: Sequence[str]
    exact: bool

    def differences(self) -> list[str]:
        """The choices that are not the defaults, for people."""
        properties, entries, dims = self.settings
        usual = Settings.of(None).properties
        changed = {name: value for name, value in properties.items() if value != usual[name]}
        found = [] if self.exact else ["exact=False"]
        found += (f"{name}={value}" for name, value in (changed | entries).items())
        found += (f"{name or denotation}={size}" for name, denotation, size in dims)
        return found + [f"without {name}" for name in self.disabled_optimizers]

    def open(self, model: str | bytes, options: Any) -> Any:
        options.log_severity_level = ONLY_FATAL
        return StockSession(
            model,
            options,
            disabled_optimizers=self.disabled_optimizers,
            enable_fallback=False,
            read_config_from_model=False,
        )


def entry(options: Any, name: str) -> str | None:
    try:
        return None if options is None else str(options.get_session_config_entry(name))
    except RuntimeError:
        return None
