"""Write the `genai_config.json` of a compiled folder."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx_inlay.formats import schema
from onnx_inlay.llm.config import FILE, Decoder
from onnx_inlay.llm.layout import File

_WHEN: Mapping[str, Mapping[str, bool]] = {
    "prompt": {"run_on_token_gen": False},
    "step": {"run_on_prompt": False},
    "head": {"is_lm_head": True},
}
_LOG = {"log_id": "onnxruntime-genai"}


def write_config(
    decoder: Decoder, paths: Mapping[File, Path], provider: Mapping[str, Any], padding: int
) -> None:
    """Describe a pipeline of these models, with a window that slides over the prompt."""
    config = copy.deepcopy(decoder.config)
    model, section = config["model"], config["model"]["decoder"]
    model.update(type="decoder-pipeline", context_length=decoder.context, pad_token_id=padding)
    search = config.setdefault("search", {})
    search.update(max_length=decoder.context, past_present_share_buffer=True)
    search.pop("chunk_size", None)
    del section["filename"]
    section["num_hidden_layers"] += 1
    for role in ("attention_mask", "position_ids"):
        section.get("inputs", {}).pop(role, None)
    section["sliding_window"] = {
        "window_size": decoder.chunk,
        "alignment": "left",
        "slide_key_value_cache": False,
        "slide_inputs": True,
    }
    stages = {file.label: _stage(file, path) for file, path in paths.items()}
    uses_npu = any("session_options" not in stage for stage in stages.values())
    section["session_options"] = _LOG | {"provider_options": [provider] if uses_npu else []}
    section["pipeline"] = [stages]
    written = json.dumps(config, indent=4) + "\n"
    next(iter(paths.values())).with_name(FILE).write_text(written, encoding="utf-8")


def _stage(file: File, path: Path) -> dict[str, Any]:
    graph = schema.parse(path.read_bytes(), path.name).graph
    stage: dict[str, Any] = {
        "filename": path.name,
        "inputs": [value.name for value in graph.input],
        "outputs": [value.name for value in graph.output],
        **_WHEN.get(file.kind, {}),
    }
    if all(node.op_type != "EPContext" for node in graph.node):  # or the plugin would build it
        stage["session_options"] = _LOG | {"provider_options": []}
    return stage
