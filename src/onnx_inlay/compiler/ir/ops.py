"""Families of ops. They say what the ops mean, not what any target supports."""


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


RESHAPES = family("Flatten Identity Reshape Squeeze Unsqueeze")
"""These keep every element, in its order."""
REARRANGES = RESHAPES | family(
    """
    DepthToSpace Expand Gather GatherElements GatherND Slice SpaceToDepth Split Tile Transpose
    """
)
"""These only pick elements of their first input."""
MOVES_DATA = REARRANGES | family(
    """
    Cast CastLike Concat Constant ConstantOfShape DequantizeLinear Dropout DynamicQuantizeLinear
    GatherBlockQuantized Pad QuantizeLinear Shape Size
    """
)
MEASURES = family("Shape Size")
"""They read nothing of their input but its shape."""
INDEXES = family("Gather GatherElements GatherND Scatter ScatterElements ScatterND")
"""Their second input holds indices into their first."""
COMPARISONS = family("Equal Greater GreaterOrEqual Less LessOrEqual")
ROUNDINGS = family("Ceil Floor Round Sign")
ELEMENTWISE = (COMPARISONS | ROUNDINGS) | family(
    """
    Abs Acos Add And Asin Atan Cast Celu Clip Cos Cosh DequantizeLinear Div Elu Erf Exp Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    QuantizeLinear Reciprocal Relu Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh
    Where Xor
    """
)
RANKINGS = family("ArgMax ArgMin TopK")
SELECTIONS = family("Compress NonMaxSuppression NonZero TopK Unique")
"""The order or the length of their results depends on the data."""
PERIODIC = family("Cos Mod Sin Tan")
SATURATING = family("Atan Clip Erf HardSigmoid Sigmoid Sign Softsign Tanh")
"""Past some size, a larger input makes no difference to these."""
APPROXIMATED = family(
    """
    Acos Asin Atan Celu Cos Elu Erf FastGelu Gelu HardSigmoid HardSwish Log LogSoftmax Mish
    QuickGelu Selu Sigmoid Sin Softmax Softplus Tan Tanh
    """
)
"""Hardware computes these from tables or fits, whose error does not shrink with the result."""
NORMALISATIONS = family(
    """
    GroupNormalization InstanceNormalization LayerNormalization LpNormalization
    MeanVarianceNormalization RMSNormalization SimplifiedLayerNormalization
    """
)
"""They divide by the size of their own input, so its scale makes no difference."""
REDUCTIONS = family(
    """
    GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    """
)
WITHIN_INPUT = REARRANGES | family(
    "Cast GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean ReduceMin"
)
"""Their result lies between the least and the most of their first input."""
KEEPS_WHOLE = REARRANGES | family(
    "Abs Add Cast Clip Concat CumSum Max Min Mod Mul Neg ReduceMax ReduceMin ReduceSum Sub Where"
)
"""Given whole numbers, they give whole numbers."""
GATES = family("HardSigmoid Sigmoid Softplus")
"""They fade to zero on one side, and have their knee near one."""
UNDERFLOWING = family("Exp Sigmoid Softmax Softplus")
"""An input of ordinary size gives them a result too small for narrow floats."""
EXTENDS = family("Attention Concat GroupQueryAttention MultiHeadAttention ScatterND TensorScatter")
"""They can add new entries to a cache."""
SCALES_WITH_FIRST = REARRANGES | family(
    """
    Abs AveragePool Cast CumSum GlobalAveragePool GlobalMaxPool LeakyRelu MaxPool Neg PRelu ReduceL1
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Resize
    """
)
"""Scaling their first input scales their result alike."""
SCALES_WITH_ALL = COMPARISONS | family("Add Clip Concat Max Mean Min Pad Sub Sum Where")
"""The same, if all of their float inputs are scaled."""
CARRIES_A_MASK = REARRANGES | family("Add Cast Concat Div Max Min Mul Sub Where")
"""A huge or infinite fill comes through them as one."""
