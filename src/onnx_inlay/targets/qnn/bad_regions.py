"""Where the NPU's kernels are wrong. `benchmarks/bad_regions.py` sweeps them, and checks this."""

from onnx_inlay.targets.protocol import BadRegion

_LARGEST, _LARGEST_INTEGER = 65504, 2**31 - 1


def _both_signs(op_type: str, slot: int, least: float, *, on_floats: bool) -> list[BadRegion]:
    most = _LARGEST if on_floats else _LARGEST_INTEGER
    return [
        BadRegion(op_type, slot, on_floats, least, most),
        BadRegion(op_type, slot, on_floats, -most, -least),
    ]


BAD_REGIONS = (
    *_both_signs("Atan", 0, 32768, on_floats=True),
    *_both_signs("Div", 1, 16384, on_floats=True),  # it multiplies by a reciprocal, which is lost
    *_both_signs("Pow", 1, 4, on_floats=True),
    BadRegion("Exp", 0, True, -_LARGEST, -87),  # its exponent wraps around
    BadRegion("Softplus", 0, True, -_LARGEST, -87),
    BadRegion("Div", 0, False, -_LARGEST_INTEGER, -1),  # by a power of two, it rounds down
    BadRegion("Mod", 0, False, 1024, _LARGEST_INTEGER),  # it works in fp16
    BadRegion("Mod", 0, False, -_LARGEST_INTEGER, -1),
    BadRegion("OneHot", 0, False, -_LARGEST_INTEGER, -1),
)
