"""Nodes that fail beyond a bound. ONNX Runtime's error quotes their names, which say so."""

import numpy as np

from onnx_inlay.artifact.bounds import over_its_bound
from onnx_inlay.compiler.padding.draft import Draft
from onnx_inlay.compiler.padding.observation import Decided
from onnx_inlay.formats.elements import INT64, element_of
from onnx_inlay.formats.schema import NodeProto


def guarded(draft: Draft, size: str, flag: str, bound: int) -> str:
    """The same size."""
    return draft.writing(over_its_bound(flag, bound), "Gather", np.arange(bound + 1), size)


def guard_decided(draft: Draft, maker: NodeProto, decided: Decided) -> None:
    """Whatever reads the value now waits for its guard."""
    name, flag, bound = decided.value, decided.flag, decided.bound
    unguarded = maker.output[[*maker.output].index(name)] = f"{name}/unguarded"
    if decided.axis is None:
        size = guarded(draft, draft.cpu("Cast", unguarded, to=INT64), flag, bound)
        zero = draft.cpu("Sub", size, size)
        zero = draft.cpu("Cast", zero, to=element_of(decided.sample.dtype.name))
        draft.writing(name, "Add", unguarded, zero)
    else:
        size = draft.cpu("Gather", draft.cpu("Shape", unguarded), [decided.axis])
        ends = guarded(draft, size, flag, bound)
        draft.writing(name, "Slice", unguarded, [0], ends, [decided.axis])
