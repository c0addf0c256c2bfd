"""Write a model as it was built, before any context."""

from pathlib import Path

from onnx_inlay.artifact.publishing import staged_model
from onnx_inlay.compiler.interface.integers import give_integer_edges
from onnx_inlay.compiler.partition.cut import Cut
from onnx_inlay.compiler.recipe import Recipe
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import write_weights

RECIPE_KEY = "onnx_inlay.recipe"


def save_graph(cut: Cut, recipe: Recipe, output: Path) -> None:
    """Its nodes carry the user's names, and its metadata says what was decided."""
    prepared, graph = cut.prepared, cut.prepared.graph
    model = schema.parse(graph.skeleton().model)
    for index, node in enumerate(model.graph.node):
        node.name = prepared.label(index) or node.name
    del model.graph.value_info[:]
    inner = (name for name in graph.producer if name not in graph.outputs)
    model.graph.value_info.extend(graph.info(name) for name in inner if graph.values[name].element)
    give_integer_edges(model, graph, cut.integer_edges)
    name_uniquely(model.graph)
    model.metadata_props.add(key=RECIPE_KEY, value=recipe.to_json())
    with staged_model(output) as path:
        source = Source.from_buffer(model.SerializeToString(), graph.folder)
        path.write_bytes(write_weights(source, path.parent, path.stem)[0])
