"""The record that marks a model as an artifact. docs/formats.md describes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

from onnx_inlay.artifact.interface import Conversion, Interface
from onnx_inlay.artifact.records import read_record
from onnx_inlay.errors import ArtifactError, ModelError
from onnx_inlay.formats.source import Source

FORMAT = 1
MANIFEST_KEY = "onnx_inlay.artifact"
PLAN_KEY = "onnx_inlay.plan"
_CURE = "Copy the artifact with all of its side files, or compile it again."
_SHARED = (
    "was compiled with --share-weights, and the emulator crashes on loading such contexts. "
    "Load it on a device, or compile it without that flag."
)
_FOR_SEVERAL = (
    "is one binary for {}, and the emulator cannot load such contexts. Load it on a device, where "
    "`inlay verify --save-feeds` and `--captured` can judge it, or compile it for one chip."
)


class VariantFile(NamedTuple):
    file: str
    shapes: Mapping[str, Sequence[int | None]]
    """Of its inputs. None is a free dimension."""
    bounds: Mapping[str, int] = {}
    """Empty before 0.5."""
    interface: Interface | None = None

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"interface": self.interface and asdict(self.interface)}


class Manifest(NamedTuple):
    target: str
    soc: str
    sdk_version: str
    files: Mapping[str, tuple[int, str]]
    """The size and XXH3-128 digest of each side file."""
    contexts: int
    variants: Sequence[VariantFile] = ()
    """All that were compiled together, this one first. Only the first of them lists any."""
    shared: bool = False
    """Are its graphs in one context with those of other partitions and variants?"""
    options: Mapping[str, str] = {}
    """The provider's, as it was built."""
    family: str | None = None
    """A digest that only the variants of one compile have in common."""
    bounds: Mapping[str, int] = {}
    """The most for some free dimensions, and for the sizes that arise at some nodes."""
    uses_floats: bool | None = None
    """Do its contexts? None if an earlier release built it."""
    interface: Interface | None = None
    """None before 0.5."""
    other_socs: Sequence[str] = ()
    """The chips that its contexts are for besides `soc`."""
    part_names: Mapping[str, str] = {}
    """Its chips, by each name that a device may have for them."""
    load_options: Mapping[str, str] = {}
    """What a program should give the provider. Our session works them out for itself."""

    @property
    def socs(self) -> list[str]:
        return [self.soc, *self.other_socs]

    @property
    def needs_a_device(self) -> str | None:
        """Why the emulator cannot load it. This follows the artifact's name."""
        if self.shared:
            return _SHARED
        if self.other_socs and self.contexts:
            return _FOR_SEVERAL.format(", ".join(self.socs))
        return None

    def soc_named(self, part: str) -> str | None:
        """Give the chip of its own that a device calls so. A part's name may have a suffix."""
        names = self.part_names or {soc: soc for soc in self.socs}
        fitting = [name for name in names if part.upper().startswith(name)]
        return names[max(fitting, key=len)] if fitting else None

    @property
    def conversion(self) -> Conversion:
        return self.interface.conversion if self.interface else Conversion()

    def dumps(self) -> str:
        target = {"name": self.target, "soc": self.soc, "sdk_version": self.sdk_version}
        for_apps = {"part_names": dict(self.part_names), "load_options": dict(self.load_options)}
        files = {name: {"size": size, "xxh3": sum_} for name, (size, sum_) in self.files.items()}
        record = {
            "format": FORMAT,
            "target": target | {"options": dict(self.options), "socs": self.socs} | for_apps,
            "files": files,
            "contexts": self.contexts,
            "bounds": dict(self.bounds),
            "uses_floats": self.uses_floats,
            "interface": self.interface and asdict(self.interface),
        }
        variants = [variant.to_dict() for variant in self.variants]
        return json.dumps(
            record | {"variants": variants, "shared": self.shared, "family": self.family}
        )

    @classmethod
    def loads(cls, text: str, name: str) -> Self:
        try:
            record = json.loads(text)
            if record["format"] > FORMAT:
                raise ArtifactError(
                    f"{name} is in artifact format {record['format']}, and this release reads up "
                    f"to {FORMAT}. Upgrade onnx-inlay."
                )
            target = [str(record["target"][key]) for key in ("name", "soc", "sdk_version")]
            files = {n: (int(f["size"]), str(f["xxh3"])) for n, f in record["files"].items()}
            variants = [
                VariantFile(v["file"], dict(v["shapes"]), _bounds(v), _interface(v))
                for v in record.get("variants", ())
            ]
            if any(Path(variant.file).name != variant.file for variant in variants):
                raise ValueError("a variant is in another folder")
            options = dict(record["target"].get("options", {}))
            rest = int(record["contexts"]), variants, bool(record.get("shared")), options
            others = [str(soc) for soc in record["target"].get("socs", [])[1:]]
            names, loading = (_texts(record["target"], k) for k in ("part_names", "load_options"))
            later = record.get("family"), _bounds(record), record.get("uses_floats")
            return cls(target[0], target[1], target[2], files, *rest, *later)._replace(
                interface=_interface(record),
                other_socs=others,
                part_names=names,
                load_options=loading,
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ArtifactError(
                f"{name} has a damaged artifact record. Compile it again."
            ) from None

    def is_family(self, other: Source) -> bool:
        record = other.outline.metadata.get(MANIFEST_KEY)
        return record is not None and self.loads(record, other.name).family == self.family

    def path_of(self, variant: VariantFile, folder: Path) -> Path:
        """If its compile was killed while it published, a variant still waits beside its name."""
        waiting = waiting_name(final := folder / variant.file)
        return waiting if waiting.exists() and self.is_family(Source.from_file(waiting)) else final

    def check_variant(self, other: Source) -> Source:
        """Variants are found by name, and a later compile may have taken it."""
        if not self.is_family(other):
            raise ArtifactError(
                f"{other.name} is from another compile than the artifact that lists it. "
                "Keep each set of variants in a folder of its own, or compile them again."
            )
        return other

    def check_side_files(self, source: Source, fingerprint: Callable[[Path], str]) -> None:
        """A damaged context can crash the plugin, and damaged weights give wrong answers."""
        try:
            paths = source.find({name: size for name, (size, _) in self.files.items()})
        except ModelError as error:
            raise ArtifactError(f"{error} {_CURE}") from None
        if damaged := [n for n, path in paths.items() if fingerprint(path) != self.files[n][1]]:
            raise ArtifactError(
                f"{source.name} has damaged side files: {', '.join(map(repr, damaged))}. {_CURE}"
            )


def _bounds(record: Mapping[str, Any]) -> dict[str, int]:
    return {str(name): int(most) for name, most in record.get("bounds", {}).items()}


def _interface(record: Mapping[str, Any]) -> Interface | None:
    found: Interface | None = read_record(Interface, record.get("interface"))
    return found


def _texts(record: Mapping[str, Any], key: str) -> dict[str, str]:
    return {str(name): str(text) for name, text in record.get(key, {}).items()}


def waiting_name(file: Path) -> Path:
    return file.with_name(f".{file.name}.waiting")


def manifest_of(source: Source) -> Manifest | None:
    """None for a model that is not an artifact."""
    record = source.outline.metadata.get(MANIFEST_KEY)
    return None if record is None else Manifest.loads(record, source.name)


def stored_plan(source: Source) -> str | None:
    """An artifact's plan as JSON, or None for any other model."""
    metadata = source.outline.metadata
    if MANIFEST_KEY not in metadata:
        return None
    Manifest.loads(metadata[MANIFEST_KEY], source.name)  # refuses a format that is too new
    return metadata.get(PLAN_KEY) or "{}"
