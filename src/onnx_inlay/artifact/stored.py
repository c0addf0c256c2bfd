"""An artifact on disk: each variant with its manifest and its plan."""

from pathlib import Path
from typing import NamedTuple

from onnx_inlay.artifact.manifest import Manifest, manifest_of, stored_plan
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.publishing import files_of
from onnx_inlay.errors import ArtifactError
from onnx_inlay.formats.source import Source


class Stored(NamedTuple):
    source: Source
    manifest: Manifest
    plan: Plan

    @property
    def path(self) -> Path:
        return Path(self.source.given)


def stored_variants(path: Path) -> list[Stored]:
    """Give the one at this path, and then the others that it lists."""
    first = _stored(Source.from_file(path))
    paths = (first.manifest.path_of(each, path.parent) for each in first.manifest.variants[1:])
    return [first, *(_stored(first.manifest.check_variant(Source.from_file(p))) for p in paths)]


def _stored(source: Source) -> Stored:
    manifest, plan = manifest_of(source), stored_plan(source)
    if manifest is None or plan is None:
        raise ArtifactError(f"{source.name} is not an artifact. Give what `inlay compile` wrote.")
    return Stored(source, manifest, Plan.from_json(plan, source.name))


def stored_bytes(path: Path) -> int:
    """Give the size of all that ships: each variant that is there, or a whole genai folder."""
    first = _stored(Source.from_file(path))
    if first.plan.chat:
        return sum(file.stat().st_size for file in path.parent.iterdir() if file.is_file())
    names = {each.file for each in first.plan.variants}
    others = (file for file in path.parent.iterdir() if file.name in names)
    sources = [first.source, *map(Source.from_file, others)]
    return sum(file.stat().st_size for file in {file for s in sources for file in files_of(s)})
