"""How an artifact says that a size is beyond its bound: by the name of the node that fails."""

import re

_GUARD = re.compile(r"Name:'(.+? is over its bound of \d+)")


def over_its_bound(name: str, bound: int) -> str:
    return f"{name} is over its bound of {bound}"


def exceeded_in(error: Exception) -> str | None:
    found = _GUARD.search(str(error))
    return found[1] if found else None
