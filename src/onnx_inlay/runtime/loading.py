"""Choose a route for a model: the packed cache, in place, or as stock would load it.

Two things happen only if the caller asks: a model that is off the disk or temporary is written to
a cache that outlasts it, and a model's own file is mapped.
"""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from onnx_inlay import memory
from onnx_inlay.errors import InputError, ModelError
from onnx_inlay.formats.source import Source, StrPath
from onnx_inlay.ort.errors import explain_refusal, is_ort_error, plain_message, wants_custom_ops
from onnx_inlay.ort.sessions import DISABLE_PREPACKING, WEIGHTS_FOLDER
from onnx_inlay.runtime import config_entries, routes
from onnx_inlay.runtime.options import CallerOptions, configured, lent
from onnx_inlay.runtime.packed_cache import NotCachedError, PackedCache
from onnx_inlay.runtime.routes import Layout, Observation, Route
from onnx_inlay.runtime.settings import Packing
from onnx_inlay.runtime.summary import Summary, summarise
from onnx_inlay.storage.media import is_in_memory, is_private_temporary, is_temporary
from onnx_inlay.storage.stamps import Stamp, file_digest, stamp
from onnx_inlay.storage.store import Store

# Azure's provider is in every stock build, and takes no node of an ordinary model.
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
_ATTEMPTS = 3
_reasons_told: set[str] = set()


class Request(NamedTuple):
    options: Any
    providers: Mapping[str, Mapping[str, str]]
    disabled_optimizers: Sequence[str]
    reads_model_options: bool
    cache: bool | StrPath | None
    prepack: bool
    exact: bool
    borrow: bool

    @property
    def maps_own_file(self) -> bool:
        """Overwriting a mapped file changes the answers or kills the process, so it is opt-in."""
        return self.cache is False


class Loaded(NamedTuple):
    summary: Summary
    caller: CallerOptions
    layout: Layout
    seen: Observation
    cache: str
    cache_reason: str | None
    custom_ops: bool
    entry: str | None
    """The model in the packed cache, if that was loaded."""
    entries_used: Sequence[Path]
    """The folder of that model's entry, after that of any entry which leads to it."""
    stamps: Mapping[Path, Stamp]
    """Of the model's own files."""

    def files_are_unchanged(self) -> bool:
        return all(file.exists() and stamp(file) == before for file, before in self.stamps.items())


Opener = Callable[[str | bytes, Any, bool], None]
"""Creates the session from a model and options. True means that the options name the providers."""


