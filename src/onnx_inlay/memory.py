"""Ask the operating system what this process holds."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

_PROC = Path("/proc/self")


def release_free_pages() -> None:
    """glibc keeps freed memory until it is asked for it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def private_bytes() -> int:
    """Resident memory that no file backs, once the allocator has given back what is free."""
    release_free_pages()
    if sys.platform == "linux" and _PROC.exists():
        _, resident, shared, *_ = map(int, (_PROC / "statm").read_bytes().split())
        return (resident - shared) * mmap.PAGESIZE
    import psutil

    if sys.platform == "win32":
        return int(psutil.Process().memory_info().private)
    try:
        return int(psutil.Process().memory_full_info().uss)
    except (OSError, psutil.Error):  # a sandbox may refuse, and no load must fail for that
        return 0


def peak_bytes() -> int:
    """The most resident memory so far, the pages of mapped files included."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    if _PROC.exists():  # Linux's ru_maxrss starts from the parent's
        return int((_PROC / "status").read_bytes().split(b"VmHWM:")[1].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def mappings() -> set[bytes] | None:
    """This process's mappings, unparsed. None where the system does not list their offsets."""
    if sys.platform == "win32":
        return None
    try:
        return set((_PROC / "maps").read_bytes().splitlines())
    except OSError:
        return None


def file_ranges(lines: set[bytes]) -> dict[str, list[tuple[int, int]]]:
    """The start and end of each mapped range, by file."""
    ranges: dict[str, list[tuple[int, int]]] = {}
    for line in lines:
        addresses, _, offset, _, _, *name = line.split(maxsplit=5)
        if name:
            low, high = (int(address, 16) for address in addresses.split(b"-"))
            path = os.fsdecode(name[0]).removesuffix(" (deleted)")
            ranges.setdefault(path, []).append((int(offset, 16), int(offset, 16) + high - low))
    return ranges
