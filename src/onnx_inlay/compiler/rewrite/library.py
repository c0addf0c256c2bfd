"""Every rule, in the order in which they are tried. docs/rules.md describes each."""

from onnx_inlay.compiler.rewrite.rule import Rule
from onnx_inlay.compiler.rewrite.rules import (
    activations,
    attention,
    colours,
    convolutions,
    definition,
    einsum,
    elementwise,
    fourier,
    fused,
    gelu,
    heads,
    indexing,
    integers,
    layer_norms,
    layouts,
    lengths,
    linear_maps,
    loops,
    masks,
    normalisation,
    pools,
    qoperators,
    rank,
    recurrences,
    reductions,
    reshapes,
    scaling,
    scatters,
    types,
    unpooling,
    volumes,
)

RULES = (
    # For values that strain the target's floats.
    normalisation.normalisation,
    masks.mask_fill,
    activations.gelu_by_sigmoid,
    activations.gelu_by_swish,
    scaling.scaling,
    elementwise.log_with_its_floor,
    masks.without_nan_guard,
    masks.below_every_score,
    # For particular ops.
    qoperators.qoperator_as_qdq,
    qoperators.movement_as_qdq,
    qoperators.dynamic_quantisation_in_float,
    qoperators.dynamic_lstm_in_float,
    reshapes.reshape_as_squeeze,
    reshapes.product_as_convolution,
    gelu.gelu_as_tanh,
    gelu.erf_as_tanh,
    elementwise.closed_form,
    elementwise.exp_with_a_floor,
    elementwise.smaller_divisor,
    elementwise.min_and_max,
    elementwise.two_at_a_time,
    elementwise.plain_power,
    integers.mod_by_division,
    integers.divide_the_sizes,
    integers.one_hot_by_comparing,
    indexing.gather_nd_as_gather,
    indexing.gather_planes,
    unpooling.unpool_by_comparing,
    scatters.write_by_slices,
    scatters.sum_by_cell,
    scatters.scatter_by_comparing,
    indexing.indices_from_the_start,
    indexing.trilu_as_where,
    indexing.blocks_by_transposing,
    reductions.plain_reduction,
    reductions.divide_by_norm,
    lengths.root_of_scaled_squares,
    reductions.last_index_from_first,
    reductions.hardmax_by_argmax,
    layer_norms.norm_on_rows,
    layer_norms.centre_then_scale,
    layer_norms.add_then_norm,
    layer_norms.norm_by_the_batch,
    attention.rotary_by_halves,
    attention.group_query_attention,
    recurrences.unrolled_steps,
    loops.unrolled_loop,
    loops.both_branches,
    einsum.einsum_as_matmul,
    fourier.dft_as_matmul,
    fourier.stft_as_matmul,
    convolutions.zeros_for_dilation,
    convolutions.padding_apart,
    convolutions.sample_then_convolve,
    volumes.sample_every_plane,
    volumes.gather_the_corners,
    pools.pool_as_reduction,
    rank.alone_on_fewer_axes,
    pools.max_pool_by_axis,
    pools.indices_by_comparing,
    pools.lp_pool_as_sums,
    linear_maps.axis_by_axis,
    linear_maps.linear_map,
    # For speed.
    masks.mask_by_arithmetic,
    heads.grouped_queries,
    heads.transpose_the_smaller,
    heads.attention_by_head,
    layouts.tall_as_wide,
    layouts.rows_as_image,
    layouts.table_in_tiles,
    colours.colours_into_first_weights,
    colours.fourth_channel,
    colours.colours_into_last_weights,
    # For many ops, where nothing above fits.
    reshapes.without_empty_parts,
    rank.fewer_axes,
    rank.axes_within_the_limit,
    integers.logic_as_arithmetic,
    integers.cast_in_two_steps,
    types.other_type,
    definition.definition,
)
FUSING = (normalisation.normalisation, fused.one_layer_norm, fused.one_gelu)
_FOR_FLOATS = (colours.fourth_channel,)
"""Quantised, their forms are slower than what they replace."""
BEFORE_QUANTISING = (
    *FUSING,
    *(
        rule
        for rule in RULES
        if rule not in FUSING + _FOR_FLOATS and (rule.exact or not rule.for_speed)
    ),
)
"""Quantised, an activation is one table, so it gains nothing from a fit that is fast in float."""
FOR_INTEGERS = (scatters.write_by_slices,)
"""They replace ops that a target takes in float alone, so they apply wherever they fit."""
FOR_HUGE_DIVISORS = elementwise.divide_by_two_roots
"""It puts nodes on the CPU, so it is tried only for the hazard that it cures."""


def named(name: str) -> Rule:
    return next(rule for rule in (*RULES, *FUSING, FOR_HUGE_DIVISORS) if rule.name == name)
