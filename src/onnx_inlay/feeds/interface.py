"""A model's inputs: what a feed must hold, and the sizes of their free dimensions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.errors import InputError
from onnx_inlay.feeds.limits import LARGEST_DIMENSION, check_at_most, check_value_size
from onnx_inlay.formats.elements import ELEMENTS, STRING, bits
from onnx_inlay.formats.schema import GraphProto, Shape, initializer_names, shape_of
from onnx_inlay.ort.sessions import Feed
from onnx_inlay.shell import flag

DYNAMIC = "dynamic"


class Input(NamedTuple):
    name: str
    element: int
    """Zero for a value that is not a tensor."""
    shape: Shape | None
    required: bool

    def __str__(self) -> str:
        if self.element not in ELEMENTS:
            return f"{self.name!r} (not a tensor)"
        kind = ELEMENTS[self.element].numpy or ELEMENTS[self.element].name
        return f"{self.name!r} {kind.replace('object', 'str')} {show_shape(self.shape)}"


class Sizes(NamedTuple):
    shapes: dict[str, Shape | None]
    """Of each required tensor input, with all that is known filled in."""
    named: dict[str, int]
    undecided: list[str]
    """Inputs with a dimension that is neither fixed nor free on purpose."""
    bounds: tuple[tuple[str, int], ...] = ()
    """The most for a dimension that stays free, or for the size that arises at a node."""

    @property
    def bounded_dims(self) -> dict[str, int]:
        free = {size for shape in self.shapes.values() for size in shape or ()}
        return {name: bound for name, bound in self.bounds if name in free}

    @property
    def bounded_inputs(self) -> list[str]:
        return [
            name for name, shape in self.shapes.items() if self.bounded_dims.keys() & (shape or ())
        ]

    def lengths_in(self, feed: Feed) -> dict[str, int]:
        """Return the size that a feed gives each bounded dimension."""
        found = {
            dim: size
            for name in self.bounded_inputs
            for dim, size in zip(self.shapes[name] or (), np.shape(feed[name]), strict=False)
        }
        return {name: found[name] for name in self.bounded_dims}

    def at(self, lengths: Mapping[str, int]) -> "Sizes":
        """With these free dimensions fixed."""
        shapes = {
            name: shape
            and tuple(
                lengths.get(str(size), size) if isinstance(size, str) else size for size in shape
            )
            for name, shape in self.shapes.items()
        }
        return self._replace(shapes=shapes)


def show_shape(shape: Shape | None) -> str:
    if shape is None:
        return "[any shape]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def inputs_of(graph: GraphProto) -> list[Input]:
    defaults = initializer_names(graph)
    return [
        Input(
            value.name,
            value.type.tensor_type.elem_type,
            shape_of(value),
            value.name not in defaults and not value.type.HasField("optional_type"),
        )
        for value in graph.input
    ]


def check_feed(feed: Mapping[str, Any], inputs: Sequence[Input], label: str) -> Feed:
    """Return the feed with its tensors as arrays, or list all that is wrong with it."""
    known = {value.name: value for value in inputs}
    faults = [f"{name!r} is not an input" for name in feed if name not in known]
    faults += (f"{v.name!r} is missing" for v in inputs if v.required and v.name not in feed)
    checked = dict(feed)
    for value in (known[name] for name in feed if name in known):
        if value.element in ELEMENTS and (dtype := ELEMENTS[value.element].numpy):
            given = feed[value.name]
            array = np.asarray(given, None if hasattr(given, "dtype") else dtype)
            is_text = value.element == STRING and array.dtype.kind == "U"
            if (array.dtype != dtype and not is_text) or not fits(array.shape, value.shape):
                faults.append(f"{value.name!r} is {array.dtype} {show_shape(array.shape)}")
            checked[value.name] = array
    if faults:
        expected = ", ".join(str(value) for value in inputs if value.required) or "no inputs"
        raise InputError(f"in {label}, {'; '.join(faults)}. The model expects {expected}.")
    return checked


def sizes_from(
    inputs: Sequence[Input],
    dims: Mapping[str, int | str],
    shapes: Mapping[str, Sequence[int | str]],
    feeds: Sequence[Feed],
) -> Sizes:
    """Fill in free dimensions from `shapes`, then `dims`, then the feeds."""
    dims = {name: _plain(size) for name, size in dims.items()}
    shapes = {name: [_plain(size) for size in shape] for name, shape in shapes.items()}
    tensors = {value.name: value for value in inputs if value.required and value.element}
    _check_choices(tensors, dims, shapes)
    settled: dict[str, Shape | None] = {}
    seen: dict[str, set[int | str | None]] = {}
    undecided = []
    for name, value in tensors.items():
        fed = [feed[name].shape for feed in feeds if isinstance(feed[name], np.ndarray)]
        given = shapes[name] if name in shapes else fed[0] if fed else None
        if value.shape is None and given is None:
            settled[name] = None
            undecided.append(name)
            continue
        declared = (None,) * len(given or ()) if value.shape is None else value.shape
        chosen: list[int | str | None] = []
        for axis, free in enumerate(declared):
            size = free if isinstance(free, int) else given[axis] if given else None
            if isinstance(free, str):
                size = size if name in shapes else dims.get(free, size)
                seen.setdefault(free, set()).add(size)
            chosen.append(size)
        if None in chosen:
            undecided.append(name)
        settled[name] = shape = tuple(
            size if isinstance(size, int) else free
            for size, free in zip(chosen, declared, strict=True)
        )
        if misfit := [found for found in fed if not fits(found, shape)]:
            raise InputError(
                f"input {name!r} is compiled as {show_shape(shape)}, but a feed has "
                f"{show_shape(misfit[0])}. Make them agree, or pass --up-to NAME=N."
            )
    only = {free: sizes.pop() for free, sizes in seen.items() if len(sizes) == 1}
    return Sizes(settled, {k: v for k, v in only.items() if isinstance(v, int)}, undecided)


def check_input_sizes(inputs: Sequence[Input], sizes: Sizes) -> None:
    """Raise if an input is too large at these sizes, or at their bounds."""
    shapes = sizes.at(sizes.bounded_dims).shapes
    for value in inputs:
        check_value_size(f"input {value.name!r}", shapes.get(value.name), bits(value.element))


def free_dimension_error(sizes: Sizes) -> InputError:
    flags: dict[str, None] = {}
    for name in sizes.undecided:
        shape = sizes.shapes[name]
        free = [size for size in shape or () if not isinstance(size, int)]
        if shape is None or None in free:
            example = "x".join(str(s) if isinstance(s, int) else "N" for s in shape or (None, None))
            flags[flag("--shape", f"{name}={example}")] = None
        else:
            flags |= dict.fromkeys(flag("--dim", f"{size}=N") for size in free)
    listed = ", ".join(f"{name!r} {show_shape(sizes.shapes[name])}" for name in sizes.undecided)
    return InputError(
        f"the NPU needs fixed shapes, and these inputs have free dimensions: {listed}. "
        f"Pass {' '.join(flags)} with a size for each N, or --inputs sample.npz. "
        "For a length that varies, write --up-to in place of --dim, with the largest as N."
    )


def _check_choices(
    tensors: Mapping[str, Input],
    dims: Mapping[str, int | str],
    shapes: Mapping[str, Sequence[int | str]],
) -> None:
    free = {s: None for v in tensors.values() for s in v.shape or () if isinstance(s, str)}
    if unknown := [name for name in dims if name not in free]:
        known = f"Its inputs have {', '.join(map(repr, free))}" if free else "It has no named ones"
        raise InputError(f"the model has no free dimension {unknown[0]!r}. {known}.")
    given = [(f"--dim {name}", size) for name, size in dims.items()]
    given += [(f"a size in --shape {name}", size) for name in shapes for size in shapes[name]]
    for source, size in given:
        if size != DYNAMIC and not (isinstance(size, int) and size >= 0):
            raise InputError(f"{size!r} is not a size. Give a whole number, or {DYNAMIC!r}.")
        if isinstance(size, int):
            check_at_most(source, size, LARGEST_DIMENSION)
    for name, shape in shapes.items():
        if name not in tensors or not fits(shape, tensors[name].shape):
            raise InputError(
                f"the shape {show_shape(tuple(shape))} for {name!r} fits no input. "
                f"The model has {', '.join(map(str, tensors.values()))}."
            )


def _plain(size: Any) -> Any:
    return int(size) if isinstance(size, np.integer) else size


def fits(shape: Sequence[int | str], declared: Shape | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(a == b or not isinstance(b, int) for a, b in zip(shape, declared, strict=True))
    )
