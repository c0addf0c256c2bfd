"""Find and register the plugin."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnx_inlay.errors import TargetError
from onnx_inlay.forking import ForkSafeLock
from onnx_inlay.ort.errors import plain_message
from onnx_inlay.ort.versions import is_newer
from onnx_inlay.targets.qnn.chip_table import Chip
from onnx_inlay.targets.qnn.chips import described_chip
from onnx_inlay.targets.qnn.paths import plain_path

PROVIDER = "QNNExecutionProvider"
NEWEST_TESTED = "2.7"
_registering = ForkSafeLock()


def package() -> Any:
    try:
        import onnxruntime_qnn
    except ImportError:
        raise TargetError(
            "Qualcomm's QNN plugin is not installed. Run `pip install onnxruntime-qnn` "
            "(Linux and Windows only)."
        ) from None
    return onnxruntime_qnn


def devices() -> list[Any]:
    """The plugin's devices. Registers it first, unless the program has."""
    with _registering:
        if not _registered():
            try:
                library = package().get_library_path()
                ort.register_execution_provider_library(PROVIDER, plain_path(library) or library)
            except TargetError:
                raise
            except Exception as error:
                raise TargetError(
                    f"the QNN plugin cannot start: {plain_message(error)}. "
                    "Run `pip install --force-reinstall onnxruntime-qnn onnxruntime`."
                ) from None
    if not (found := _registered()):
        raise TargetError(
            "the QNN plugin finds no NPU here, and its emulator runs only on x86-64. Compile on an "
            "x86-64 machine, and copy the artifact to the device."
        )
    return [d for d in found if d.device.type == ort.OrtHardwareDeviceType.NPU] or found[:1]


def on_a_device() -> bool:
    return bool(devices()[0].device.type == ort.OrtHardwareDeviceType.NPU)


def own_chip() -> Chip | None:
    """Linux and Android name it in sysfs, and Windows in the NPU's description."""
    if not on_a_device():
        return None
    words = [*devices()[0].device.metadata.values()]
    with contextlib.suppress(OSError):
        words.append(
            Path("/sys/devices/soc0/machine").read_text(encoding="ascii", errors="replace")
        )
    return described_chip(" ".join(words))


def device_names() -> list[str]:
    return [
        f"{found.device.type.name} ({found.device.vendor or found.ep_vendor})"
        for found in devices()
    ]


def is_newer_than_tested() -> bool:
    """Say whether a plugin is installed that may have options which this release does not know."""
    try:
        return is_newer(package().__version__, NEWEST_TESTED)
    except TargetError:
        return False


def may_read(option: str) -> bool:
    """The plugin cannot list its options, but its library holds each key as a C string."""
    library, key = Path(package().get_library_path()).read_bytes(), os.fsencode(option)
    # The linker stores a key as the tail of a longer string if it can, such as of "qnn.<key>".
    return any(before + key + b"\0" in library for before in (b"\0", b"."))


def add_provider(options: Any, settings: Mapping[str, str]) -> None:
    library = plain_path(package().get_qnn_htp_path())
    backend = {"backend_path": library} if library else {"backend_type": "htp"}
    backend = {} if {"backend_type", "backend_path"} & settings.keys() else backend
    options.add_provider_for_devices(devices(), {**backend, **settings})


def _registered() -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
