"""One base class, and a subclass for each cause that a caller might handle."""

from typing import Any


class InlayError(Exception):
    """Base of every error that onnx-inlay raises. The message names the cause and the way out."""


class ModelError(InlayError):
    """A model is missing, damaged, too new, or past a limit."""


class ArtifactError(ModelError):
    """A compiled artifact is incomplete, damaged, or built for other software."""


class GraphError(InlayError, ValueError):
    """The arguments of `partition` do not describe an acyclic graph with disjoint groups."""


class InputError(InlayError, ValueError):
    """A feed, a dimension or an option does not fit the model."""


class OutputError(InlayError):
    """A result could not be written. Whatever was there before is unharmed."""


class TargetError(InlayError):
    """The target's plugin is missing or cannot start, or the chip is unknown."""


class CompileError(InlayError):
    """No artifact can be made as asked."""

    plan: Any = None
    """The `Plan` that fell short, if the compile got that far."""


class VerificationError(CompileError):
    """The compiled model fails or gives wrong answers, and was not repaired."""
