"""Which files in a cache can be believed: whole ones, that nobody else could have written."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from onnx_inlay.storage.stamps import digest

_OTHERS_WRITE, _OTHERS_ENTER = 0o022, 0o011


def require_trusted(path: Path) -> None:
    """Raises `OSError` unless this user or root owns it, and nobody else can write to it."""
    if sys.platform != "win32":
        status = path.stat()
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{path} belongs to another user, who is not root")
        if status.st_mode & _OTHERS_WRITE:
            raise PermissionError(f"another user can write to {path}")


def user_id() -> int:
    if sys.platform == "win32":  # its temporary folder is the user's own
        return 0
    return os.geteuid()


def others_can_enter(folder: Path) -> bool:
    return bool(folder.stat().st_mode & _OTHERS_ENTER)


def may(access: int, path: Path) -> bool:
    return os.access(path, access, effective_ids=os.access in os.supports_effective_ids)


def keep_others_from_writing(path: Path) -> None:
    path.chmod(path.stat().st_mode & ~_OTHERS_WRITE)


def write_sealed(path: Path, value: object) -> None:
    """JSON behind its own digest, so that a torn or damaged file is never believed."""
    text = json.dumps(value).encode()
    path.touch(0o600)
    path.write_bytes(digest(text).encode() + b"\n" + text)


def read_sealed(path: Path) -> Any:
    seal, _, text = path.read_bytes().partition(b"\n")
    if seal != digest(text).encode():
        raise ValueError(f"{path} is damaged")
    return json.loads(text)
