"""Find a batch's padding: the elements that change when only masked positions do."""

from typing import Any

import numpy as np

from onnx_inlay.compiler.ir.graph import Graph
from onnx_inlay.feeds.roles import Roles
from onnx_inlay.ort.sessions import Feed


def with_other_padding(graph: Graph, feed: Feed) -> Feed | None:
    """The feed with real values in its masked positions. None if it has no attention mask."""
    arrays = {n: feed[n] for n in graph.inputs if isinstance(feed.get(n), np.ndarray)}
    masks = [name for name, array in arrays.items() if _masks_attention(graph, name, array)]
    changed: Feed = {}
    for mask in masks:
        is_real = arrays[mask] == arrays[mask].flat[0]  # some models mark the padding instead
        is_real = is_real if arrays[mask].flat[0] or arrays[mask].dtype == bool else ~is_real
        for name, array in arrays.items():
            if name not in masks and array.shape[: is_real.ndim] == is_real.shape:
                changed[name] = other = changed.get(name, array).copy()
                other[~is_real] = np.resize(array[is_real][::-1], other[~is_real].shape)
    return feed | changed if changed else None


def real_elements(array: Any, with_other: Any) -> Any:
    """None if all are, or if none is: then the mask was not of padding."""
    if not isinstance(array, np.ndarray) or np.shape(with_other) != array.shape:
        return None
    is_same = array == with_other
    return is_same if is_same.any() and not is_same.all() else None


def _masks_attention(graph: Graph, name: str, array: Any) -> bool:
    if array.dtype.kind not in "biuf" or np.unique(array).tolist() != [0, 1]:
        return False
    later = graph.reach(graph.consumers.get(name, ()), graph.successors)
    op_types = {graph.nodes[node].op_type for node in later}
    attends = any(op_type == "Softmax" or "Attention" in op_type for op_type in op_types)
    return attends and Roles(graph.model.graph).is_mask(name, array.dtype.kind == "f")
