"""A replacement for `onnxruntime.InferenceSession` that uses weights where they lie."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from onnx_inlay.artifact.bounds import exceeded_in
from onnx_inlay.artifact.manifest import Manifest, VariantFile
from onnx_inlay.errors import InlayError, InputError, ModelError
from onnx_inlay.forking import no_forking
from onnx_inlay.formats.source import Source, StrPath
from onnx_inlay.ort.sessions import CONTEXT_PATH, WEIGHTS_FOLDER, StockSession
from onnx_inlay.runtime.buffers import hold
from onnx_inlay.runtime.inherited import ForkAwareSession
from onnx_inlay.runtime.loading import Loaded, Loader, Request
from onnx_inlay.runtime.origin import Origin
from onnx_inlay.runtime.profiles import end_as_one, own_profile
from onnx_inlay.runtime.routes import POINTWISE
from onnx_inlay.runtime.settings import Settings, entry
from onnx_inlay.storage.media import is_nameless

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
        cache: Keep packed weights on disk, so that processes share them. By default that is done
            for a model on disk. True or a folder does it for a buffer, a file in memory or a
            private temporary file too. False keeps nothing, and maps the model's own file,
            which must then not be overwritten.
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
        cache: bool | StrPath | None = None,
        prepack: bool = True,
        exact: bool = True,
        base_dir: StrPath | None = None,
        **kwargs: Any,
    ) -> None:
        self._keywords: dict[str, Any] = {
            "cache": anchored(cache),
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
        if isinstance(path_or_bytes, str | os.PathLike) and is_nameless(path_or_bytes):
            path_or_bytes = Path(path_or_bytes).read_bytes()
        if isinstance(path_or_bytes, str | os.PathLike):
            self._source = Source.from_file(path_or_bytes, base_dir)
            super().__init__(
                self._source.given, sess_options, providers, provider_options, **kwargs
            )
            return
        if base_dir is None and (beside := entry(sess_options, CONTEXT_PATH)):
            base_dir = os.path.dirname(beside)  # noqa: PTH120
        buffer, self._borrow, is_kept = hold(path_or_bytes, sess_options, in_place=cache is False)
        is_snapshot = isinstance(buffer, bytes)
        self._source = Source.from_buffer(buffer, base_dir)
        del buffer  # or a traceback would keep it pinned
        try:
            super().__init__(b"", sess_options, providers, provider_options, **kwargs)
        except BaseException:
            self._source.release_buffer()
            raise
        assert self._loaded is not None
        if not is_kept or (is_snapshot and self._loaded.cache != "unused"):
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
        exact: dict[str, Any] = {"exact": True, "base_dir": source.folder}
        model = source.given if source.path else source.data
        with own_profile(options := self.get_session_options(), "exact"):
            return InferenceSession(model, options, **self._keywords | exact)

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

    def run_with_ortvaluevector(
        self, run_options: Any, feed_names: Any, feeds: Any, *args: Any, **kwargs: Any
    ) -> None:
        variant = self._variants_for(dict(zip(feed_names, feeds, strict=False)))[0]
        StockSession.run_with_ortvaluevector(
            variant, run_options, feed_names, feeds, *args, **kwargs
        )

    def set_ep_dynamic_options(self, options: dict[str, str]) -> None:
        """As stock's, for every variant."""
        for session in self._sessions():
            StockSession.set_ep_dynamic_options(session, options)

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        """As stock's, for every variant."""
        for session in self._sessions():
            StockSession.set_tuning_results(session, results, error_on_invalid=error_on_invalid)

    def enable_fallback(self) -> None:
        """As stock's, for every variant."""
        for session in self._sessions():
            StockSession.enable_fallback(session)

    def disable_fallback(self) -> None:
        """As stock's, for every variant."""
        for session in self._sessions():
            StockSession.disable_fallback(session)

    def end_profiling(self) -> str:
        """As stock's. The one file holds the runs of every variant."""
        return end_as_one(self._sessions())

    def _sessions(self) -> list["InferenceSession"]:
        """This session, and every other that it has opened to hand runs to."""
        others = [session for _, session in self._variants] + [vars(self).get("_as_written")]
        return [self, *filter(None, others)]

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
            others = []
            for number, variant in enumerate(manifest.variants[1:], 2):
                path = manifest.path_of(variant, folder)
                with own_profile(self._sess_options_initial, f"variant{number}"):
                    others.append(InferenceSession(path, *given, **self._keywords))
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
        return reopen, (self._source.given, self._origin, settings, *self._asked_providers)

    @cached_property
    def _origin(self) -> Origin:
        assert self._loaded is not None
        if not self._loaded.files_are_unchanged():
            raise _changed_since_loading(self._source.name)
        return Origin.of(self._loaded.stamps)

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
        self.__dict__.pop("_origin", None)  # the files were read again, and may be others by now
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
        settings = loaded.caller.settings
        if not settings.has_threads:
            return
        if loaded.entry:
            self._open_native(loaded.entry, inherited.session_options, False)
            return
        # Copied weights are shared with the parent only while the inherited session is used.
        is_mapped = self._keywords["cache"] is False or loaded.summary.manifest is not None
        if (is_mapped or settings.is_parallel) and loaded.files_are_unchanged():
            self._create_inference_session(*self._asked_providers, self._disabled_optimizers)


def anchored(cache: bool | StrPath | None) -> bool | str | None:
    """The `cache` keyword, still good if the working folder changes."""
    if cache is None or isinstance(cache, bool):
        return cache
    if cache == "":  # as from a variable that is not set
        raise InputError("cache is an empty string. Give a folder, True, False or None.")
    return str(Path(cache).expanduser().absolute())


def _reopen(
    kind: type[InferenceSession],
    path: str,
    origin: Origin,
    settings: Settings | None,
    *args: Any,
    **kwargs: Any,
) -> InferenceSession:
    session = kind(path, settings and settings.options(), *args, **kwargs)
    assert session._loaded is not None
    if not origin.matches(session._loaded.stamps):
        raise _changed_since_loading(path)
    return session


def _changed_since_loading(name: str) -> ModelError:
    return ModelError(
        f"{name} has changed since the session was made, so a pickled copy would run another "
        "model. Create a new session."
    )


def _by_name(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """Stock's own check, told that every name exists: a plugin may not be registered yet."""
    from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

    names = [item[0] if isinstance(item, tuple) else item for item in providers or ()]
    try:
        names, options = check_and_normalize_provider_args(providers, provider_options, names)
    except (ValueError, TypeError):  # stock meets the same fault next, and falls back or raises
        return {}
    return dict(zip(names, options, strict=True))
