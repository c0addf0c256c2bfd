"""What loading an artifact needs: its side files checked, and its target's provider."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnx_inlay.artifact.manifest import Manifest
from onnx_inlay.errors import ArtifactError, InlayError
from onnx_inlay.formats.source import Source
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.sessions import CONTEXT_PATH
from onnx_inlay.ort.versions import is_newer
from onnx_inlay.runtime import routes
from onnx_inlay.runtime.options import CallerOptions
from onnx_inlay.runtime.routes import Route
from onnx_inlay.targets import target_named
from onnx_inlay.targets.abilities import Loads, ProviderOptions

_ONLY_ERRORS = 3
_PATIENCE = 60


class Artifact:
    def __init__(
        self, source: Source, record: str, caller: CallerOptions, asked: ProviderOptions
    ) -> None:
        self._source, self._caller, self._asked = source, caller, asked
        self._manifest = manifest = Manifest.loads(record, source.name)
        self._target: Loads | None = None
        if manifest.contexts and not caller.has_providers:
            self._target = target_named(manifest.target, ",".join(manifest.socs), manifest.options)

    def route(self, fingerprint: Callable[[Path], str], *, copy_own: bool) -> Route:
        source, manifest = self._source, self._manifest
        manifest.check_side_files(source, fingerprint)
        route = routes.from_files(source, copy_own=copy_own)
        entries, model = dict(route.entries), route.model
        if source.folder and any(name.endswith(".bin") for name in manifest.files):
            entries[CONTEXT_PATH] = target_named(manifest.target, manifest.soc).context_path(
                source.folder
            )
        if (
            manifest.needs_a_device
            and not target_named(manifest.target, manifest.soc).on_a_device()
        ):
            raise ArtifactError(f"{source.name} {manifest.needs_a_device}")
        if manifest.shared:
            entries["ep.share_ep_contexts"] = "1"
        if self._target and isinstance(model, bytes):
            model = self._target.loadable(model)
        contexts = sum(size for name, (size, _) in manifest.files.items() if name.endswith(".bin"))
        copies = {**route.layout.copies, "NPU contexts, which the plugin loads itself": contexts}
        return Route(model, entries, route.layout._replace(copies=copies), route.level)

    def options(self) -> Any:
        """With the target's provider, or None if the caller's own options are to be used."""
        if (target := self._target) is None:
            return None
        if is_newer(self._manifest.sdk_version, target.sdk_version):
            raise ArtifactError(f"{self._source.name} needs a newer SDK. {self._cure()}")
        if misfit := target.misfit(self._asked, self._manifest.uses_floats):
            if not misfit.is_usable:
                raise ArtifactError(f"{self._source.name} {misfit.why}")
            warnings.warn(f"{self._source.name} {misfit.why}", RuntimeWarning, stacklevel=2)
        options = self._caller.copy()
        if options.log_severity_level < 0:  # the plugin warns of features that nobody asked for
            options.log_severity_level = _ONLY_ERRORS
        target.attach(options, self._asked)
        return options

    def refusal(self, error: Exception) -> ArtifactError:
        name = self._source.name
        if cause := self._start_failure():
            return ArtifactError(
                f"{name} did not load, as the NPU's software cannot start: {cause}. "
                "Check the provider's options and the driver. `inlay doctor` tests them."
            )
        return ArtifactError(f"{name} did not load: {plain_message(error)}. {self._cure()}")

    def _start_failure(self) -> str | None:
        """The cause is only in the log, and listening to that would disturb this process."""
        from onnx_inlay.isolation import call_in_child

        if self._target is None:
            return None
        try:
            return call_in_child(self._target.start_failure, self._asked, timeout=_PATIENCE)
        except InlayError:
            return None

    def _cure(self) -> str:
        manifest, target = self._manifest, self._target
        if manifest.contexts and target is None:
            return "If ONNX Runtime logged an error from your provider, that is the cause."
        if target is None or manifest.sdk_version == target.sdk_version:
            return "Compile it again."
        return (
            f"It was built for {manifest.soc} with SDK {manifest.sdk_version}, and this is "
            f"SDK {target.sdk_version}. Install the matching plugin, or compile it again."
        )