class Loader:
    def __init__(
        self, source: Source, request: Request, open_session: Opener, summary: Summary | None
    ) -> None:
        """`summary` is given for a buffer that was loaded before, and may be gone by now."""
        self._source, self._request, self._open_session = source, request, open_session
        self._store, self._no_store = _open_store(source, request.cache)
        self._private_before = memory.private_bytes()
        self._summary = summary or summarise(source, self._store)
        self._stamps = _stamps(source, self._summary)
        self._caller = CallerOptions.read(request.options, self._summary)
        self._entries = {} if request.prepack else {DISABLE_PREPACKING: "1"}
        self._custom_ops = False
        self._entry: str | None = None
        self._entries_used: list[Path] = []
        self._new_mappings: set[bytes] | None = None

    def load(self) -> Loaded:
        if self._summary.manifest is not None:
            return self._loaded(
                self._artifact(self._summary.manifest), "unused", "an artifact is compiled already"
            )
        if reason := self._needs_stock():
            return self._loaded(self._as_stock(reason), "unused", reason)
        try:
            return self._loaded(*self._packed(), None)
        except NotCachedError as error:
            reason = str(error)
        if self._source.path and not self._request.maps_own_file:
            layout = self._as_stock_or_copied(reason)
        else:
            layout = self._in_place_or_as_stock()
        expects_cache = self._request.cache or (self._request.cache is None and self._source.path)
        if expects_cache:
            _warn_once(self._source, reason)
        return self._loaded(layout, "unused", reason)

    def _loaded(self, layout: Layout, cache: str, reason: str | None) -> Loaded:
        origin = self._entry, self._entries_used, self._stamps
        self._source.forget()
        seen = Observation(memory.private_bytes() - self._private_before, self._new_mappings)
        return Loaded(
            self._summary, self._caller, layout, seen, cache, reason, self._custom_ops, *origin
        )

    def _needs_stock(self) -> str | None:
        settings = self._caller.settings
        if self._caller.supplies_weights:
            return "the options supply weights of their own"
        if settings.properties["optimized_model_filepath"] or (
            settings.entries.get("ep.context_enable") == "1"
        ):
            return "the options save a model, which must not depend on our layout"
        if self._request.reads_model_options and self._summary.has_own_options:
            return "the model's own options replace ours"
        return None

    def _packed(self) -> tuple[Layout, str]:
        if self._store is None:
            raise NotCachedError(self._no_store)
        others = (self._request.providers.keys() - _CPU_PROVIDERS) & {
            *ort.get_available_providers()
        }
        if others or self._caller.has_providers:
            raise NotCachedError("it serves only the CPU provider")
        settings = self._caller.settings
        if unfit := [name for name in config_entries.UNCACHEABLE if name in settings.entries]:
            raise NotCachedError(f"the options set {unfit[0]}")
        settings = settings._replace(entries=settings.entries | self._entries)
        off = sorted(self._request.disabled_optimizers)
        packing = Packing(settings.graph_changing(), off, self._request.exact)
        cache = PackedCache(self._store, self._source, self._summary, packing)
        for may_rebuild in (True, False):
            route, built = cache.route()
            try:
                layout = self._open(route)
            except Exception as error:  # damage, or eviction by another process a moment ago
                if not (is_ort_error(error) or isinstance(error, UnicodeError)):
                    raise
                if built or not (may_rebuild and cache.discard()):
                    raise NotCachedError(
                        f"its entry did not load: {plain_message(error)}"
                    ) from None
            else:
                break
        self._entry, self._entries_used = str(route.model), cache.entries_used
        return layout, "built" if built else "hit"

    def _as_stock_or_copied(self, reason: str) -> Layout:
        self._source.find(self._summary.external)  # names every missing file, as stock does not
        try:
            return self._as_stock(reason)
        except ModelError as error:
            refusal = error
        try:  # stock goes by a file's suffix, and follows fewer links than we do
            return self._in_place()
        except Exception as error:
            if not is_ort_error(error):
                raise
        raise refusal

    def _in_place_or_as_stock(self) -> Layout:
        try:
            return self._in_place()
        except Exception as error:
            if not is_ort_error(error):
                raise
            return self._as_stock(f"loading in place failed: {plain_message(error)}")

    def _in_place(self) -> Layout:
        source, copy_own = self._source, not self._request.maps_own_file
        for _ in range(_ATTEMPTS):
            before = source.path and stamp(source.path)
            source.forget()
            if source.path or self._caller.has_providers:
                route = routes.from_files(source, copy_own=copy_own)
            else:
                route = routes.from_buffer(source, borrow=self._request.borrow)
            try:
                layout = self._open(route)
            except Exception as error:
                if self._caller.original is None or not wants_custom_ops(error):
                    raise
                self._custom_ops = True
                layout = self._open(routes.from_files(source, copy_own=copy_own))
            # ONNX Runtime opens the file again by name, and our offsets fit only the one we read.
            if before == (source.path and stamp(source.path)):
                return layout
        raise ModelError(f"{source.name} keeps changing. Load it once it has been written.")

    def _as_stock(self, reason: str) -> Layout:
        source, asked = self._source, self._caller.settings.entries
        # These two make stock Python segfault on bytes.
        unsafe = (config_entries.USE_BYTES_DIRECTLY, config_entries.USE_BYTES_FOR_INITIALIZERS)
        changes = {name: "0" for name in unsafe if name in asked}
        model = source.given if source.path else bytes(source.data)
        usual_folder = source.path and Path(source.given).parent
        if source.folder != usual_folder:
            changes[WEIGHTS_FOLDER] = str(source.folder)
        layout = Layout({}, 0, {reason: self._summary.weight_bytes}, self._summary.nodes)
        try:
            return self._open(Route(model, changes, layout), original=True)
        except Exception as error:
            if not is_ort_error(error):
                raise
            message = explain_refusal(source.name, error)
        raise ModelError(message)

    def _artifact(self, record: str) -> Layout:
        from onnx_inlay.runtime.artifacts import Artifact

        artifact = Artifact(self._source, record, self._caller, self._request.providers)
        fingerprint = self._store.fingerprint if self._store else file_digest
        route = artifact.route(fingerprint, copy_own=not self._request.maps_own_file)
        try:
            return self._open(route, artifact.options())
        except Exception as error:
            if not is_ort_error(error):
                raise
            raise artifact.refusal(error) from None

    def _open(self, route: Route, attached: Any = None, *, original: bool = False) -> Layout:
        caller = self._caller
        changes = {**route.entries, **self._entries}
        level = None
        if route.level is not None and route.level < caller.settings.level:
            level = ort.GraphOptimizationLevel(route.level)
        before = memory.mappings()
        if caller.original is not None and (original or caller.has_providers or self._custom_ops):
            if not original and caller.settings.entries.get(config_entries.MODEL_FORMAT) == "ORT":
                changes[config_entries.MODEL_FORMAT] = "ONNX"
            with lent(caller.original, changes, level) as options:
                self._open_session(route.model, options, False)
        else:
            options = configured(attached or caller.copy(), changes, level)
            if route.buffer is not None:
                options.add_external_initializers_from_files_in_memory(
                    [routes.BUFFER], [route.buffer], [len(route.buffer)]
                )
            self._open_session(route.model, options, attached is not None)
        after = memory.mappings()
        self._new_mappings = after - before if after and before else None
        return route.layout


def _stamps(source: Source, summary: Summary) -> dict[Path, Stamp]:
    files = [source.path] if source.path else []
    with contextlib.suppress(ModelError):  # the caller's options may supply those weights
        files += source.find(summary.external).values()
    return {file: stamp(file) for file in files}


def _open_store(source: Source, cache: bool | StrPath | None) -> tuple[Store | None, str | None]:
    """The store, or else why there is none. Even its notes tell of a model, so none is opened."""
    if cache is False:
        return None, "cache=False"
    if cache is None and source.path is None:
        return None, "a buffer is written to disk only with cache=True"
    try:
        store = Store(None if cache is True else cache)
        if cache is None and source.path and (reason := _would_outlast(store, source.path)):
            return None, reason
        store.open()
    except (OSError, InputError) as error:
        return None, f"the cache folder cannot be used: {error}"
    return store, None


def _would_outlast(store: Store, model: Path) -> str | None:
    """Say why an entry would keep what may be a decrypted model, or None if it would not."""
    if is_in_memory(model) and not is_in_memory(store.root):
        return "a file in memory is written to disk only with cache=True"
    if is_private_temporary(model) and not is_temporary(store.root):
        return "a private temporary file is copied to a lasting cache only with cache=True"
    return None


def _warn_once(source: Source, reason: str) -> None:
    if reason in _reasons_told:
        return
    _reasons_told.add(reason)
    warnings.warn(
        f"{source.name} loads without onnx-inlay's cache, so each process has a copy of its "
        f"weights: {reason}.",
        RuntimeWarning,
        stacklevel=2,
    )
