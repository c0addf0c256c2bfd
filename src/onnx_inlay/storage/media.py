"""Tell whether a file is kept off the disk or is meant not to last, as a decrypted model is."""

import os
import stat
import sys
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_MEMORY_FILE_SYSTEMS = (b"tmpfs", b"ramfs")


def is_nameless(path: str | os.PathLike[str]) -> bool:
    """Is this only a descriptor's path, such as that of a memfd or of a deleted file?"""
    file = Path(path)
    return file.is_file() and not file.resolve().exists()


def is_temporary(path: Path) -> bool:
    """Is this path, which need not exist yet, in the system's temporary folder?"""
    return path.resolve().is_relative_to(temporary_folder())


def is_private_temporary(file: Path) -> bool:
    """Is this file temporary and closed to other users, as what `tempfile` makes is?"""
    if not is_temporary(file):
        return False
    if sys.platform == "win32":  # its temporary folder is the user's own
        return True
    folders = filter(is_temporary, file.resolve().parents)
    can_enter = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
    return not (can_enter and file.stat().st_mode & stat.S_IROTH)


def temporary_folder() -> Path:
    """Find the temporary folder without `tempfile`, which is slow to import and writes a file."""
    chosen = getattr(sys.modules.get("tempfile"), "tempdir", None)
    named = (os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    return Path(os.fsdecode(next(filter(None, [chosen, *named]), "/tmp"))).resolve()


def is_in_memory(path: Path) -> bool:
    """Is this path, which need not exist yet, on a file system in memory? Only Linux tells."""
    if sys.platform != "linux":
        return False
    try:
        device = next(place for place in (path, *path.parents) if place.exists()).stat().st_dev
        mounts = _MOUNTS.read_bytes().splitlines()
    except OSError:
        return False
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    for mount in mounts:
        where, _, what = mount.partition(b" - ")
        if where.split()[2] == wanted:
            return what.startswith(_MEMORY_FILE_SYSTEMS)
    return False
