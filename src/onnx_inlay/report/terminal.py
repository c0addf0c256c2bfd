"""Keep text from a model from acting on a terminal."""


def printable(text: str) -> str:
    """Escape codes, line breaks and direction marks are shown as Python would write them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
