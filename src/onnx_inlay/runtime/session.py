"""A replacement for `onnxruntime.InferenceSession` that uses weights where they lie."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from onnx_inlay.artifact.bounds import exceeded_in
from onnx_inlay.artifact.manifest import Manifest, VariantFile
from onnx_inlay.errors import InlayError, InputError, ModelError
from onnx_inlay.forking import no_forking
from onnx_inlay.formats.source import Source, StrPath
from onnx_inlay.ort.sessions import CONTEXT_PATH, WEIGHTS_FOLDER, StockSession
from onnx_inlay.runtime import config_entries
from onnx_inlay.runtime.inherited import ForkAwareSession
from onnx_inlay.runtime.loading import Loaded, Loader, Request
from onnx_inlay.runtime.routes import POINTWISE
from onnx_inlay.runtime.settings import Settings, entry

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from onnx_inlay.runtime.report import MemoryReport

Providers = Sequence[str | tuple[str, dict[Any, Any]]]
_RAISE_THE_BOUND = "Shorten the input, or compile it again with a larger --up-to."


class InferenceSession(ForkAwareSession):
    """An ONNX Runtime session whose weights are mapped from a file or borrowed from a buffer.

    It takes the stock session's arguments, has all of its methods, and adds four keywords.

    Args:
        path_or_bytes: An `.onnx` or `.ort` model or an artifact, as a path or any buffer.
        cache: Keep packed weights on disk, so that processes share them. True, False or a folder.
        prepack: Let kernels rearrange weights for speed. Without the cache, that copies them.
        exact: Give stock's answers bit for bit. False loads sooner, and rounds differently.
        base_dir: Where a model given as a buffer finds its external data.
    """

    _model_path: Any
    _model_bytes: Any
    _arena_is_stale: bool

    def __init__(
        self,
        path_or_bytes: "StrPath | Buffer",
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        cache: bool | StrPath = True,
        prepack: bool = True,
        exact: bool = True,
        base_dir: StrPath | None = None,
        **kwargs: Any,
    ) -> None:
        cache = cache if isinstance(cache, bool) else os.path.abspath(cache)  # noqa: PTH100
        self._keywords: dict[str, Any] = {
            "cache": cache,
            "prepack": prepack,
            "exact": exact,
            **kwargs,
        }
        # The base class sets this only as it loads, and reads it after any failure.
        self._fallback_providers = ["CPUExecutionProvider"]
        self._loaded: Loaded | None = None
        self._borrow = True
        self._variants: list[tuple[VariantFile, InferenceSession | None]] = []
        self._bounds: Mapping[str, int] = {}
        base_dir = base_dir or entry(sess_options, WEIGHTS_FOLDER) or None
        if isinstance(path_or_bytes, str | os.PathLike):
            self._source = Source.from_file(path_or_bytes, base_dir)
            super().__init__(
                self._source.given, sess_options, providers, provider_options, **kwargs
            )
            return
        if base_dir is None and (beside := entry(sess_options, CONTEXT_PATH)):
            base_dir = os.path.dirname(beside)  # noqa: PTH120
        # The view pins the buffer: while we hold it, the buffer can't be freed or resized.
        with memoryview(path_or_bytes) as view:
            directly = entry(sess_options, config_entries.USE_BYTES_DIRECTLY) == "1"
            for_life = (
                directly and entry(sess_options, config_entries.USE_BYTES_FOR_INITIALIZERS) == "1"
            )
            snapshot = not view.c_contiguous or not (view.readonly or directly)
            self._borrow = view.readonly or for_life or snapshot
            buffer = view.tobytes() if snapshot or not view.nbytes else view.cast("B")
            self._source = Source.from_buffer(buffer, base_dir)
            del buffer
        try:
            super().__init__(b"", sess_options, providers, provider_options, **kwargs)
        except BaseException:
            self._source.release_buffer()
            raise
        assert self._loaded is not None
        if not self._borrow or (snapshot and self._loaded.cache != "unused"):
            self._source.release_buffer()

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """As stock's. The first run also hands back the scratch memory that packing left."""
        if not (self._variants or self._bounds):
            return self._run(output_names, input_feed, run_options)
        for variant in self._variants_for(input_feed):
            try:
                return variant._run(output_names, input_feed, run_options)
            except Exception as error:  # a size that the data decide shows only in a run
                if not (excess := exceeded_in(error)):
                    raise
        raise InputError(f"{excess}. {_RAISE_THE_BOUND}")

    def _run(self, output_names: Any, input_feed: Any, run_options: Any) -> Any:
        if self._arena_is_stale and run_options is None:
            # Later runs get one planned block, so what the arena holds by then is never used again.
            self._arena_is_stale, run_options = False, ort.RunOptions()
            run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        try:
            return super().run(output_names, input_feed, run_options)
        except Exception as error:
            if POINTWISE not in str(error):
                raise
        return self._as_written.run(output_names, input_feed, run_options)

    @cached_property
    def _as_written(self) -> "InferenceSession":
        """For the runs that give a product no rows, as a convolution refuses an empty tensor."""
        source, loaded = self._source, self._loaded
        if loaded is None or not loaded.files_are_unchanged():
            raise ModelError(
                f"with exact=False this feed needs {source.name} again, which has changed. "
                "Create a new session."
            )
        in_place: dict[str, Any] = {"cache": False, "prepack": False, "base_dir": source.folder}
        model = source.given if source.path else source.data
        return InferenceSession(model, self.get_session_options(), **self._keywords | in_place)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        variant = self._variants_for(input_dict_ort_values)[0]
        return StockSession.run_with_ort_values(
            variant, output_names, input_dict_ort_values, run_options
        )

    def run_async(self, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any) -> Any:
        variant = self._variants_for(input_feed)[0]
        return StockSession.run_async(variant, output_names, input_feed, *args, **kwargs)

    def _variants_for(self, feed: Any) -> list["InferenceSession"]:
        """Those that take a feed, the one with the least padding first."""
        if not (self._variants or self._bounds):
            return [self]
        from onnx_inlay.runtime.variants import beyond_bounds, variants_for

        listed = [variant for variant, _ in self._variants]
        indices = variants_for(feed, listed) if listed else ()
        fitting = [self._variants[index][1] or self for index in indices] or [self]
        fitting.sort(key=lambda variant: sum(variant._bounds.values()))
        excesses = [beyond_bounds(feed, each.get_inputs(), each._bounds) for each in fitting]
        if all(excesses):
            raise InputError(f"{excesses[-1]}. {_RAISE_THE_BOUND}")
        return [each for each, excess in zip(fitting, excesses, strict=True) if not excess]

    def _open_variants(self, record: str, providers: Any, provider_options: Any) -> None:
        """All at once, so that they are from one compile whatever happens to the folder later."""
        manifest, folder = Manifest.loads(record, self._source.name), self._source.folder
        self._bounds = manifest.bounds
        if manifest.variants and folder is not None:
            given = self._sess_options_initial, providers, provider_options
            others = [
                InferenceSession(manifest.path_of(variant, folder), *given, **self._keywords)
                for variant in manifest.variants[1:]
            ]
            for other in others:
                manifest.check_variant(other._source).forget()
            self._variants = list(zip(manifest.variants, [None, *others], strict=True))

    def memory_report(self) -> "MemoryReport":
        """How many bytes of weights are mapped, borrowed and copied, and why any were copied."""
        from onnx_inlay.runtime.report import account

        loaded = self._loaded
        assert loaded is not None
        return account(loaded.layout, loaded.seen, loaded.cache, loaded.cache_reason)

    def get_session_options(self) -> Any:
        """The options as the caller gave them, without our changes."""
        assert self._loaded is not None
        return self._loaded.caller.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the arguments: the other process loads the same path, and shares its pages."""
        assert self._loaded is not None
        caller = self._loaded.caller
        if self._source.path is None:
            raise TypeError("only a session made from a path can be pickled")
        if caller.has_providers or caller.supplies_weights or self._loaded.custom_ops:
            raise TypeError("options that hold providers, weights or custom ops cannot be pickled")
        reopen = partial(_reopen, type(self), base_dir=self._source.folder, **self._keywords)
        settings = caller.settings if caller.original is not None else None
        return reopen, (self._source.given, settings, *self._asked_providers)

    def _create_inference_session(
        self,
        providers: Any,
        provider_options: Any,
        disabled_optimizers: Iterable[str] | None = None,
    ) -> None:
        """The base class calls this to load, and again whenever the providers change."""
        self._asked_providers = providers, provider_options
        self._disabled_optimizers = list(disabled_optimizers or ())
        request = Request(
            self._sess_options_initial,
            _by_name(providers, provider_options),
            self._disabled_optimizers,
            self._read_config_from_model,
            self._keywords["cache"],
            self._keywords["prepack"],
            self._keywords["exact"],
            self._borrow,
        )
        known = self._loaded.summary if self._loaded and not self._source.path else None
        try:
            with no_forking():
                self._loaded = Loader(self._source, request, self._open_native, known).load()
        except InlayError:
            self.disable_fallback()  # no other provider would help
            raise
        settings = self._loaded.caller.settings
        self._arena_is_stale = self._loaded.cache != "unused" and settings.has_own_arena
        if manifest := self._loaded.summary.manifest:
            self._open_variants(manifest, providers, provider_options)

    def _open_native(self, model: str | bytes, options: Any, options_name_providers: bool) -> None:
        is_path = isinstance(model, str)
        self._model_path, self._model_bytes = (model, None) if is_path else (None, model)
        self._sess_options = options
        if options_name_providers:
            self.disable_fallback()  # the CPU alone cannot run an artifact
        providers = (None, None) if options_name_providers else self._asked_providers
        try:
            super()._create_inference_session(*providers, self._disabled_optimizers)
        finally:
            self._model_path = self._source.path and self._source.given
            self._model_bytes = None

    def _open_again(self, inherited: Any) -> None:
        """Only from the very weights that the parent loaded."""
        loaded = self._loaded
        assert loaded is not None
        if not loaded.caller.settings.has_threads:
            return
        if loaded.entry:
            self._open_native(loaded.entry, inherited.session_options, False)
        elif loaded.files_are_unchanged():
            self._create_inference_session(*self._asked_providers, self._disabled_optimizers)


def _reopen(
    kind: type[InferenceSession], path: str, settings: Settings | None, *args: Any, **kwargs: Any
) -> InferenceSession:
    return kind(path, settings and settings.options(), *args, **kwargs)


def _by_name(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """Stock's own check, told that every name exists: a plugin may not be registered yet."""
    from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

    names = [item[0] if isinstance(item, tuple) else item for item in providers or ()]
    try:
        names, options = check_and_normalize_provider_args(providers, provider_options, names)
    except (ValueError, TypeError):  # stock meets the same fault next, and falls back or raises
        return {}
    return dict(zip(names, options, strict=True))
