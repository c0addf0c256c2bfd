"""On Windows the plugin reads paths in the local code page, and ONNX Runtime gives it UTF-8."""

import sys
from pathlib import Path

from onnx_inlay.errors import TargetError
from onnx_inlay.formats.source import StrPath

_LONGEST = 32768


def plain_path(path: StrPath) -> str | None:
    """A spelling that both agree on. None if the volume keeps no short names."""
    if sys.platform != "win32":
        return str(path)
    import ctypes

    path = Path(path).absolute()
    if str(path).isascii():
        return str(path)
    present = next(each for each in (path, *path.parents) if each.exists())
    short = ctypes.create_unicode_buffer(_LONGEST)
    ctypes.windll.kernel32.GetShortPathNameW(str(present), short, _LONGEST)
    spelt = str(Path(short.value, path.relative_to(present)))
    return spelt if short.value and spelt.isascii() else None


def readable(path: StrPath, cure: str) -> str:
    if (spelt := plain_path(path)) is None:
        raise TargetError(
            f"the QNN plugin cannot open {path}, as it takes only ASCII paths on Windows and this "
            f"one has no short name. {cure} whose whole path is ASCII."
        )
    return spelt
