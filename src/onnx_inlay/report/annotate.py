"""Write each node's placement onto the graph, where Netron shows it."""

from pathlib import Path

from onnx_inlay.artifact.manifest import MANIFEST_KEY
from onnx_inlay.artifact.plan import Plan
from onnx_inlay.artifact.publishing import staged_model
from onnx_inlay.formats import schema
from onnx_inlay.formats.names import name_uniquely
from onnx_inlay.formats.source import Source
from onnx_inlay.formats.writer import write_weights
from onnx_inlay.report import phrases


def annotate(source: Source, plan: Plan, output: Path) -> None:
    """Netron shows a node's doc string as its description, and its metadata below that."""
    facts = {
        node.name: {
            "device": node.device,
            "partition": str(node.partition),
            "fusion": node.fusion,
            "reason": node.reason,
            "next_step": node.next_step,
            "note": node.note,
        }
        for node in plan.nodes
    }
    if MANIFEST_KEY in source.outline.metadata:
        for part in plan.npu_partitions:
            facts[f"npu_partition_{part.index}"] = {
                "device": "npu",
                "partition": str(part.index),
                "note": f"holds {phrases.some(part.nodes, 50)}",
            }
    with staged_model(output) as path:
        model = schema.parse(write_weights(source, path.parent, path.stem)[0])
        name_uniquely(model.graph)
        for node in model.graph.node:
            if known := {key: fact for key, fact in facts.get(node.name, {}).items() if fact}:
                where = f"{known['device'].upper()}, partition {known['partition']}"
                node.doc_string = "\n".join(
                    filter(None, [where, *[*known.values()][2:], node.doc_string])
                )
                for key, fact in known.items():
                    node.metadata_props.add(key=f"inlay.{key}", value=fact)
        # Without its contexts, a copy of an artifact is only for looking at.
        kept = [entry for entry in model.metadata_props if entry.key != MANIFEST_KEY]
        del model.metadata_props[:]
        model.metadata_props.extend(kept)
        path.write_bytes(model.SerializeToString())
