"""Phrases for what an artifact takes and gives."""

from onnx_inlay.artifact.interface import Edge, Frame, InterfaceAdvice, Picture
from onnx_inlay.artifact.plan import Plan

Row = tuple[str, str, str, str, str]
"""The direction, the name, the type, the shape, and what the values mean."""


def rows(plan: Plan) -> list[Row]:
    if plan.interface is None:
        return []
    sides = {"in": plan.interface.inputs, "out": plan.interface.outputs}
    return [
        (side, edge.name, edge.dtype, _shape(edge), _meaning(edge))
        for side, edges in sides.items()
        for edge in edges
    ]


def is_changed(plan: Plan) -> bool:
    """Does any edge differ from the source's?"""
    return any(meaning for *_, meaning in rows(plan))


def advice(plan: Plan) -> list[str]:
    """Give a sentence for each input that looks like a picture."""
    by_input: dict[str, list[str]] = {}
    for each in plan.interface_advice:
        by_input.setdefault(each.input, []).append(_way(each))
    return [
        f"Input {name!r} looks like a picture. {' '.join(filter(None, ways))}"
        for name, ways in by_input.items()
    ]


def _way(advice: InterfaceAdvice) -> str:
    saved = advice.saved_us
    if not advice.flags.startswith("--image"):
        gain = "is often faster" if saved is None else f"saves an estimated {saved:,} us"
        return f"For floats, {advice.flags} {gain}." if saved is None or saved > 0 else ""
    way = f"With {advice.flags} and its --mean and --std, the NPU takes a camera's bytes"
    if saved is None:
        return f"{way}."
    return f"{way}, and {'saves' if saved >= 0 else 'adds'} an estimated {abs(saved):,} us."


def _shape(edge: Edge) -> str:
    if edge.shape is None:
        return "any shape"
    return f"[{', '.join('?' if size is None else str(size) for size in edge.shape)}]"


def _meaning(edge: Edge) -> str:
    if edge.picture:
        return _picture(edge.picture)
    parts = ["channels last"] if edge.channels_last else []
    if edge.scale is not None:
        parts.append(f"scale {edge.scale:.9g}, zero point {edge.zero_point}")
    return "; ".join(parts)


def _picture(picture: Picture) -> str:
    colours = {1: "grey", 3: "RGB", 4: "RGBA"}[picture.channels]
    mean, std = (_numbers(each) for each in (picture.mean, picture.std))
    source = f"the source has {'BGR with ' if picture.bgr else ''}mean {mean} and std {std}"
    frame = _frame(picture.frame) if picture.frame else ""
    return "; ".join(filter(None, [f"{colours} pixels", frame, source]))


def _frame(frame: Frame) -> str:
    if frame.size == frame.source_size:
        return ""
    resized, whole = (f"{height}x{width}" for height, width in (frame.resized, frame.source_size))
    down, across = (f"{each:.6g}" for each in frame.scale)
    scale = down if down == across else f"{down} in y and {across} in x"
    how = f"scaled by {scale} to {resized}"
    return how if resized == whole else f"{how}, at the top left of a black {whole}"


def _numbers(values: list[float]) -> str:
    return ",".join(f"{each:g}" for each in (values[:1] if len({*values}) == 1 else values))
