"""The two ways in which a rule declines."""


class UnfitError(Exception):
    """The rule does not apply to this node."""


class TooCostlyError(Exception):
    """It applies, but its constants or its compute would blow up. The report says so."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnfitError(f"it needs {what}")
