"""What each release of ONNX Runtime can do for us."""

import onnxruntime as ort

from onnx_inlay.errors import TargetError

NEWEST_TESTED = "1.32"
_FIRST_TO_BORROW, _FIRST_TO_COMPILE, _FIRST_TO_SAVE_SPARSE = "1.31", "1.32", "1.32"


def is_newer(version: str, than: str) -> bool:
    """Only as many numbers count as `than` has."""
    numbers, limit = (
        [int(n) for n in text.split(".") if n.isdecimal()] for text in (version, than)
    )
    return numbers[: len(limit)] > limit


def can_borrow_buffers() -> bool:
    return not is_newer(_FIRST_TO_BORROW, ort.__version__)


def can_save_sparse_tensors() -> bool:
    """What earlier releases save of one loads, and then crashes when it is run."""
    return not is_newer(_FIRST_TO_SAVE_SPARSE, ort.__version__)


def require_compiling() -> None:
    """A survey reads the log, which earlier releases do not hand over."""
    if is_newer(_FIRST_TO_COMPILE, ort.__version__):
        raise TargetError(
            f"compiling needs ONNX Runtime {_FIRST_TO_COMPILE}, and this is {ort.__version__}. "
            f'Run `pip install "onnxruntime>={_FIRST_TO_COMPILE}"`.'
        )
