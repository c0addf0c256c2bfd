"""Tell whether a file has changed without reading it."""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import xxhash


class Stamp(NamedTuple):
    """What any write to a file changes. A program can restore `modified`, but not `changed`."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @property
    def settled(self) -> bool:
        """Has the file system's clock ticked since? Until then, a write could go unnoticed."""
        whole_seconds = self.changed % 10**9 == 0
        return time.time_ns() - self.changed > (2 * 10**9 if whole_seconds else 2 * 10**7)


def stamp(path: Path) -> Stamp:
    status = path.stat()
    changed = _change_time(path, status)
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def file_digest(path: Path) -> str:
    # Read, not mapped: touching a mapping would add the whole file to this process's peak.
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            state.update(chunk)
    return state.hexdigest()


def _change_time(path: Path, status: os.stat_result) -> int:
    if sys.platform == "win32":  # st_ctime is the creation time there
        import ctypes
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            query = ctypes.windll.kernel32.GetFileInformationByHandleEx
            if not query(handle, 0, basic_info, ctypes.sizeof(basic_info)):
                raise ctypes.WinError()
        # FAT keeps no change time. The present never settles, so such files are always read.
        return (basic_info[3] - 116_444_736 * 10**9) * 100 if basic_info[3] else time.time_ns()
    return status.st_ctime_ns
