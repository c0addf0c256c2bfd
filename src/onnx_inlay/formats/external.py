"""Find a model's external data files, and keep them inside its folder."""

import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from onnx_inlay.errors import ModelError


def find_external(
    needed: Mapping[str, int], name: str, folder: Path | None, real_folder: Path | None
) -> dict[str, Path]:
    """Map each location to a real file of at least the needed size, or list every fault at once.

    `real_folder` holds the model itself, once links are followed.
    """
    if not needed:
        return {}
    if folder is None:
        raise ModelError(
            f"{name} keeps weights in other files ({', '.join(map(repr, needed))}). "
            "Pass base_dir= with the folder that holds them."
        )
    allowed = [folder.resolve(), *filter(None, [real_folder]), *_hub_blobs(folder)]
    found, faults = {}, []
    for location, size in needed.items():
        rooted = "\0" in location or PureWindowsPath(location).anchor
        path = None if rooted else Path(os.path.realpath(folder / location))
        if path is None or not any(path.is_relative_to(root) for root in allowed):
            faults.append(f"{location!r} is outside the model's folder")
        elif not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            faults.append(f"{location!r} is missing")
        elif (present := path.stat().st_size) < size:
            faults.append(f"{location!r} has {present:,} of {size:,} bytes")
        else:
            found[location] = path
    if faults:
        raise ModelError(
            f"{name} cannot get its external data: {'; '.join(faults)}. "
            f"Put complete copies in {folder}."
        )
    return found


def _hub_blobs(folder: Path) -> list[Path]:
    """Hugging Face's cache links each snapshot's files to a folder of blobs."""
    for parent in folder.resolve().parents:
        if parent.name == "snapshots" and parent.parent.name.startswith(("models--", "spaces--")):
            return [(home / "blobs").resolve() for home in parent.parents[:2]]
    return []
