"""Limits on what a model may declare, well above real models. They bound time and memory."""

MOST_NESTING = 32
"""Subgraphs within subgraphs. Protobuf itself stops at about this depth."""
MOST_NODES = 1_000_000
MOST_FIELDS = 4_000_000
"""In one protobuf message that we walk, such as a graph."""
LARGEST_TENSOR = 1 << 38
LARGEST_SPARSE_TENSOR = 1 << 31
"""Once dense, as ONNX Runtime makes it at load."""


class MalformedError(Exception):
    """A reader's complaint. It reaches the user as a `ModelError` that names the file."""


class UnsupportedError(MalformedError):
    """The file may be sound, but is too new or past a limit."""


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise UnsupportedError(f"{what} is past the limit of {limit:,}")
