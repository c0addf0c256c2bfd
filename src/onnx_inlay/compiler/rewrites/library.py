"""Every rule, in the order in which they are tried. docs/rules.md describes each."""

from onnx_inlay.compiler.rewrites.rules import (
    gelu,
    indexing,
    masks,
    normalisation,
    reshapes,
    scaling,
    types,
)

RULES = (
    normalisation.normalisation,
    masks.mask_fill,
    scaling.scaling,
    gelu.gelu_as_tanh,
    gelu.erf_as_tanh,
    indexing.gather_nd_as_gather,
    reshapes.reshape_as_squeeze,
    types.other_type,
)
