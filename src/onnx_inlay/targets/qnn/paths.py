"""How paths are spelt for the plugin.

On Windows it reads them in the local code page, and ONNX Runtime gives it UTF-8.
"""

import sys
from pathlib import Path

from onnx_inlay.errors import TargetError
from onnx_inlay.formats.source import StrPath
from onnx_inlay.storage.stamps import digest

_LONGEST = 32768
_DIGEST_BITS = 64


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


def here_spelt_for(text: str) -> str:
    """Return a path to the current folder, such as ".//././//.", that differs for each text.

    Each run of slashes holds two bits of a digest. It is short enough for Windows' limit on paths.
    """
    number = int(digest(text.encode()), 16)
    runs = (1 + (number >> shift) % 4 for shift in range(0, _DIGEST_BITS, 2))
    return "".join("." + "/" * run for run in runs) + "."
