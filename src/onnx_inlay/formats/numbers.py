"""Field numbers from onnx.proto, for the code that reads and writes the wire format."""


class Model:
    IR_VERSION, PRODUCER_NAME, PRODUCER_VERSION, DOMAIN, MODEL_VERSION = 1, 2, 3, 4, 5
    DOC_STRING, GRAPH, OPSET_IMPORT, METADATA_PROPS, FUNCTIONS = 6, 7, 8, 14, 25


class Function:
    NODE = 7


class Graph:
    NODE, NAME, INITIALIZER, DOC_STRING, INPUT, OUTPUT = 1, 2, 5, 10, 11, 12
    VALUE_INFO, SPARSE_INITIALIZER = 13, 15


class Node:
    INPUT, OUTPUT, NAME, OP_TYPE, ATTRIBUTE, DOMAIN = 1, 2, 3, 4, 5, 7


class Attribute:
    NAME, F, INT, S, T, G, FLOATS, INTS, STRINGS, TENSORS, GRAPHS = range(1, 12)
    TYPE, SPARSE_TENSOR = 20, 22


class Tensor:
    DIMS, DATA_TYPE, FLOAT_DATA, INT32_DATA, STRING_DATA, INT64_DATA = 1, 2, 4, 5, 6, 7
    NAME, RAW_DATA, DOUBLE_DATA, UINT64_DATA, EXTERNAL_DATA, DATA_LOCATION = 8, 9, 10, 11, 13, 14


class SparseTensor:
    VALUES, INDICES, DIMS = 1, 2, 3


class ValueInfo:
    NAME, TYPE = 1, 2


class Type:
    TENSOR, SEQUENCE, MAP, DENOTATION = 1, 4, 5, 6


class TensorType:
    ELEMENT, SHAPE = 1, 2


class Shape:
    DIM = 1


class Dimension:
    VALUE, PARAM, DENOTATION = 1, 2, 3


class Pair:
    """A string entry, an opset's domain and version, or a map's key and value types."""

    KEY, VALUE = 1, 2
