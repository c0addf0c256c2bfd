"""Recognise ONNX Runtime's errors, and say them plainly."""

import re

import onnxruntime as ort


def is_ort_error(error: BaseException) -> bool:
    """ONNX Runtime's exceptions share no base class."""
    return type(error).__module__.startswith("onnxruntime.")


def plain_message(error: object) -> str:
    """An error from ONNX Runtime on one line, without its code or C++ source position."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[\w:<>&*, ]+\([^()]*\)(?: const)? |\w+ )?", "", text)
    return text.rstrip(". ")


def lacks_kernel(error: object) -> bool:
    return "NOT_IMPLEMENTED" in str(error)


def wants_custom_ops(error: object) -> bool:
    return bool(re.search("is not a registered function/op|No Op registered for", str(error)))


def explain_refusal(name: str, error: object) -> str:
    """Why ONNX Runtime will not load a model, and the way out."""
    cause = plain_message(error)
    if re.search(r"under development|Unsupported model IR version|official support", cause):
        cause = re.sub(
            r"^.*(Opset \d+) is under development.*(Current official .*)",
            r"\1 is too new. \2",
            cause,
        )
        cure = "Upgrade onnxruntime, or export the model for an older opset"
    elif re.search("cycle|acyclic|topologically sorted", cause):
        cause, cure = f"its graph has a cycle ({cause})", "Export it again"
    elif wants_custom_ops(cause):
        cure = "A custom op needs its library registered in the SessionOptions"
    else:
        cure = "Check it with onnx.checker, or export it again"
    return f"ONNX Runtime {ort.__version__} cannot load {name}: {cause}. {cure}."
